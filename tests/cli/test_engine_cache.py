"""`run MODEL` and `serve MODEL` build once, and never use a stale engine."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import peft
import pytest
from huggingface_hub import constants

from redraft import RedraftError, backends
from redraft.builder import engine_cache
from redraft.builder.drafting.drafters import DRAFTERS
from redraft.format.manifest import Manifest
from redraft.format.recipe import Recipe
from redraft.progress import Reporter
from tests.support import engines, stand_in_hub, tiny
from tests.support.cli import redraft_command

TORCH = ("--backend", "torch", "--drafter", "none")
library_versions = engine_cache._library_versions


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, installed):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(engine_cache, "_library_versions", lambda: installed)
    return tmp_path / "cache" / "redraft" / "engines"


@pytest.fixture(scope="module")
def installed():
    return library_versions()


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "my model")


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    return engines.build(checkpoint, tmp_path_factory.mktemp("built") / "engine", "torch")


@pytest.fixture
def using(built):
    """The cache by itself, where a build is a copy of one engine."""

    def using(model, build=lambda out: shutil.copytree(built, out), reporter=None, **options):
        recipe = Recipe(str(model), **options)
        return engine_cache.cached_engine(recipe, build, reporter or Reporter(quiet=True))

    return using


@pytest.fixture
def folder_for(using):
    def folder_for(model, **options):
        with using(model, **options) as folder:
            return folder

    return folder_for


def run(model, *flags):
    return redraft_command("run", model, "hello", "--max-tokens", 8, "--json", *flags)


def tokens_of(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)["token_ids"]


def test_run_builds_once_and_again_when_the_weights_change(source, built, cache, tmp_path):
    first, second = run(source, *TORCH), run(source, *TORCH)
    (folder,) = cache.iterdir()
    assert f"Building the engine once, in {folder}\n" in first.err
    assert second.err == f"Using the engine in {folder}\n"
    assert tokens_of(first) == tokens_of(second) == tokens_of(run(built))

    # Other weights in the same file, which keeps its size and its time of modification.
    weights = source / "model.safetensors"
    before = weights.stat()
    other = tiny.save(tiny.random_model(seed=1), tmp_path / "other", tokenizer=False)
    weights.write_bytes((other / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    assert tokens_of(run(source, *TORCH)) != tokens_of(first)
    assert len([*cache.iterdir()]) == 1 and not folder.exists()


def test_serve_takes_a_model_and_the_flags_of_build(source, monkeypatch, cache):
    serve = pytest.importorskip("redraft.server.serve")
    served = []

    def make_server(model, api_key, options):
        served.append((model.name, model.manifest.max_seq_len, model.manifest.recipe.dtype))
        return SimpleNamespace(run=lambda sockets: None, handle_exit=None)

    monkeypatch.setattr(serve, "make_server", make_server)
    words = ("serve", source, *TORCH, "--max-seq-len", 40, "--dtype", "bfloat16")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = redraft_command(*words, "--port", taken.getsockname()[1])
    assert "Cannot listen" in refused.err and not cache.exists()
    assert redraft_command(*words, "--port", 0).status == 0
    assert served == [("my model", 40, "bf16")]


def test_each_flag_and_each_machine_has_its_own_engine(source, folder_for, monkeypatch):
    options = {"max_seq_len": 9, "dtype": "fp16", "drafter": "ngram", "quantize": "int8"}
    folders = [folder_for(source), *(folder_for(source, **{k: v}) for k, v in options.items())]
    for name, value in (("host_memory", 10**9), ("gpu_name", "L4"), ("gpu_memory", 10**10)):
        monkeypatch.setattr(backends, name, mock.Mock(return_value=value))
        folders.append(folder_for(source))
    assert len({*folders}) == 8 and all(folder.exists() for folder in folders)


def test_a_drafter_with_no_files_is_not_looked_for(source, folder_for):
    kinds = [name for name, kind in DRAFTERS.items() if kind.matches_config is None]
    folders = {folder_for(source, drafter=name) for name in ("auto", "bundled", *kinds)}
    assert len(folders) == len(kinds) + 2


def test_what_changes_no_engine_rebuilds_none(source, folder_for, monkeypatch):
    folder = folder_for(source, dtype="fp16")
    for name in ("README.md", "train.log", ".gitattributes"):
        (source / name).write_text("later")
    monkeypatch.chdir(source)
    assert folder_for(".", dtype="float16", build=None) == folder


def test_a_change_to_anything_that_went_in_rebuilds(
    source, drafter, folder_for, installed, tmp_path, monkeypatch
):
    drafter = shutil.copytree(drafter, tmp_path / "drafter")
    adapter = tmp_path / "adapter"
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], base_model_name_or_path=str(source))
    model = tiny.random_model()
    model.name_or_path = str(source)
    peft.get_peft_model(model, config).save_pretrained(adapter, save_embedding_layers=False)
    (code := tmp_path / "package" / "step.py").parent.mkdir()
    code.write_text("")
    monkeypatch.setattr(engine_cache, "__file__", str(code.parent / "builder" / "engine_cache.py"))

    def folders():
        options = {"drafter": str(drafter)}
        return {folder_for(source, lora=str(adapter), **options), folder_for(adapter, **options)}

    seen = folders()
    edited = (source / "chat_template.jinja", source / "merges.txt", drafter / "config.json")
    for path in (*edited, adapter / "adapter_config.json", code):
        with path.open("a") as file:
            file.write(" ")
        latest = folders()
        assert seen.isdisjoint(latest), path
        seen |= latest
    assert {"torch", "transformers", "tokenizers", "onnx"} <= dict(installed).keys()
    monkeypatch.setattr(engine_cache, "_library_versions", lambda: [("torch", "99")])
    assert seen.isdisjoint(folders())


def test_a_hub_model_follows_its_commit_and_starts_offline(
    source, folder_for, tmp_path, monkeypatch
):
    name = stand_in_hub.NAME
    with stand_in_hub.stand_in_hub(source) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        first = run(name, *TORCH)  # which downloads the weights as it builds
        assert tokens_of(first) and "Building" not in run(name, *TORCH).err
        earlier = folder_for(name)
        monkeypatch.setattr(stand_in_hub, "COMMIT", "d" * 40)
        latest = folder_for(name)
        huggingface_hub.close_session()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert folder_for(name, build=None) == latest != earlier
    (config,) = (tmp_path / "hub").glob(f"*/snapshots/{'d' * 40}/config.json")
    config.write_text(config.read_text() + " ")
    assert folder_for(name) != latest


def test_a_second_process_waits_for_the_first_ones_build(source, built, folder_for):
    started, waiting = threading.Event(), threading.Event()

    def build(out):
        started.set()
        assert waiting.wait(60)
        shutil.copytree(built, out)

    reporter = mock.MagicMock()
    reporter.task.side_effect = lambda title: waiting.set() or mock.MagicMock()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(folder_for, source, build=build)
        assert started.wait(60)
        assert folder_for(source, build=None, reporter=reporter) == first.result()


def test_an_outdated_engine_stays_while_it_is_in_use(source, using, folder_for, cache):
    with using(source) as running:
        (source / "a.json").touch()
        assert folder_for(source) != running and running.exists()
    (source / "b.json").touch()
    assert [folder_for(source)] == [*cache.iterdir()]


def test_a_build_deletes_what_killed_ones_left_but_not_a_running_ones_files(
    source, built, folder_for, cache
):
    def partial_of(folder):
        return folder.with_name(f".{folder.name}.new")

    def build_beside_another(out):
        shutil.copytree(built, partial_of(out))
        others.append(folder_for(source, beams=3))
        partial_of(out).rename(out)

    killed, others = [folder_for(source), folder_for(source, beams=2)], []
    for folder in killed:
        folder.rename(partial_of(folder))
        (cache / f"{folder.name.rpartition('-')[0]}.lock").touch()
    folder = folder_for(source, build=build_beside_another)
    assert {*cache.iterdir()} == {folder, *others}


def test_a_start_from_the_cache_loads_no_library_that_only_builds_need():
    program = (
        "import sys, redraft.builder.engine_cache; "
        "print(*{'onnx', 'torch', 'transformers'} & sys.modules.keys(), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == ""


def test_a_broken_file_of_prompts_is_refused_before_the_build(source, cache, tmp_path):
    status, _, err = redraft_command("run", source, *TORCH, "--prompts", tmp_path / "none.jsonl")
    assert status == 2 and "none.jsonl" in err and not cache.exists()


@pytest.mark.parametrize("lost", ["manifest.json", "tokenizer.json"])
def test_an_engine_that_lost_a_file_is_built_again(source, folder_for, lost):
    (folder_for(source) / lost).unlink()
    assert (folder_for(source) / lost).exists()


def test_a_failed_build_leaves_nothing(source, built, folder_for, cache):
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1e6)):
        assert "or choose another XDG_CACHE_HOME" in run(source, *TORCH).err
    assert not [*cache.iterdir()]
    with mock.patch.object(Manifest, "write", side_effect=KeyboardInterrupt):
        assert run(source, *TORCH).status == 130
    assert not [*cache.iterdir()]

    def build_while_saving(out):
        shutil.copytree(built, out)
        (source / "tokenizer.json").write_text("{}")

    with pytest.raises(RedraftError, match="changed during the build"):
        folder_for(source, build=build_while_saving)
    assert not [*cache.iterdir()]


def test_a_cache_that_cannot_be_written(source, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert "Not a directory. Check the path and its permissions, or choose another XDG" in (
        run(source, *TORCH).err
    )


@pytest.mark.parametrize("command", ["run", "serve"])
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("engines/demo --max-seq-len 64", "--max-seq-len is for building an engine"),
        ("engines/demo --keep-onnx", "--keep-onnx is for building an engine"),
        ("engines/demoo", "The folder engines has no 'demoo'"),
        ("./demo", "There is no folder './demo'"),
        ("engines", "is not an engine or a checkpoint"),
        ("engines/demo/manifest.json", "is a file"),
        ("unfinished", "still being built"),
        ("acme/model --beams 0", "beams must be"),
    ],
)
def test_a_mistake_is_refused_before_the_hub_is_asked(
    built, tmp_path, monkeypatch, command, words, message
):
    shutil.copytree(built, tmp_path / "engines" / "demo")
    (tmp_path / ".unfinished.new").mkdir()
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(huggingface_hub, "snapshot_download") as download:
        status, _, err = redraft_command(command, *words.split(), stdin=b"hello")
    assert (status, err.count("\n")) == (2, 1) and message in err and not download.called


def test_a_stray_file_does_not_change_what_a_folder_is(source, built, tmp_path):
    (source / "manifest.json").write_text('{"from": "another tool"}')
    assert "Building" in run(source, *TORCH).err
    engine = shutil.copytree(built, tmp_path / "engine")
    shutil.copy(source / "config.json", engine)
    assert run(engine)[::2] == (0, "")
