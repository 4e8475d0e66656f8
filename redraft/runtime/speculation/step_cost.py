"""What a decode step costs on this machine, learnt from the steps that it takes.

A step's time is modelled as the sum of a few terms, each an amount of work times a coefficient.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from redraft.format.manifest import Manifest
from redraft.runtime.params import is_sampled
from redraft.runtime.request_state import RequestState
from redraft.runtime.worker.batch import Floats
from redraft.runtime.worker.shapes import Padding, Shape, context_load, round_up


class CostTerms(NamedTuple):
    """A number for each term of the model: a step's amounts of work, or their coefficients."""

    call: float  # always 1
    several_nodes: float  # 1 if there are, since a matmul is then no longer a matrix times a vector
    rows: float  # each reads its own context, and has its own tree to verify
    nodes: float  # over the whole batch
    drafted_rows: float
    sampled_nodes: float
    truncated_nodes: float  # by top-k, and again by top-p
    context: float  # over the batch. It counts only on a GPU, where padding makes it jump

    # The terms from here on are not linear in the nodes.
    experts: float  # that are read beyond one token's, in units of one token's
    # A small tree is memory-bound, so its extra nodes are nearly free. The price of a node may
    # therefore change at each of three sizes, the knees. These count the nodes beyond them.
    past_first_knee: float = 0
    past_second_knee: float = 0
    past_third_knee: float = 0


class Load(NamedTuple):
    """What a step's price depends on, besides its tokens and its drafting."""

    rows: int
    sampled: float  # the share of the requests that sample
    truncated: float  # the truncations of one request, on average

    @classmethod
    def of(cls, requests: Sequence[RequestState]) -> "Load":
        sampled = [request.params for request in requests if is_sampled(request.params)]
        top_k = [params for params in sampled if params.top_k > 0]
        top_p = [params for params in sampled if params.top_p < 1]
        rows = max(len(requests), 1)
        return cls(rows, len(sampled) / rows, (len(top_k) + len(top_p)) / rows)


class Sparsity(NamedTuple):
    """How many of its experts a mixture-of-experts model reads in a step."""

    share: float  # of a layer's experts, that one token uses
    gathers: bool  # each token's experts are read for it, even if another token has the same ones

    @classmethod
    def of(cls, manifest: Manifest) -> "Sparsity | None":
        """None for a model with no experts."""
        mlps = (layer["mlp"] for layer in manifest.step["decoder"]["layers"])
        shares = [mlp["active"] / mlp["count"] for mlp in mlps if mlp["kind"] == "experts"]
        return cls(shares[0], manifest.backend.gathers_experts) if shares else None

    def experts_read(self, tokens: int) -> float:
        """As a multiple of one token's experts, if the tokens choose theirs independently."""
        if self.gathers:
            return min(self.share * tokens, 1) / self.share
        return (1 - (1 - self.share) ** tokens) / self.share


# The coefficients to start from, as shares of a plain step. They are rough estimates, and no GPU
# has measured the second set, but the timed steps soon outweigh them.
_CPU_PRIOR = CostTerms(
    call=1,
    several_nodes=0.05,
    rows=0.01,
    nodes=0.05,
    drafted_rows=0.06,
    sampled_nodes=0.01,
    truncated_nodes=0.04,
    context=0,
    experts=0.5,
)
_GPU_PRIOR = CostTerms(
    call=1,
    several_nodes=0.02,
    rows=0.001,
    nodes=0.002,
    drafted_rows=0.03,
    sampled_nodes=0.001,
    truncated_nodes=0.002,
    context=1,
    experts=0.5,
)
# How many observations each coefficient of the prior is worth.
_PRIOR_WEIGHTS = CostTerms(
    call=0.3,
    several_nodes=0.5,
    rows=0.4,
    nodes=0.4,
    drafted_rows=3,
    sampled_nodes=20,
    truncated_nodes=5,
    context=0.05,
    experts=0.4,
    past_first_knee=0.4,
    past_second_knee=0.4,
    past_third_knee=0.4,
)
_FIRST_NONLINEAR = CostTerms._fields.index("experts")
_PLAIN_STEP_TERMS = [CostTerms._fields.index(term) for term in ("call", "rows", "nodes")]
_CPU_KNEES = (4, 6, 8)  # in nodes over the whole batch
_GPU_KNEES = (64, 128, 256)
# Each further drafted row costs this much of the first, since they share the drafter's weights.
_GPU_ROW_SHARE = 1 / 16

