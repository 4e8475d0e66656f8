"""A plan's first load finds what works on the GPU, with the double told to fail in each way."""

import shutil
import sys
import warnings
from unittest import mock

import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.format.manifest import SELF_CHECK
from redraft.runtime.worker import self_check
from tests.support import engines, reference, tiny
from tests.support import tensorrt_double as double
from tests.support.controls import CONTROLS, PROMPT, settings
from tests.support.stand_in_gpu import StandInGpu

NO_EMPTY, NO_GRAPHS = "every optional stage runs", "without CUDA graphs"


@pytest.fixture(scope="module")
def built(checkpoint, drafter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan") / "e"
    return engines.build(checkpoint, folder, engines.DOUBLE, drafter, chunk=16)


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built, tmp_path / "e")


def load(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return engines.open_engine(folder, engines.DOUBLE), [str(w.message) for w in caught]


def check_text(engine, model):
    prompts = [*tiny.random_prompts([40]), PROMPT, PROMPT]
    controls = [{}, CONTROLS["everything"], CONTROLS["temperature"]]
    params = [settings(**c, max_tokens=16, tree_size=engines.MAX_NODES) for c in controls]
    results = engine.generate(prompts, params)
    for result, prompt, own in zip(results, prompts, params, strict=True):
        assert result.token_ids == reference.generate(model, prompt, own)
    assert sum(result.stats.accepted_tokens for result in results) > 5


@pytest.mark.parametrize(
    ("faults", "said"),
    [
        (set(), []),
        ({"refuse empty tensors"}, [NO_EMPTY]),
        ({"misread empty tensors"}, [NO_EMPTY]),
        ({"refuse captures"}, [NO_GRAPHS]),
        ({"replay nothing"}, [NO_GRAPHS]),
        ({"refuse empty tensors", "refuse captures"}, [NO_EMPTY, NO_GRAPHS]),
    ],
    ids=lambda each: str(sorted(each)),  # a set's order differs between the workers
)
def test_what_fails_is_turned_off_and_remembered(folder, model, monkeypatch, faults, said):
    monkeypatch.setattr("tests.support.stand_in_gpu.faults", faults)
    _, first = load(folder)
    with mock.patch.object(self_check, "_run_trial") as trial:
        engine, again = load(folder)
    assert again == first and not trial.called
    assert all(part in text and SELF_CHECK in text for part, text in zip(said, first, strict=True))
    check_text(engine, model)
    assert bool(engines.executor_of(engine).device.replays) == (NO_GRAPHS not in said)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "cache", "empty"), [("self", "paged", "layers"), ("model", "linear", "tensors")]
)
def test_the_other_drafters_need_no_empty_tensor(
    model, tmp_path, monkeypatch, drafter, cache, empty
):
    monkeypatch.setattr("tests.support.stand_in_gpu.faults", {f"refuse empty {empty}"})
    with pytest.warns(UserWarning, match=NO_EMPTY):
        engine = engines.engine_for(
            model, tmp_path, engines.DOUBLE, drafter, kv_cache=cache, chunk=16
        )
    check_text(engine, model)


def test_another_gpu_or_a_damaged_record_is_checked_anew(folder, monkeypatch):
    monkeypatch.setattr("tests.support.stand_in_gpu.faults", {"refuse captures"})
    assert load(folder)[1]
    monkeypatch.setattr("tests.support.stand_in_gpu.faults", set())
    monkeypatch.setattr(StandInGpu, "name", "another GPU")
    assert not load(folder)[1]
    monkeypatch.setattr("tests.support.stand_in_gpu.faults", {"refuse captures"})
    for damage in (b"", b"[1]", b"\xff{"):
        (folder / SELF_CHECK).write_bytes(damage)
        assert load(folder)[1]


@pytest.mark.parametrize(("ending", "is_off"), [(SystemExit, True), (KeyboardInterrupt, False)])
def test_a_trial_that_ends_the_process_is_not_repeated(folder, ending, is_off):
    with mock.patch.object(StandInGpu, "capture", side_effect=ending), pytest.raises(ending):
        load(folder)
    assert (NO_GRAPHS in str(load(folder)[1])) == is_off


def test_the_check_goes_on_after_a_trial_that_ended_the_process(folder, monkeypatch):
    def crash_if_empty(context, stream):
        return sys.exit() if context._empty_inputs() else iter(())

    crashing = mock.patch.object(double.IExecutionContext, "_problems", crash_if_empty)
    with crashing, pytest.raises(SystemExit):
        load(folder)
    monkeypatch.setattr("tests.support.stand_in_gpu.faults", {"replay nothing"})
    first, second = load(folder)[1]
    assert NO_EMPTY in first and NO_GRAPHS in second


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError])
def test_a_lack_of_memory_is_not_held_against_the_plan(folder, error):
    failing = mock.patch.object(StandInGpu, "capture", side_effect=error)
    with failing, pytest.raises(RedraftError, match="does not fit in memory"):
        load(folder)
    assert not load(folder)[1]


def test_a_fault_that_spoils_the_device_asks_for_another_load(folder, monkeypatch):
    def spoil(*_):
        monkeypatch.setattr(double.IExecutionContext, "_problems", lambda *_: iter(["Illegal."]))
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(StandInGpu, "capture", spoil)
    with pytest.raises(RedraftError, match="Illegal. Load it again"):
        load(folder)
    monkeypatch.undo()
    engine, said = load(folder)
    assert NO_GRAPHS in said[0] and engine.generate([[1]], SamplingParams(max_tokens=3))


def test_a_plan_that_cannot_run_at_all_is_refused_with_the_cause(folder, monkeypatch):
    monkeypatch.setattr(double.IExecutionContext, "_problems", lambda *_: iter(["No kernel."]))
    with pytest.raises(RedraftError, match="first steps on a stand-in GPU.*No kernel. Rebuild"):
        load(folder)
