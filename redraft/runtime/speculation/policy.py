"""How much to speculate in each step, so as to write the most tokens a second.

Each step makes two choices, and neither changes the text. Whether to draft follows what drafting
has lately gained at this batch size. The size of the tree is the one with the most expected tokens
for its time: the path scores give the expectation, and `StepCost` the time.

A node's score is the log-probability that its whole path is accepted. A request is "adaptive" if it
leaves its `tree_size` to this policy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, HostDrafter, Proposal
from redraft.runtime.speculation.host_tree import HostNode, host_tree, merge
from redraft.runtime.speculation.ngrams import NgramDrafter
from redraft.runtime.speculation.step_cost import Sparsity, StepCost
from redraft.runtime.worker.batch import Batch, Chain, Output, Place, StepResult, TokenPath
from redraft.runtime.worker.shapes import Padding, round_up

# `python -m benchmarks.policy` varies these three on simulated machines and drafters. Halving or
# doubling any of them moves the mean speed there by less than 1%.
MEMORY = 32  # the steps after which old evidence counts for 1/e of its weight
PROBE_SHARE = 0.005  # the share of the time that may go to retrying a drafter that does not pay
EXPLORE_EVERY = 32  # one tree in this many is halved, since only varied sizes show a node's cost

# The host's drafter is not run for a row whose best n-gram scores this. Not tuned: it is the score
# of a match of nine tokens, and a draft model seldom does better.
_SURE_MATCH = math.log(0.75)

_NO_PROPOSAL = Proposal({})

# A row's weight, and the draft tokens that it expects to keep from trees of 1, 2, ... nodes.
_Forecast = tuple[float, list[float]]


@dataclass
class _DraftState:
    """One request's next tree, and how its draft tokens have fared of late."""

    node_scores: Sequence[float]  # the root's first
    node_paths: Sequence[TokenPath]  # known only if the host makes the request's trees
    # The draft tokens that the scores expect to be accepted from trees of 1, 2, ... nodes. Its
    # length is therefore the size of the largest tree that the request can fill.
    expected: list[float] = field(default_factory=list)
    # Decaying sums over past steps, of the draft tokens that were expected and that were accepted.
    past_expected: float = 0.0
    past_accepted: float = 0.0

    @property
    def calibration(self) -> float:
        """The factor that corrects `expected`. With no evidence it is 1."""
        return (self.past_accepted + 1) / (self.past_expected + 1)


@dataclass
class _DraftingPayoff:
    """What drafting has lately gained, at one batch size."""

    gain: float = 0.0  # in tokens for each row and step, net of the time that drafting takes
    steps_since_draft: int = 0

    @property
    def should_draft(self) -> bool:
        """A drafter that loses a tenth of a step is tried again after 20 steps, for example."""
        return self.gain + self.steps_since_draft * PROBE_SHARE >= 0


class _PlannedStep(NamedTuple):
    requests: Sequence[RequestState]
    batch: Batch
    proposal: Proposal  # from the host's drafter


class _FinishedStep(NamedTuple):
    plan: _PlannedStep
    result: StepResult
    # For each adaptive row that drafted: its calibration, and the scores of its draft nodes.
    drafts: list[tuple[float, list[float]]]


