"""What a decode step costs on this machine, learnt from the steps that it takes."""

from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from redraft.format.manifest import Manifest
from redraft.runtime.params import is_sampled
from redraft.runtime.request_state import RequestState
from redraft.runtime.worker.shapes import Padding, Shape, Stages


class Load(NamedTuple):
    """The terms of a linear model of a step's time."""

    call: float  # always 1
    several: float  # 1 with more than one node, when a matmul is no longer a matrix times a vector
    nodes: float  # over the whole batch
    drafted_rows: float
    sampled_nodes: float
    truncated_nodes: float
    context: float  # over the batch. On a GPU, where padding makes it jump from step to step
    experts: float  # that are woken beyond one token's, in units of those
    # The first nodes are nearly free, since the weights are read anyway. So the price of a node may
    # change at each of three knees. These count the nodes beyond them.
    past_first_knee: float = 0
    past_second_knee: float = 0
    past_third_knee: float = 0


class Prices(NamedTuple):
    """For one batch, in a unit of time of their own."""

    plain: float  # a step of one node
    base: float  # a larger step is this, and `node` for each node of its trees
    node: float
    draft_call: float  # one call of a host drafter
    bends: Sequence[float]  # what experts and knees add, by the number of nodes

    def of(self, nodes: int) -> float:
        return self.plain if nodes == 1 else self.base + self.node * nodes + self.bends[nodes]

    @property
    def next_node(self) -> float:
        """What one more node adds to a small tree."""
        return self.node + self.bends[2] - self.bends[1]


class Sparsity(NamedTuple):
    """Of a model with experts."""

    share: float  # of a layer's experts, that one token uses
    gathers: bool  # a step reads as many as its tokens could wake, and not only those they do

    @classmethod
    def of(cls, manifest: Manifest) -> "Sparsity | None":
        mlps = (layer["mlp"] for layer in manifest.step["decoder"]["layers"])
        shares = [mlp["active"] / mlp["count"] for mlp in mlps if mlp["kind"] == "experts"]
        return cls(shares[0], manifest.recipe.backend == "tensorrt") if shares else None

    def woken(self, tokens: int) -> float:
        """In units of one token's, if the tokens choose independently."""
        share = min(self.share * tokens, 1) if self.gathers else 1 - (1 - self.share) ** tokens
        return share / self.share


# Starting points, as shares of a plain step, and how many observations each is worth. They are
# rough estimates, and no GPU has measured the second: the timed steps soon outweigh them.
_CPU_PRIOR = Load(1, 0.05, 0.05, 0.06, 0.01, 0.04, 0, 0.5)
_GPU_PRIOR = Load(1, 0.02, 0.002, 0.03, 0.001, 0.002, 1, 0.5)
_PRIOR_WEIGHTS = Load(0.3, 0.5, 0.4, 3, 20, 5, 0.05, 0.4, 0.4, 0.4, 0.4)
_CPU_KNEES, _GPU_KNEES = (4, 6, 8), (64, 128, 256)  # in nodes over the whole batch
_BENT = slice(Load._fields.index("experts"), None)  # the terms that are not linear in the nodes
_GPU_ROW_SHARE = 1 / 16  # of the first drafted row's cost, since the others share its weights
# The rates from here on were chosen, not tuned. tests/runtime/test_speculation.py shows that with
# them the policy comes within 7% of the best fixed tree, when step times vary by 15%.
_MEMORY = 0.995  # about 200 steps, so that each term is seen to vary
# A fit is among the dearest things that the host does, so it waits while the steps go as expected.
_FIT_EVERY, _AS_EXPECTED = 8, 0.2
_PACE_RATE = 0.15  # the share of a surprise that is put down to the machine's pace
_OUTLIER = 1.5  # a step that is slower or faster than this is clipped, as after a pause
_FIRST_DRAFT_CALL_SHARE = 0.15  # of a plain step, until one has been timed


