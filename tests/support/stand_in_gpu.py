"""A stand-in for a GPU, whose stream does no work until something waits for it.

So a host that reads a result too early finds the last one, and a pinned buffer that is written
again too early sends the wrong values.
"""

import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import count

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from redraft.runtime.worker.device import Cpu, HostStopwatch

# What a test can tell it or the double of TensorRT to do wrong: "refuse empty tensors", "misread
# empty tensors", "refuse empty layers", "refuse captures" or "replay nothing".
faults = set()
streams = weakref.WeakValueDictionary()  # by handle
_handles = count(1)


def _place(tensor):
    """One of device, pinned and pageable."""
    return getattr(tensor.untyped_storage(), "place", "pageable")


class Stream(TorchDispatchMode):
    """It queues the launches, and those of torch's ops that write to the device or copy from it."""

    def __init__(self):
        super().__init__()
        self.captured = None  # the launches of the capture that is under way, if one is
        self._queue = deque()
        self._downloads = []  # done on the device, but not yet visible to the host
        self._is_running = False

    def enqueue(self, work):
        self._queue.append(work)

    def wait(self, until=None):
        """Run the queue up to and including the work `until`, or all of it."""
        self._run(until)
        for target, values in self._downloads:
            target.numpy()[...] = values
        self._downloads.clear()

    def _run(self, until=None):
        self._is_running = True
        try:
            with torch.inference_mode():
                while self._queue and (until is None or until in self._queue):
                    self._queue.popleft()()
        finally:
            self._is_running = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        places = [_place(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if self._is_running or "device" not in places:
            return func(*args, **kwargs)
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        target = kwargs.get("out", args[0]) if func._schema.is_mutable else None
        is_async_copy = func is torch.ops.aten.copy_.default and args[2:] == (True,)
        if is_async_copy and _place(target) == "pinned":
            self.enqueue(lambda: self._downloads.append((target, args[1].numpy().copy())))
            return target
        if target is not None and _place(target) == "device":
            # As CUDA does, it takes pageable memory at once, and pinned memory when its turn comes.
            late = ("device", "pinned") if is_async_copy else ("device",)
            with _disable_current_modes():  # a test may be counting allocations
                args = tree_map_only(
                    torch.Tensor, lambda x: x if _place(x) in late else x.clone(), args
                )
            self.enqueue(partial(func, *args, **kwargs))
            return target
        self._run()
        return func(*args, **kwargs)


class _Stopwatch(HostStopwatch):
    def __init__(self, device):
        self._device = device
        self._stopping = None

    def start(self):
        self._device.stream.enqueue(super().start)

    def stop(self):
        self._stopping = partial(super().stop)
        self._device.stream.enqueue(self._stopping)

    def wait(self):
        self._device.synchronize(self._stopping)
        return super().wait()


class StandInGpu(Cpu):
    name, asynchronous, least_context = "a stand-in GPU", True, 32
    synchronisations = replays = 0
    _group = None

    def __init__(self):
        self.stream_handle = next(_handles)
        streams[self.stream_handle] = self.stream = Stream()

    def synchronize(self, until=None):
        if self.stream.captured is not None:
            raise RuntimeError("A stream cannot be synchronised while it is captured.")
        self.synchronisations += 1
        self.stream.wait(until)

    @property
    def group(self):
        return self._group

    @group.setter
    def group(self, group):
        """As NCCL's does, the group's broadcast takes its turn on the stream."""
        broadcast = group.broadcast
        group.broadcast = lambda tensor: self.stream.enqueue(partial(broadcast, tensor))
        self._group = group

    def stopwatch(self):
        return _Stopwatch(self)

    def zeros(self, shape, dtype):
        if self.stream.captured is not None:
            raise RuntimeError("Memory cannot be allocated during a capture.")
        tensor = super().zeros(shape, dtype)
        tensor.untyped_storage().place = "device"
        return tensor

    def host_bytes(self, size):
        tensor = super().zeros([size], torch.uint8)
        tensor.untyped_storage().place = "pinned"
        return tensor

    @contextmanager
    def scope(self):
        with super().scope(), self.stream:
            yield

    def capture(self, work):
        if "refuse captures" in faults:
            raise RuntimeError("This operation is not permitted when a stream is capturing.")
        self.stream.captured = launches = []
        try:
            work()
        finally:
            self.stream.captured = None

        def replay():
            self.replays += 1
            for launch in () if "replay nothing" in faults else launches:
                launch()

        return replay