class Speculator:
    """Plans each decode step, and learns from its result.

    Each step calls `decode_batch`, `learn` and `reflect`, in that order. The last is the slowest,
    and may wait until the next step has been launched.
    """

    _planned: _PlannedStep

    def __init__(self, manifest: Manifest, padding: Padding, drafter: HostDrafter | None) -> None:
        self._max_nodes = manifest.max_nodes
        self._draft_len = manifest.draft_len
        self._max_chains = manifest.chains  # that the graph can merge into one row's tree
        self._padded_sizes = padding.tree_sizes

        self._has_graph_drafter = "draft_rows" in manifest.signature.tensors
        self._host_drafter = drafter
        self._ngrams = NgramDrafter(manifest.chains)
        self._ngram_budget = Budget(manifest.draft_len, threshold=None)

        self._cost = StepCost(padding, Sparsity.of(manifest))
        self._states: dict[int, _DraftState] = {}  # by seq_slot
        self._payoffs: dict[int, _DraftingPayoff] = defaultdict(_DraftingPayoff)  # by batch size
        self._finished: _FinishedStep | None = None  # which awaits `reflect`
        self._sizes_chosen = 0

    def drafts_after_prefill(self, request: RequestState, batch: int) -> bool:
        """Whether the graph should draft in a prompt's last chunk. `batch` counts this request."""
        return self._has_graph_drafter and bool(self._rows_to_draft([request], batch))

    def start(self, request: RequestState, prefill: Output) -> None:
        """Take the first tree of a request whose prefill has just ended."""
        self._states[request.seq_slot] = _DraftState(prefill.node_scores, prefill.node_paths)

    def decode_batch(self, requests: Sequence[RequestState]) -> Batch:
        """Draft on the host, choose the size of each row's tree, and describe the step."""
        states = [self._states[request.seq_slot] for request in requests]
        rows_to_draft = self._rows_to_draft(requests, len(requests))
        graph_draft_rows = rows_to_draft if self._has_graph_drafter else []

        chains = self._ngram_chains(requests)
        proposal = self._run_host_drafter(requests, rows_to_draft, chains)
        for row, proposed in proposal.chains.items():
            chains[row] = _best_chains([*proposed, *chains[row]], self._max_chains)

        # The graph merges a row's chains into its tree, unless the host has to know that tree.
        host_nodes: dict[int, list[HostNode]] = {}
        for row, request in enumerate(requests):
            state = states[row]
            if request.has_host_tree:
                nodes = self._merge_on_host(request, state, chains.pop(row, ()))
                host_nodes[row] = nodes
                state.expected = self._expected_by_size([node.score for node in nodes[1:]])
            elif request.tree_size is None or len(state.node_scores) < request.tree_size:
                scores = _draft_scores(state.node_scores, chains.get(row, ()))
                state.expected = self._expected_by_size(scores)
            else:  # The size is fixed and there are enough nodes, so only the length matters.
                state.expected = [0.0] * request.tree_size

        sizes = self._tree_sizes(requests, states, len(graph_draft_rows))
        batch = Batch(
            kind="decode",
            places=[
                Place(row, request.blocks, request.cached) for row, request in enumerate(requests)
            ],
            seq_slots=[request.seq_slot for request in requests],
            sizes=sizes,
            draft_rows=graph_draft_rows,
            chains={row: chains[row] for row in chains if chains[row] and sizes[row] > 1},
            node_scores=[state.node_scores for state in states],
            trees={
                row: host_tree(requests[row].tokens[-1], nodes[: sizes[row]])
                for row, nodes in host_nodes.items()
            },
        )
        self._planned = _PlannedStep(requests, batch, proposal)
        return batch

    def learn(self, result: StepResult) -> None:
        """Take each row's next tree, and compare what it accepted with what was expected."""
        requests, batch, proposal = self._planned
        decay = math.exp(-1 / MEMORY)
        drafts = []
        for row, (request, output) in enumerate(zip(requests, result.outputs, strict=True)):
            state = self._states[request.seq_slot]
            state.node_scores = output.node_scores
            state.node_paths = output.node_paths
            if request.tree_size is not None or not output.finite:
                continue
            state.past_expected = decay * state.past_expected + state.expected[batch.sizes[row] - 1]
            state.past_accepted = decay * state.past_accepted + len(output.tokens) - 1
            if row in batch.draft_rows or row in proposal.chains:
                scores = _draft_scores(output.node_scores, proposal.chains.get(row, ()))
                drafts.append((state.calibration, scores))
        self._finished = _FinishedStep(self._planned, result, drafts)

    def reflect(self) -> None:
        """Bring the costs, and what drafting is thought to gain, up to date with the last step."""
        step = self._finished
        if step is None:
            return
        self._finished = None

        requests, _, proposal = step.plan
        if step.result.is_typical:
            self._cost.record(step.result.shape, step.result.seconds)
            if proposal.calls and proposal.is_typical:
                self._cost.record_draft_call(requests, proposal.seconds / proposal.calls)

        payoff = self._payoffs[len(requests)]
        payoff.steps_since_draft += 1
        if step.drafts:
            # After a long pause this draft is the only recent evidence, so it counts for more.
            weight = 1 - math.exp(-payoff.steps_since_draft / MEMORY)
            payoff.gain += weight * (self._drafting_gain(step) - payoff.gain)
            payoff.steps_since_draft = 0

    def _drafting_gain(self, step: _FinishedStep) -> float:
        """The tokens that a row can expect from the step's drafts, at their best tree size, less
        those that plain decoding would have written in the extra time."""
        requests, _, proposal = step.plan
        graph_draft_rows = len(requests) if self._has_graph_drafter else 0
        prices = self._cost.prices(requests, drafted=graph_draft_rows)
        plain_step = self._cost.prices(requests, drafted=0).plain
        host_drafting = proposal.calls * prices.draft_call
        forecasts = [
            (calibration, self._expected_by_size(scores)) for calibration, scores in step.drafts
        ]

        def gain(nodes: int) -> float:
            lost = (host_drafting + prices.of(nodes)) / plain_step - 1
            return _expected_accepted(forecasts, nodes) / len(forecasts) - lost

        largest = max(len(expected) for _, expected in forecasts)
        return max(map(gain, self._sizes_between(1, largest)))

    def _rows_to_draft(self, requests: Sequence[RequestState], batch: int) -> list[int]:
        """Every row pays for the widest tree, so the adaptive rows draft together or not at all."""
        adaptive_size = self._max_nodes if self._payoffs[batch].should_draft else 1
        return [
            row for row, request in enumerate(requests) if (request.tree_size or adaptive_size) > 1
        ]

    def _ngram_chains(self, requests: Sequence[RequestState]) -> dict[int, list[Chain]]:
        """The n-gram chains of each row that may speculate. They are cheap, so they never pause."""
        budgets = {
            row: self._ngram_budget
            for row, request in enumerate(requests)
            if self._max_chains > 0 and request.tree_size != 1
        }
        return dict(self._ngrams.propose(requests, budgets).chains)

    def _run_host_drafter(
        self,
        requests: Sequence[RequestState],
        rows: list[int],
        ngram_chains: dict[int, list[Chain]],
    ) -> Proposal:
        if self._host_drafter is None:
            return _NO_PROPOSAL
        budgets = {}
        for row in rows:
            budget = self._budget(requests, requests[row], ngram_chains[row])
            if budget is not None:
                budgets[row] = budget
        return self._host_drafter.propose(requests, budgets) if budgets else _NO_PROPOSAL

    def _budget(
        self, requests: Sequence[RequestState], request: RequestState, ngram_chains: list[Chain]
    ) -> Budget | None:
        """How far the host's drafter may go for `request`. None if an n-gram will do as well."""
        length = min(self._draft_len, (request.tree_size or self._max_nodes) - 1)
        if request.tree_size is not None:
            return Budget(length, threshold=None)
        if ngram_chains and ngram_chains[0].scores[0] >= _SURE_MATCH:
            return None
        # A draft token must be likely enough to repay its call and its node in the tree.
        prices = self._cost.prices(requests, drafted=0)
        tokens_per_time = (1 + max(self._payoffs[len(requests)].gain, 0)) / prices.plain
        break_even = tokens_per_time * (prices.draft_call + prices.next_node)
        return Budget(length, threshold=break_even / self._states[request.seq_slot].calibration)

    def _merge_on_host(
        self, request: RequestState, state: _DraftState, chains: Iterable[Chain]
    ) -> list[HostNode]:
        """One tree of the graph's draft and the chains, within the constraint, best nodes first."""
        if request.tree_size == 1 or self._max_nodes == 1:
            return [HostNode((), 0.0, request.constraint)]
        path_scores = _path_scores(chains)
        for path, score in zip(state.node_paths[1:], state.node_scores[1:], strict=True):
            path_scores[path] = max(score, path_scores.get(path, score))
        return merge(path_scores, request.constraint, self._draft_len)

    def _tree_sizes(
        self, requests: Sequence[RequestState], states: list[_DraftState], graph_draft_rows: int
    ) -> list[int]:
        """Each row's fixed size, or else the one that is best for the batch, if it can fill it."""
        adaptive = []
        unconstrained = []  # of the adaptive rows
        widest_fixed = 1
        for request, state in zip(requests, states, strict=True):
            if request.tree_size is None:
                adaptive.append(state)
                if request.constraint is None:
                    unconstrained.append(state)
            else:
                widest_fixed = max(widest_fixed, min(request.tree_size, len(state.expected)))

        adaptive_size = 1
        if adaptive:
            # Forced tokens make large trees pay, but the unconstrained rows should not wait for
            # those. So they decide, and stand for all the adaptive rows.
            deciding = unconstrained or adaptive
            forecasts = [
                (state.calibration * len(adaptive) / len(deciding), state.expected)
                for state in deciding
            ]
            adaptive_size = self._best_size(requests, forecasts, widest_fixed, graph_draft_rows)
        return [
            min(request.tree_size or adaptive_size, len(state.expected))
            for request, state in zip(requests, states, strict=True)
        ]

    def _best_size(
        self,
        requests: Sequence[RequestState],
        forecasts: list[_Forecast],
        smallest: int,
        graph_draft_rows: int,
    ) -> int:
        """The tree size, from `smallest` up, that gives the batch the most tokens for its time."""
        largest = max([len(expected) for _, expected in forecasts])
        if largest <= smallest:
            return smallest
        prices = self._cost.prices(requests, drafted=graph_draft_rows)

        def tokens_per_time(nodes: int) -> float:
            return (len(requests) + _expected_accepted(forecasts, nodes)) / prices.of(nodes)

        best = max(self._sizes_between(smallest, largest), key=tokens_per_time)
        self._sizes_chosen += 1
        if self._sizes_chosen % EXPLORE_EVERY == 0:
            return round_up(max(smallest, best // 2), self._padded_sizes)
        return best

    def _sizes_between(self, smallest: int, largest: int) -> list[int]:
        """Only the sizes that a step is padded to, since any other costs as much as the next."""
        largest = round_up(largest, self._padded_sizes)
        return [nodes for nodes in self._padded_sizes if smallest <= nodes <= largest]

    def _expected_by_size(self, draft_scores: list[float]) -> list[float]:
        """The accepted draft tokens to expect from the root alone, and with each next best node."""
        best = sorted(draft_scores, reverse=True)[: self._max_nodes - 1]
        return list(accumulate(map(math.exp, best), initial=0.0))


def _expected_accepted(forecasts: list[_Forecast], nodes: int) -> float:
    """The draft tokens that all the rows together can expect to keep from trees of this size."""
    return sum([weight * expected[min(nodes, len(expected)) - 1] for weight, expected in forecasts])


def _draft_scores(node_scores: Sequence[float], chains: Iterable[Chain]) -> list[float]:
    """The scores of a tree's nodes, less its root, and those of the nodes that the chains make."""
    return [*node_scores[1:], *_path_scores(chains).values()]


def _path_scores(chains: Iterable[Chain]) -> dict[TokenPath, float]:
    """The score of each node of the tree that the chains make. Equal prefixes are one node."""
    best: dict[TokenPath, float] = {}
    for tokens, scores in chains:
        for depth, score in enumerate(scores, start=1):
            path = tuple(tokens[:depth])
            if score > best.get(path, -math.inf):
                best[path] = score
    return best


def _best_chains(chains: list[Chain], count: int) -> list[Chain]:
    """At most `count` of them: the first, which is the main chain, and its likeliest branches."""
    if not chains:
        return []
    main = chains[0]
    branches = sorted(chains[1:], key=partial(_branch_score, main), reverse=True)
    return [main, *branches][:count]


def _branch_score(main: Chain, branch: Chain) -> float:
    """The score of the branch's first node that the main chain lacks, or else of its last."""
    for token, main_token, score in zip(branch.tokens, main.tokens, branch.scores, strict=True):
        if token != main_token:
            return score
    return branch.scores[-1]
