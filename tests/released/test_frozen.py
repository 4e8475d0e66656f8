"""What users stored with a release opens today, and gives what it gave then."""

import shutil
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from redraft import Engine, RedraftError, SamplingParams
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import locate
from redraft.format.manifest import FileRecord, Manifest
from redraft.training.shards import read_shard
from tests.support import engines
from tests.support.cli import redraft_command
from tests.support.frozen import RELEASES, expected_of, open_copy

ENGINES = [
    pytest.param(release, name, id=f"{release.name}-{name}")
    for release in RELEASES
    for name in expected_of(release)["engines"]
]
# Later releases changed neither the drafters' format nor the shards'.
first_release = pytest.mark.parametrize("release", RELEASES[:1], ids=lambda release: release.name)


def check_tokens(engine, expected, name):
    prompts, recorded = expected["prompts"], expected["engines"][name]
    for kind, params in expected["params"].items():
        results = engine.generate(prompts, SamplingParams(**params))
        assert [result.token_ids for result in results] == recorded[kind], kind


def accepted_guesses(engine, expected):
    full = SamplingParams(**expected["params"]["greedy"], tree_size=engines.MAX_NODES)
    return sum(done.stats.accepted_tokens for done in engine.generate(expected["prompts"], full))


@pytest.mark.parametrize(("release", "name"), ENGINES)
def test_an_engine_gives_its_tokens_and_still_drafts(release, name, tmp_path):
    expected = expected_of(release)
    with open_copy(release / "engines" / name, tmp_path) as engine:
        check_tokens(engine, expected, name)
        # A broken drafter would leave the text right.
        if then := sum(expected["engines"][name]["accepted"]):
            assert accepted_guesses(engine, expected) >= 0.8 * then


@first_release
def test_a_feature_that_an_engine_lacks_is_refused_by_name(release, tmp_path):
    """No release lacks this input, so the test takes it out of a copy."""
    folder = shutil.copytree(release / "engines" / "onnxruntime-redrafter", tmp_path / "e")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.input.remove(next(i for i in model.graph.input if i.name == "logprob_rows"))
    no_rows = onnx.helper.make_tensor("logprob_rows", onnx.TensorProto.INT64, [0], [])
    model.graph.initializer.append(no_rows)
    onnx.save(model, folder / "model.onnx")
    old = Manifest.read(folder)
    inputs = tuple(spec for spec in old.signature.inputs if spec.name != "logprob_rows")
    files = old.files | {"model.onnx": FileRecord.of(folder / "model.onnx")}
    replace(old, signature=replace(old.signature, inputs=inputs), files=files).write(folder)
    with Engine(folder) as engine:
        with pytest.raises(RedraftError, match="without support for logprobs") as refusal:
            engine.generate([[1]], SamplingParams(logprobs=0))
        assert str(refusal.value).splitlines()[-1] == old.recipe.command(folder)
        expected = expected_of(release)
        expected["params"] = {"greedy": expected["params"]["greedy"]}
        check_tokens(engine, expected, "onnxruntime-redrafter")


def test_a_first_engine_refuses_a_grammar_by_name_and_runs_processors(tmp_path):
    release, name = RELEASES[0], "onnxruntime-redrafter"
    expected = expected_of(release)
    with open_copy(release / "engines" / name, tmp_path) as engine:
        with pytest.raises(RedraftError, match="without support for regex") as refusal:
            engine.generate([[1]], SamplingParams(regex="a+"))
        assert str(refusal.value).splitlines()[-1].startswith("redraft build ")
        for params in expected["params"].values():
            params |= {"logits_processors": [lambda ids, logits: logits], "prompt_logprobs": 0}
        check_tokens(engine, expected, name)


@first_release
def test_a_drafter_builds_into_a_new_engine(release, tmp_path):
    expected = expected_of(release)
    folder = engines.build(release / "checkpoint", tmp_path / "e", "torch", release / "drafter")
    with engines.open_engine(folder, "torch") as engine:
        check_tokens(engine, expected, "torch-redrafter")
        then = sum(expected["engines"]["torch-redrafter"]["accepted"])
        assert accepted_guesses(engine, expected) >= 0.8 * then > 0


@first_release
def test_shards_are_read_whole_and_train_a_drafter(release, tmp_path):
    recorded, model = expected_of(release)["shards"], release / "checkpoint"
    fingerprint = Checkpoint(locate(str(model))).fingerprint
    for name, sums in recorded.items():
        tokens, hidden, answer = read_shard(release / "shards" / name, fingerprint)
        assert sums == {
            "tokens": len(tokens),
            "token_sum": tokens.sum(),
            "answer_sum": answer.sum(),
            "hidden_sum": pytest.approx(float(hidden.double().sum()), abs=1e-3),
        }
    data = shutil.copytree(release / "shards", tmp_path / "data")
    tokens = sum(sums["tokens"] for sums in recorded.values())
    flags = ("--data-dir", data, "--tokens", tokens, "--epochs", 1)
    assert redraft_command("train", model, "--out", tmp_path / "drafter", *flags).status == 0
    stored = {path.name: path.read_bytes() for path in data.glob("*.safetensors")}
    assert stored == {name: (release / "shards" / name).read_bytes() for name in recorded}


def test_verify_rounds_an_earlier_int4_engines_scales_as_its_release_did(tmp_path):
    release = shutil.copytree(Path(__file__).parents[1] / "frozen" / "5a870df", tmp_path / "copy")
    engine = release / "engines" / "torch-ngram-int4"
    ran = redraft_command("verify", engine, "--model", release / "checkpoint", "--layers")
    assert ran.status == 0, ran
