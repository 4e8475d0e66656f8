"""The states of a hybrid's recurrent layers: a row for each request, beside either KV cache."""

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
from redraft.runtime.worker.kv_cache.cache import Paths, most_stored_nodes
from redraft.runtime.worker.kv_cache.stores import FreshOutputs
from redraft.runtime.worker.shapes import Shape


class RecurrentStates:
    """The graph only reads the states. For each node it returns a record of how that node would
    change them, and `keep` applies the records of the accepted nodes."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        signature = manifest.signature
        rows = manifest.max_batch_size
        decoder: DecoderConfig = from_json(manifest.step["decoder"])
        # All of a model's recurrent layers have the same kind of state.
        (self._spec,) = {cache for cache in decoder.caches if isinstance(cache, StateSpec)}
        self._input_names = [spec.name for spec in signature.inputs if spec.role == "state"]
        outputs = [spec for spec in signature.outputs if spec.feeds in self._input_names]
        layers = len(outputs)
        states_shape = [layers, rows, self._spec.heads, self._spec.size]
        self._states = device.zeros(states_shape, torch.float32)
        self._records = FreshOutputs(outputs, signature, device)
        path_bytes = (most_stored_nodes(signature) + rows) * torch.int64.itemsize
        self._host_paths = device.host_bytes(path_bytes).view(torch.int64)
        self._paths = device.zeros(self._host_paths.shape, torch.int64)

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        """Return the states and the records of a call of this shape, by name."""
        states = self._states[:, shape.first_row : shape.first_row + shape.batch]
        return dict(zip(self._input_names, states, strict=True)) | self._records.tensors(shape)

    def reset_new_rows(self, places: Sequence[Place]) -> None:
        """Zero the states of each request that is about to read its first token."""
        for place in places:
            if place.start == 0:
                self._states[:, place.row] = 0

    def keep(self, places: Sequence[Place], paths: Paths, nodes: int) -> None:
        """Advance each request's states along its path, after a call of `nodes` nodes in each row.

        There is one upload buffer, so call this at most once between two synchronisations.
        """
        if not places:
            return
        rows = len(places)
        # Each row of the upload has a path's length, and then its nodes, padded with the last.
        longest = max(map(len, paths))
        values = []
        for path in paths:
            values.append(len(path))
            values += path
            values += [path[-1]] * (longest - len(path))
        self._host_paths.numpy()[: len(values)] = values
        self._paths.copy_(self._host_paths, non_blocking=True)
        uploaded = self._paths[: len(values)].view(rows, -1)
        lengths = uploaded[:, 0]
        padded_paths = uploaded[:, 1:]

        records_shape = (rows, self._spec.heads, nodes)
        records = self._records.stacked[:, : math.prod(records_shape)].unflatten(1, records_shape)
        first_row = places[0].row
        states = self._states[:, first_row : first_row + rows]
        self._spec.keep(states, records, padded_paths, lengths)

    def move_row(self, source: int, target: int) -> None:
        self._states[:, target] = self._states[:, source]
