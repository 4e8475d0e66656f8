"""All that the runtime does only so that engine folders from earlier releases keep running.

`format/upgrades.py` reads an old manifest as today's. Most old graphs need no more than that: the
runtime binds what the manifest declares, and a missing input is only a missing feature. These
are the exceptions:

- A torch engine has no stored graph, so it runs today's step: `with_todays_step`.
- A graph of format 1 cannot run with every stage on: `needs_empty_stages`.
- A graph of format 1 lays out its paged cache in another way: `Format1PagedCache`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from redraft.format.manifest import FORMAT_VERSION, Manifest
from redraft.format.tensors import Signature
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.cache import PagedCache, Paths, most_stored_nodes
from redraft.runtime.worker.kv_cache.stores import FreshOutputs, SlotCopier, allocate_stacked
from redraft.runtime.worker.shapes import Shape


def with_todays_step(manifest: Manifest, declare: Callable[[Manifest], Signature]) -> Manifest:
    """Return a torch engine's manifest as this release would have written it.

    Such an engine stores only weights, and the step that runs is this release's code. So its
    stored inputs and outputs are replaced by those that `declare` gives for each graph, and its
    format is today's.
    """
    signature = declare(manifest)
    draft_graph = manifest.draft_graph
    if draft_graph is not None:
        assert manifest.draft_model is not None
        draft_graph = replace(draft_graph, signature=declare(manifest.draft_model))
    return replace(
        manifest, signature=signature, draft_graph=draft_graph, format_version=FORMAT_VERSION
    )


def needs_empty_stages(manifest: Manifest) -> bool:
    """Whether a stage that is off must run over no rows, rather than over padding.

    A graph of format 1 would otherwise merge the padded chains into a prompt's tokens.
    """
    return manifest.format_version == 1


def has_format_1_pools(manifest: Manifest) -> bool:
    """Whether the graph's paged cache must be a `Format1PagedCache`."""
    return manifest.format_version == 1


class Format1PagedCache(PagedCache):
    """The paged cache of a graph or a plan of format 1.

    Keys and values have a pool each, [blocks * heads, block size, head size], which the graph only
    reads. It returns the nodes' keys and values as "fresh" outputs, [B, heads, N, head size].
    """

    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature = manifest.signature
        pool_specs = [spec for spec in signature.inputs if spec.role == "cache"]
        fresh_specs = [spec for spec in signature.outputs if spec.role == "fresh"]
        self._block_size = manifest.block_size
        self._first_block = 0  # these pools have no room for a step's nodes before block 0
        self._heads = int(fresh_specs[0].axes[1])
        self._pools = allocate_stacked(pool_specs, signature, device)
        self._fresh = FreshOutputs(fresh_specs, signature, device)
        pool_shape = pool_specs[0].shape({})
        self._pool_inputs = {
            spec.name: pool.view(-1)[: math.prod(pool_shape)].view(pool_shape)
            for spec, pool in zip(pool_specs, self._pools, strict=True)
        }
        self._copier = SlotCopier(
            source=self._fresh.stacked,
            target=self._pools,
            heads=self._heads,
            most_tokens=most_stored_nodes(signature),
            device=device,
        )

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        return self._pool_inputs | self._fresh.tensors(shape)

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        pairs = []
        for row, (place, path) in enumerate(zip(places, paths, strict=True)):
            row_start = row * self._heads * nodes
            for node, slot in zip(path, self._next_slots(place, len(path)), strict=True):
                pairs.append((row_start + node, slot))
        self._copier.copy(pairs, source_head_stride=nodes, target_head_stride=self._block_size)

    def clear_block(self, block: int) -> None:
        self._pools[:, self._first_slot(block) : self._first_slot(block + 1)] = 0

    def _first_slot(self, block: int) -> int:
        return block * self._heads * self._block_size
