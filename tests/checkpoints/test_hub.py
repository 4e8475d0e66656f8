"""What a hub name or a folder may turn out to be, and the ways in which the hub fails."""

import re
import shutil
import socket
from unittest import mock

import huggingface_hub
import pytest
from huggingface_hub import constants

from redraft import RedraftError
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import locate
from redraft.format.manifest import Manifest
from tests.support import engines, tiny
from tests.support.cli import redraft_command
from tests.support.stand_in_hub import COMMIT, NAME, Answer, stand_in_hub

BAD_TOKEN = (("X-Error-Message", "Invalid credentials in Authorization header"),)
FAULTS = {
    r"refuses your token \(401\).*HF_TOKEN": Answer(401, headers=BAD_TOKEN),
    r"forbids access \(403\).*read access": Answer(403),
    r"limiting your requests \(429\). Wait": Answer(429),
    r"fault of its own \(500\). Try again later": Answer(500),
    r"fault of its own \(503\). Try again later": Answer(503, b"<html>Down</html>"),
    r"status 418. Check HF_ENDPOINT": Answer(418),
    r"not what the hub sends.*sign-in page": Answer(200, b"<!DOCTYPE html><p>Sign in"),
    r"not what the hub sends.*proxy": Answer(200, b"{}"),
}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with stand_in_hub(folder) as hub:
        point_at(hub.url, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock())  # it waits to retry
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


def point_at(url, monkeypatch):
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", url)


def build(model, tmp_path, **options):
    return engines.build(model, tmp_path / "engine", "torch", **options)


@pytest.mark.parametrize("paths", ["", "/resolve/", "model.safetensors"])
@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_has_its_own_cause_and_remedy(hub, tmp_path, message, paths):
    hub.fault, hub.faulty_paths = FAULTS[message], paths
    with pytest.raises(RedraftError, match=message):
        build(NAME, tmp_path)


def test_a_cached_model_builds_whatever_the_hub_answers(hub, tmp_path):
    build(NAME, tmp_path)
    for hub.fault in FAULTS.values():
        assert Manifest.read(build(NAME, tmp_path)).recipe.revision == COMMIT


@pytest.mark.parametrize("message", FAULTS)
def test_weights_that_the_cache_lacks_are_blamed_on_the_hub(hub, tmp_path, monkeypatch, message):
    locate(NAME)
    # A download of single files stores no listing. Copied, since the library remembers listings.
    unlisted = shutil.ignore_patterns("trees")
    cache = shutil.copytree(tmp_path / "cache", tmp_path / "partial", ignore=unlisted)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    hub.fault = FAULTS[message]
    with pytest.raises(RedraftError, match=message):
        build(NAME, tmp_path)


def test_a_hub_that_cannot_be_reached(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(f"http://127.0.0.1:{deaf.getsockname()[1]}", monkeypatch)
        with pytest.raises(RedraftError, match=r"reached \(Connection refused\).*connection"):
            locate(NAME)


@pytest.mark.parametrize("token", ["hf_sécret", "hf_secret\x0b!"])
def test_a_mangled_token_is_not_shown(hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(RedraftError, match="Your token holds a character") as caught:
        locate(NAME)
    assert "cret" not in str(caught.value)


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(RedraftError, match="Cannot write in .*cache: Not a directory.*HF_HOME"):
        locate(NAME)


@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_is_never_passed_over(hub, folder, checkpoint, tmp_path, alone):
    for path in [*folder.iterdir()] * alone:
        path.unlink()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    refusal = r"holds a PEFT adapter \(adapter_config.json\).*merge_and_unload"
    as_model = "names no base model" if alone else refusal
    for name in (str(folder), NAME):
        for model, drafter, message in ((name, "none", as_model), (checkpoint, name, refusal)):
            with pytest.raises(RedraftError, match=message) as caught:
                build(model, tmp_path, drafter=drafter)
            assert ("merged already" in str(caught.value)) != alone
        trained = redraft_command("train", name, "--out", tmp_path / "drafter", "--tokens", 64)
        assert trained.status == 2 and re.search(as_model, trained.err)


def test_weights_that_are_saved_again_are_never_mixed(model, folder):
    checkpoint = Checkpoint(locate(str(folder)))
    embedding = checkpoint.embedding_weight()
    other = tiny.save(tiny.random_model(seed=1), folder.with_name("other"))
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    assert embedding.equal(model.model.embed_tokens.weight)
    with pytest.raises(RedraftError, match="model.safetensors changed while it was being read"):
        checkpoint.lm_head_weight()


@pytest.mark.parametrize("value", ['"7"', "[5, 7.5]"])
def test_an_end_token_that_is_no_integer_is_not_dropped(folder, tmp_path, value):
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {value}}}')
    with pytest.raises(RedraftError, match="7.* as an eos_token_id.*Make it an integer"):
        build(folder, tmp_path)
