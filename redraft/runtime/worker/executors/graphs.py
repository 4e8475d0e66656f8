"""Replaying steps as CUDA graphs, one for each shape."""

import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from redraft.errors import EngineError
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.shapes import SAMPLER_STAGES, Bindings, Shape, Stages, context_load

MOST_GRAPHS = 256

# The costs below are in units of one plain step, which reads the weights once. They are worked out
# for an 8B model, and no GPU has measured them.
_CAPTURE_COST = 4.0  # of each run before a replay: a new context, a launch, and the capture
_IDLE_STAGES_COST = 0.25  # at least, for running stages that are not needed: each has many kernels
_NODE_COST = 0.002  # of one node in the model, or in one of the sampler's stages
_PADDED_CELL_COST = 0.0001  # of one place in the grid of rows that attention may be padded to
_DRAFTER_COST = 0.03
_CHAINS_COST = 0.01


class CapturedGraph(NamedTuple):
    replay: Callable[[], None]
    keep_alive: object  # what it was captured from, which must live as long as the graph


class GraphCache:
    """The CUDA graphs of one executor.

    A step with no graph of its own is padded to a larger shape that has one. Its own graph is
    captured once that padding has wasted as much time as a capture takes.
    """

    def __init__(
        self,
        device: Device,
        launch: Callable[[str, Bindings], None],
        capture: Callable[[str, Bindings], CapturedGraph],
        runs_to_settle: int = 1,
    ) -> None:
        """`launch` runs a step without a graph, and `capture` runs one and returns its graph.

        A new shape is really replayed only after it has been launched `runs_to_settle` times.
        """
        self.runs_to_settle = runs_to_settle
        self.capturable = True  # False once a capture has failed
        self.captures_in_service = True  # False if it may capture only while it is preparing
        self.is_preparing = False
        self._device = device
        self._launch = launch
        self._capture = capture
        self._graphs: OrderedDict[Shape, CapturedGraph] = OrderedDict()  # least recently used first
        self._runs: Counter[Shape] = Counter()  # how often each shape that repeats has run
        # For each shape that has no graph: the cheapest shape that it can be padded to, and the
        # time that this padding has wasted so far.
        self._padded_shapes: dict[Shape, Shape | None] = {}
        self._wasted: defaultdict[Shape, float] = defaultdict(float)

    def __len__(self) -> int:
        return len(self._graphs)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Mark a time in which no request waits, so that a capture may be slow."""
        self.is_preparing = True
        try:
            yield
        finally:
            self.is_preparing = False

    def choose(self, wanted: Shape) -> Shape:
        """Return the shape to run a step in: `wanted`, or a larger one that has a graph."""
        if wanted in self._graphs:
            return wanted
        if wanted not in self._padded_shapes:
            candidates = (shape for shape in self._graphs if shape.covers(wanted))
            self._padded_shapes[wanted] = min(candidates, key=_step_cost, default=None)
        padded = self._padded_shapes[wanted]
        if padded is None:
            return wanted
        waste = _step_cost(padded) / _step_cost(wanted) - 1
        if _which_run(padded.stages) != _which_run(wanted.stages):
            waste = max(waste, _IDLE_STAGES_COST)
        self._wasted[wanted] += waste
        if self._wasted[wanted] < _CAPTURE_COST * self.runs_to_settle or not self._may_capture:
            return padded
        del self._wasted[wanted]
        return wanted

    def is_warm(self, shape: Shape) -> bool:
        """Whether a step of this shape has nothing left to compile or capture."""
        return self._runs[shape] >= self.runs_to_settle

    def launch(self, profile: str, tensors: Bindings) -> None:
        """Run a step. Replay its graph if it has one, and otherwise capture one if that pays."""
        shape = tensors.shape
        if shape.repeats:
            self._runs[shape] += 1
        graph = self._graphs.get(shape)
        if graph is not None:
            self._graphs.move_to_end(shape)
            graph.replay()
        elif self._may_capture and shape.repeats:
            self._run_and_capture(profile, tensors)
        else:
            self._launch(profile, tensors)

    def clear(self) -> None:
        self._graphs.clear()
        self._padded_shapes.clear()
        self._runs.clear()

    @property
    def _may_capture(self) -> bool:
        return self.capturable and (self.captures_in_service or self.is_preparing)

    def _run_and_capture(self, profile: str, tensors: Bindings) -> None:
        """If the capture fails, run the step without a graph, and never capture again."""
        try:
            graph = self._capture(profile, tensors)
        except (EngineError, MemoryError, RuntimeError) as cause:
            if self._device.group:  # a second run would be out of step with the other ranks
                raise
            # It is safe to run the step again: of its inputs it changes only the cache, where it
            # writes the same values.
            self._device.synchronize()
            self._launch(profile, tensors)
            self.capturable = False
            more = "more " if self._graphs else ""
            warnings.warn(f"redraft goes on without {more}CUDA graphs: {cause}", stacklevel=1)
            return
        self._graphs[tensors.shape] = graph
        if len(self._graphs) > MOST_GRAPHS:
            oldest, _ = self._graphs.popitem(last=False)
            del self._runs[oldest]
        self._padded_shapes.clear()


def _which_run(stages: Stages) -> list[bool]:
    """Return, for each stage, whether it runs over any rows."""
    return list(map(bool, stages))


def _step_cost(shape: Shape) -> float:
    """Estimate a step's time, where reading the weights once takes 1."""
    stages = shape.stages
    sampler_rows = sum(getattr(stages, name) for name in SAMPLER_STAGES)
    cost = 1 + _NODE_COST * (shape.tokens + sampler_rows) + context_load(shape.batch, shape.context)
    cost += _PADDED_CELL_COST * shape.batch * shape.width
    if stages.draft_rows:
        cost += _DRAFTER_COST
    if stages.chain_rows:
        cost += _CHAINS_COST
    return cost
