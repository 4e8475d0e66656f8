"""Which draft nodes a step should verify, for each number of them that it might afford."""

from typing import Protocol

import numpy as np

from redraft.runtime.worker.batch import Floats, Ints
from redraft.runtime.worker.old_engines.padded_calls import RowPadding
from redraft.runtime.worker.shapes import Padding, round_up


class Allocations(Protocol):
    """Ever larger sets of draft nodes, of which the first adds none to the step."""

    gains: Floats  # the draft tokens that each can expect to keep
    tokens: Ints  # of the call that verifies it, with its padding

    def counts(self, choice: int) -> Ints:
        """How many of each row's nodes are in that set."""


class Allocator:
    def __init__(self, padding: Padding) -> None:
        self._padding = padding
        sizes = np.array(padding.token_counts)
        self._padded_tokens = sizes[np.searchsorted(sizes, np.arange(sizes[-1] + 1))]

    def allocations(self, odds: Floats, sizes: Ints) -> Allocations:
        """`odds` [rows, M - 1] has each draft node's chance of being accepted, the best first, and
        then zeros. Without any of them, the rows have `sizes` tokens."""
        if isinstance(self._padding, RowPadding):
            return _EqualWidths(odds, sizes, self._padding)
        return _LikeliestFirst(odds, self._padded_tokens[sizes.sum() :])


class _LikeliestFirst:
    """A node is worth its chance of being accepted, whoever owns it."""

    def __init__(self, odds: Floats, tokens: Ints) -> None:
        self._rows, self._nodes = odds.shape
        flat = odds.ravel()
        self._order = (-flat).argsort()[: np.count_nonzero(flat)]
        self.gains: Floats = np.zeros(len(self._order) + 1)
        flat[self._order].cumsum(out=self.gains[1:])
        self.tokens = tokens[: len(self.gains)]

    def counts(self, choice: int) -> Ints:
        return np.bincount(self._order[:choice] // self._nodes, minlength=self._rows)


class _EqualWidths:
    """For a graph of format 1 or 2, in which every row pays for the widest tree."""

    def __init__(self, odds: Floats, sizes: Ints, padding: RowPadding) -> None:
        self._available = np.count_nonzero(odds, axis=1)
        least = sizes.max()
        most = round_up(max(least, 1 + self._available.max()), padding.widths)
        self._widths = np.array([width for width in padding.widths if least <= width <= most])
        self.gains: Floats = np.append(0, odds.sum(0).cumsum())[self._widths - 1]
        self.tokens: Ints = round_up(len(sizes), padding.batches) * self._widths

    def counts(self, choice: int) -> Ints:
        return np.minimum(self._available, self._widths[choice] - 1)
