"""The checkpoint's own sampling defaults: the server uses them, and `run` mentions them."""

import json
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import redraft
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.generation_config import sampling_settings
from redraft.checkpoints.hub import locate
from redraft.format.manifest import Manifest
from redraft.runtime.sampling_defaults import sampling_defaults
from redraft.server import serve
from tests.support import engines
from tests.support.cli import redraft_command
from tests.support.frozen import RELEASES
from tests.support.request_fields import CHAT, NEEDED, TEXT
from tests.support.server import serving

OWN = {"temperature": 2.5, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}
SETTINGS = OWN | {"max_tokens": 20}
OLD = RELEASES[0] / "engines" / "torch-ngram-int4"


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    copy = shutil.copytree(checkpoint, tmp_path_factory.mktemp("own") / "model")
    config = OWN | {"do_sample": True, "max_new_tokens": 20, "typical_p": 0.5, "num_beams": 1}
    (copy / "generation_config.json").write_text(json.dumps(config))
    return engines.build(copy, copy.parent / "engine", "torch")


@pytest.fixture
def start(monkeypatch):
    """Run `serve` up to where it would listen. The result has its words and its defaults."""

    def start(*arguments):
        def make_server(model, api_key, options):
            started.defaults = model.sampling_defaults
            started.tokenizer = model.tokenizer
            started.origins = options.origins
            return SimpleNamespace(run=lambda sockets: None, handle_exit=None)

        started = SimpleNamespace()
        monkeypatch.setattr(serve, "make_server", make_server)
        started.status, _, started.said = redraft_command("serve", *arguments, "--port", 0)
        return started

    return start


def test_another_template_and_origins(start, folder, tmp_path):
    (path := tmp_path / "chat.jinja").write_bytes(
        b"\xef\xbb\xbfQ:\r\n{{ messages[0].content }}\r\n"
    )
    origins = ["https://a.example", "http://localhost:3000"]
    started = start(folder, "--chat-template", path, "--allowed-origins", ", ".join(origins))
    assert started.tokenizer.render_chat([{"role": "user", "content": "a"}]) == "Q:\na"
    assert started.origins == origins
    for template in ("chatml", "{{ a", "{{ 1 }}"):
        path.write_text(template)
        refused = start(folder, "--chat-template", path)
        assert refused.status == 2 and "Error: --chat-template" in refused.said
    assert "Cannot read" in start(folder, "--chat-template", tmp_path / "none").said
    assert "no browser" in start(folder, "--allowed-origins", "https://a.example/").said


@pytest.mark.parametrize(
    ("config", "settings", "unusable"),
    [
        ({"eos_token_id": 2, "top_p": 1.0, "top_k": None, "max_length": 20}, {}, {}),
        ({"do_sample": True}, {"temperature": 1}, {}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 5}, {"temperature": 0, "top_k": 5}, {}),
        ({"temperature": 0.6, "max_new_tokens": 9}, {"temperature": 0.6, "max_tokens": 9}, {}),
        ({"presence_penalty": 1.5, "num_beams": 4}, {"presence_penalty": 1.5}, {"num_beams": 4}),
        ({"top_p": 7, "top_k": "a"}, {}, {"top_p": 7, "top_k": "a"}),
        ({"do_sample": "no"}, {}, {"do_sample": "no"}),
    ],
)
def test_a_config_becomes_settings(config, settings, unusable):
    manifest = replace(Manifest.read(OLD), generation_config=sampling_settings(config))
    assert sampling_defaults(manifest) == (settings, unusable)


def test_config_json_stands_in_for_a_missing_file(checkpoint, tmp_path):
    config = json.loads((checkpoint / "config.json").read_text()) | {"top_k": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert sampling_settings(Checkpoint(locate(str(tmp_path))).generation_config) == {"top_k": 3}
    (tmp_path / "generation_config.json").write_text("{}")
    assert sampling_settings(Checkpoint(locate(str(tmp_path))).generation_config) == {}


def test_serve_uses_the_checkpoints_defaults_and_says_so(folder, start):
    used, unused = start(folder), start(folder, "--generation-config", "openai")
    assert (used.defaults, unused.defaults) == (SETTINGS, {})
    assert start(folder, "--generation-config", "model").defaults == SETTINGS
    assert "top_k=9" in used.said and "add --generation-config openai" in used.said
    assert "cannot follow the checkpoint's typical_p=0.5." in used.said
    assert "checkpoint's" not in unused.said
    assert "one of openai, model" in start(folder, "--generation-config", "auto").said


def test_an_older_engine_is_refused_the_flag_and_a_rebuilt_one_takes_it(start, tmp_path):
    old = shutil.copytree(OLD, tmp_path / "engine")
    manifest, checkpoint = Manifest.read(old), str(RELEASES[0] / "checkpoint")
    replace(manifest, recipe=replace(manifest.recipe, model=checkpoint, revision=None)).write(old)
    started = start(old)
    assert started.defaults == {} and "defaults" not in started.said
    refused = start(old, "--generation-config", "model")
    assert refused.status and "--generation-config model needs" in refused.said
    assert redraft_command(*shlex.split(refused.said.splitlines()[-1])[1:]).status == 0
    assert start(old, "--generation-config", "model").defaults == {}
    assert "defaults" not in start(old).said


@pytest.mark.parametrize("route", [CHAT, TEXT])
def test_the_defaults_fill_in_what_a_request_leaves_out(folder, route):
    fixed = {"seed": 1, "ignore_eos": True}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    with redraft.Engine(folder) as engine:
        (prompt,) = NEEDED[route].values()
        cases = [({}, {}), ({"top_k": None, "max_tokens": None}, {})]
        cases += [({name: value},) * 2 for name, value in (neutral | {"max_tokens": 30}).items()]
        cases += [(neutral, neutral), ({"min_tokens": 25}, {"min_tokens": 25, "max_tokens": 25})]
        params = [redraft.SamplingParams(**SETTINGS | fixed | meant) for _, meant in cases]
        expected = [result.token_ids for result in engine.generate([prompt] * len(cases), params)]
        with serving(engine, defaults=SETTINGS) as server:
            for (given, _), tokens in zip(cases, expected, strict=True):
                body = NEEDED[route] | fixed | given | {"return_token_ids": True}
                (choice,) = server.http.post(route, json=body).json()["choices"]
                assert choice["token_ids"] == tokens, given
            schemas = server.http.get("/openapi.json").json()["components"]["schemas"]
    assert len({*map(tuple, expected)}) > 5
    assert schemas["ChatBody"]["properties"]["top_k"]["default"] == 9
    output_limit = schemas["ResponsesBody"]["properties"]["max_output_tokens"]
    assert (output_limit["default"], output_limit["minimum"]) == (20, 1)


def test_a_default_limit_beyond_the_context_refuses_no_request(folder):
    with redraft.Engine(folder) as engine, serving(engine, defaults={"max_tokens": 2048}) as server:
        reply = server.http.post(CHAT, json=NEEDED[CHAT] | {"ignore_eos": True}).json()
        assert reply["usage"]["total_tokens"] == engine.max_seq_len


def test_run_names_the_flags_for_the_defaults_that_go_unused(folder):
    def mentions(*flags):
        outcome = redraft_command("run", folder, "--prompt", "a", *flags)
        assert outcome.status == 0
        return [line for line in outcome.err.splitlines() if "defaults" in line]

    (line,) = mentions()
    flags = shlex.split(line.partition("add ")[2])
    assert len(flags) == 2 * len(SETTINGS) and mentions(*flags) == []
    (line,) = mentions("--top-k", 3)
    assert "--top-k" not in line and "--temperature 2.5" in line