class StepCost:
    """Ridge regression with forgetting. Only ratios matter, so the machine's drifting pace is
    divided out, and on a CPU the growing context too."""

    def __init__(self, padding: Padding, sparsity: Sparsity | None = None) -> None:
        self._sparsity = sparsity
        self._padding, self._terms = padding, _CPU_PRIOR if padding.exact else _GPU_PRIOR
        self._knees = _CPU_KNEES if padding.exact else _GPU_KNEES
        self._bent_loads: dict[int, np.ndarray] = {}  # by batch size: [nodes, terms]
        self._prior, self._ridge = np.array(self._terms), np.diag(_PRIOR_WEIGHTS)
        self._gram, self._moments = np.zeros(self._ridge.shape), np.zeros(self._prior.shape)
        self._unfitted: list[list[float]] = []
        self._prices: dict[tuple[object, ...], Prices] = {}  # until the next step is recorded
        self._pace: float | None = None
        self._draft_call_share: float | None = None  # of a plain step

    def prices(self, requests: Sequence[RequestState], drafted: int) -> Prices:
        """Those that were asked for while a step ran are ready when the next is planned."""
        if (key := (drafted, *requests)) not in self._prices:
            self._prices[key] = self._work_out(requests, drafted)
        return self._prices[key]

    def _work_out(self, requests: Sequence[RequestState], drafted: int) -> Prices:
        shape = self._shape(requests, drafted)
        loads = [self._load(shape, nodes) for nodes in (1, 2, 3)]
        one = self._of(loads[0])
        two, three = (self._of(load[: _BENT.start]) for load in loads[1:])
        if shape.batch not in self._bent_loads:
            sizes = range(max(self._padding.tree_sizes[-1], 2) + 1)
            self._bent_loads[shape.batch] = np.array([self._bent(n * shape.batch) for n in sizes])
        bends = (self._bent_loads[shape.batch] @ self._terms[_BENT]).tolist()
        draft_call = (self._draft_call_share or _FIRST_DRAFT_CALL_SHARE) * one
        return Prices(one, 3 * two - 2 * three, three - two, draft_call, bends)

    def _bent(self, all_nodes: int) -> list[float]:
        woken = self._sparsity.woken(all_nodes) - 1 if self._sparsity else 0.0
        return [woken, *[max(all_nodes - knee, 0) for knee in self._knees]]

    def record_draft_call(self, requests: Sequence[RequestState], seconds: float) -> None:
        assert self._pace is not None
        share = seconds / self._pace / self._of(self._load(self._shape(requests, 0), 1))
        before = self._draft_call_share or share
        # The first calls are slow, so it falls faster than it rises.
        self._draft_call_share = before + (0.1 if share > before else 0.3) * (share - before)

    def record(self, shape: Shape, seconds: float) -> None:
        self._prices.clear()
        load = self._load(shape, shape.nodes)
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
        gram, moments = self._gram + self._ridge, self._moments + self._ridge @ self._prior
        self._terms = Load(*_solve_above(self._prior / 100, gram, moments).tolist())

    def _of(self, load: Sequence[float]) -> float:
        return sum(map(mul, self._terms, load))

    def _shape(self, requests: Sequence[RequestState], drafted: int) -> Shape:
        sampled = [request.params for request in requests if is_sampled(request.params)]
        stages = Stages(
            sample_rows=len(sampled),
            top_k_rows=sum([params.top_k > 0 for params in sampled]),
            top_p_rows=sum([params.top_p < 1 for params in sampled]),
            draft_rows=drafted,
        )
        cached = max([request.cached for request in requests])
        return self._padding.pad(Shape("decode", 0, len(requests), 1, cached, stages))

    def _load(self, shape: Shape, nodes: int) -> Load:
        stages, all_nodes = shape.stages, nodes * shape.batch
        sampled, cuts = stages.sample_rows, stages.top_k_rows + stages.top_p_rows
        drafted, context = float(stages.draft_rows), 0.0
        if not self._padding.exact:
            drafted = min(drafted, 1 + (drafted - 1) * _GPU_ROW_SHARE)
            context = shape.context_load
        by_node = (all_nodes > 1, all_nodes, drafted, nodes * sampled, nodes * cuts)
        return Load(1, *by_node, context, *self._bent(all_nodes))


def _solve_above(floors: np.ndarray, gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Terms that fall below their floors are held there, and the rest are fitted again. Merely to
    raise them would overprice every step, and the error would grow from fit to fit."""
    free, excess, wanted = np.arange(len(floors)), np.zeros(len(floors)), moments - gram @ floors
    while (fit := np.linalg.solve(gram[free[:, None], free], wanted[free])).min(initial=0) < 0:
        free = free[fit >= 0]
    excess[free] = fit
    return floors + excess
