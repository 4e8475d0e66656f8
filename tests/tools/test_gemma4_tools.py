"""The tools that run a model's layers themselves, on Gemma 4's."""

import pytest
import torch

from redraft.builder.drafting.skips import _SkipTrial
from redraft.checkpoints.checkpoint import open_model
from tests.support import engines, families, reference, tiny
from tests.support.cli import redraft_command


@torch.no_grad()
def test_the_calibration_of_skips_runs_the_whole_model(tmp_path):
    model = families.random_model("gemma4_text")
    trial = _SkipTrial(open_model(str(tiny.save(model, tmp_path))))
    expected = reference.raw_logits(model, trial._tokens.tolist()).argmax(-1)
    assert torch.equal(trial.run().picks, expected)
    # Layer 4 reads layer 2's cache, in which a draft then has no key of its own.
    assert (trial.run(["attention.2"]).picks == expected).float().mean() > 0.3


@pytest.mark.slow
def test_self_speculation_quantization_and_verify_work(tmp_path):
    checkpoint = tiny.save(families.random_model("gemma4_text"), tmp_path / "model")
    options = {"quantize": "int4", "max_seq_len": 256}
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", "self", **options)
    for flags in (["--max-tokens", 6], ["--layers"]):
        ran = redraft_command("verify", folder, *flags)
        assert ran.status == 0, ran
