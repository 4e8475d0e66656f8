"""Logits processors. They are Python, so the host verifies the tree again after the step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.runtime.params import LogitsProcessor
from redraft.runtime.worker.batch import HostTree

# Draws the token that follows a node. It is given the node's index, its processed logits, and the
# tokens that were accepted on the way to it.
PickToken = Callable[[int, Tensor, list[int]], int]


class ProcessedPath(NamedTuple):
    """The path that a request's tree accepts once its logits processors have run."""

    nodes: list[int]  # from the root down. It is empty if the root's logits are not finite
    tokens: list[int]  # the token that was drawn at each of them
    error: Exception | None = None  # what a processor raised at the root

    def picklable(self) -> "ProcessedPath":
        """Return this path for another rank, without the user's exception, which may not pickle."""
        if self.error is None:
            return self
        return self._replace(error=RuntimeError("A logits processor failed on the first rank."))


def verify_with_processors(
    tree: HostTree,
    logits: Tensor,
    answer: Sequence[int],
    processors: Sequence[LogitsProcessor],
    pick: PickToken,
) -> ProcessedPath:
    """Go down from the root for as long as a child holds the token that is drawn.

    `logits` is [N, V], and `answer` has the request's new tokens up to and including the root.
    """
    child_of = {}  # by parent and token
    for child, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True)):
        child_of[parent, token] = child
    nodes: list[int] = []
    tokens: list[int] = []
    node: int | None = 0
    while node is not None and logits[node].isfinite().all():
        try:
            processed = _process(logits[node].clone(), [*answer, *tokens], processors)
            token = pick(node, processed, tokens)
            if tree.masks and processed[token] == -torch.inf:
                raise ValueError("it left no token that the constraint allows")
        except Exception as cause:
            if not tokens:
                return ProcessedPath(nodes=[0], tokens=[], error=cause)
            # Below the root the text may have ended already, and then this error does not count.
            # If the text goes on, the next step meets the error again at its root.
            break
        nodes.append(node)
        tokens.append(token)
        node = child_of.get((node, token))
    return ProcessedPath(nodes, tokens)


def _process(logits: Tensor, answer: list[int], processors: Sequence[LogitsProcessor]) -> Tensor:
    """Apply each processor in turn to one node's logits [V], and check what they return."""
    processed = logits
    for processor in processors:
        processed = processor(list(answer), processed)
        if not isinstance(processed, Tensor) or processed.shape != logits.shape:
            raise TypeError(f"it must return a tensor of shape [{len(logits)}]")
    processed = processed.to(logits)
    if not -torch.inf < processed.max() < torch.inf:
        raise ValueError("it returned NaN or inf, or left no token possible")
    return processed
