"""Working with a few chains of draft tokens, as a host drafter proposes them for one request."""

import math
from collections.abc import Iterable
from functools import partial

from redraft.runtime.speculation.host_drafter import Chain
from redraft.runtime.worker.batch import Chains, TokenPath


def chains_of(table: Chains, row: int) -> list[Chain]:
    """One row's chains, without the padding."""
    pairs = zip(table.tokens[row].tolist(), table.scores[row].tolist(), strict=True)
    return [Chain(tokens, scores) for tokens, scores in pairs if scores[0] > -math.inf]


def put_chains(table: Chains, row: int, chains: list[Chain]) -> None:
    """Replace a row's chains with the first of these, and as many of its best branches as fit."""
    table.scores[row] = -math.inf
    if not chains:
        return
    main = chains[0]
    branches = sorted(chains[1:], key=partial(_branch_score, main), reverse=True)
    for index, chain in enumerate([main, *branches][: table.scores.shape[1]]):
        table.tokens[row, index] = chain.tokens
        table.scores[row, index] = chain.scores


def path_scores(chains: Iterable[Chain]) -> dict[TokenPath, float]:
    """The score of each node of the tree that the chains make. Equal prefixes are one node."""
    best: dict[TokenPath, float] = {}
    for tokens, scores in chains:
        for depth, score in enumerate(scores, start=1):
            path = tuple(tokens[:depth])
            if score > best.get(path, -math.inf):
                best[path] = score
    return best


def _branch_score(main: Chain, branch: Chain) -> float:
    """The score of the branch's first node that the main chain lacks, or else of its last."""
    for token, main_token, score in zip(branch.tokens, main.tokens, branch.scores, strict=True):
        if token != main_token:
            return score
    return branch.scores[-1]
