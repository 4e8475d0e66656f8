"""The paged cache of a graph or a plan in a folder of format 1."""

import math
from collections.abc import Sequence

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.cache import PagedCache, Paths, most_stored
from redraft.runtime.worker.kv_cache.cache_stores import buffers_in, fresh_views, side_by_side
from redraft.runtime.worker.kv_cache.slot_copier import SlotCopier
from redraft.runtime.worker.shapes import Shape


class Format1PagedCache(PagedCache):
    """Keys and values have a pool each, [blocks * heads, block size, head size], which the graph
    only reads. It returns the nodes' own as "fresh" outputs, [B, heads, N, head size]."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature, self._block_size, self._first_block = manifest.signature, manifest.block_size, 0
        pools = [spec for spec in signature.inputs if spec.role == "cache"]
        fresh = [spec for spec in signature.outputs if spec.role == "fresh"]
        self._heads, shape = int(fresh[0].axes[1]), pools[0].shape({})
        self._pool, new = (side_by_side(specs, signature, device) for specs in (pools, fresh))
        self._tensors = {
            spec.name: part.view(-1)[: math.prod(shape)].view(shape)
            for spec, part in zip(pools, self._pool, strict=True)
        }
        self._fresh = buffers_in(new, fresh)
        self._copier = SlotCopier(new, self._pool, self._heads, most_stored(signature), device)

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        return self._tensors | fresh_views(self._fresh, shape)

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        pairs: list[tuple[int, int]] = []
        for index, (place, path) in enumerate(zip(places, paths, strict=True)):
            sources = (index * self._heads * nodes + node for node in path)
            pairs += zip(sources, self._slots(place, len(path)), strict=True)
        self._copier.copy(pairs, (nodes, self._block_size))

    def clear_block(self, block: int) -> None:
        self._pool[:, self._start_of(block) : self._start_of(block + 1)] = 0

    def _start_of(self, block: int) -> int:
        return block * self._heads * self._block_size
