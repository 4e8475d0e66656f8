"""Padding steps to few shapes: that it changes no result, and that the graphs are then replayed."""

import math

import pytest
import torch

from redraft import SamplingParams
from redraft.errors import GenerationError
from redraft.progress import Reporter
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors import graphs
from redraft.runtime.worker.executors.tensorrt import RTX_RUNS_TO_CAPTURE
from redraft.runtime.worker.warm_up import common_shapes
from tests.support import engines, reference, tiny, traffic
from tests.support.controls import CONTROLS, PROMPT, settings


@pytest.mark.parametrize(
    ("batch", "least", "runs_to_settle", "seed"),
    [
        pytest.param(8, 0.97, 1, 0, marks=pytest.mark.slow),
        (8, 0.97, RTX_RUNS_TO_CAPTURE, 1),
        pytest.param(32, 0.93, 1, 0, marks=pytest.mark.slow),
        pytest.param(32, 0.93, RTX_RUNS_TO_CAPTURE, 1, marks=pytest.mark.slow),
    ],
)
def test_mixed_traffic_replays_its_steps(tmp_path, batch, least, runs_to_settle, seed):
    manifest = traffic.gpu_sized_manifest(tmp_path, batch)
    figures = traffic.simulate(manifest, runs_to_settle, seed=seed)
    assert least <= figures["replayed"] < 1 and figures["batch_sizes_seen"] > 0.8 * batch
    assert figures["mean_nodes"] > 3  # or padding has misled the choice of tree size


def warmed_up(model, folder, monkeypatch, drafter, cache):
    """It never captures again, so most steps borrow a larger shape."""
    engine = engines.engine_for(model, folder, engines.DOUBLE, drafter, kv_cache=cache, chunk=16)
    engines.core_of(engine).warm_up(Reporter(quiet=True))
    monkeypatch.setattr(graphs, "_CAPTURE_COST", math.inf)
    return engine


@pytest.mark.parametrize(
    ("drafter", "cache"),
    [
        ("bigram", "linear"),
        pytest.param("model", "linear", marks=pytest.mark.slow),
        pytest.param("self", "paged", marks=pytest.mark.slow),
    ],
)
def test_borrowed_shapes_change_no_token(model, tmp_path, monkeypatch, drafter, cache):
    engine = warmed_up(model, tmp_path, monkeypatch, drafter, cache)
    executor = engines.executor_of(engine)
    # The long prompts are read in a row that the decode steps between their chunks pad with.
    prompts = [PROMPT] * len(CONTROLS) + tiny.random_prompts([2, 50, 3, 45, 40])
    controls = [*CONTROLS.values(), *[{}] * 5]
    controls = [{"max_tokens": 9 + i % 5, **control} for i, control in enumerate(controls)]
    params = [settings(**c, tree_size=[None, 8, 3][i % 3]) for i, c in enumerate(controls)]
    captured = len(executor.graphs)
    expected = [reference.generate(model, *each) for each in zip(prompts, params, strict=True)]
    for first in (0, len(prompts) - 6):
        results = engine.generate(prompts[first:], params[first:])
        assert [result.token_ids for result in results] == expected[first:]
    assert len(executor.graphs) == captured


@pytest.mark.parametrize(
    ("drafter", "cache"),
    [("bigram", "linear"), ("bigram", "paged"), ("model", "linear"), ("self", "paged")],
)
def test_the_torch_step_takes_padding_too(model, tmp_path, monkeypatch, drafter, cache):
    """It refuses a negative index, which ONNX Runtime counts from the end."""
    monkeypatch.setattr(Cpu, "asynchronous", True)
    monkeypatch.setattr(Cpu, "least_context", 32)
    engine = engines.engine_for(
        model, tmp_path, "torch", drafter, kv_cache=cache, max_batch_size=8, chunk=16
    )
    runner = engines.runner_of(engine)
    with runner.executor.device.scope():
        for shape in common_shapes(runner.padding, "step"):
            runner.run_idle(shape)
    params = [settings(**c, max_tokens=12, tree_size=8) for c in [*CONTROLS.values()][-5:]]
    results = engine.generate([PROMPT] * 5, params)
    assert [r.token_ids for r in results] == [reference.generate(model, PROMPT, p) for p in params]


def test_a_greedy_row_breaks_ties_alike_beside_sampled_ones(tmp_path, monkeypatch):
    model = tiny.random_model()
    with torch.no_grad():
        model.lm_head.weight[1::2] = model.lm_head.weight[::2]
    engine = warmed_up(model, tmp_path, monkeypatch, "bigram", "linear")
    sampled = SamplingParams(max_tokens=20, temperature=1, logit_bias={5: 100})
    greedy = SamplingParams(max_tokens=20, ignore_eos=True)
    engine.generate([[1]] * 8, sampled)  # which leaves noise and a bias in every seq_slot
    beside, _ = engine.generate([[1], [1]], [greedy, sampled])
    assert beside.token_ids == reference.greedy(model, [1], 20)
    assert not any(token % 2 for token in beside.token_ids)


def test_an_overflow_early_in_a_prompt_fails_that_request_alone(tmp_path):
    """A pool that is read in place holds zeros for it, so the later chunks look fine."""
    model = tiny.reciting_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[7] = math.nan
    engine = engines.engine_for(model, tmp_path, engines.DOUBLE, kv_cache="paged", chunk=16)
    with pytest.raises(GenerationError, match="not finite") as caught:
        engine.generate([[7] + [1] * 20, "a"], SamplingParams(max_tokens=3, tree_size=1))
    assert [result and result.text for result in caught.value.results] == [None, "bcd"]


def test_a_lone_top_p_request_soon_runs_no_other_stage(model, tmp_path, monkeypatch):
    engine = warmed_up(model, tmp_path, monkeypatch, "bigram", "linear")
    executor, stages = engines.executor_of(engine), []
    launch = executor.launch
    monkeypatch.setattr(
        executor, "launch", lambda p, t: stages.append(t.shape.stages) or launch(p, t)
    )
    params = SamplingParams(max_tokens=60, ignore_eos=True, temperature=1, top_p=0.9, tree_size=1)
    engine.generate([[1]], params)
    assert sum(bool(each.control_rows) for each in stages) <= 16 < len(stages) / 3


def test_a_padded_row_that_overflows_spoils_no_later_request(tmp_path, monkeypatch):
    model = tiny.reciting_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[0] = math.nan  # the token that an unused row holds
    engine = warmed_up(model, tmp_path, monkeypatch, "bigram", "linear")
    results = engine.generate([*"ABCDEFG"], SamplingParams(max_tokens=9))
    assert [result.text[-1] for result in results] == [*"JKLMNOP"]
