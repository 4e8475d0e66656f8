"""The states of a hybrid's recurrent layers: a row for each request, beside either KV cache."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.models.decoder import DecoderConfig
from redraft.models.spec import from_json
from redraft.models.states import StateSpec
from redraft.runtime.worker.batch import Place
from redraft.runtime.worker.buffers import swap
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.kv_cache.cache import Paths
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
        self.states = device.zeros(states_shape, torch.float32)
        self._records = FreshOutputs(outputs, signature, device)
        self._head_indices = torch.arange(self._spec.heads, device=device.torch_device)[:, None]
        longest_path = max(manifest.prompt_chunk, manifest.draft_len + 1)
        path_bytes = rows * (1 + longest_path) * torch.int64.itemsize
        self._host_paths = device.host_bytes(path_bytes).view(torch.int64)
        self._paths = device.zeros(self._host_paths.shape, torch.int64)

    def tensors(self, shape: Shape) -> dict[str, Tensor]:
        """Return the states and the records of a call of this shape, by name."""
        states = self.states[:, shape.first_row : shape.first_row + shape.batch]
        return dict(zip(self._input_names, states, strict=True)) | self._records.tensors(shape)

    def reset_new_rows(self, places: Sequence[Place]) -> None:
        """Zero the states of each request that has yet to read its first token."""
        for place in places:
            if place.start == 0:
                self.states[:, place.row] = 0

    def keep(self, places: Sequence[Place], paths: Paths, starts: list[int], shape: Shape) -> None:
        """Advance each request's states along its path. `starts` has each row's first token.

        There is one upload buffer, so call this at most once between two synchronisations.
        """
        rows = len(places)
        # Each row of the upload has a path's length, and then its records, padded with the last.
        longest = max(map(len, paths))
        values = []
        for path, start in zip(paths, starts, strict=True):
            tokens = [start + node for node in path] or [0]
            vectors, head_stride = self._records.locate(tokens, shape)
            values += [len(path), *vectors, *[vectors[-1]] * (longest - len(vectors))]
        self._host_paths.numpy()[: len(values)] = values
        self._paths.copy_(self._host_paths, non_blocking=True)
        uploaded = self._paths[: len(values)].view(rows, -1)
        lengths = uploaded[:, 0]

        indices = uploaded[:, None, 1:] + self._head_indices * head_stride  # [rows, heads, longest]
        records = self._records.stacked.index_select(1, indices.flatten())
        records = records.unflatten(1, indices.shape)
        if not all(paths):
            records.masked_fill_((lengths == 0)[:, None, None, None], 0)
        first_row = places[0].row
        self._spec.keep(self.states[:, first_row : first_row + rows], records, lengths)

    def swap_rows(self, first: int, second: int) -> None:
        swap(self.states[:, first], self.states[:, second])
