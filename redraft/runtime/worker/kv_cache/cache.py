"""The two kinds of KV cache: linear, with a row for each request, and paged."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.format.sizes import largest_size
from redraft.format.tensors import Signature
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.buffers import Uploads, swap
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.stores import CacheStore, make_stores
from redraft.runtime.worker.shapes import Shape

# For each request of a call, the indices of the nodes that stay in the cache, in order.
Paths = Sequence[Sequence[int]]

_SWAPPED_SLOTS = 256  # at a time, which bounds the memory that a swap needs


class KVCache(Protocol):
    """A NaN spreads even through an attention mask, so slots are zeroed before they are reused."""

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        """Return the cache's inputs and outputs for a call of this shape, by name."""

    def reserve(self, places: Sequence[Place], shape: Shape) -> Uploads:
        """Return the inputs that tell the graph where each row's cached tokens are. A padded row
        gets a place where what it writes does no harm."""

    def keep(self, places: Sequence[Place], paths: Paths, starts: list[int], shape: Shape) -> None:
        """Append each path to its request's tokens. `starts` has each row's first in the call."""

    def write(self, place: Place, layers: Tensor) -> None:
        """Append keys and values, [L, 2 * heads, tokens, head size], to a request's tokens."""

    def swap_rows(self, first: int, second: int) -> None: ...

    def clear_row(self, row: int, kept: int = 0) -> None:
        """Zero all that has been written in a row, but for its first `kept` tokens."""


class LinearCache:
    """A row for each request. The graph writes a call's tokens after the row's cached ones."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature = manifest.signature
        self._stores = make_stores(signature, device, most_accepted_nodes(signature))
        self._max_seq_len = manifest.max_seq_len
        self.lengths = [0] * manifest.max_batch_size  # how many tokens each row holds
        self._written = [0] * manifest.max_batch_size  # how far into each a call may have written
        self._views: dict[tuple[int, int], dict[str, Tensor]] = {}  # by first row and batch size

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        key = (shape.first_row, shape.batch)
        if key not in self._views:
            rows = slice(shape.first_row, shape.first_row + shape.batch)
            self._views[key] = _tensors_of(self._stores, rows, shape)
        return self._views[key]

    def reserve(self, places: Sequence[Place], shape: Shape) -> Uploads:
        lengths = [place.start for place in places]
        # A padded row is written after any text that it holds. None is reused past the limit.
        for length in self.lengths[shape.first_row + len(places) : shape.first_row + shape.batch]:
            lengths.append(min(length, self._max_seq_len))
        written = self._written
        for row, length in enumerate(lengths, shape.first_row):
            if length + shape.width > written[row]:
                written[row] = length + shape.width
        return {"cache_lengths": lengths}

    def keep(self, places: Sequence[Place], paths: Paths, starts: list[int], shape: Shape) -> None:
        """Close the gaps that the rejected nodes leave between the accepted ones."""
        rows = []
        sources = []
        targets = []
        for (row, _, start), path in zip(places, paths, strict=True):
            self.lengths[row] = start + len(path)
            if path and path[-1] >= len(path):
                for depth, node in enumerate(path):
                    if node != depth:
                        rows.append(row)
                        sources.append(start + node)
                        targets.append(start + depth)
        for store in self._stores:
            store.copy(rows, sources, targets, shape)

    def write(self, place: Place, layers: Tensor) -> None:
        end = place.start + layers.shape[2]
        self._set_length(place.row, end)
        for store in self._stores:
            store.write(place.row, range(place.start, end), layers)

    def copy_row(self, source: int, target: int, length: int, start: int = 0) -> None:
        """Copy a row's tokens from `start` up to `length` to the same slots of another row."""
        for store in self._stores:
            store.caches[:, target, :, start:length] = store.caches[:, source, :, start:length]
        self._set_length(target, length)

    def swap_rows(self, first: int, second: int) -> None:
        shorter, longer = sorted((first, second), key=lambda row: self.lengths[row])
        common = self.lengths[shorter]
        self.clear_row(shorter, kept=common)
        for start in range(0, common, _SWAPPED_SLOTS):
            slots = slice(start, min(start + _SWAPPED_SLOTS, common))
            for store in self._stores:
                swap(store.caches[:, shorter, :, slots], store.caches[:, longer, :, slots])
        self.copy_row(longer, shorter, self.lengths[longer], start=common)
        self.clear_row(longer, kept=common)

    def clear_row(self, row: int, kept: int = 0) -> None:
        if self._written[row] > kept:
            for store in self._stores:
                store.clear(row, start=kept, count=self._written[row] - kept)
        self.lengths[row] = kept
        self._written[row] = kept

    def _set_length(self, row: int, length: int) -> None:
        self.lengths[row] = length
        self._written[row] = max(self._written[row], length)


