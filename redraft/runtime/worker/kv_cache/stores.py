"""The memory of the KV caches.

Caches of one shape are stacked in one allocation, so that one copy serves every layer. A "vector"
here is what one head of one cache holds for one token.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redraft.format.sizes import largest_size
from redraft.format.tensors import Signature, TensorSpec
from redraft.plugins.ops.int8_cache import encode
from redraft.runtime.worker.buffers import Buffer
from redraft.runtime.worker.device import ALIGNMENT, Device
from redraft.runtime.worker.shapes import Shape


class CacheStore:
    """Caches of one shape that the graph updates in place. Each is an input and an output."""

    def __init__(
        self, outputs: list[TensorSpec], signature: Signature, device: Device, most_moves: int
    ) -> None:
        """`most_moves` bounds the number of tokens in one call of `copy`."""
        self._device = device
        self._outputs = outputs
        self._inputs = [signature.tensors[str(spec.feeds)] for spec in outputs]
        rows, heads, slots, _ = self._inputs[0].shape(signature.largest)
        self._heads = heads
        self._slots_per_row = slots
        stacked = allocate_stacked(self._inputs, signature, device)
        # [caches, rows, heads, slots, head size]
        self.caches = stacked[:, : rows * heads * slots].unflatten(1, (rows, heads, slots))
        source = self._copy_source(stacked, signature, device)
        self._copier = SlotCopier(source, stacked, heads, most_moves, device)

    def tensors(self, rows: slice, shape: Shape) -> dict[str, Tensor]:
        """Return these rows of each cache, under both its output's name and its input's."""
        tensors = {}
        for spec, cache in zip(self._outputs, self.caches[:, rows], strict=True):
            tensors[spec.name] = cache
            tensors[str(spec.feeds)] = cache
        return tensors

    def copy(self, rows: list[int], sources: list[int], targets: list[int], shape: Shape) -> None:
        """After a call of this shape, move tokens from slot to slot within their `rows`.

        In a pool, `rows` is empty.
        """
        slots = self._slots_per_row
        if rows:
            starts = [row * self._heads * slots for row in rows]
            sources = list(map(add, starts, sources))
            targets = list(map(add, starts, targets))
        self._copier.copy(sources, targets, head_strides=(slots, slots))

    def write(self, row: int, slots: Sequence[int], layers: Tensor) -> None:
        """Store the model's keys and values, [L, 2 * heads, tokens, head size], in these slots.

        A drafter's caches are left as they are.
        """
        heads = layers.shape[1] // 2
        heads_by_kind = {
            "past_key_value": slice(None),
            "past_key": slice(heads),
            "past_value": slice(heads, None),
        }
        for spec, cache in zip(self._inputs, self.caches[:, row], strict=True):
            kind, _, layer = spec.name.rpartition("_")
            if kind in heads_by_kind:
                values = layers[int(layer), heads_by_kind[kind]].to(cache.device)
                values = encode(values) if spec.dtype == "int8" else values.to(cache.dtype)
                cache[:, list(slots)] = values

    def clear(self, row: int, start: int, count: int) -> None:
        self._device.clear(self.caches[:, row, :, start : start + count])

    def clear_blocks(self, blocks: Tensor, block_size: int) -> None:
        """Zero these blocks of a pool."""
        self.caches[:, 0].unflatten(2, (-1, block_size)).index_fill_(2, blocks, 0)

    def _copy_source(self, stacked: Tensor, signature: Signature, device: Device) -> Tensor:
        """Return the memory that `copy` reads. Here that is the caches themselves."""
        return stacked


class Int8CacheStore(CacheStore):
    """Paged int8 pools, which the graph only reads. It returns the nodes' codes as outputs."""

    def tensors(self, rows: slice, shape: Shape) -> dict[str, Tensor]:
        pools = {spec.name: pool for spec, pool in zip(self._inputs, self.caches, strict=True)}
        return pools | self._fresh.tensors(shape)

    def copy(self, rows: list[int], sources: list[int], targets: list[int], shape: Shape) -> None:
        """Copy tokens' codes to the pools. The `sources` count through the call's tokens."""
        vectors, head_stride = self._fresh.locate(sources, shape)
        self._copier.copy(vectors, targets, head_strides=(head_stride, self._slots_per_row))

    def _copy_source(self, stacked: Tensor, signature: Signature, device: Device) -> Tensor:
        self._fresh = FreshOutputs(self._outputs, signature, device)
        return self._fresh.stacked


def make_stores(signature: Signature, device: Device, most_moves: int) -> list[CacheStore]:
    """Allocate every cache of a graph, with one store for each shape and type."""
    specs = signature.tensors
    outputs_by_form = defaultdict(list)
    for output in signature.outputs:
        if output.feeds and specs[output.feeds].role == "cache":
            outputs_by_form[output.role, output.axes, output.dtype].append(output)
    stores = []
    for outputs in outputs_by_form.values():
        store_class = Int8CacheStore if outputs[0].role == "fresh" else CacheStore
        stores.append(store_class(outputs, signature, device, most_moves))
    return stores


