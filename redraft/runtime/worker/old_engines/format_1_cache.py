"""The paged cache of a graph or a plan of format 1."""

import math
from collections.abc import Sequence

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.worker.kv_cache.cache import PagedCache, most_stored_nodes
from redraft.runtime.worker.kv_cache.stores import (
    FreshOutputs,
    SlotCopier,
    allocate_stacked,
)
from redraft.runtime.worker.shapes import Shape


class Format1PagedCache(PagedCache):
    """Keys and values have a pool each, [blocks * heads, block size, head size], which the graph
    only reads. It returns the nodes' keys and values as "fresh" outputs, [B, heads, N, head size].
    """

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        return self._pool_inputs | self._fresh.tensors(shape)

    def clear_blocks(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._pools[:, self._first_slot(block) : self._first_slot(block + 1)] = 0

    def _allocate(self, manifest: Manifest) -> int:
        signature = manifest.signature
        pool_specs = [spec for spec in signature.inputs if spec.role == "cache"]
        fresh_specs = [spec for spec in signature.outputs if spec.role == "fresh"]
        self._heads = int(fresh_specs[0].axes[1])
        self._pools = allocate_stacked(pool_specs, signature, self._device)
        self._fresh = FreshOutputs(fresh_specs, signature, self._device)
        pool_shape = pool_specs[0].shape({})
        self._pool_inputs = {
            spec.name: pool.view(-1)[: math.prod(pool_shape)].view(pool_shape)
            for spec, pool in zip(pool_specs, self._pools, strict=True)
        }
        self._copier = SlotCopier(
            source=self._fresh.stacked,
            target=self._pools,
            heads=self._heads,
            most_tokens=most_stored_nodes(manifest),
            device=self._device,
        )
        return 0  # these pools have no room for a step's nodes

    def _copy(self, sources: list[int], targets: list[int], shape: Shape) -> None:
        vectors, head_stride = self._fresh.locate(sources, shape)
        self._copier.copy(vectors, targets, head_strides=(head_stride, self._block_size))

    def _first_slot(self, block: int) -> int:
        return block * self._heads * self._block_size
