"""The choice of tree size, on a simulated machine and drafter. Nothing here is timed."""

import math
import random

import pytest

from redraft.format.manifest import Manifest
from redraft.runtime.speculation.ngrams import NgramIndex
from redraft.runtime.speculation.step_cost import StepCost
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.shapes import Padding, Shape, Stages
from tests.support import engines
from tests.support.simulation import PROMISE, Simulation, host_drafters_speedup, learn, started


@pytest.fixture(scope="module")
def manifest(checkpoint, drafter, tmp_path_factory):
    out = tmp_path_factory.mktemp("policy") / "engine"
    return Manifest.read(engines.build(checkpoint, out, "torch", drafter))


@pytest.mark.parametrize("per_node", [0.005, 0.06, 0.25, 1.0])
def test_the_choice_comes_close_to_the_best_fixed_size(manifest, per_node):
    best = max(Simulation(manifest, per_node, size).speedup(1.0) for size in range(1, 9))
    assert Simulation(manifest, per_node).speedup(1.0) > 0.93 * best


@pytest.mark.parametrize(("per_node", "past_six"), [(0.01, 0.15), (0.01, 0), (0.1, 0)])
def test_prices_follow_a_cost_that_bends_and_do_not_drift(manifest, per_node, past_six):
    def seconds(nodes):
        return 1 + per_node * nodes + past_six * max(nodes - 6, 0)

    rng, cost = random.Random(0), StepCost(Padding(manifest, Cpu()))
    for _ in range(4000):
        nodes = rng.randint(1, 8)
        shape = Shape("decode", 0, 1, nodes, 16, Stages())
        cost.record(shape, seconds(nodes) * rng.uniform(0.9, 1.1))
    prices = cost.prices(started(manifest)[1], drafted=0)
    for nodes in range(2, 9):
        wanted = seconds(nodes) / seconds(1)
        assert prices.of(nodes) / prices.plain == pytest.approx(wanted, rel=0.04)


def test_it_backs_off_from_a_confident_wrong_drafter_and_comes_back(manifest):
    assert Simulation(manifest, 0.06, tree_size=4).speedup(0.0) < 0.8
    simulation = Simulation(manifest, 0.06)
    assert simulation.speedup(0.0) > 0.95
    simulation.speedup(1.0, steps=300)
    assert simulation.speedup(1.0) > 1.5


@pytest.mark.parametrize(("per_node", "drafts"), [(0.005, True), (0.3, False)])
def test_the_rows_of_a_batch_draft_together_or_not_at_all(manifest, per_node, drafts):
    rng, honesty, drafted = random.Random(0), (1, 1, 0), []
    speculator, requests = started(manifest, len(honesty))
    for _ in range(400):
        batch = speculator.decode_batch(requests)
        accepted = [
            sum(rng.random() < own * math.exp(s) for s in PROMISE[1:size])
            for own, size in zip(honesty, batch.sizes, strict=True)
        ]
        cost = 1 + per_node * len(requests) * max(batch.sizes) + 0.1 * len(batch.draft_rows)
        learn(speculator, batch, accepted, cost)
        drafted.append(len(batch.draft_rows))
    assert set(drafted) <= {0, len(requests)}
    assert drafted.count(len(requests) * drafts) > 350


def test_the_cost_of_a_host_drafters_calls_is_counted(checkpoint, tmp_path):
    own = Manifest.read(engines.build(checkpoint, tmp_path / "engine", "torch", "ngram"))
    assert host_drafters_speedup(own, call_cost=0.1, agreement=0.8) > 1.9  # at best 2.04
    assert host_drafters_speedup(own, call_cost=0.3, agreement=0.55) > 1.08  # at best 1.15
    assert host_drafters_speedup(own, call_cost=0.8, agreement=0.4) > 0.97  # always drafting: 0.76


def test_ngrams_continue_the_longest_match_then_the_latest():
    tokens = [1, 2, 3, 4, 5, 9, 3, 6, 7, 8, 3, 0, 1, 2]
    index = NgramIndex(tokens)
    assert [chain.tokens for chain in index.chains(3, 2)] == [[3, 4]]
    tokens.append(3)
    chains = index.chains(3, 2)
    assert [chain.tokens for chain in chains] == [[4, 5], [0, 1], [6, 7]]
    assert chains[0].scores[0] > chains[1].scores[0] > chains[1].scores[1]


def test_ngrams_repeat_a_short_period_and_offer_nothing_for_a_new_token():
    assert NgramIndex([7, 1, 2, 1]).chains(2, 5)[0].tokens == [2, 1, 2, 1, 2]
    assert NgramIndex([7, 1, 2]).chains(2, 5) == []
