"""The two kinds of key-value cache."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.format.sizes import largest_size
from redraft.format.tensors import Signature
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.buffers import Uploads
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.cache_stores import Move, Store, make_stores
from redraft.runtime.worker.shapes import Shape

# For each request of a call, the nodes that stay in the cache, in order.
Paths = Sequence[Sequence[int]]


class Cache(Protocol):
    """A NaN spreads even through a mask, so whoever is next to use a slot must find none there."""

    def tensors(self, shape: Shape) -> dict[str, Tensor]: ...

    def longest_from(self, row: int) -> int:
        """The context that the rows from this one on would need, were they a call's padding."""

    def reserve(self, places: Sequence[Place], shape: Shape) -> list[Place]:
        """`places`, and then for each padded row a place where its nodes do no harm."""

    def uploads(self, places: Sequence[Place], shape: Shape) -> Uploads: ...

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        """Make each path's keys and values follow its request's cached ones."""

    def write(self, place: Place, layers: Tensor) -> None:
        """Make given keys and values, [L, heads, tokens, head size], follow the cached ones."""

    def move_row(self, source: int, target: int, length: int) -> None: ...

    def clear_row(self, row: int) -> None: ...

    def clear_nodes(self, place: Place, nodes: int) -> None:
        """Forget what a padded row wrote."""


class LinearCache:
    """A row for each request, which the graph writes in place."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._stores = make_stores(manifest.signature, device, most_accepted(manifest.signature))
        self._kept = [0] * manifest.max_batch_size  # the tokens in each row
        self._written = list(self._kept)  # how far into each row a step may have written
        self._views: dict[tuple[int, int], dict[str, Tensor]] = {}

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        if (rows := (shape.first_row, shape.first_row + shape.batch)) not in self._views:
            self._views[rows] = _tensors(self._stores, slice(*rows), shape)
        return self._views[rows]

    def longest_from(self, row: int) -> int:
        return max(self._kept[row:], default=0)

    def reserve(self, places: Sequence[Place], shape: Shape) -> list[Place]:
        padded = range(shape.first_row + len(places), shape.first_row + shape.batch)
        places = [*places, *(Place(row, (), self._kept[row]) for row in padded)]
        for row, _, start in places:
            self._written[row] = max(self._written[row], start + shape.nodes)
        return places

    def uploads(self, places: Sequence[Place], shape: Shape) -> Uploads:
        return {"cache_lengths": [place.start for place in places]}

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        moves = []
        for (row, _, start), path in zip(places, paths, strict=True):
            self._kept[row] = start + len(path)
            moves += [Move(row, start + n, start + i) for i, n in enumerate(path) if n != i]
        for store in self._stores:
            store.copy(moves, nodes)

    def write(self, place: Place, layers: Tensor) -> None:
        row, end = place.row, place.start + layers.shape[2]
        self._kept[row], self._written[row] = end, max(self._written[row], end)
        for store in self._stores:
            store.write(row, range(place.start, end), layers)

    def move_row(self, source: int, target: int, length: int) -> None:
        for store in self._stores:
            store.slots[:, target, :, :length] = store.slots[:, source, :, :length]
        self._kept[target], self._written[target] = length, max(self._written[target], length)
        self.clear_row(source)

    def clear_row(self, row: int) -> None:
        if self._written[row]:
            _clear(self._stores, row, 0, self._written[row])
        self._kept[row] = self._written[row] = 0

    def clear_nodes(self, place: Place, nodes: int) -> None:
        _clear(self._stores, place.row, place.start, nodes)


class PagedCache:
    """A pool of blocks, which the graph reads through a table. Block 0 stays zero, and pads it.

    Before block 0 lie the slots in which the graph leaves a step's nodes.
    """

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self._stores = make_stores(manifest.signature, device, most_stored(manifest.signature))
        self._block_size = manifest.block_size
        blocks = self._stores[0].slots.shape[3] // self._block_size
        self._first_block = blocks - manifest.cache_blocks

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        return _tensors(self._stores, slice(1), shape)

    def longest_from(self, row: int) -> int:
        return 0

    def reserve(self, places: Sequence[Place], shape: Shape) -> list[Place]:
        return [*places, *(Place(row, (), 0) for row in range(len(places), shape.batch))]

    def uploads(self, places: Sequence[Place], shape: Shape) -> Uploads:
        width, first = shape.context // self._block_size, self._first_block
        table: list[int] = []
        for place in places:
            table += [first + block for block in place.blocks[:width]]
            table += [first] * (width - len(place.blocks))
        return {"cache_lengths": [place.start for place in places], "block_table": table}

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        moves = []
        for index, (place, path) in enumerate(zip(places, paths, strict=True)):
            pairs = zip(path, self._slots(place, len(path)), strict=True)
            moves += [Move(0, index * nodes + node, slot) for node, slot in pairs]
        for store in self._stores:
            store.copy(moves, nodes)

    def write(self, place: Place, layers: Tensor) -> None:
        for store in self._stores:
            store.write(0, self._slots(place, layers.shape[2]), layers)

    def clear_block(self, block: int) -> None:
        _clear(self._stores, 0, self._start_of(block), self._block_size)

    def move_row(self, source: int, target: int, length: int) -> None:
        """A request's blocks go where it goes."""

    def clear_row(self, row: int) -> None:
        """Blocks are cleared as they are handed out."""

    def clear_nodes(self, place: Place, nodes: int) -> None:
        """Only the row that writes a step's nodes reads them."""

    def _slots(self, place: Place, count: int) -> list[int]:
        """Of the next positions."""
        where = (divmod(place.start + step, self._block_size) for step in range(count))
        return [self._start_of(place.blocks[block]) + offset for block, offset in where]

    def _start_of(self, block: int) -> int:
        return (self._first_block + block) * self._block_size


def most_accepted(signature: Signature) -> int:
    return largest_size(signature.tensors["accepted_path"], signature)


def most_stored(signature: Signature) -> int:
    return max(most_accepted(signature), signature.largest["nodes"])


def _tensors(stores: list[Store], rows: slice, shape: Shape) -> dict[str, Tensor]:
    return {name: part for store in stores for name, part in store.tensors(rows, shape).items()}


def _clear(stores: list[Store], row: int, start: int, count: int) -> None:
    for store in stores:
        store.slots[:, row, :, start : start + count] = 0
