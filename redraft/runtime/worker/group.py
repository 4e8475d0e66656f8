"""The ranks of one engine, over torch.distributed.

Its process groups are its own and not torch's default one, so a program may have several engines,
and groups of its own besides.
"""

import os
import pickle
import threading
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

LOOPBACK = "127.0.0.1"
FOREVER = 10 * 365 * 86_400.0
_ABORT_SECONDS = 2


class Group:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        device: torch.device,
        patience: float,  # in seconds, for the other ranks within a step
        *,
        is_local: bool,
    ) -> None:
        self.rank, self.size, self._device, self._patience = rank, size, device, patience
        self._store, self._is_local = store, is_local
        # One for each thread or purpose, since every rank must call a group in the same order.
        self._messages, self._pulses = self._gloo("messages"), self._gloo("pulses")
        self._votes = self._gloo("votes")
        self._tensors: Any = None
        self.is_aborted = False

    def connect(self) -> None:
        """Make ready for tensors. On a GPU this waits for good if a rank dies meanwhile."""
        self._tensors = self._nccl() if self._device.type == "cuda" else self._gloo("tensors")

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum, in place."""
        if len(x := x.contiguous()):
            self._tensors.allreduce([x]).wait()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, one rank after the other."""
        gathered = x.new_empty(self.size, *x.shape)
        if len(x):
            self._tensors.allgather([[*gathered]], [x.contiguous()]).wait()
        return gathered.flatten(0, 1)

    def broadcast(self, x: Tensor) -> None:
        """Replace it with the first rank's."""
        options = dist.BroadcastOptions()
        options.rootRank = 0
        self._tensors.broadcast([x], options).wait()

    def share(self, value: Any = None) -> Any:
        """The first rank's value. The others wait for it as long as that rank lives."""
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = (
            0,
            timedelta(0, FOREVER if self.rank else self._patience),
        )
        data = bytearray(pickle.dumps(value))
        self._messages.broadcast([size := torch.tensor([len(data)])], options).wait()
        data = bytearray(int(size)) if self.rank else data
        self._messages.broadcast([torch.frombuffer(data, dtype=torch.uint8)], options).wait()
        return pickle.loads(data) if self.rank else value

    def meet(self, seconds: float) -> None:
        """Wait until every rank has come this far."""
        _largest(self._messages, [0], seconds)

    def any(self, flag: bool) -> bool:
        """Whether it is set on any rank."""
        return bool(_largest(self._votes, [int(flag)], self._patience)[0])

    def pulse(self, flags: list[int], seconds: float) -> list[int]:
        """The largest of each flag among the ranks. Only one thread may call this."""
        return _largest(self._pulses, flags, seconds)

    def nccl_address(self) -> int:
        """Of the communicator, which TensorRT borrows."""
        with torch.cuda.device(self._device):
            return self._tensors._comm_ptr()

    def abort(self) -> None:
        """Free a GPU that waits for a lost rank. gloo's calls end by themselves."""
        was_aborted, self.is_aborted = self.is_aborted, True
        if self._device.type == "cuda" and self._tensors is not None and not was_aborted:
            # It frees the GPU at once, but returns only when no CUDA graph holds a collective.
            (aborting := threading.Thread(target=self._tensors.abort, daemon=True)).start()
            aborting.join(_ABORT_SECONDS)

    def _gloo(self, name: str) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        store, timeout = dist.PrefixStore(name, self._store), timedelta(0, self._patience)
        if not self._is_local:  # on the host name's address, or on GLOO_SOCKET_IFNAME
            return gloo(store, self.rank, self.size, timeout)
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], timeout
        return gloo(store, self.rank, self.size, options)

    def _nccl(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        # With either default, torch would end the process before any request had its error.
        options._timeout, settings = timedelta(0, FOREVER), {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
        if self._is_local:
            settings["NCCL_SOCKET_IFNAME"] = os.environ.get("NCCL_SOCKET_IFNAME", "lo")
        with patch.dict(os.environ, settings), torch.cuda.device(self._device):
            group = nccl(dist.PrefixStore("tensors", self._store), self.rank, self.size, options)
            group.allreduce([torch.zeros(1, device=self._device)]).wait()  # which connects them
            torch.cuda.synchronize()
        return group


def _largest(group: Any, values: list[int], seconds: float) -> list[int]:
    options = dist.AllreduceOptions()
    options.reduceOp, options.timeout = dist.ReduceOp.MAX, timedelta(0, seconds)  # type: ignore[assignment]
    group.allreduce([tensor := torch.tensor(values)], options).wait()
    return tensor.tolist()
