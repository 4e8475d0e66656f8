"""The ranks of one engine, over torch.distributed.

An engine has process groups of its own, and leaves torch's default group alone. So a program may
have several engines, and its own groups besides.
"""

import os
import pickle
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LOOPBACK = "127.0.0.1"
_FOREVER = timedelta(days=10 * 365)
_ABORT_SECONDS = 2


class Group:
    """One rank's connections to the others."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        timeout: float,
        *,
        is_local: bool,
    ) -> None:
        """`timeout` is how many seconds to wait for the other ranks within a step. `is_local` says
        that all of them are on this machine, and so can meet on the loopback address."""
        self.rank = rank
        self.size = size
        self.is_aborted = False
        self._device = device
        self._timeout = timeout
        self._store = store
        self._is_local = is_local
        # Every rank must call a process group in the same order, so each purpose has its own.
        self._messages = self._gloo_group("messages")
        self._heartbeats = self._gloo_group("heartbeats")
        self._votes = self._gloo_group("votes")
        self._tensors: Any = None  # until `connect`

    def connect(self) -> None:
        """Make the process group for tensors. On a GPU this hangs if a rank dies meanwhile."""
        if self._device.type == "cuda":
            self._tensors = self._nccl_group()
        else:
            self._tensors = self._gloo_group("tensors")

    def all_reduce(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's x. A contiguous x is overwritten with it."""
        x = x.contiguous()
        if len(x):
            self._tensors.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Return every rank's rows of x, one rank after the other."""
        gathered = x.new_empty(self.size, *x.shape)
        if len(x):
            self._tensors.allgather([list(gathered)], [x.contiguous()]).wait()
        return gathered.flatten(0, 1)

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite the tensor with the first rank's."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._tensors.broadcast([tensor], options).wait()

    def broadcast_object(self, value: Any = None) -> Any:
        """Return the first rank's `value`. The others wait for it as long as that rank lives."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        if self.rank == 0:
            options.timeout = timedelta(seconds=self._timeout)
            pickled = bytearray(pickle.dumps(value))
            self._messages.broadcast([torch.tensor([len(pickled)])], options).wait()
            self._messages.broadcast([torch.frombuffer(pickled, dtype=torch.uint8)], options).wait()
            return value
        options.timeout = _FOREVER
        size = torch.tensor([0])
        self._messages.broadcast([size], options).wait()
        pickled = bytearray(int(size))
        self._messages.broadcast([torch.frombuffer(pickled, dtype=torch.uint8)], options).wait()
        return pickle.loads(pickled)

    def barrier(self, seconds: float) -> None:
        """Wait until every rank has come this far."""
        _all_reduce_max(self._messages, [0], seconds)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        (largest,) = _all_reduce_max(self._votes, [int(flag)], self._timeout)
        return bool(largest)

    def heartbeat(self, values: list[int], seconds: float) -> list[int]:
        """Return the largest of each value among the ranks. Only one thread may call this."""
        return _all_reduce_max(self._heartbeats, values, seconds)

    def nccl_address(self) -> int:
        """Return the address of the NCCL communicator, which TensorRT borrows."""
        with torch.cuda.device(self._device):
            return self._tensors._comm_ptr()

    def abort(self) -> None:
        """Free a GPU that waits for a lost rank. On a CPU, gloo's calls end by themselves."""
        if self.is_aborted:
            return
        self.is_aborted = True
        if self._device.type == "cuda" and self._tensors is not None:
            # NCCL frees the GPU at once, but returns only when no CUDA graph holds a collective.
            thread = threading.Thread(target=self._tensors.abort, daemon=True)
            thread.start()
            thread.join(_ABORT_SECONDS)

    def _gloo_group(self, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        store = dist.PrefixStore(name, self._store)
        timeout = timedelta(seconds=self._timeout)
        if not self._is_local:  # gloo listens on the host name's address, or GLOO_SOCKET_IFNAME's
            return gloo(store, self.rank, self.size, timeout)
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=LOOPBACK)]
        options._timeout = timeout
        return gloo(store, self.rank, self.size, options)

    def _nccl_group(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        # With the default of either of these two, torch would end the process after a fault,
        # before any request had been given its error.
        options._timeout = _FOREVER
        variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
        if self._is_local:
            variables["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        with _environment(variables), torch.cuda.device(self._device):
            group = nccl(dist.PrefixStore("tensors", self._store), self.rank, self.size, options)
            # NCCL connects the ranks at their first collective.
            group.allreduce([torch.zeros(1, device=self._device)]).wait()
            torch.cuda.synchronize()
        return group


def _all_reduce_max(process_group: Any, values: list[int], seconds: float) -> list[int]:
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX  # type: ignore[assignment]
    options.timeout = timedelta(seconds=seconds)
    tensor = torch.tensor(values)
    process_group.allreduce([tensor], options).wait()
    return tensor.tolist()


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables within the block, and then put back what they were."""
    earlier = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            if name in earlier:
                os.environ[name] = earlier[name]
            else:
                os.environ.pop(name, None)
