"""The choice of tree size, on a simulated machine and drafter. Nothing here is timed."""

import math
import random

import pytest

from redraft.format.manifest import Manifest
from redraft.runtime.speculation.step_cost import Load, StepCost
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.shapes import Padding
from tests.support import engines
from tests.support.simulation import (
    PROMISE,
    Simulation,
    host_drafters_speedup,
    learn,
    next_batch,
    shape_of,
    started,
)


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

    rng, cost = random.Random(0), StepCost(manifest, Padding(manifest, Cpu()))
    for _ in range(4000):
        nodes = rng.randint(1, 8)
        cost.record(shape_of([nodes]), seconds(nodes) * rng.uniform(0.9, 1.1))
    prices = cost.prices(Load(rows=1, sampled=0, truncated=0), drafted=0)
    for nodes in range(2, 9):
        wanted = seconds(nodes) / seconds(1)
        assert prices[nodes] / prices[1] == pytest.approx(wanted, rel=0.04)


def test_it_backs_off_from_a_confident_wrong_drafter_and_comes_back(manifest):
    assert Simulation(manifest, 0.06, tree_size=4).speedup(0.0) < 0.8
    simulation = Simulation(manifest, 0.06)
    assert simulation.speedup(0.0) > 0.95
    simulation.speedup(1.0, steps=300)
    assert simulation.speedup(1.0) > 1.5


def run_a_batch(manifest, per_node, honesty, per_draft=0.1):
    """Return each step's batch, and the speed-up over plain decoding."""
    rng = random.Random(0)
    speculator, requests = started(manifest, len(honesty))
    batches = []
    tokens = 0
    seconds = 0
    for _ in range(400):
        batch = next_batch(speculator, requests)
        accepted = [
            sum(rng.random() < own * math.exp(s) for s in PROMISE[1:size])
            for own, size in zip(honesty, batch.sizes, strict=True)
        ]
        cost = 1 + per_node * sum(batch.sizes) + per_draft * len(batch.draft_rows)
        learn(speculator, batch, accepted, cost)
        batches.append(batch)
        tokens += len(requests) + sum(accepted)
        seconds += cost
    return batches, tokens / seconds * (1 / len(requests) + per_node)


@pytest.mark.parametrize(
    ("per_node", "per_draft", "drafts"), [(0.005, 0.1, True), (0.6, 0.2, False)]
)
def test_the_rows_of_a_batch_draft_together_or_not_at_all(manifest, per_node, per_draft, drafts):
    batches, _ = run_a_batch(manifest, per_node, (1, 1, 0), per_draft)
    drafted = [len(batch.draft_rows) for batch in batches]
    assert set(drafted) <= {0, 3}
    assert drafted[100:].count(3 if drafts else 0) > 270  # once it has learnt the costs


def test_drafting_that_loses_a_little_is_found_out(manifest):
    """Always to draft would give 0.93 at best."""
    _, speedup = run_a_batch(manifest, per_node=0.3, honesty=(1, 1, 0))
    assert speedup > 0.95


def test_nodes_go_to_the_requests_that_keep_them(manifest):
    batches, _ = run_a_batch(manifest, per_node=0.05, honesty=(1.5, 0, 0.6))
    sure, wrong, unsure = (sum(batch.sizes[row] - 1 for batch in batches) for row in range(3))
    assert sure > 1.5 * unsure > 3 * wrong


def test_the_cost_of_a_host_drafters_calls_is_counted(checkpoint, tmp_path):
    own = Manifest.read(engines.build(checkpoint, tmp_path / "engine", "torch", "ngram"))
    assert host_drafters_speedup(own, call_cost=0.1, agreement=0.8) > 1.9  # at best 2.04
    assert host_drafters_speedup(own, call_cost=0.3, agreement=0.55) > 1.08  # at best 1.15
    assert host_drafters_speedup(own, call_cost=0.8, agreement=0.4) > 0.97  # always drafting: 0.76
