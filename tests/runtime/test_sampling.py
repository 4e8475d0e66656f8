"""Seeds and controls give the text of a plain one-token-at-a-time loop."""

from dataclasses import replace

import pytest
import torch
from scipy import stats

from redraft.runtime.worker.sampling.noise import gumbel_noise
from tests.support import engines, reference, tiny
from tests.support.controls import CONTROLS, PROMPT, settings
from tests.support.engines import MAX_NODES


@pytest.fixture(scope="module")
def expected(model):
    return {name: reference.generate(model, PROMPT, settings(**c)) for name, c in CONTROLS.items()}


@pytest.mark.parametrize("name", CONTROLS)
def test_each_control_matches_the_reference_and_changes_the_text(engine, model, expected, name):
    params = [settings(**CONTROLS[name], tree_size=size) for size in (1, 3, MAX_NODES)]
    has_more_than_temperature = len(CONTROLS[name]) > 1
    temperature = CONTROLS[name].get("temperature", 0) if has_more_than_temperature else 0
    params.append(settings(temperature=temperature))
    *controlled, uncontrolled = engine.generate([PROMPT] * len(params), params)
    assert [done.token_ids for done in controlled] == [expected[name]] * 3
    assert uncontrolled.token_ids != expected[name]


def test_all_kinds_of_request_share_a_batch(engine, expected):
    params = [settings(**control, tree_size=MAX_NODES) for control in CONTROLS.values()]
    others = [settings(), settings(temperature=1.0, seed=None), settings(temperature=1.0, seed=5)]
    mixed = [p for i, own in enumerate(params) for p in (own, others[i % 3])]
    results = engine.generate([PROMPT] * len(mixed), mixed)
    assert [result.token_ids for result in results[::2]] == list(expected.values())


@pytest.mark.parametrize(
    "penalty", [{"frequency_penalty": 2.0}, {"repetition_penalty": 3.0}, {"presence_penalty": 2.0}]
)
def test_a_token_drafted_in_this_very_step_is_penalised(tmp_path, penalty):
    model = tiny.reciting_model({11: 12, 12: 13, 13: 12})
    params = settings(max_tokens=8, tree_size=MAX_NODES, **penalty)
    with torch.no_grad():  # after 13, token 40 comes a close second to 12
        model.lm_head.weight[40] = model.lm_head.weight[12] * 0.97
    with engines.engine_for(model, tmp_path, sharpness=50) as engine:
        (done,) = engine.generate([[10]], params)
    assert done.token_ids == reference.generate(model, [10], params)
    assert done.token_ids[:4] == [11, 12, 13, 40]


def test_seeds_differ_and_so_do_unseeded_requests(engine):
    seeds = [0, 1, -1, 2**63, None, None]
    results = engine.generate(
        [PROMPT] * 6, [settings(temperature=1.0, seed=seed) for seed in seeds]
    )
    assert len({tuple(result.token_ids) for result in results}) == 6


@pytest.mark.parametrize(
    "near_greedy",
    [{"temperature": t} for t in (1e-300, 1e-9, 2e-5)]
    + [{"temperature": 5.0, **cut} for cut in ({"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1.0})],
)
def test_extreme_settings_behave_as_greedy(engine, model, near_greedy):
    (done,) = engine.generate([PROMPT], settings(**near_greedy))
    assert done.token_ids == reference.greedy(model, PROMPT, 30)


def test_shared_noise_lets_an_exact_drafter_guess_every_draw(backend, tmp_path):
    with engines.engine_for(tiny.reciting_model(), tmp_path, backend) as engine:
        params = settings(temperature=4.0, max_tokens=60, tree_size=MAX_NODES)
        (done,) = engine.generate([[10]], params)
    assert done.token_ids != list(range(11, 71))
    # Without the noise the drafter would guess t + 1, which this heat picks one time in ten.
    assert done.stats.acceptance_by_depth[0] > 0.9


@pytest.mark.parametrize("alternatives", [0, 3, 20])
def test_logprobs_are_the_models_raw_ones(engine, model, alternatives):
    params = settings(**CONTROLS["everything"], logprobs=alternatives, tree_size=MAX_NODES)
    silent, done = engine.generate([PROMPT] * 2, [replace(params, logprobs=None), params])
    raw = reference.raw_logits(model, PROMPT + done.token_ids[:-1])[len(PROMPT) - 1 :].log_softmax(
        -1
    )
    assert silent.logprobs is None and done.stats.accepted_tokens
    for entry, token, row in zip(done.logprobs, done.token_ids, raw, strict=True):
        top = row.topk(alternatives)
        assert (entry.token_id, list(entry.top)) == (token, top.indices.tolist())
        wanted = [float(row[token]), *top.values.tolist()]
        assert [entry.logprob, *entry.top.values()] == pytest.approx(wanted, abs=1e-4)


def test_the_noise_is_gumbel_and_independent():
    draws = [(0, 0), (0, 1), (1, 0), (1, 1), (2**32, 0)]
    noise = gumbel_noise(draws, 50_000, torch.device("cpu"))
    assert all(stats.kstest(row, "gumbel_r").pvalue > 1e-3 for row in noise)
    neighbours = torch.cat([noise, noise.roll(1, dims=1)])
    assert (neighbours.corrcoef() - torch.eye(10)).abs().max() < 0.02
    assert torch.equal(gumbel_noise(draws[3:4], 100, torch.device("cpu"))[0], noise[3, :100])
