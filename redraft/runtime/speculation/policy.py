"""How much to speculate in each step, so as to write the most tokens a second.

Each step makes two choices, and neither changes the text. Whether to draft follows what drafting
has lately gained at this batch size. The size of the tree is the one with the most expected tokens
for its time: the path scores give the expectation, and `StepCost` the time.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, HostDrafter, Proposal
from redraft.runtime.speculation.host_tree import Node, host_tree, merge
from redraft.runtime.speculation.ngrams import NgramDrafter
from redraft.runtime.speculation.step_cost import Sparsity, StepCost
from redraft.runtime.worker.batch import (
    Batch,
    Chain,
    Output,
    Place,
    StepResult,
    TokenPath,
)
from redraft.runtime.worker.shapes import Padding, round_up

# `python -m benchmarks.policy` varies these three on simulated machines and drafters. Halving or
# doubling any of them moves the mean speed there by less than 1%.
MEMORY = 32  # the steps after which old evidence counts for 1/e of its weight
PROBE_SHARE = 0.005  # of the time, that may go to trying a drafter that does not pay
EXPLORE_EVERY = 32  # steps, a tree is halved: a node's cost is learnt from steps that differ
# Not tuned: an n-gram match of nine tokens scores this, and a draft model seldom does better.
_SURE_MATCH = math.log(0.75)


@dataclass
class _Record:
    """One request's next tree, and how its draft tokens have fared of late."""

    node_scores: Sequence[float]
    node_paths: Sequence[TokenPath]  # known only if the host makes its trees
    expected: list[float] = field(default_factory=list)  # accepted tokens, at 1, 2, ... nodes
    promised: float = 0.0  # what the scores of the verified nodes foretold
    accepted: float = 0.0

    @property
    def calibration(self) -> float:
        """What to multiply the scores' odds by. With no evidence they are taken at their word."""
        return (self.accepted + 1) / (self.promised + 1)


@dataclass
class _Payoff:
    """What drafting does for a batch of one size."""

    gain: float = 0.0  # tokens a step for each row, less what its time would yield
    pause: int = 0  # steps since the last draft

    @property
    def is_due(self) -> bool:
        """A drafter that loses a tenth of a step is tried again after 20 steps, for example."""
        return self.gain + self.pause * PROBE_SHARE >= 0


class _Step(NamedTuple):
    requests: Sequence[RequestState]
    batch: Batch
    proposal: Proposal


