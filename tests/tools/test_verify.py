import json
import shutil
from unittest import mock

import pytest
import torch

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.runtime.worker.kv_cache.cache import LinearCache
from redraft.tools import verify
from tests.support import engines, tiny
from tests.support.cli import redraft_command

BRIEF = ("--max-tokens", 16)


def verified(folder, *flags):
    status, out, _ = redraft_command("verify", folder, "--json", *flags)
    return status, json.loads(out)


def test_a_sound_engine_passes(engine_folder):
    status, report = verified(engine_folder)
    assert (status, report["differences"], report["top1_agreement"]) == (0, [], 1)
    assert report["kl_divergence"] < 1e-8 and min(report["compared"].values()) > 50
    assert "Passed: the texts are identical" in redraft_command("verify", engine_folder, *BRIEF).out


def test_a_fault_in_speculation_is_found_by_every_check(engine_folder):
    with mock.patch.object(LinearCache, "keep"):
        status, report = verified(engine_folder)
        shown = redraft_command("verify", engine_folder).out
    faults = [d for d in report["differences"] if d["is_fault"]]
    assert status == 1 and {d["check"] for d in faults} == set(report["compared"])
    first = faults[0]
    words = (first["position"], first["token"], first["expected"], f"{first['gap']:.3g}", "FAULT")
    assert any(all(str(word) in line for word in words) for line in shown.splitlines())


def test_a_fault_stands_out_from_bf16_rounding(checkpoint, drafter, tmp_path):
    engine = engines.build(checkpoint, tmp_path / "engine", "torch", drafter, dtype="bf16")
    assert verified(engine, *BRIEF)[0] == 0
    with mock.patch.object(LinearCache, "keep"):
        assert verified(engine, *BRIEF)[0] == 1


def test_a_reference_that_will_not_load_is_no_fault(engine_folder):
    with mock.patch("transformers.AutoModelForCausalLM.from_pretrained", side_effect=MemoryError):
        assert redraft_command("verify", engine_folder, "--max-tokens", 2).status == 2


def test_a_fault_in_the_model_is_found(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    engine = engines.build(folder, tmp_path / "engine", "torch")
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 10.0
    (folder / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(config).encode())
    status, report = verified(engine, *BRIEF)
    assert status == 1 and {d["check"] for d in report["differences"]} == {
        verify.AGAINST_TRANSFORMERS
    }


@pytest.mark.parametrize(
    ("weight", "culprit"),
    [
        ("layers.0.mlp.down.weight", "layer 0"),
        ("layers.1.attention.qkv.weight", "layer 1"),
        ("norm.weight", "the head"),
        ("embedding.weight", "the embeddings"),
    ],
)
def test_a_fault_planted_in_one_layer_is_found_there(
    checkpoint, drafter, backend, tmp_path, weight, culprit
):
    def faulty(self, *sizes, sound=Checkpoint.decoder_weights):
        return ((name, w * 1.02 if name == weight else w) for name, w in sound(self, *sizes))

    with mock.patch.object(Checkpoint, "decoder_weights", faulty):
        folder = engines.build(checkpoint, tmp_path / "engine", backend, drafter, chunk=16)
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("This takes two chunks.\nHi")
    with engines.running_on(backend):
        status, report = verified(folder, "--layers", "--prompts", prompts)
        shown = redraft_command("verify", folder, "--layers", "--prompts", prompts)
    assert (status, report["first_fault"]) == (1, culprit)
    assert [part["name"] for part in report["layers"] if not part["agrees"]] == [culprit]
    assert f"the first to differ is {culprit}" in shown.out and "[E]" not in shown.out + shown.err


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bf16"}, {"quantize": "int4"}, {"kv_cache": "paged"}], ids=str
)
def test_sound_layers_pass(checkpoint, tmp_path, options):
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", **options)
    status, report = verified(folder, "--layers")
    assert (status, report["first_fault"], len(report["layers"])) == (0, None, 4)


def test_rounding_is_shown_and_passes(tmp_path):
    model = tiny.random_model()
    with torch.no_grad():  # pairs of tokens that bf16 cannot tell apart
        model.lm_head.weight[1::2] = model.lm_head.weight[::2] * 1.0005
    engines.engine_for(model, tmp_path, "torch", dtype="bf16", tokenizer=False)
    status, report = verified(tmp_path / "engine")
    assert status == 0 and len(report["differences"]) > 10


@pytest.mark.parametrize("precision", [pytest.param("int4", marks=pytest.mark.slow), "fp8"])
def test_tensorrt_s_own_quantized_forms_pass(tmp_path, precision):
    model = tiny.random_model(tie_word_embeddings=True, attention_bias=True, intermediate_size=128)
    engines.engine_for(model, tmp_path, engines.DOUBLE, quantize=precision)
    with engines.running_on(engines.DOUBLE):
        assert verified(tmp_path / "engine")[0] == verified(tmp_path / "engine", "--layers")[0] == 0


def test_a_fault_stands_out_from_fp8_rounding(tmp_path):
    def faulty(self, *sizes, sound=Checkpoint.decoder_weights):
        wrong = "layers.1.mlp.down.weight"
        return ((name, w * -8 if name == wrong else w) for name, w in sound(self, *sizes))

    model = tiny.random_model(tie_word_embeddings=True, attention_bias=True, intermediate_size=128)
    with mock.patch.object(Checkpoint, "decoder_weights", faulty):
        engines.engine_for(model, tmp_path, engines.DOUBLE, quantize="fp8")
    with engines.running_on(engines.DOUBLE):
        assert verified(tmp_path / "engine", *BRIEF)[0] == 1
        assert verified(tmp_path / "engine", "--layers")[1]["first_fault"] == "layer 1"


def test_quantization_is_measured_and_is_no_fault(checkpoint, drafter, tmp_path):
    divergences = []
    for precision in ("int8", "int4"):
        folder = engines.build(checkpoint, tmp_path / "e", "torch", drafter, quantize=precision)
        status, report = verified(folder, *BRIEF)
        assert (status, report["differences"]) == (0, [])
        divergences.append(report["kl_divergence"])
    assert 1e-6 < divergences[0] < divergences[1] / 4 and report["top1_agreement"] < 1


@pytest.mark.parametrize(("seed", "status"), [(0, 0), (1, 2)])
def test_a_checkpoint_that_has_moved(checkpoint, tmp_path, seed, status):
    engine = engines.build(
        shutil.copytree(checkpoint, tmp_path / "old"), tmp_path / "engine", "torch"
    )
    shutil.rmtree(tmp_path / "old")
    assert "give --model" in redraft_command("verify", engine).err
    moved = tiny.save(tiny.random_model(seed=seed), tmp_path / "new")
    assert redraft_command("verify", engine, "--model", moved, "--max-tokens", 4).status == status
