"""The two kinds of KV cache: linear, with a row for each request, and paged."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.format.sizes import largest_size
from redraft.format.tensors import Signature
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.buffers import Uploads
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.stores import CacheStore, SlotMove, make_stores
from redraft.runtime.worker.shapes import Shape

# For each request of a call, the indices of the nodes that stay in the cache, in order.
Paths = Sequence[Sequence[int]]


class KVCache(Protocol):
    """A NaN spreads even through an attention mask, so slots are zeroed before they are reused."""

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        """Return the cache's inputs and outputs for a call of this shape, by name."""

    def longest_from(self, row: int) -> int:
        """Return the context that the rows from this one on would need, if they padded a call."""

    def reserve(self, places: Sequence[Place], shape: Shape) -> list[Place]:
        """Return `places`, and then for each padded row a place where its nodes do no harm."""

    def uploads(self, places: Sequence[Place], shape: Shape) -> Uploads:
        """Return the inputs that tell the graph where each row's cached tokens are."""

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        """After a call with `nodes` nodes in each row, append each path to its request's tokens."""

    def write(self, place: Place, layers: Tensor) -> None:
        """Append keys and values, [L, 2 * heads, tokens, head size], to a request's tokens."""

    def move_row(self, source: int, target: int, length: int) -> None:
        """Move a request's first `length` tokens to another row, and clear the row that it left."""

    def clear_row(self, row: int) -> None:
        """Zero all that has been written in a row."""

    def clear_nodes(self, place: Place, nodes: int) -> None:
        """Zero the nodes that a padded row wrote in the last call."""


class LinearCache:
    """A row for each request. The graph writes a call's nodes after the row's cached tokens."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature = manifest.signature
        self._stores = make_stores(signature, device, most_accepted_nodes(signature))
        self._lengths = [0] * manifest.max_batch_size  # how many tokens each row holds
        self._written = [0] * manifest.max_batch_size  # how far into each a call may have written
        self._views: dict[tuple[int, int], dict[str, Tensor]] = {}  # by first row and batch size

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        key = (shape.first_row, shape.batch)
        if key not in self._views:
            rows = slice(shape.first_row, shape.first_row + shape.batch)
            self._views[key] = _tensors_of(self._stores, rows, shape)
        return self._views[key]

    def longest_from(self, row: int) -> int:
        return max(self._lengths[row:], default=0)

    def reserve(self, places: Sequence[Place], shape: Shape) -> list[Place]:
        all_places = list(places)
        # A padded row may hold part of a prompt, so its nodes go after its tokens.
        for row in range(shape.first_row + len(places), shape.first_row + shape.batch):
            all_places.append(Place(row, blocks=(), start=self._lengths[row]))
        for row, _, start in all_places:
            self._written[row] = max(self._written[row], start + shape.nodes)
        return all_places

    def uploads(self, places: Sequence[Place], shape: Shape) -> Uploads:
        return {"cache_lengths": [place.start for place in places]}

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        """Close the gaps that the rejected nodes leave between the accepted ones."""
        moves = []
        for (row, _, start), path in zip(places, paths, strict=True):
            self._lengths[row] = start + len(path)
            for depth, node in enumerate(path):
                if node != depth:
                    moves.append(SlotMove(row, start + node, start + depth))
        for store in self._stores:
            store.copy(moves, nodes)

    def write(self, place: Place, layers: Tensor) -> None:
        end = place.start + layers.shape[2]
        self._set_length(place.row, end)
        for store in self._stores:
            store.write(place.row, range(place.start, end), layers)

    def move_row(self, source: int, target: int, length: int) -> None:
        for store in self._stores:
            store.caches[:, target, :, :length] = store.caches[:, source, :, :length]
        self._set_length(target, length)
        self.clear_row(source)

    def clear_row(self, row: int) -> None:
        if self._written[row]:
            for store in self._stores:
                store.clear(row, start=0, count=self._written[row])
        self._lengths[row] = 0
        self._written[row] = 0

    def clear_nodes(self, place: Place, nodes: int) -> None:
        for store in self._stores:
            store.clear(place.row, place.start, nodes)

    def _set_length(self, row: int, length: int) -> None:
        self._lengths[row] = length
        self._written[row] = max(self._written[row], length)


class PagedCache:
    """A pool of blocks, which the graph reads through a block table.

    Block 0 stays zero, and pads the table. Before it lie the slots in which the graph leaves a
    call's nodes, one row after the other. The whole pool is the only row of each store.
    """

    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature = manifest.signature
        self._stores = make_stores(signature, device, most_stored_nodes(signature))
        self._block_size = manifest.block_size
        pool_blocks = self._stores[0].caches.shape[3] // self._block_size
        self._first_block = pool_blocks - manifest.cache_blocks  # where block 0 lies in the pool

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        return _tensors_of(self._stores, slice(0, 1), shape)

    def longest_from(self, row: int) -> int:
        """A padded row has no blocks."""
        return 0

    def reserve(self, places: Sequence[Place], shape: Shape) -> list[Place]:
        all_places = list(places)
        for row in range(len(places), shape.batch):
            all_places.append(Place(row, blocks=(), start=0))
        return all_places

    def uploads(self, places: Sequence[Place], shape: Shape) -> Uploads:
        table_width = shape.context // self._block_size
        first_block = self._first_block
        block_table: list[int] = []
        for place in places:
            block_table += [first_block + block for block in place.blocks[:table_width]]
            block_table += [first_block] * (table_width - len(place.blocks))
        return {"cache_lengths": [place.start for place in places], "block_table": block_table}

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        """Copy the accepted nodes from the start of the pool to their requests' blocks."""
        moves = []
        for row, (place, path) in enumerate(zip(places, paths, strict=True)):
            for node, slot in zip(path, self._next_slots(place, len(path)), strict=True):
                moves.append(SlotMove(0, row * nodes + node, slot))
        for store in self._stores:
            store.copy(moves, nodes)

    def write(self, place: Place, layers: Tensor) -> None:
        slots = self._next_slots(place, layers.shape[2])
        for store in self._stores:
            store.write(row=0, slots=slots, layers=layers)

    def clear_block(self, block: int) -> None:
        for store in self._stores:
            store.clear(row=0, start=self._first_slot(block), count=self._block_size)

    def move_row(self, source: int, target: int, length: int) -> None:
        """There is nothing to move, since a request's block table goes with it."""

    def clear_row(self, row: int) -> None:
        """There is nothing to clear, since blocks are cleared as they are handed out."""

    def clear_nodes(self, place: Place, nodes: int) -> None:
        """There is nothing to clear, since only the row that writes a call's nodes reads them."""

    def _next_slots(self, place: Place, count: int) -> list[int]:
        """Return the slots for the `count` tokens that follow a request's cached ones."""
        slots = []
        for position in range(place.start, place.start + count):
            index, offset = divmod(position, self._block_size)
            slots.append(self._first_slot(place.blocks[index]) + offset)
        return slots

    def _first_slot(self, block: int) -> int:
        return (self._first_block + block) * self._block_size


def most_accepted_nodes(signature: Signature) -> int:
    """Return how many nodes one decode step can accept, over all its rows."""
    return largest_size(signature.tensors["accepted_path"], signature)


def most_stored_nodes(signature: Signature) -> int:
    """Return how many nodes any one call can keep, be it a decode step or a prefill."""
    return max(most_accepted_nodes(signature), signature.largest["nodes"])


def _tensors_of(stores: list[CacheStore], rows: slice, shape: Shape) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for store in stores:
        tensors |= store.tensors(rows, shape)
    return tensors
