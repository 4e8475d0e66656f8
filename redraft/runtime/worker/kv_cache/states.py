"""The states of a hybrid's recurrent layers: a row for each request, beside either cache."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.models.decoder import DecoderConfig
from redraft.models.spec import from_json
from redraft.models.states import StateSpec
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.cache import Paths, most_stored
from redraft.runtime.worker.kv_cache.cache_stores import buffers_in, fresh_views, side_by_side
from redraft.runtime.worker.shapes import Shape


class States:
    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature, rows = manifest.signature, manifest.max_batch_size
        decoder: DecoderConfig = from_json(manifest.step["decoder"])
        (self._spec,) = {cache for cache in decoder.caches if isinstance(cache, StateSpec)}
        self._names = [spec.name for spec in signature.inputs if spec.role == "state"]
        outputs = [spec for spec in signature.outputs if spec.feeds in self._names]
        shape = (self._spec.heads, self._spec.size)
        self._states = device.zeros([len(outputs), rows, *shape], torch.float32)
        self._records = side_by_side(outputs, signature, device)
        self._fresh = buffers_in(self._records, outputs)
        self._host = device.host_bytes(8 * (most_stored(signature) + rows)).view(torch.int64)
        self._paths = device.zeros(self._host.shape, torch.int64)

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        states = self._states[:, shape.first_row : shape.first_row + shape.batch]
        return dict(zip(self._names, states, strict=True)) | fresh_views(self._fresh, shape)

    def begin(self, places: Sequence[Place]) -> None:
        for place in places:
            if not place.start:
                self._states[:, place.row] = 0

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        """Use it at most once between two synchronisations, since it has one upload buffer."""
        if not places:
            return
        rows, longest, first = len(places), max(map(len, paths)), places[0].row
        padded = ([len(path), *path, *[path[-1]] * (longest - len(path))] for path in paths)
        values = [value for row in padded for value in row]
        self._host.numpy()[: len(values)] = values
        uploaded = self._paths.copy_(self._host, non_blocking=True)[: len(values)].view(rows, -1)
        grid = (rows, self._spec.heads, nodes)
        records = self._records[:, : math.prod(grid)].unflatten(1, grid)
        states = self._states[:, first : first + rows]
        self._spec.keep(states, records, uploaded[:, 1:], uploaded[:, 0])

    def move_row(self, source: int, target: int) -> None:
        self._states[:, target] = self._states[:, source]
