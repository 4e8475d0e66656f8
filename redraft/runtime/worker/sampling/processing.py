"""Logits processors. They are Python, so the host picks again, going down the verified tree."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.runtime.params import LogitsProcessor
from redraft.runtime.worker.batch import HostTree

# From a node, its processed logits and the tokens on the way to it, the request's next token.
Pick = Callable[[int, Tensor, list[int]], int]


class Walk(NamedTuple):
    path: list[int]  # the accepted nodes
    tokens: list[int]
    error: Exception | None = None


def walk_down(
    tree: HostTree,
    logits: Tensor,  # [N, V]
    answer: Sequence[int],
    processors: Sequence[LogitsProcessor],
    pick: Pick,
) -> Walk:
    children = {pair: node for node, pair in enumerate(zip(tree.parents, tree.tokens, strict=True))}
    path, tokens = list[int](), list[int]()
    node: int | None = 0
    while node is not None and logits[node].isfinite().all():
        try:
            processed = _processed(logits[node].clone(), [*answer, *tokens], processors)
            token = pick(node, processed, tokens)
            if tree.masks and processed[token] == -torch.inf:
                raise ValueError("it left no token that the constraint allows")
        except Exception as cause:
            # Below the root the text may have ended already. If not, the next step meets it again.
            return Walk(path, tokens) if tokens else Walk([0], [], cause)
        path.append(node)
        tokens.append(token)
        node = children.get((node, tokens[-1]))
    return Walk(path, tokens)


def _processed(logits: Tensor, answer: list[int], processors: Sequence[LogitsProcessor]) -> Tensor:
    like = logits
    for processor in processors:
        logits = processor([*answer], logits)
        if not isinstance(logits, Tensor) or logits.shape != like.shape:
            raise TypeError(f"it must return a tensor of shape [{len(like)}]")
    logits = logits.to(like)
    if not -torch.inf < logits.max() < torch.inf:
        raise ValueError("it returned NaN or inf, or left no token possible")
    return logits
