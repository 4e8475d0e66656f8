"""Replaying decode steps as CUDA graphs, one for each shape."""

import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from redraft.errors import EngineError
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.shapes import Bindings, Shape

MOST_GRAPHS = 256
# In plain steps, for each run that is not yet replayed: a context, a launch, and the capture.
# This and the terms of `_work` are worked out for an 8B model. No GPU has measured them.
_CAPTURE_COST = 4.0
# At least, for a step that runs stages which it does not need: each has many kernels of its own.
_IDLE_STAGES_COST = 0.25


class Graph(NamedTuple):
    replay: Callable[[], None]
    needs: object  # what it was captured from, which must live as long


class GraphCache:
    """A step with no graph of its own borrows that of a larger shape, and is padded to it. Its own
    is captured once that padding has wasted as much time as a capture takes."""

    def __init__(
        self,
        device: Device,
        launch: Callable[[str, Bindings], None],
        capture: Callable[[str, Bindings], Graph],
        runs_to_settle: int = 1,
    ) -> None:
        """`launch` runs a step without a graph, and `capture` runs one and returns its graph.
        A new shape is really replayed once it has been launched `runs_to_settle` times."""
        self._device, self._launch, self._capture = device, launch, capture
        self._graphs: OrderedDict[Shape, Graph] = OrderedDict()  # the least recently used first
        self._covers: dict[Shape, Shape | None] = {}
        self._wasted: defaultdict[Shape, float] = defaultdict(float)
        self.runs_to_settle = runs_to_settle
        self._runs: Counter[Shape] = Counter()  # of the shapes that repeat
        self.capturable = True
        self.captures_in_service = True  # and not only while it is preparing
        self.is_preparing = False

    def __len__(self) -> int:
        return len(self._graphs)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """While no request waits, a capture may take its time."""
        self.is_preparing = True
        try:
            yield
        finally:
            self.is_preparing = False

    def choose(self, wanted: Shape) -> Shape:
        """The shape to run a step in."""
        if wanted in self._graphs:
            return wanted
        if wanted not in self._covers:
            larger = (shape for shape in self._graphs if shape.covers(wanted))
            self._covers[wanted] = min(larger, key=_work, default=None)
        if (cover := self._covers[wanted]) is None:
            return wanted
        waste = _work(cover) / _work(wanted) - 1
        if [*map(bool, cover.stages)] != [*map(bool, wanted.stages)]:
            waste = max(waste, _IDLE_STAGES_COST)
        self._wasted[wanted] += waste
        if self._wasted[wanted] < _CAPTURE_COST * self.runs_to_settle or not self._may_capture:
            return cover
        del self._wasted[wanted]
        return wanted

    def is_warm(self, shape: Shape) -> bool:
        """Whether a step of this shape has nothing left to compile or capture."""
        return self._runs[shape] >= self.runs_to_settle

    def launch(self, profile: str, tensors: Bindings) -> None:
        if tensors.shape.repeats:
            self._runs[tensors.shape] += 1
        if (graph := self._graphs.get(tensors.shape)) is not None:
            self._graphs.move_to_end(tensors.shape)
            graph.replay()
        elif self._may_capture and tensors.shape.repeats:
            self._run_and_capture(profile, tensors)
        else:
            self._launch(profile, tensors)

    def clear(self) -> None:
        self._graphs.clear()
        self._covers.clear()
        self._runs.clear()

    @property
    def _may_capture(self) -> bool:
        return self.capturable and (self.captures_in_service or self.is_preparing)

    def _run_and_capture(self, profile: str, tensors: Bindings) -> None:
        try:
            graph = self._capture(profile, tensors)
        except (EngineError, MemoryError, RuntimeError) as cause:
            if self._device.group:  # a second run would be out of step with the other ranks
                raise
            # A step changes none of its inputs but the cache, where it writes the same again.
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
        self._covers.clear()


def _work(shape: Shape) -> float:
    """Roughly a step's time, where reading the weights once takes 1."""
    *sampling, drafted, chained = shape.stages
    per_node = 0.002 * (shape.batch + sum(sampling))
    drafting = 0.03 * bool(drafted) + 0.01 * bool(chained)
    return 1 + shape.nodes * per_node + shape.context_load + drafting
