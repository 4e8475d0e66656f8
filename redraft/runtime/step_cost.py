"""What a decode step costs on this machine, learnt from the steps that it takes."""

from typing import NamedTuple

import numpy as np


class Load(NamedTuple):
    """The terms of a linear model of a step's time."""

    call: float  # always 1
    several: float  # 1 with more than one node, when a matmul is no longer a matrix times a vector
    nodes: float  # over the whole batch
    drafted_rows: float
    sampled_nodes: float
    truncated_nodes: float


# Starting points, as shares of a plain step, and how many observations each is worth.
_PRIORS = {
    "cpu": Load(1, 0.05, 0.05, 0.06, 0.01, 0.04),
    "cuda": Load(1, 0.02, 0.002, 0.03, 0.001, 0.005),
}
_PRIOR_WEIGHTS = Load(0.3, 0.5, 0.4, 3, 20, 5)
_MEMORY = 0.995
_PACE_RATE = 0.15
_OUTLIER = 1.5


class StepCost:
    """Ridge regression with forgetting. Only ratios matter, so the machine's drifting pace and the
    growing context are divided out."""

    def __init__(self, device_type: str) -> None:
        self._prior, self._ridge = np.array(_PRIORS[device_type]), np.diag(_PRIOR_WEIGHTS)
        self._gram, self._moments = np.zeros(self._ridge.shape), np.zeros(self._prior.shape)
        self._pace: float | None = None
        self.terms = _PRIORS[device_type]

    def of(self, load: Load) -> float:
        return sum(term * amount for term, amount in zip(self.terms, load, strict=True))

    def record(self, load: Load, seconds: float) -> None:
        expected = self.of(load)
        self._pace = self._pace or seconds / expected
        surprise = min(max(seconds / self._pace / expected, 1 / _OUTLIER), _OUTLIER)
        self._pace *= surprise**_PACE_RATE
        x = np.array(load) / expected  # so that the error that counts is the relative one
        self._gram = _MEMORY * self._gram + np.outer(x, x)
        self._moments = _MEMORY * self._moments + x * surprise
        fit = np.linalg.solve(self._gram + self._ridge, self._moments + self._ridge @ self._prior)
        self.terms = Load(*np.maximum(fit, self._prior / 100).tolist())