# The rates from here on were chosen, not tuned. tests/runtime/test_speculation.py shows that with
# them the policy comes within 7% of the best fixed tree, when step times vary by 15%.
_DECAY = 0.995  # a step is remembered for about 200 steps, so that each term is seen to vary
# A fit is among the slowest things that the host does. So it waits for this many steps, unless a
# step's time is off by more than this share.
_FIT_EVERY = 8
_FIT_AT_ERROR = 0.2
_PACE_RATE = 0.15  # the share of an error that is put down to a change in the machine's pace
_OUTLIER = 1.5  # a time that is off by more than this factor, as after a pause, is clipped
_FIRST_DRAFT_CALL_SHARE = 0.15  # of a plain step, until a draft call has been timed


class StepCost:
    """Fits the coefficients by ridge regression, with forgetting.

    Only ratios matter, so the machine's drifting pace is divided out. On a CPU, the growing context
    is taken for a part of that drift.
    """

    def __init__(self, manifest: Manifest, padding: Padding) -> None:
        self._padding = padding
        self._is_cpu = padding.exact
        self._is_packed = manifest.is_packed
        self._tokens = np.arange(max(padding.token_counts[-1], 2) + 1)
        knees = _CPU_KNEES if self._is_cpu else _GPU_KNEES
        self._nonlinear_work = _nonlinear_work(self._tokens, Sparsity.of(manifest), knees)

        self._coefficients = _CPU_PRIOR if self._is_cpu else _GPU_PRIOR
        self._pace: float | None = None  # the seconds in the model's unit of time
        self._draft_call_share: float | None = None  # of a plain step

        self._prior = np.array(self._coefficients)
        self._ridge = np.diag(_PRIOR_WEIGHTS)
        # The two sides of the normal equations, over the steps that have been fitted.
        self._gram = np.zeros(self._ridge.shape)
        self._moments = np.zeros(self._prior.shape)
        self._unfitted: list[list[float]] = []  # for each later step, its work and then its time

        self._context = 0  # of the last step, which the next one's will be like
        self._cached_prices: dict[tuple[Load, int], Floats] = {}  # until the model changes

    @property
    def draft_call_share(self) -> float:
        """The time of one call of the host's drafter, as a share of a plain step's."""
        return self._draft_call_share or _FIRST_DRAFT_CALL_SHARE

    def prices(self, load: Load, drafted: int) -> Floats:
        """The time of a step with 0, 1, 2, ... tokens, if the graph drafts for `drafted` rows.

        The unit is arbitrary, so only ratios matter. They are cached, so those that were asked for
        while a step ran are ready when the next is planned.
        """
        if (load, drafted) not in self._cached_prices:
            self._cached_prices[load, drafted] = self._prices(load, drafted)
        return self._cached_prices[load, drafted]

    def record(self, shape: Shape, seconds: float) -> None:
        """Learn from the time that a step without prompts took."""
        if shape.context != self._context and not self._is_cpu:
            self._context = shape.context
            self._cached_prices.clear()
        work = self._work(shape)
        predicted = self._predict(work)
        if not self._pace:
            self._pace = seconds / predicted
        time_ratio = seconds / self._pace / predicted
        time_ratio = min(max(time_ratio, 1 / _OUTLIER), _OUTLIER)
        self._pace *= time_ratio**_PACE_RATE
        # The work is divided by the prediction too, so that the fit minimises the relative error.
        self._unfitted.append([*(amount / predicted for amount in work), time_ratio])
        if len(self._unfitted) == _FIT_EVERY or abs(time_ratio - 1) > _FIT_AT_ERROR:
            self._fit()

    def record_draft_call(self, load: Load, seconds: float) -> None:
        """Learn from the time of one call of the host's drafter. `record` must come first."""
        assert self._pace is not None
        plain_step = float(self.prices(load, drafted=0)[load.rows])
        share = seconds / self._pace / plain_step
        estimate = self._draft_call_share or share
        # The first calls are slow, so the estimate falls faster than it rises.
        rate = 0.1 if share > estimate else 0.3
        self._draft_call_share = estimate + rate * (share - estimate)

    def _fit(self) -> None:
        steps = np.array(self._unfitted)
        self._unfitted = []
        work = steps[:, :-1]
        times = steps[:, -1]
        decay = _DECAY ** len(steps)
        self._gram = decay * self._gram + work.T @ work
        self._moments = decay * self._moments + times @ work
        coefficients = _solve_above(
            floors=self._prior / 100,
            gram=self._gram + self._ridge,
            moments=self._moments + self._ridge @ self._prior,
        )
        # Keep the prior's unit of time. In another, it would pull each ratio away from the data's.
        assert self._pace is not None
        unit = coefficients[_PLAIN_STEP_TERMS].sum() / self._prior[_PLAIN_STEP_TERMS].sum()
        self._pace *= unit
        self._gram *= unit**2
        self._moments *= unit
        self._coefficients = CostTerms._make((coefficients / unit).tolist())
        self._cached_prices.clear()

    def _prices(self, load: Load, drafted: int) -> Floats:
        price = self._coefficients
        rows = round_up(load.rows, self._padding.batches)
        sampled = load.sampled
        truncated = load.truncated
        if not self._is_cpu:  # where a stage runs over all rows or none
            sampled = math.ceil(sampled)
            truncated = math.ceil(truncated)
            drafted = rows if drafted else 0
        fixed = price.call + price.rows * rows + price.drafted_rows * self._drafting_work(drafted)
        fixed += price.context * self._context_work(rows, self._context)
        node = price.nodes + price.sampled_nodes * sampled + price.truncated_nodes * truncated
        prices = fixed + node * self._tokens + self._nonlinear_work @ price[_FIRST_NONLINEAR:]
        prices[2:] += price.several_nodes
        return prices

    def _predict(self, work: CostTerms) -> float:
        return sum(map(mul, self._coefficients, work))

    def _work(self, shape: Shape) -> CostTerms:
        """The amounts of work in a step of this shape."""
        stages = shape.stages
        nodes_per_stage_row = 1 if self._is_packed else shape.width
        experts, past_first, past_second, past_third = self._nonlinear_work[shape.tokens].tolist()
        return CostTerms(
            call=1,
            several_nodes=1 if shape.tokens > 1 else 0,
            rows=shape.batch,
            nodes=shape.tokens,
            drafted_rows=self._drafting_work(stages.draft_rows),
            sampled_nodes=nodes_per_stage_row * stages.sample_rows,
            truncated_nodes=nodes_per_stage_row * (stages.top_k_rows + stages.top_p_rows),
            context=self._context_work(shape.batch, shape.context),
            experts=experts,
            past_first_knee=past_first,
            past_second_knee=past_second,
            past_third_knee=past_third,
        )

    def _drafting_work(self, rows: int) -> float:
        return rows if self._is_cpu else min(rows, 1 + (rows - 1) * _GPU_ROW_SHARE)

    def _context_work(self, rows: int, context: int) -> float:
        return 0.0 if self._is_cpu else context_load(rows, context)


def _nonlinear_work(tokens: np.ndarray, sparsity: Sparsity | None, knees: Sequence[int]) -> Floats:
    """The amounts of the experts' term and of each knee's, for each of `tokens`: [sizes, terms]."""
    experts = [sparsity.experts_read(count) - 1 if sparsity else 0.0 for count in tokens]
    return np.column_stack([experts, *(np.maximum(tokens - knee, 0) for knee in knees)])


def _solve_above(floors: np.ndarray, gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Solve `gram @ coefficients = moments`, with no coefficient below its floor.

    Those that fall below are held at their floors, and the rest are fitted again. Merely to raise
    them would overprice every step, and the error would grow from fit to fit.
    """
    remainder = moments - gram @ floors
    free = np.arange(len(floors))  # the coefficients that are not held
    while True:
        free_excess = np.linalg.solve(gram[free[:, None], free], remainder[free])
        if not free_excess.min(initial=0) < 0:
            break
        free = free[free_excess >= 0]
    excess = np.zeros(len(floors))  # over the floors
    excess[free] = free_excess
    return floors + excess
