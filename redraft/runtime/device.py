"""Where an engine's buffers live: the CPU, or one GPU with a stream of its own."""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch
from torch import Tensor

ALIGNMENT = 256  # of every address that TensorRT is given


class Device(Protocol):
    @property
    def torch_device(self) -> torch.device: ...

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor: ...

    def host_bytes(self, size: int) -> Tensor: ...

    def synchronize(self) -> None: ...

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The context for all work on the buffers."""
        yield


class Cpu:
    torch_device = torch.device("cpu")

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        # Fresh pages are aligned and zero, and take no memory until they are written.
        try:
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
        except OSError as cause:
            raise MemoryError from cause
        return torch.frombuffer(pages, dtype=dtype).view(*shape)

    def host_bytes(self, size: int) -> Tensor:
        return self.zeros([size], torch.uint8)

    def synchronize(self) -> None:
        pass

    @contextmanager
    def scope(self) -> Iterator[None]:
        with torch.inference_mode():
            yield


class Gpu:
    def __init__(self) -> None:
        self.torch_device = torch.device("cuda", torch.cuda.current_device())
        self._stream = torch.cuda.Stream(self.torch_device)
        self.stream_handle: int = self._stream.cuda_stream

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.zeros(*shape, dtype=dtype, device=self.torch_device)

    def host_bytes(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, pin_memory=True)

    def synchronize(self) -> None:
        self._stream.synchronize()

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            torch.inference_mode(),
            torch.cuda.device(self.torch_device),
            torch.cuda.stream(self._stream),
        ):
            yield


def address(tensor: Tensor) -> int:
    """As data_ptr, but never null: the back ends want an address for an empty tensor too."""
    return (
        tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.element_size()
    )