class Speculator:
    """Each decode step calls `decode_batch`, `learn` and `reflect`, in that order. The last is the
    slowest, and may wait until the next step has been launched."""

    _step: _Step

    def __init__(self, manifest: Manifest, padding: Padding, drafter: HostDrafter | None) -> None:
        self._max_nodes, self._draft_len = manifest.max_nodes, manifest.draft_len
        self._in_graph, self._drafter = "draft_rows" in manifest.signature.tensors, drafter
        self._chains, self._tree_sizes = manifest.chains, padding.tree_sizes
        self._ngrams = NgramDrafter(manifest.chains)
        self._cost = StepCost(padding, Sparsity.of(manifest))
        self._records: dict[int, _Record] = {}  # by slot
        self._payoffs: defaultdict[int, _Payoff] = defaultdict(_Payoff)  # by batch size
        self._reflection: Callable[[], None] | None = None
        self._choices = 0

    def drafts_after_prefill(self, request: RequestState, batch: int) -> bool:
        return self._in_graph and bool(self._rows_to_draft([request], batch))

    def start(self, request: RequestState, prefill: Output) -> None:
        self._records[request.seq_slot] = _Record(prefill.node_scores, prefill.node_paths)

    def decode_batch(self, requests: Sequence[RequestState]) -> Batch:
        records = [self._records[request.seq_slot] for request in requests]
        drafted = self._rows_to_draft(requests, len(requests))
        proposal, chains = self._propose(requests, drafted)
        merged: dict[int, list[Node]] = {}
        for row, (request, record) in enumerate(zip(requests, records, strict=True)):
            scores = record.node_scores[1:]
            if request.has_host_tree:
                merged[row] = self._merge(request, record, chains.pop(row, ()))
                record.expected = self._expected([node.score for node in merged[row][1:]])
            # A tree of a fixed size needs only to know that it has enough nodes.
            elif request.tree_size is None or len(scores) + 1 < request.tree_size:
                record.expected = self._expected([*scores, *_node_scores(chains.get(row, ()))])
            else:
                record.expected = [0.0] * request.tree_size
        draft_rows = drafted if self._in_graph else []
        is_free = None in [request.tree_size for request in requests]
        nodes = self._best_size(requests, records, len(draft_rows)) if is_free else 1
        pairs = zip(requests, records, strict=True)
        sizes = [min(request.tree_size or nodes, len(record.expected)) for request, record in pairs]
        batch = Batch(
            "decode",
            [Place(row, r.blocks, r.cached) for row, r in enumerate(requests)],
            [request.seq_slot for request in requests],
            sizes,
            draft_rows=draft_rows,
            chains={row: own for row, own in chains.items() if own and sizes[row] > 1},
            node_scores=[record.node_scores for record in records],
            trees={
                row: host_tree(requests[row].tokens[-1], own[: sizes[row]])
                for row, own in merged.items()
            },
        )
        self._step = _Step(requests, batch, proposal)
        return batch

    def learn(self, result: StepResult) -> None:
        requests, batch, proposal = self._step
        drafts, kept = [], math.exp(-1 / MEMORY)
        for row, (request, output) in enumerate(zip(requests, result.outputs, strict=True)):
            record = self._records[request.seq_slot]
            record.node_scores, record.node_paths = output.node_scores, output.node_paths
            if request.tree_size is None and output.finite:
                record.promised = kept * record.promised + record.expected[batch.sizes[row] - 1]
                record.accepted = kept * record.accepted + len(output.tokens) - 1
                if row in batch.draft_rows or row in proposal.chains:
                    scores = [*output.node_scores[1:], *_node_scores(proposal.chains.get(row, ()))]
                    drafts.append((record.calibration, scores))
        self._reflection = partial(self._reflect, self._step, drafts, result)

    def reflect(self) -> None:
        """Bring the costs, and what drafting is thought to gain, up to date with the last step."""
        reflection, self._reflection = self._reflection, None
        if reflection:
            reflection()

    def _reflect(
        self, step: _Step, drafts: list[tuple[float, list[float]]], result: StepResult
    ) -> None:
        requests, _, proposal = step
        if result.is_typical:
            self._cost.record(result.shape, result.seconds)
        if result.is_typical and proposal.calls and proposal.is_typical:
            self._cost.record_draft_call(requests, proposal.seconds / proposal.calls)
        payoff = self._payoffs[len(requests)]
        payoff.pause += 1
        if not drafts:
            return
        prices = self._cost.prices(requests, drafted=len(requests) * self._in_graph)
        offers = [(calibration, self._expected(scores)) for calibration, scores in drafts]

        def gain(nodes: int) -> float:
            seconds = proposal.calls * prices.draft_call + prices.of(nodes)
            lost = seconds / self._cost.prices(requests, drafted=0).plain - 1
            return _accepted(offers, nodes) / len(offers) - lost

        best = max(map(gain, self._sizes_between(1, max(len(offer) for _, offer in offers))))
        # After a long pause this draft is all the news that there is, so it counts for more.
        payoff.gain += (1 - math.exp(-payoff.pause / MEMORY)) * (best - payoff.gain)
        payoff.pause = 0

    def _merge(self, request: RequestState, record: _Record, chains: Iterable[Chain]) -> list[Node]:
        if request.tree_size == 1 or self._max_nodes == 1:
            return [Node((), 0.0, request.constraint)]
        drafts = _scored_paths(chains)
        for path, score in zip(record.node_paths[1:], record.node_scores[1:], strict=True):
            drafts[path] = max(score, drafts.get(path, score))
        return merge(drafts, request.constraint, self._draft_len)

    def _rows_to_draft(self, requests: Sequence[RequestState], batch: int) -> list[int]:
        """Every row pays for the widest tree, so those with no fixed size draft together."""
        free_size = self._max_nodes if self._payoffs[batch].is_due else 1
        return [row for row, r in enumerate(requests) if (r.tree_size or free_size) > 1]

    def _propose(
        self, requests: Sequence[RequestState], drafted: list[int]
    ) -> tuple[Proposal, dict[int, list[Chain]]]:
        """What the host's drafter proposed, and each row's best chains with the n-grams'."""
        whole = Budget(self._draft_len, None)
        budgets = {
            row: whole for row, r in enumerate(requests) if self._chains and r.tree_size != 1
        }
        chains = dict(self._ngrams.propose(requests, budgets).chains)
        budgets = {}
        for row in drafted if self._drafter else ():
            if budget := self._budget(requests, requests[row], chains[row]):
                budgets[row] = budget
        if not (self._drafter and budgets):
            return Proposal({}), chains
        proposal = self._drafter.propose(requests, budgets)
        for row, own in proposal.chains.items():
            if found := [*own, *chains[row]]:
                found[1:] = sorted(found[1:], key=partial(_branch_score, found[0]), reverse=True)
                chains[row] = found[: self._chains]
        return proposal, chains

    def _budget(
        self, requests: Sequence[RequestState], request: RequestState, matches: list[Chain]
    ) -> Budget | None:
        length = min(self._draft_len, (request.tree_size or self._max_nodes) - 1)
        if request.tree_size is not None:
            return Budget(length, None)
        if matches and matches[0].scores[0] >= _SURE_MATCH:
            return None
        # A draft token must bring more tokens than the time that it takes would have.
        prices = self._cost.prices(requests, drafted=0)
        pace = (1 + max(self._payoffs[len(requests)].gain, 0)) / prices.plain
        break_even = pace * (prices.draft_call + prices.next_node)
        return Budget(length, break_even / self._records[request.seq_slot].calibration)

    def _best_size(
        self, requests: Sequence[RequestState], records: list[_Record], drafted: int
    ) -> int:
        pairs = list(zip(requests, records, strict=True))
        least = max(min(request.tree_size or 1, len(record.expected)) for request, record in pairs)
        free = [(request, record) for request, record in pairs if request.tree_size is None]
        # Forced tokens make large trees pay, for which the unconstrained rows should not wait.
        heard = [x for request, x in free if not request.constraint] or [x for _, x in free]
        offers = [(x.calibration * len(free) / len(heard), x.expected) for x in heard]
        most = max([least, *(len(expected) for _, expected in offers)])
        if most == least:
            return least
        prices = self._cost.prices(requests, drafted)
        nodes = max(
            self._sizes_between(least, most),
            key=lambda nodes: (len(requests) + _accepted(offers, nodes)) / prices.of(nodes),
        )
        self._choices += 1
        if self._choices % EXPLORE_EVERY == 0:
            nodes = round_up(max(least, nodes // 2), self._tree_sizes)
        return nodes

    def _sizes_between(self, least: int, most: int) -> list[int]:
        """Of those that a step is padded to, since any other costs as much as the next."""
        most = round_up(most, self._tree_sizes)
        return [nodes for nodes in self._tree_sizes if least <= nodes <= most]

    def _expected(self, scores: list[float]) -> list[float]:
        best = sorted(scores, reverse=True)[: self._max_nodes - 1]
        return list(accumulate(map(math.exp, best), initial=0.0))


def _accepted(offers: list[tuple[float, list[float]]], nodes: int) -> float:
    """The draft tokens that the rows can expect to keep from trees of this size."""
    return sum([trust * offer[min(nodes, len(offer)) - 1] for trust, offer in offers])


def _scored_paths(chains: Iterable[Chain]) -> dict[TokenPath, float]:
    """Of the tree that the chains make, in which equal prefixes are one node."""
    best: dict[TokenPath, float] = {}
    for tokens, scores in chains:
        for depth, score in enumerate(scores, start=1):
            if score > best.get(prefix := tuple(tokens[:depth]), -math.inf):
                best[prefix] = score
    return best


def _node_scores(chains: Iterable[Chain]) -> list[float]:
    return [*_scored_paths(chains).values()]


def _branch_score(main: Chain, chain: Chain) -> float:
    """The score of its first node that the main chain lacks."""
    cells = zip(chain.tokens, main.tokens, chain.scores, strict=True)
    return next((score for own, other, score in cells if own != other), chain.scores[-1])