class PagedCache:
    """A pool of blocks, which the graph reads through a block table.

    Block 0 stays zero, and pads the table. Before it lie the slots in which the graph leaves a
    call's tokens. The whole pool is the only row of each store.
    """

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._device = device
        self._block_size = manifest.block_size
        self._first_block = self._allocate(manifest)  # where block 0 lies in the pool
        # The block table changes little from call to call, so it is kept, with its source lists.
        table_shape = (manifest.max_batch_size, manifest.signature.largest["blocks"])
        self._table = np.full(table_shape, self._first_block)
        self._tabled_blocks: list[Sequence[int]] = [[]] * manifest.max_batch_size

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        return _tensors_of(self._stores, slice(0, 1), shape)

    def reserve(self, places: Sequence[Place], shape: Shape) -> Uploads:
        for row, blocks, _ in places:
            tabled = self._tabled_blocks[row]
            if blocks == tabled:
                continue
            if blocks and blocks[:-1] == tabled:  # as when a request has grown
                self._table[row, len(tabled)] += blocks[-1]
            else:
                self._table[row] = self._first_block
                self._table[row, : len(blocks)] += np.array(blocks, np.int64)
            self._tabled_blocks[row] = list(blocks)
        rows = slice(shape.first_row, shape.first_row + shape.batch)
        table = self._table[rows, : shape.context // self._block_size].copy()
        table[len(places) :] = self._first_block
        lengths = [place.start for place in places] + [0] * (shape.batch - len(places))
        return {"cache_lengths": lengths, "block_table": table.ravel()}

    def keep(self, places: Sequence[Place], paths: Paths, starts: list[int], shape: Shape) -> None:
        """Copy the accepted tokens from the start of the pool to their requests' blocks."""
        size = self._block_size
        first_slot = self._first_slot(0)
        stride = self._first_slot(1) - first_slot
        sources = []
        targets = []
        for (_, blocks, position), path, start in zip(places, paths, starts, strict=True):
            for node in path:
                sources.append(start + node)
                targets.append(first_slot + blocks[position // size] * stride + position % size)
                position += 1
        self._copy(sources, targets, shape)

    def write(self, place: Place, layers: Tensor) -> None:
        slots = []
        for position in range(place.start, place.start + layers.shape[2]):
            index, offset = divmod(position, self._block_size)
            slots.append(self._first_slot(place.blocks[index]) + offset)
        for store in self._stores:
            store.write(row=0, slots=slots, layers=layers)

    def block(self, block: int) -> list[Tensor]:
        """Return a view of one block in each store."""
        slots = slice(self._first_slot(block), self._first_slot(block + 1))
        return [store.caches[:, 0, :, slots] for store in self._stores]

    def clear_blocks(self, blocks: Sequence[int]) -> None:
        in_pool = torch.tensor([self._first_block + block for block in blocks])
        in_pool = in_pool.to(self._device.torch_device, non_blocking=True)
        for store in self._stores:
            store.clear_blocks(in_pool, self._block_size)

    def swap_rows(self, first: int, second: int) -> None:
        """There is nothing to move, since a request's block table goes with it."""

    def clear_row(self, row: int, kept: int = 0) -> None:
        """There is nothing to clear, since blocks are cleared as they are handed out."""

    def _allocate(self, manifest: Manifest) -> int:
        """Make the pools, and return how many blocks' room they have before block 0."""
        signature = manifest.signature
        self._stores = make_stores(signature, self._device, most_stored_nodes(manifest))
        return self._stores[0].caches.shape[3] // self._block_size - manifest.cache_blocks

    def _copy(self, sources: list[int], targets: list[int], shape: Shape) -> None:
        for store in self._stores:
            store.copy([], sources, targets, shape)

    def _first_slot(self, block: int) -> int:
        return (self._first_block + block) * self._block_size


def most_accepted_nodes(signature: Signature) -> int:
    """Return how many nodes one decode step can accept, over all its rows."""
    return largest_size(signature.tensors["accepted_path"], signature)


def most_stored_nodes(manifest: Manifest) -> int:
    """Return how many tokens any one call can keep: its trees' paths, and its prompts' chunks."""
    return most_accepted_nodes(manifest.signature) + manifest.prompt_chunk


def _tensors_of(stores: list[CacheStore], rows: slice, shape: Shape) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for store in stores:
        tensors |= store.tensors(rows, shape)
    return tensors
