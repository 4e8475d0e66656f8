"""What a decode step costs on this machine, learnt from the steps that it takes.

A step's time is modelled as the sum of a few terms, each an amount of work times a coefficient.
"""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from redraft.format.manifest import Manifest
from redraft.runtime.params import is_sampled
from redraft.runtime.request_state import RequestState
from redraft.runtime.worker.shapes import Padding, Shape, Stages


class CostTerms(NamedTuple):
    """A number for each term of the model: a step's amounts of work, or their coefficients."""

    call: float  # always 1
    several_nodes: float  # 1 if there are, since a matmul is then no longer a matrix times a vector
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


class Prices(NamedTuple):
    """The times that one batch would take. Their unit is arbitrary, so only ratios matter."""

    plain: float  # a step whose trees have one node
    base: float  # a larger step is this, plus `node` for each node of a tree, plus `nonlinear`
    node: float
    nonlinear: Sequence[float]  # what the experts and the knees add, by the size of the tree
    draft_call: float  # one call of the host's drafter

    def of(self, nodes: int) -> float:
        """The time of a step whose trees have this many nodes."""
        return self.plain if nodes == 1 else self.base + self.node * nodes + self.nonlinear[nodes]

    @property
    def next_node(self) -> float:
        """What one more node adds to a small tree."""
        return self.node + self.nonlinear[2] - self.nonlinear[1]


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
_CPU_KNEES = (4, 6, 8)  # in nodes over the whole batch
_GPU_KNEES = (64, 128, 256)
_GPU_ROW_SHARE = (
    1 / 16
)  # each further drafted row costs this much of the first, sharing its weights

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

    def __init__(self, padding: Padding, sparsity: Sparsity | None = None) -> None:
        self._padding = padding
        self._sparsity = sparsity
        self._is_cpu = padding.exact
        self._knees = _CPU_KNEES if self._is_cpu else _GPU_KNEES

        self._coefficients = _CPU_PRIOR if self._is_cpu else _GPU_PRIOR
        self._pace: float | None = None  # the seconds in the model's unit of time
        self._draft_call_share: float | None = None  # of a plain step

        self._prior = np.array(self._coefficients)
        self._ridge = np.diag(_PRIOR_WEIGHTS)
        # The two sides of the normal equations, over the steps that have been fitted.
        self._gram = np.zeros(self._ridge.shape)
        self._moments = np.zeros(self._prior.shape)
        self._unfitted: list[list[float]] = []  # for each later step, its work and then its time

        self._nonlinear_work_tables: dict[int, np.ndarray] = {}  # by batch size
        self._cached_prices: dict[tuple[object, ...], Prices] = {}  # until a step is recorded

    def prices(self, requests: Sequence[RequestState], drafted: int) -> Prices:
        """The prices of a step of these requests, in which the graph drafts for `drafted` rows.

        They are cached, so those asked for while a step ran are ready when the next is planned.
        """
        key = (drafted, *requests)
        if key not in self._cached_prices:
            self._cached_prices[key] = self._prices_of(self._padded_shape(requests, drafted))
        return self._cached_prices[key]

    def record(self, shape: Shape, seconds: float) -> None:
        """Learn from the time that a decode step took."""
        self._cached_prices.clear()
        work = self._work(shape, shape.nodes)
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

    def record_draft_call(self, requests: Sequence[RequestState], seconds: float) -> None:
        """Learn from the time of one call of the host's drafter. `record` must come first."""
        assert self._pace is not None
        plain_step = self._predict(self._work(self._padded_shape(requests, drafted=0), nodes=1))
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
        self._coefficients = CostTerms._make(coefficients.tolist())

    def _prices_of(self, shape: Shape) -> Prices:
        plain = self._predict(self._work(shape, nodes=1))
        # From two nodes on, the linear terms lie on a line, which these two points give.
        at_two = self._predict(self._work(shape, nodes=2)[:_FIRST_NONLINEAR])
        at_three = self._predict(self._work(shape, nodes=3)[:_FIRST_NONLINEAR])
        nonlinear = self._nonlinear_work_table(shape.batch) @ self._coefficients[_FIRST_NONLINEAR:]
        return Prices(
            plain=plain,
            base=3 * at_two - 2 * at_three,
            node=at_three - at_two,
            nonlinear=nonlinear.tolist(),
            draft_call=(self._draft_call_share or _FIRST_DRAFT_CALL_SHARE) * plain,
        )

    def _predict(self, work: Sequence[float]) -> float:
        """The time that this work takes. It may hold only the first few terms."""
        return sum(map(mul, self._coefficients, work))

    def _padded_shape(self, requests: Sequence[RequestState], drafted: int) -> Shape:
        """The shape that a decode step of these requests would run in, with trees of one node."""
        sampled = [request.params for request in requests if is_sampled(request.params)]
        stages = Stages(
            sample_rows=len(sampled),
            top_k_rows=len([params for params in sampled if params.top_k > 0]),
            top_p_rows=len([params for params in sampled if params.top_p < 1]),
            draft_rows=drafted,
        )
        longest = max([request.cached for request in requests])
        shape = Shape(
            "decode", first_row=0, batch=len(requests), nodes=1, context=longest, stages=stages
        )
        return self._padding.pad(shape)

    def _work(self, shape: Shape, nodes: int) -> CostTerms:
        """The amounts of work in a step of this shape, if its trees had this many nodes."""
        stages = shape.stages
        batch_nodes = nodes * shape.batch
        drafted_rows = float(stages.draft_rows)
        context = 0.0
        if not self._is_cpu:
            drafted_rows = min(drafted_rows, 1 + (drafted_rows - 1) * _GPU_ROW_SHARE)
            context = shape.context_load
        experts, past_first, past_second, past_third = self._nonlinear_work(batch_nodes)
        return CostTerms(
            call=1,
            several_nodes=1 if batch_nodes > 1 else 0,
            nodes=batch_nodes,
            drafted_rows=drafted_rows,
            sampled_nodes=nodes * stages.sample_rows,
            truncated_nodes=nodes * (stages.top_k_rows + stages.top_p_rows),
            context=context,
            experts=experts,
            past_first_knee=past_first,
            past_second_knee=past_second,
            past_third_knee=past_third,
        )

    def _nonlinear_work(self, batch_nodes: int) -> tuple[float, float, float, float]:
        """The amounts of the experts' term and of each knee's."""
        experts = self._sparsity.experts_read(batch_nodes) - 1 if self._sparsity else 0.0
        first, second, third = self._knees
        return (
            experts,
            max(batch_nodes - first, 0),
            max(batch_nodes - second, 0),
            max(batch_nodes - third, 0),
        )

    def _nonlinear_work_table(self, batch: int) -> np.ndarray:
        """`_nonlinear_work` for each size of tree from 0 up: [sizes, terms]."""
        if batch not in self._nonlinear_work_tables:
            largest = max(self._padding.tree_sizes[-1], 2)
            table = [self._nonlinear_work(nodes * batch) for nodes in range(largest + 1)]
            self._nonlinear_work_tables[batch] = np.array(table)
        return self._nonlinear_work_tables[batch]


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
