"""How much to speculate in each step, so as to write the most tokens a second.

Each step makes two choices, and neither changes the text. Whether to draft follows what drafting
has lately gained at this batch size. Then the likeliest draft nodes of all the requests are
verified, as many as give the most expected tokens for their time: the path scores give the
expectation, and `StepCost` the time.

A node's score is the log-probability that its whole path is accepted. A request is "adaptive" if it
leaves its `tree_size` to this policy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation import payoffs
from redraft.runtime.speculation.allocation import Allocator
from redraft.runtime.speculation.chains import chains_of, path_scores, put_chains
from redraft.runtime.speculation.host_drafter import Budget, HostDrafter, Proposal
from redraft.runtime.speculation.host_tree import HostNode, host_tree, merge
from redraft.runtime.speculation.lineup import Lineup
from redraft.runtime.speculation.ngrams import NgramDrafter
from redraft.runtime.speculation.payoffs import DraftingPayoff, LookupPayoff
from redraft.runtime.speculation.recycling import Recycler, Root
from redraft.runtime.speculation.step_cost import Load, StepCost
from redraft.runtime.worker.batch import Batch, Chains, Floats, Ints, StepResult, TokenPath
from redraft.runtime.worker.shapes import Padding

# These first steps explore too, since the prior may be far from this machine.
_FIRST_EXPLORATIONS = (2, 6, 14)

# The host's drafter is not run for a row whose best n-gram scores this. Not tuned: it is the score
# of a match of nine tokens, and a draft model seldom does better.
_SURE_MATCH = math.log(0.75)

_NO_PROPOSAL = Proposal({})


class _PlannedStep(NamedTuple):
    lineup: Lineup
    batch: Batch
    drafting: list[int]  # the generating rows for which a drafter runs
    proposal: Proposal  # from the host's drafter
    probabilities: Floats | None  # [rows, M - 1], of the draft nodes, the best first
    roots: dict[int, Root]  # of the rows whose trees come from recycled tokens


class Speculator:
    """Adds the drafts to each step, and learns from its result.

    Each step calls `add_drafts`, `learn` and `reflect`, in that order. The last is the slowest,
    and may wait until the next step has been launched.
    """

    _planned: _PlannedStep

    def __init__(self, manifest: Manifest, padding: Padding, drafter: HostDrafter | None) -> None:
        requests = manifest.max_batch_size
        self._max_nodes = manifest.max_nodes
        self._draft_len = manifest.draft_len
        self._max_chains = manifest.chains  # that the graph can merge into one row's tree

        self._has_graph_drafter = "draft_rows" in manifest.signature.tensors
        self._host_drafter = drafter
        self._ngrams = None
        if manifest.chains:
            longest = manifest.max_seq_len + manifest.draft_len
            self._ngrams = NgramDrafter(requests, longest, manifest.chains, manifest.draft_len)
        self._recycler = None
        if manifest.likely_tokens:
            self._recycler = Recycler(manifest)

        # By seq_slot: each request's next tree, whose paths are known if the host makes its trees.
        self._node_scores = np.zeros((requests, manifest.max_nodes), np.float32)
        self._node_paths: dict[int, Sequence[TokenPath]] = {}
        # By seq_slot: decaying sums of the draft tokens that were accepted, and that were expected.
        self._past = [(0.0, 0.0)] * requests
        self._calibration = np.ones(requests)  # their ratio, which corrects the scores

        self._is_cpu = padding.exact
        self._cost = StepCost(manifest, padding)
        self._allocator = Allocator(padding)
        self._payoffs: dict[int, DraftingPayoff] = defaultdict(DraftingPayoff)  # by batch size
        self._lookup_payoffs: dict[int, LookupPayoff] = defaultdict(LookupPayoff)
        self._lineup = Lineup([], [])
        self._finished: tuple[_PlannedStep, StepResult] | None = None  # which awaits `reflect`
        self._sizes_chosen = 0

    def add_drafts(self, batch: Batch, requests: Sequence[RequestState]) -> Batch:
        """Draft on the host, and grow the roots in `batch` into trees of the best sizes."""
        tree_sizes = batch.tree_sizes
        if requests != self._lineup.requests or tree_sizes != self._lineup.tree_sizes:
            self._lineup = Lineup(requests, tree_sizes)
        lineup = self._lineup
        starting = [row for row, feed in batch.feeds.items() if feed.next_token is None]
        should_draft = self._payoffs[sum(tree_sizes) + len(starting)].should_draft
        drafting = lineup.speculating if should_draft else lineup.fixed
        draft_rows = []
        if self._has_graph_drafter:
            draft_rows = drafting + [
                row for row in starting if _drafts(requests[row], should_draft)
            ]

        # The graph merges a row's chains into its tree, unless the host has to know that tree.
        host_rows = lineup.with_host_tree + [row for row in starting if requests[row].has_host_tree]
        host_nodes = {row: [HostNode((), 0.0, requests[row].constraint)] for row in host_rows}
        proposal = _NO_PROPOSAL
        probabilities = None
        roots = {}
        if self._should_speculate(lineup, drafting):
            chains = self._ngram_chains(lineup)
            proposal = self._run_host_drafter(lineup, drafting, chains)
            if self._recycler is not None:
                roots = self._recycler.roots({row: requests[row] for row in lineup.with_ngrams})
            for row in {*lineup.with_host_tree, *roots}.intersection(lineup.speculating):
                host_nodes[row] = self._merge_on_host(requests[row], chains, row, roots.get(row))
            scores = self._draft_scores(chains, proposal, host_nodes)
            probabilities = self._best_probabilities(scores)
            sizes = self._sizes(lineup, batch, probabilities, len(draft_rows))
            has_chains = (chains.scores[:, 0, 0] > -np.inf) & (sizes > 1)
            chain_rows = has_chains.nonzero()[0].tolist()
            batch = batch._replace(sizes=sizes.tolist(), chain_rows=chain_rows, chains=chains)
        elif lineup.speculating:  # The pause is counted, so that speculation is tried again.
            self._lookup_payoffs[lineup.load.rows].steps_without += 1
            self._payoffs[lineup.load.rows].steps_since_draft += 1

        trees = {
            row: host_tree(requests[row].tokens[-1], nodes[: batch.sizes[row]])
            for row, nodes in host_nodes.items()
        }
        batch = batch._replace(draft_rows=draft_rows, trees=trees)
        self._planned = _PlannedStep(lineup, batch, drafting, proposal, probabilities, roots)
        return batch

    def learn(self, result: StepResult) -> None:
        """Take each row's next tree."""
        batch = self._planned.batch
        self._node_scores[self._planned.lineup.seq_slots] = result.node_scores
        for row in batch.trees:
            self._node_paths[batch.seq_slots[row]] = result.outputs[row].node_paths
        for row in batch.feeds:  # a request starts with no evidence
            self._past[batch.seq_slots[row]] = (0.0, 0.0)
            self._calibration[batch.seq_slots[row]] = 1
        self._finished = (self._planned, result)

    def reflect(self) -> None:
        """Update the calibrations, the costs and the gain of drafting from the last step."""
        if self._finished is None:
            return
        step, result = self._finished
        self._finished = None
        lineup = step.lineup
        if not any(lineup.tree_sizes):
            return
        if self._ngrams is not None:
            self._ngrams.index_new_tokens()
        if self._recycler is not None:
            self._recycler.learn(step.roots, step.batch, result)
        if result.is_typical and not step.batch.feeds:
            self._cost.record(result.shape, result.seconds)
            if step.proposal.calls and step.proposal.is_typical:
                self._cost.record_draft_call(
                    lineup.load, step.proposal.seconds / step.proposal.calls
                )
        if step.probabilities is None:
            return

        judged = [row for row in lineup.adaptive if result.outputs[row].finite]
        self._calibrate(step, result, judged)
        payoff = self._payoffs[lineup.load.rows]
        payoff.steps_since_draft += 1
        is_adaptive_draft = len(step.batch.draft_rows) > len(lineup.fixed)
        payoff.drafts_in_a_row = payoff.drafts_in_a_row + 1 if is_adaptive_draft else 0
        if not payoff.needs_update:
            return
        drafted = set(step.drafting if self._has_graph_drafter else step.proposal.chains)
        drafted_rows = [row for row in judged if row in drafted]
        if drafted_rows:
            payoff.record(self._drafting_gain(step, result, drafted_rows))

    def _should_speculate(self, lineup: Lineup, drafting: list[int]) -> bool:
        """Whether to grow any tree. In a compute-bound batch, even a lookup may not pay."""
        if not lineup.speculating or self._max_nodes == 1:
            return False
        has_drafter = self._has_graph_drafter or self._host_drafter is not None
        must_draft = lineup.fixed or lineup.with_host_tree or (has_drafter and drafting)
        if must_draft or lineup.load.rows == 1 or not self._is_cpu:
            return True
        return self._lookup_payoffs[lineup.load.rows].should_look_up

    def _ngram_chains(self, lineup: Lineup) -> Chains:
        """The n-gram chains of each row that may speculate."""
        shape = (len(lineup.requests), self._max_chains, self._draft_len)
        chains = Chains(
            tokens=np.zeros(shape, np.int64),
            scores=np.full(shape, -np.inf, np.float32),
            node_scores=self._node_scores[lineup.seq_slots],
        )
        rows = lineup.with_ngrams
        if rows and self._ngrams is not None:
            index = slice(None) if len(rows) == len(lineup.requests) else rows
            requests = [lineup.requests[row] for row in rows]
            tokens, scores = self._ngrams.propose(requests, lineup.seq_slots[index])
            chains.tokens[index, : tokens.shape[1]] = tokens
            chains.scores[index, : tokens.shape[1]] = scores
        return chains

    def _run_host_drafter(self, lineup: Lineup, rows: list[int], chains: Chains) -> Proposal:
        """Let it draft for these rows, and add what it proposes to their `chains`."""
        if self._host_drafter is None:
            return _NO_PROPOSAL
        budgets = {}
        for row in rows:
            request = lineup.requests[row]
            length = min(self._draft_len, (request.tree_size or self._max_nodes) - 1)
            if request.tree_size is not None:
                budgets[row] = Budget(length, threshold=None)
            elif chains.scores[row, 0, 0] < _SURE_MATCH:
                threshold = self._break_even(lineup.load) / self._calibration[request.seq_slot]
                budgets[row] = Budget(length, float(threshold))
        if not budgets:
            return _NO_PROPOSAL
        proposal = self._host_drafter.propose(lineup.requests, budgets)
        for row, proposed in proposal.chains.items():
            put_chains(chains, row, [*proposed, *chains_of(chains, row)])
        return proposal

    def _break_even(self, load: Load) -> float:
        """How likely a host's draft token must be, to repay its call and its node in the tree."""
        prices = self._cost.prices(load, drafted=0)
        next_nodes = (prices[2 * load.rows] - prices[load.rows]) / prices[load.rows]
        tokens_per_step = 1 + max(self._payoffs[load.rows].gain, 0)
        return float(tokens_per_step * (self._cost.draft_call_share + next_nodes))

    def _draft_scores(
        self, chains: Chains, proposal: Proposal, host_nodes: dict[int, list[HostNode]]
    ) -> Floats:
        """The scores of each row's draft nodes, in any order, and -inf.

        The rows in `host_nodes` give up their chains, which the host has merged already.
        """
        rows = len(chains.tokens)
        scores = np.concatenate(
            [chains.node_scores[:, 1:], chains.scores.reshape(rows, -1)], axis=1
        )
        for row in proposal.chains:  # whose chains share prefixes, as n-grams' do not
            chain_scores = path_scores(chains_of(chains, row)).values()
            _fill(scores[row, self._max_nodes - 1 :], chain_scores)
        for row, nodes in host_nodes.items():
            _fill(scores[row], [node.score for node in nodes[1 : self._max_nodes]])
            put_chains(chains, row, [])
        return scores

    def _merge_on_host(
        self, request: RequestState, chains: Chains, row: int, root: Root | None
    ) -> list[HostNode]:
        """One tree of all the row's drafts, within the constraint, best nodes first."""
        if self._recycler is not None and root is not None:
            scores = self._recycler.grow(root, chains_of(chains, row))
        else:
            scores = path_scores(chains_of(chains, row))
            paths = self._node_paths[request.seq_slot]
            for path, score in zip(paths[1:], chains.node_scores[row, 1:].tolist(), strict=False):
                scores[path] = max(score, scores.get(path, score))
        return merge(scores, request.constraint, self._draft_len)

    def _best_probabilities(self, scores: Floats) -> Floats:
        """Those of as many of each row's nodes as a tree can hold, the best first. 0 is no node."""
        scores.sort()
        return np.exp(scores[:, : -self._max_nodes : -1], dtype=float)

    def _sizes(self, lineup: Lineup, batch: Batch, probabilities: Floats, drafted: int) -> Ints:
        """Each row's tokens: its chunk, its fixed tree, or its root and the nodes that pay."""
        sizes = np.array(batch.sizes)
        if lineup.fixed:
            available = 1 + np.count_nonzero(probabilities[lineup.fixed], axis=1)
            sizes[lineup.fixed] = np.minimum(lineup.fixed_sizes, available)
        if not lineup.adaptive:
            return sizes

        weights = self._calibration[lineup.seq_slots] * lineup.worth
        allocations = self._allocator.allocations(probabilities * weights[:, None], sizes)
        by_tokens = self._cost.prices(lineup.load, drafted)
        prices = by_tokens[allocations.tokens]
        if batch.feeds:  # a prompt's chunk is paid for anyway, and makes no node worth more
            prices = prices - (prices[0] - by_tokens[lineup.load.rows])
        speeds = (lineup.load.rows + allocations.gains) / prices
        best = int(speeds.argmax())
        self._lookup_payoffs[lineup.load.rows].record(speeds[best] / speeds[0])
        if len(prices) > 1:
            self._sizes_chosen += 1
            is_due = self._sizes_chosen % payoffs.EXPLORE_EVERY == 0
            if is_due or self._sizes_chosen in _FIRST_EXPLORATIONS:
                best = int(allocations.tokens.searchsorted(allocations.tokens[best] // 2))
        return sizes + allocations.counts(best)

    def _calibrate(self, step: _PlannedStep, result: StepResult, rows: list[int]) -> None:
        """Compare what each of `rows` accepted with what its scores led it to expect."""
        assert step.probabilities is not None
        decay = math.exp(-1 / payoffs.MEMORY)
        probabilities = step.probabilities.tolist()
        for row in rows:
            seq_slot = step.batch.seq_slots[row]
            accepted, expected = self._past[seq_slot]
            accepted = decay * accepted + len(result.outputs[row].tokens) - 1
            expected = decay * expected + sum(probabilities[row][: step.batch.sizes[row] - 1])
            self._past[seq_slot] = (accepted, expected)
            self._calibration[seq_slot] = (accepted + 1) / (expected + 1)

    def _drafting_gain(self, step: _PlannedStep, result: StepResult, rows: list[int]) -> float:
        """The tokens that each of `rows` can expect from the step's drafts, at their best sizes,
        less those that plain decoding would have written in the extra time."""
        lineup = step.lineup
        load = lineup.load
        chain_nodes = self._max_chains * self._draft_len
        scores = np.full((len(lineup.requests), self._max_nodes - 1 + chain_nodes), -np.inf)
        scores[rows, : self._max_nodes - 1] = result.node_scores[rows, 1:]
        for row, chains in step.proposal.chains.items():
            best = sorted(path_scores(chains).values(), reverse=True)[:chain_nodes]
            _fill(scores[row, self._max_nodes - 1 :], best if row in rows else [])
        weights = self._calibration[lineup.seq_slots] * lineup.worth
        odds = self._best_probabilities(scores) * weights[:, None]
        allocations = self._allocator.allocations(odds, np.array(lineup.tree_sizes))

        graph_draft_rows = len(step.drafting) if self._has_graph_drafter else 0
        plain_step = self._cost.prices(load, drafted=0)[allocations.tokens[0]]
        prices = self._cost.prices(load, graph_draft_rows)[allocations.tokens]
        lost = prices / plain_step - 1 + step.proposal.calls * self._cost.draft_call_share
        return float((allocations.gains / len(rows) - lost).max())


def _drafts(request: RequestState, should_draft: bool) -> bool:
    """Whether the graph should draft for a request whose prompt ends in this step."""
    if request.tree_size is not None:
        return request.tree_size > 1
    return should_draft and request.output_processor.max_tokens - request.generated > 2


def _fill(scores: Floats, values: Iterable[float]) -> None:
    """Overwrite `scores` with these values, and then with -inf."""
    values = list(values)
    scores[: len(values)] = values
    scores[len(values) :] = -np.inf
