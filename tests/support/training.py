"""Training runs, whole and killed."""

from contextlib import closing
from unittest import mock

import pytest

from redraft import SamplingParams
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.tools.acceptance import measure_acceptance
from redraft.training import data, selfplay, train
from redraft.training.fitting import Fitting
from redraft.training.options import TrainingOptions
from tests.support import tiny


def run(checkpoint, out, **options):
    options = TrainingOptions(str(checkpoint), **{"tokens": 6000, "epochs": 1} | options)
    return train.train_drafter(options, out, Reporter(quiet=True))


def first_draft_acceptance(engine_folder):
    """The share of steps that accept a token from the engine's drafter, with n-gram drafts off."""
    params = SamplingParams(max_tokens=12, ignore_eos=True)
    prompts = [[tiny.TURN, *text, tiny.TURN] for text in tiny.random_prompts([20] * 8)]
    with closing(EngineCore.open(engine_folder)) as core:
        return measure_acceptance(core, prompts, params).by_depth[0]


def killed_after(owner, name, calls):
    original, left = getattr(owner, name), iter(range(calls))

    def call(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return original(*arguments)

    return mock.patch.object(owner, name, call)


def counted_steps():
    return mock.patch.object(Fitting, "step", autospec=True, side_effect=Fitting.step)


@mock.patch.object(train, "_SAVE_EVERY_SECONDS", -1)
@mock.patch.object(selfplay, "_PROMPT_TOKENS", 8)  # Long prompts would take most of the time.
def check_resuming(checkpoint, folder, **options):
    """Killed in its data and again in its fitting, a run repeats nothing and ends the same."""
    # The data depends on how the processor rounds, and so does the number of steps.
    with counted_steps() as whole:
        run(checkpoint, folder / "whole", **options)
    done = whole.call_count * 2 // 3
    assert done > 1
    for kill in (killed_after(data, "write_shard", 1), killed_after(Fitting, "step", done)):
        with kill, pytest.raises(KeyboardInterrupt):
            run(checkpoint, folder / "resumed", **options)
    with (
        mock.patch.object(data, "write_shard", side_effect=AssertionError),
        counted_steps() as rest,
    ):
        run(checkpoint, folder / "resumed", **options)
    assert rest.call_count == whole.call_count - done
    weights = [(folder / name / "model.safetensors").read_bytes() for name in ("whole", "resumed")]
    assert weights[0] == weights[1]