class FreshOutputs:
    """Outputs of one shape that hold what each token of a call would add to a cache or a state.
    The runtime stores the part that belongs to the accepted tokens.

    They are [T, heads, size], or [B, heads, N, size] before format 3.
    """

    def __init__(self, specs: Sequence[TensorSpec], signature: Signature, device: Device) -> None:
        self.stacked = allocate_stacked(specs, signature, device)
        self._heads = int(specs[0].axes[1])
        self._is_packed = specs[0].axes[0] == "tokens"
        self._buffers = [
            Buffer(spec, memory.view(-1)) for spec, memory in zip(specs, self.stacked, strict=True)
        ]

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        axes = {"tokens": shape.tokens, "batch": shape.batch, "nodes": shape.width}
        return {buffer.spec.name: buffer.view(axes) for buffer in self._buffers}

    def locate(self, tokens: Sequence[int], shape: Shape) -> tuple[list[int], int]:
        """Return the vector of each token's first head, and the stride to its next head."""
        run = 1 if self._is_packed else shape.width  # the tokens that lie together in each head
        return [token // run * run * self._heads + token % run for token in tokens], run


class _CopyViews(NamedTuple):
    """The parts of a SlotCopier's buffers that a copy of some number of tokens uses."""

    host_array: np.ndarray  # [2, heads, tokens], the same memory as `host_indices`
    host_indices: Tensor
    indices: Tensor  # on the device: the sources, and then the targets
    sources: Tensor
    targets: Tensor
    scratch: Tensor


class SlotCopier:
    """Copies some tokens in every cache at once: one gather and one scatter, with no allocation.

    It has one upload buffer, so use it at most once between two synchronisations.
    """

    def __init__(
        self, source: Tensor, target: Tensor, heads: int, most_tokens: int, device: Device
    ) -> None:
        """`source` and `target` are [caches, vectors, head size], and may be the same tensor."""
        self._source = source
        self._target = target
        self._heads = heads
        most_vectors = most_tokens * heads
        index_bytes = 2 * most_vectors * torch.int64.itemsize  # a source and a target for each
        self._host_indices = device.host_bytes(index_bytes).view(torch.int64)
        self._indices = device.zeros(self._host_indices.shape, torch.int64)
        caches, _, head_size = source.shape
        self._scratch = device.zeros([caches * most_vectors * head_size], source.dtype)
        self._views: dict[int, _CopyViews] = {}  # by count of tokens. A GPU waits as they are made

    def copy(self, sources: list[int], targets: list[int], head_strides: tuple[int, int]) -> None:
        """Copy some tokens. All are read before any is written.

        The lists have the index of each token's first head, in the source and in the target. Each
        further head lies one of that tensor's `head_strides` after the last.
        """
        if not sources:
            return
        if len(sources) not in self._views:
            self._views[len(sources)] = self._make_views(len(sources))
        views = self._views[len(sources)]
        first_heads = np.array(sources + targets).reshape(2, 1, -1)
        np.add(first_heads, _head_offsets(self._heads, head_strides), out=views.host_array)
        views.indices.copy_(views.host_indices, non_blocking=True)
        torch.index_select(self._source, 1, views.sources, out=views.scratch)
        self._target.index_copy_(1, views.targets, views.scratch)

    def _make_views(self, tokens: int) -> _CopyViews:
        vectors = tokens * self._heads
        caches, _, head_size = self._source.shape
        host_indices = self._host_indices[: 2 * vectors]
        return _CopyViews(
            host_array=host_indices.numpy().reshape(2, self._heads, tokens),
            host_indices=host_indices,
            indices=self._indices[: 2 * vectors],
            sources=self._indices[:vectors],
            targets=self._indices[vectors : 2 * vectors],
            scratch=self._scratch[: caches * vectors * head_size].view(caches, vectors, head_size),
        )


@lru_cache(maxsize=256)
def _head_offsets(heads: int, strides: tuple[int, int]) -> np.ndarray:
    """[2, heads, 1]: how far each head lies after the first, in a source and in a target."""
    return np.outer(strides, np.arange(heads))[:, :, None]


def allocate_stacked(specs: Sequence[TensorSpec], signature: Signature, device: Device) -> Tensor:
    """Allocate tensors of one shape together, as [tensors, vectors, last axis].

    The number of vectors is rounded up, so that every tensor's address is aligned.
    """
    vector_size = int(specs[0].axes[-1])
    dtype = getattr(torch, specs[0].dtype)
    multiple = ALIGNMENT // math.gcd(ALIGNMENT, vector_size * dtype.itemsize)
    vectors = math.ceil(largest_size(specs[0], signature) / vector_size / multiple) * multiple
    return device.zeros([len(specs), vectors, vector_size], dtype)
