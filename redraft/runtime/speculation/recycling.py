"""Token recycling: growing draft trees from what the model predicted in earlier steps.

A step computes the likeliest next tokens at every node, the rejected ones too. They are kept in a
table, by the last few tokens. A tree is grown from that table and the n-grams' chains, best first.
"""

import math
from collections.abc import Mapping, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Chain
from redraft.runtime.speculation.successors import CONTEXT, Context, SuccessorTable
from redraft.runtime.worker.batch import Batch, StepResult, TokenPath

# The table has seen much of what an n-gram repeats, so the n-gram's own chance counts for less.
# It was tuned with the table's weights.
_NGRAM_EXPONENT = 2
_LEAST_ODDS = 0.002  # no machine is so fast that a less likely node pays
_GOOD_ODDS = 0.25  # a node so likely is grown even past the number that was asked for
_HOST_SHARE = 0.1  # of a step's time, that may go to growing trees
_SECONDS_PER_NODE = 8e-6  # that the host takes to grow and upload it, on an AMD EPYC (Zen 4)
_FEWEST_NODES = 4  # a smaller tree does no better than the n-grams alone


class Root(NamedTuple):
    """Where a request's tree begins."""

    salt: int
    context: Context  # the text's last tokens
    nodes: int  # how many to grow


class Recycler:
    def __init__(self, manifest: Manifest) -> None:
        self._table = SuccessorTable(manifest.likely_tokens)
        self._draft_len = manifest.draft_len
        self._max_nodes = manifest.max_nodes
        self._affordable_nodes = math.inf  # that the host has time for, over the whole batch
        self._last_tree_size = float(manifest.max_nodes)  # on average

    def roots(self, requests: Mapping[int, RequestState]) -> dict[int, Root]:
        """By row, the requests to grow trees for. The others make do with their n-grams.

        A GPU waits while the host grows trees, so in a large batch it may have time for none.
        """
        affordable = self._affordable_nodes / max(len(requests), 1)
        nodes = int(min(affordable, 2 * self._last_tree_size + _FEWEST_NODES))
        roots = {}
        for row, request in requests.items():
            if request.tree_size or nodes >= _FEWEST_NODES:
                salt = hash(int.from_bytes(request.salt))
                context = tuple(request.tokens[-CONTEXT:])
                roots[row] = Root(salt, context, request.tree_size or nodes)
        return roots

    def grow(self, root: Root, chains: Sequence[Chain]) -> dict[TokenPath, float]:
        """The scores of the likeliest paths below the root, by the table and the chains."""
        scores: dict[TokenPath, float] = {}
        # Each entry has a path's negated odds, the path, and the chains through its parent.
        frontier: list[tuple[float, TokenPath, Sequence[Chain]]] = [(-1.0, (), chains)]
        while frontier and len(scores) < self._max_nodes:
            negated_odds, path, chains = heappop(frontier)
            odds = -negated_odds
            if len(scores) >= root.nodes and odds < _GOOD_ODDS:
                break
            scores[path] = math.log(odds)
            depth = len(path)
            if depth == self._draft_len:
                continue
            if path:
                chains = [chain for chain in chains if chain.tokens[depth - 1] == path[-1]]
            for token, chance in self._children(root, path, chains).items():
                if odds * chance > _LEAST_ODDS:
                    heappush(frontier, (-odds * chance, (*path, token), chains))
        del scores[()]
        return scores

    def learn(self, roots: Mapping[int, Root], batch: Batch, result: StepResult) -> None:
        """Take in what followed each node of the trees that grew from `roots`."""
        self._affordable_nodes = _HOST_SHARE * result.seconds / _SECONDS_PER_NODE
        likely = result.likely
        if not roots or likely is None:
            return
        contexts = []
        logit_rows: list[int] = []
        for row, (salt, context, _) in roots.items():
            tokens, parents, _ = batch.trees[row]
            of_nodes = [context]
            for token, parent in zip(tokens[1:], parents[1:], strict=True):
                of_nodes.append((*of_nodes[parent][1 - CONTEXT :], token))
            # Where two nodes share an entry the later wins, so the likeliest go last.
            contexts += [(salt, context) for context in reversed(of_nodes)]
            first = likely.first_rows[row]
            logit_rows += reversed(range(first, first + len(tokens)))
        self._last_tree_size = len(contexts) / len(roots)
        logits = likely.logits[logit_rows]
        if np.isfinite(logits).all():
            self._table.learn(contexts, likely.tokens[logit_rows], logits)

    def _children(self, root: Root, path: TokenPath, chains: Sequence[Chain]) -> dict[int, float]:
        """Each token's chance of following `path`, through which these chains run."""
        chances = self._table.successors(root.salt, (root.context + path)[-CONTEXT:])
        depth = len(path)
        for tokens, scores in reversed(chains):
            chance = math.exp(scores[depth] - (scores[depth - 1] if depth else 0))
            chance **= _NGRAM_EXPONENT
            chances = {token: (1 - chance) * other for token, other in chances.items()}
            chances[tokens[depth]] = chances.get(tokens[depth], 0) + chance
        return chances
