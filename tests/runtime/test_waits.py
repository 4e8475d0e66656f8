"""The stand-in GPU defers its work, so a missing wait shows. And steps are timed by the device."""

import time

import pytest
import torch

from redraft import SamplingParams
from redraft.runtime.speculation.step_cost import StepCost
from redraft.runtime.worker.runner import Runner
from tests.support import engines, reference, tiny
from tests.support.stand_in_gpu import StandInGpu

PROMPT = tiny.random_prompts([9])[0]
PARAMS = SamplingParams(max_tokens=30, ignore_eos=True, tree_size=4)


@pytest.fixture
def engine(engine_on_double):
    return engines.open_engine(engine_on_double, engines.DOUBLE)


@pytest.fixture(scope="module")
def engine_on_double(checkpoint, drafter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan") / "engine"
    return engines.build(checkpoint, folder, engines.DOUBLE, drafter, chunk=16)


def test_a_pinned_buffer_is_read_and_written_only_when_its_turn_comes():
    gpu = StandInGpu()
    up, down, device = gpu.host_bytes(1), gpu.host_bytes(1), gpu.zeros([1], torch.uint8)
    with gpu.scope():
        up.fill_(1)
        device.copy_(up, non_blocking=True)
        device.add_(10)
        down.copy_(device, non_blocking=True)
        up.fill_(2)  # too early
        assert down.item() == 0
        gpu.synchronize()
        assert down.item() == 12


@pytest.mark.steps_fail
def test_a_missing_wait_is_caught(engine, model, monkeypatch):
    expected = reference.greedy(model, PROMPT, 30)
    assert engine.generate([PROMPT], PARAMS)[0].token_ids == expected
    monkeypatch.setattr(engines.runner_of(engine)._stopwatch, "wait", lambda: 1.0)
    assert engine.generate([PROMPT], PARAMS)[0].token_ids != expected


def test_collecting_a_step_does_not_wait_for_the_next_ones_noise(engine, monkeypatch):
    collect, pending = Runner.collect, []

    def noting(runner):
        noise = runner.settings.tables["noise"].numpy()
        before = noise.copy()
        result = collect(runner)
        after_collecting = noise.copy()
        runner.executor.device.synchronize()
        pending.append((before == after_collecting).all() and (noise != before).any())
        return result

    monkeypatch.setattr(Runner, "collect", noting)
    engine.generate([PROMPT], SamplingParams(max_tokens=10, ignore_eos=True, temperature=1, seed=0))
    assert len(pending) > 3 and all(pending[1:])


def test_the_policy_learns_neither_from_captures_nor_from_the_callers_pauses(engine, monkeypatch):
    record, learnt = StepCost.record, []
    monkeypatch.setattr(StepCost, "record", lambda *call: learnt.append(call[2]) or record(*call))
    engines.executor_of(engine).graphs.clear()
    replays = engines.executor_of(engine).device.replays
    now = time.perf_counter
    paused = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now() + paused[0])
    for _ in engine.stream(PROMPT, PARAMS):
        paused[0] += 1000
    assert max(learnt) < 1000
    assert 0 < len(learnt) == engines.executor_of(engine).device.replays - replays
