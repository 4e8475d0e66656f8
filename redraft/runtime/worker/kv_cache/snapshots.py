"""The memory of a hybrid's snapshots: copies of one request's states, to begin later ones from."""

from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.cache import KVCache, PagedCache


class SnapshotStore:
    """Only full blocks of a paged cache are shared, so a snapshot has the last, partial one too."""

    def __init__(self, manifest: Manifest, states: Tensor, cache: KVCache, device: Device) -> None:
        """`states` is [layers, rows, heads, size]."""
        self._states = states
        self._cache = cache
        self._block_size = manifest.block_size
        parts = self._parts(Place(row=0, blocks=[0], start=1))
        self._saved = [
            device.zeros([manifest.snapshots, *part.shape], part.dtype) for part in parts
        ]

    def save(self, snapshot: int, place: Place) -> None:
        for saved, part in zip(self._saved, self._parts(place), strict=False):
            saved[snapshot] = part

    def load(self, snapshot: int, place: Place) -> None:
        for saved, part in zip(self._saved, self._parts(place), strict=False):
            part.copy_(saved[snapshot])

    def _parts(self, place: Place) -> list[Tensor]:
        """Return a request's states, and then any block that its cached tokens only partly fill."""
        parts = [self._states[:, place.row]]
        index, filled = divmod(place.start, self._block_size)
        if isinstance(self._cache, PagedCache) and filled:
            parts += self._cache.block(place.blocks[index])
        return parts
