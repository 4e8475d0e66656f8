"""The speculation policy on a simulated machine and drafter. Nothing here is timed."""

import math
import random

import numpy as np

from redraft import SamplingParams
from redraft.runtime.request import Request
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Chain, Proposal
from redraft.runtime.speculation.policy import Speculator
from redraft.runtime.worker.batch import Batch, Feed, Output, Place, StepResult
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.shapes import Padding, Shape, Stages

PROMISE = [0.0, *(math.log(p) for p in (0.6, 0.35, 0.2, 0.1, 0.05, 0.03, 0.02))]


def started(manifest, count=1, tree_size=None, drafter=None):
    """A policy, and requests whose prompts it has seen read."""
    speculator = Speculator(manifest, Padding(manifest, Cpu()), drafter)
    params = SamplingParams(tree_size=tree_size)
    requests = [RequestState(Request([1], params), manifest, None) for _ in range(count)]
    for slot, request in enumerate(requests):
        request.seq_slot = slot
    prompts = next_batch(speculator, requests, feeds=dict.fromkeys(range(count), Feed([1])))
    learn(speculator, prompts, [0] * count, seconds=0)
    return speculator, requests


def next_batch(speculator, requests, feeds=None):
    rows = range(len(requests))
    roots = Batch([Place(row, (), 0) for row in rows], rows, [1] * len(rows), feeds or {})
    return speculator.add_drafts(roots, requests)


def shape_of(sizes, draft_rows=0):
    tokens = sum(sizes)
    widest = max(sizes)
    stages = Stages(draft_rows=draft_rows)
    return Shape("step", 0, len(sizes), tokens, widest, widest, tokens, 16, stages)


def learn(speculator, batch, accepted, seconds):
    outputs = [Output(1 + count, True, [0] * (1 + count)) for count in accepted]
    scores = np.full((len(outputs), len(PROMISE)), -np.inf)
    scores[:, 0] = 0
    scores[list(batch.draft_rows)] = PROMISE
    shape = shape_of(batch.sizes, len(batch.draft_rows))
    speculator.learn(StepResult(outputs, scores, shape, seconds))
    speculator.reflect()


class Simulation:
    """A step costs 1, and more for each node and for drafting. `honesty` scales the acceptance."""

    def __init__(self, manifest, per_node, tree_size=None, seed=0):
        self._speculator, self._requests = started(manifest, tree_size=tree_size)
        self._per_node, self._rng = per_node, random.Random(seed)

    def speedup(self, honesty, steps=600):
        tokens = seconds = 0
        for _ in range(steps):
            batch = next_batch(self._speculator, self._requests)
            (nodes,), drafted = batch.sizes, len(batch.draft_rows)
            accepted = sum(self._rng.random() < honesty * math.exp(s) for s in PROMISE[1:nodes])
            cost = 1 + self._per_node * (nodes - 1) + 0.12 * drafted
            learn(self._speculator, batch, [accepted], 0.03 * cost * self._rng.uniform(0.85, 1.15))
            tokens, seconds = tokens + 1 + accepted, seconds + cost
        return tokens / seconds


class CostlyDrafter:
    """Each draft token takes a call, and is right with the odds `agreement`."""

    def __init__(self, call_cost, agreement):
        self._call_cost, self._agreement, self.seconds = call_cost, agreement, 0.0

    def propose(self, requests, budgets):
        (length, threshold), odds = budgets[0], self._agreement
        calls = 1 + sum(odds**n >= threshold for n in range(2, length + 1))
        scores = [n * math.log(odds) if n <= calls else -math.inf for n in (1, 2, 3)]
        self.seconds += calls * self._call_cost
        return Proposal({0: [Chain([2, 3, 4], scores)]}, calls, calls * self._call_cost)


def host_drafters_speedup(manifest, call_cost, agreement, steps=500, seed=0):
    drafter, rng = CostlyDrafter(call_cost, agreement), random.Random(seed)
    speculator, requests = started(manifest, drafter=drafter)
    tokens = seconds = 0
    for _ in range(steps):
        batch, luck = next_batch(speculator, requests), rng.random()
        accepted = sum(luck < agreement**n for n in range(1, batch.sizes[0]))
        learn(speculator, batch, [accepted], cost := 1 + 0.05 * (batch.sizes[0] - 1))
        tokens, seconds = tokens + 1 + accepted, seconds + cost
    return tokens / (seconds + drafter.seconds)
