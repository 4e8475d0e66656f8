"""The memory of the KV caches.

Caches of one shape are stacked in one allocation, so that one copy serves every layer. A "vector"
here is what one head of one cache holds for one token.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from redraft.format.sizes import largest_size
from redraft.format.tensors import Signature, TensorSpec
from redraft.plugins.ops.int8_cache import encode
from redraft.runtime.worker.buffers import Buffer
from redraft.runtime.worker.device import ALIGNMENT, Device
from redraft.runtime.worker.shapes import Shape

# One token's keys and values go from one slot of a store's row to another: (row, source, target).
SlotMove = tuple[int, int, int]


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

    def copy(self, moves: list[SlotMove], shape: Shape) -> None:
        """Make these moves in every cache, after a call of this shape."""
        slots = self._slots_per_row
        row_stride = self._heads * slots
        pairs = [
            (row * row_stride + source, row * row_stride + target) for row, source, target in moves
        ]
        self._copier.copy(pairs, source_head_stride=slots, target_head_stride=slots)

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

    def copy(self, moves: list[SlotMove], shape: Shape) -> None:
        """Copy tokens' codes to the pools. A move's source counts through the call's tokens."""
        sources, head_stride = self._fresh.locate([source for _, source, _ in moves], shape)
        pairs = [(source, target) for source, (_, _, target) in zip(sources, moves, strict=True)]
        self._copier.copy(pairs, head_stride, target_head_stride=self._slots_per_row)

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
        self._head_indices = np.arange(heads)
        most_vectors = most_tokens * heads
        index_bytes = 2 * most_vectors * torch.int64.itemsize  # a source and a target for each
        self._host_indices = device.host_bytes(index_bytes).view(torch.int64)
        self._indices = device.zeros(self._host_indices.shape, torch.int64)
        caches, _, head_size = source.shape
        self._scratch = device.zeros([caches * most_vectors * head_size], source.dtype)

    def copy(
        self, pairs: Sequence[tuple[int, int]], source_head_stride: int, target_head_stride: int
    ) -> None:
        """Copy one token for each pair. All are read before any is written.

        A pair has the index of the token's first head in the source, and in the target. Each
        further head lies one stride after the last.
        """
        if not pairs:
            return
        head_offsets = np.array([[source_head_stride], [target_head_stride]]) * self._head_indices
        flat_pairs = np.fromiter(chain.from_iterable(pairs), np.int64, 2 * len(pairs))
        first_heads = flat_pairs.reshape(-1, 2).T
        indices = first_heads[:, :, None] + head_offsets[:, None]  # [2, tokens, heads]
        self._host_indices.numpy()[: indices.size] = indices.ravel()
        self._indices.copy_(self._host_indices, non_blocking=True)
        sources, targets = self._indices[: indices.size].view(2, -1)
        caches, _, head_size = self._source.shape
        scratch = self._scratch[: caches * len(sources) * head_size].view(caches, -1, head_size)
        torch.index_select(self._source, 1, sources, out=scratch)
        self._target.index_copy_(1, targets, scratch)


def allocate_stacked(specs: Sequence[TensorSpec], signature: Signature, device: Device) -> Tensor:
    """Allocate tensors of one shape together, as [tensors, vectors, last axis].

    The number of vectors is rounded up, so that every tensor's address is aligned.
    """
    vector_size = int(specs[0].axes[-1])
    dtype = getattr(torch, specs[0].dtype)
    multiple = ALIGNMENT // math.gcd(ALIGNMENT, vector_size * dtype.itemsize)
    vectors = math.ceil(largest_size(specs[0], signature) / vector_size / multiple) * multiple
    return device.zeros([len(specs), vectors, vector_size], dtype)
