"""What a decode step costs on this machine, learnt from the steps that it takes."""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from redraft.runtime.params import is_sampled
from redraft.runtime.request import Request


class Load(NamedTuple):
    """The terms of a linear model of a step's time."""

    call: float  # always 1
    several: float  # 1 with more than one node, when a matmul is no longer a matrix times a vector
    nodes: float  # over the whole batch
    drafted_rows: float
    sampled_nodes: float
    truncated_nodes: float


class Prices(NamedTuple):
    """For one batch, in a unit of time of their own."""

    plain: float  # a step of one node
    base: float  # a larger step is this, and `node` for each node of its trees
    node: float
    guess: float  # one call of a guesser

    def of(self, nodes: int) -> float:
        return self.base + self.node * nodes if nodes > 1 else self.plain


# Starting points, as shares of a plain step, and how many observations each is worth.
_PRIORS = {
    "cpu": Load(1, 0.05, 0.05, 0.06, 0.01, 0.04),
    "cuda": Load(1, 0.02, 0.002, 0.03, 0.001, 0.005),
}
_PRIOR_WEIGHTS = Load(0.3, 0.5, 0.4, 3, 20, 5)
_MEMORY = 0.995
# A fit is among the dearest things that the host does, so it waits while the steps go as expected.
_FIT_EVERY, _AS_EXPECTED = 8, 0.2
_PACE_RATE = 0.15
_OUTLIER = 1.5
_FIRST_GUESS_SHARE = 0.15


class StepCost:
    """Ridge regression with forgetting. Only ratios matter, so the machine's drifting pace and the
    growing context are divided out."""

    def __init__(self, device_type: str) -> None:
        self._prior, self._ridge = np.array(_PRIORS[device_type]), np.diag(_PRIOR_WEIGHTS)
        self._gram, self._moments = np.zeros(self._ridge.shape), np.zeros(self._prior.shape)
        self._unfitted: list[list[float]] = []
        self._pace: float | None = None
        self._terms = _PRIORS[device_type]
        self._guess_share: float | None = None  # of a plain step

    def prices(self, requests: Sequence[Request], drafted: int) -> Prices:
        one, two, three = map(self._of, _loads(requests, (1, 2, 3), drafted))
        guess = (self._guess_share or _FIRST_GUESS_SHARE) * one
        return Prices(one, 3 * two - 2 * three, three - two, guess)

    def record_guess(self, requests: Sequence[Request], seconds: float) -> None:
        assert self._pace is not None
        share = seconds / self._pace / self._of(*_loads(requests, [1], 0))
        before = self._guess_share or share
        # The first calls are slow, so it falls faster than it rises.
        self._guess_share = before + (0.1 if share > before else 0.3) * (share - before)

    def record(self, requests: Sequence[Request], nodes: int, drafted: int, seconds: float) -> None:
        (load,) = _loads(requests, [nodes], drafted)
        expected = self._of(load)
        self._pace = self._pace or seconds / expected
        surprise = min(max(seconds / self._pace / expected, 1 / _OUTLIER), _OUTLIER)
        self._pace *= surprise**_PACE_RATE
        # Divided, so that the error that counts is the relative one.
        self._unfitted.append([*(amount / expected for amount in load), surprise])
        if len(self._unfitted) == _FIT_EVERY or abs(surprise - 1) > _AS_EXPECTED:
            self._fit()

    def _fit(self) -> None:
        steps, self._unfitted = np.array(self._unfitted), []
        loads, surprises, kept = steps[:, :-1], steps[:, -1], _MEMORY ** len(steps)
        self._gram = kept * self._gram + loads.T @ loads
        self._moments = kept * self._moments + surprises @ loads
        fit = np.linalg.solve(self._gram + self._ridge, self._moments + self._ridge @ self._prior)
        self._terms = Load(*np.maximum(fit, self._prior / 100).tolist())

    def _of(self, load: Load) -> float:
        return sum(map(mul, self._terms, load))


def _loads(requests: Sequence[Request], tree_sizes: Sequence[int], drafted: int) -> list[Load]:
    sampled = [request.params for request in requests if is_sampled(request.params)]
    cuts = sum((params.top_k > 0) + (params.top_p < 1) for params in sampled)
    rows = len(requests)
    return [
        Load(1, n * rows > 1, n * rows, drafted, n * len(sampled), n * cuts) for n in tree_sizes
    ]
