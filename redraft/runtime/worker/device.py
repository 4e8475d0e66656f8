"""Where an engine's buffers live: the CPU, or one GPU with a stream of its own."""

import ctypes
import gc
import math
import mmap
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from itertools import chain
from typing import Protocol
from weakref import WeakSet

import torch
from torch import Tensor

from redraft import backends
from redraft.runtime.worker.group import Group

ALIGNMENT = 256  # of every address that TensorRT is given
_LEAST_RELEASED_BYTES = 16 * mmap.PAGESIZE  # a shorter run is not worth a system call


class Stopwatch(Protocol):
    """Times the work that a device is given between `start` and `stop`, by that device's clock."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def wait(self) -> float:
        """Wait for that work, and for none that came later. Return its seconds."""


class HostStopwatch:
    """For a CPU, which has done its work by the time that `stop` is called."""

    _started = 0.0
    _stopped = 0.0

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def wait(self) -> float:
        return self._stopped - self._started


class EventStopwatch:
    """For a GPU. It records two CUDA events on the stream."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream
        self._started = torch.cuda.Event(enable_timing=True)
        self._stopped = torch.cuda.Event(enable_timing=True)

    def start(self) -> None:
        self._started.record(self._stream)

    def stop(self) -> None:
        self._stopped.record(self._stream)

    def wait(self) -> float:
        self._stopped.synchronize()
        return self._started.elapsed_time(self._stopped) / 1000


class Device(Protocol):
    asynchronous: bool  # a launch returns at once, so the host can work while the step runs
    least_context: int  # on such a device, a shorter context is padded to this
    scratch_bytes: int  # how much memory the loaded plans have asked for, for their activations
    group: Group | None  # its connection to the other ranks, if the model is split

    @property
    def torch_device(self) -> torch.device: ...

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate a tensor on the device, at an aligned address."""

    def host_bytes(self, size: int) -> Tensor:
        """Allocate zeroed bytes on the host, which the device can copy asynchronously."""

    def clear(self, runs: Tensor) -> None:
        """Zero a part of what `zeros` gave: [I, J, ...], where each runs[i, j] is contiguous."""

    def synchronize(self) -> None: ...

    def stopwatch(self) -> Stopwatch: ...

    def free_bytes(self) -> int: ...

    def span(self, name: str) -> AbstractContextManager[object]:
        """Mark the work within the block as a named range, which Nsight Systems shows."""

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Enter this around all work on the buffers. It sets inference mode, and the stream."""
        yield


class Cpu:
    torch_device = torch.device("cpu")
    asynchronous = False
    least_context = 0
    scratch_bytes = 0
    group: Group | None = None

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # Fresh pages are aligned and zero, and take no memory until they are written.
        try:
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        except OSError as cause:
            raise MemoryError from cause
        return torch.frombuffer(pages, dtype=dtype).view(*shape)

    def host_bytes(self, size: int) -> Tensor:
        return self.zeros([size], torch.uint8)

    def clear(self, runs: Tensor) -> None:
        """On Linux, whole pages go back to the system, so a long text does not keep its memory."""
        can_release = sys.platform == "linux" and not self.asynchronous
        if can_release and runs[0, 0].nbytes >= _LEAST_RELEASED_BYTES:
            for run in chain.from_iterable(runs):
                _release(run.view(-1).view(torch.uint8))
        else:
            runs.zero_()

    def synchronize(self) -> None:
        pass

    def stopwatch(self) -> Stopwatch:
        return HostStopwatch()

    def free_bytes(self) -> int:
        return backends.host_memory()

    def span(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def scope(self) -> Iterator[None]:
        with torch.inference_mode():
            yield


class Gpu:
    asynchronous = True
    least_context = 256
    scratch_bytes = 0
    group: Group | None = None

    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.torch_device)
        self._stream = torch.cuda.Stream(self.torch_device)
        self.stream_handle: int = self._stream.cuda_stream
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(*shape, dtype=dtype, device=self.torch_device)

    def host_bytes(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def clear(self, runs: Tensor) -> None:
        runs.zero_()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def stopwatch(self) -> Stopwatch:
        return EventStopwatch(self._stream)

    def free_bytes(self) -> int:
        free, _ = torch.cuda.mem_get_info(self.torch_device)
        return free

    def span(self, name: str) -> AbstractContextManager[object]:
        return torch.cuda.nvtx.range(f"redraft.{name}")

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record what `work` launches, without running it. Return the function that replays it."""
        graph = torch.cuda.CUDAGraph()
        # The graphs share one memory pool, which is safe since each leaves its results outside it.
        # torch refuses a pool whose graphs are all gone, so it is taken from a graph that is alive.
        earlier_graph = next(iter(self._graphs), None)
        with _garbage_collector_paused():
            pool = None if earlier_graph is None else earlier_graph.pool()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graphs.add(graph)
        return graph.replay

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            torch.inference_mode(),
            torch.cuda.device(self.torch_device),
            torch.cuda.stream(self._stream),
        ):
            yield


def _release(memory: Tensor) -> None:
    """Zero a run of bytes in a private mapping, by dropping the pages that lie wholly within it."""
    start = -memory.data_ptr() % mmap.PAGESIZE
    length = (len(memory) - start) // mmap.PAGESIZE * mmap.PAGESIZE
    memory[:start] = 0
    memory[start + length :] = 0
    pages = ctypes.c_void_p(memory.data_ptr() + start)
    if _libc().madvise(pages, ctypes.c_size_t(length), mmap.MADV_DONTNEED):  # as if they are locked
        memory.zero_()


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Destroying another engine's graph, as the garbage collector might, spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def address(tensor: Tensor) -> int:
    """Like data_ptr, but never null: the back ends want an address for an empty tensor too."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return tensor.untyped_storage().data_ptr() + offset
