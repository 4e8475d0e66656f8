import copy
import math
from types import SimpleNamespace

import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.builder.drafting.skips import expected_speed, parse_skips
from redraft.format.manifest import Manifest
from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.speculation.host_drafter import Budget
from redraft.runtime.speculation.stepwise import DraftInput, StepwiseDrafter
from redraft.runtime.worker.batch import Output, StepResult
from tests.support import engines, tiny
from tests.support.slow_backends import backend_params


@pytest.fixture(scope="module")
def padded_model(model):
    """The first layer's attention and the second one's MLP add nothing."""
    padded = copy.deepcopy(model)
    with torch.no_grad():
        padded.model.layers[0].self_attn.o_proj.weight.zero_()
        padded.model.layers[1].mlp.down_proj.weight.zero_()
    return padded


@pytest.mark.parametrize(
    ("backend", "cache"),
    backend_params("linear", quick=["onnxruntime", "torch"])
    + backend_params("paged", quick=["torch", engines.DOUBLE]),
)
def test_skipping_what_adds_nothing_is_always_right(padded_model, backend, tmp_path, cache):
    params = SamplingParams(max_tokens=41, ignore_eos=True, tree_size=4, temperature=1, seed=0)
    options = {"kv_cache": cache, "chunk": 16}
    with engines.engine_for(padded_model, tmp_path, backend, "self", **options) as engine:
        results = engine.generate(tiny.random_prompts([3, 18]), params)
    assert [result.stats.steps for result in results] == [10, 10]


@pytest.mark.parametrize("backend", backend_params(quick=["onnxruntime", "torch"]))
def test_the_sublayers_are_really_skipped(model, backend, tmp_path):
    params = SamplingParams(max_tokens=61, ignore_eos=True, tree_size=4)
    with engines.engine_for(model, tmp_path, backend, "self", chunk=16) as engine:
        assert 1.2 < engine.generate([[7]], params)[0].stats.tokens_per_step < 3.5


def test_calibration_finds_them_and_no_weight_is_stored_twice(padded_model, tmp_path):
    checkpoint = tiny.save(padded_model, tmp_path / "model")
    own, plain = (
        Manifest.read(engines.build(checkpoint, tmp_path / drafter, "torch", drafter))
        for drafter in ("self", "none")
    )
    assert own.recipe.skip == "attention.0,mlp.1"
    assert "--skip attention.0,mlp.1" in own.recipe.command(tmp_path)
    assert own.files == plain.files


def test_calibration_is_refused_where_the_model_would_not_fit(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("redraft.backends.host_memory", lambda: 300_000)
    with pytest.raises(RedraftError, match="needs 0.4 MB.*--skip"):
        engines.build(checkpoint, tmp_path / "engine", "torch", "self")


def test_skips_are_read_in_the_order_of_the_model():
    assert parse_skips("mlp.2-3, 0,attention.3,0", 4) == (
        *("attention.0", "mlp.0", "mlp.2", "attention.3", "mlp.3"),
    )


def test_the_expected_speed_takes_the_best_length():
    assert expected_speed(agreement=1, cost=0.5, draft_len=3) == 4 / 2.5
    assert expected_speed(agreement=0.5, cost=0.5, draft_len=3) == 1


class Confident:
    """A worker whose every pick is the token 1, at odds of 0.9."""

    def submit(self, batch):
        pass

    def collect(self):
        pick = TokenLogprobs(1, math.log(0.9), {1: math.log(0.9), 2: -3.0})
        return StepResult([Output(1, True, [1], logprobs=[pick])], None, None, 0)


def test_drafting_stops_at_the_threshold_which_follows_the_acceptance():
    drafter = StepwiseDrafter(Confident(), draft_len=8, draft_model=False)
    request = SimpleNamespace(tokens=[0], seq_slot=0, blocks=[])

    def calls(threshold, then_written):
        made = drafter.draft([DraftInput(request, 0, [0])], {0: Budget(8, threshold)}).calls
        request.tokens += then_written
        return made

    assert calls(0.5, []) == 4  # 0.9 ** 4 * 0.7 is the first below a half
    assert [calls(0.5, [5]) for _ in range(20)][-1] == 1
    assert calls(None, []) == 8
    assert [calls(0.5, [1] * 8) for _ in range(200)][-1] == 8
