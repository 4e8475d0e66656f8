"""The examples that the demo does not run."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from redraft.format.manifest import Manifest
from tests.support import engines, reference, tiny
from tests.support.stand_in_gpu import StandInGpu

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("has_drafter", [True, False])
@pytest.mark.parametrize(
    "backend", [engines.DOUBLE, pytest.param("tensorrt", marks=engines.needs_gpu)]
)
def test_a_plan_is_driven_without_our_runtime(
    backend, has_drafter, model, checkpoint, drafter, tmp_path, monkeypatch
):
    folder = engines.build(checkpoint, tmp_path / "e", backend, drafter if has_drafter else "none")
    generate = runpy.run_path(str(EXAMPLES / "drive_plan.py"))["generate"]
    (prompt,), gpu = tiny.random_prompts([9]), StandInGpu()
    if backend == engines.DOUBLE:

        def zeros(shape, dtype):
            count = torch.Size(shape).numel()
            return gpu.zeros([count + 1], dtype)[:count].view(shape)

        stream = SimpleNamespace(cuda_stream=gpu.stream_handle, synchronize=gpu.synchronize)
        monkeypatch.setitem(generate.__globals__, "zeros", zeros)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    with engines.running_on(backend), gpu.scope():
        text = generate(folder, prompt, 30)
    assert text == reference.greedy(model, prompt, 30)
    if backend == engines.DOUBLE:
        assert (gpu.synchronisations < 25) == has_drafter


def test_the_build_example_takes_a_back_end(tmp_path, monkeypatch):
    checkpoint = tiny.save(tiny.random_model(max_position_embeddings=1024), tmp_path / "model")
    tmp_path /= "engine"
    monkeypatch.setattr(
        sys, "argv", ["build.py", str(checkpoint), str(tmp_path), "--backend", "torch"]
    )
    runpy.run_path(str(EXAMPLES / "build.py"))
    assert Manifest.read(tmp_path).recipe.backend == "torch"
