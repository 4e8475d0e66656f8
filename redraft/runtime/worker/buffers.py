"""The buffers of one step, allocated once from the manifest's declarations."""

import math
from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from redraft.format.sizes import largest_bytes, largest_size
from redraft.format.tensors import Signature, TensorSpec
from redraft.runtime.worker.batch import HostTree, TokenPath
from redraft.runtime.worker.device import ALIGNMENT, Device

Uploads = Mapping[str, Sequence[float]]  # the values of inputs, flattened
Arrays = Mapping[str, npt.NDArray[Any]]


class Buffer:
    """Room for a tensor's largest shape. A smaller one is packed at its start."""

    def __init__(self, spec: TensorSpec, flat: Tensor) -> None:
        self.spec, self.flat = spec, flat
        self._views: dict[Hashable, Tensor] = {}
        named = [axis for axis in spec.axes if isinstance(axis, str)]
        self._sizes_of = itemgetter(*named) if named else lambda sizes: None

    def view(self, sizes: Mapping[str, int]) -> Tensor:
        """The same shape gives the same object, so an executor can skip what has not changed."""
        if (key := self._sizes_of(sizes)) not in self._views:
            shape = self.spec.shape(sizes)
            self._views[key] = self.flat[: math.prod(shape)].view(shape)
        return self._views[key]


class Arena:
    """Small tensors side by side, on the host and on the device, so that one copy moves all."""

    def __init__(
        self, specs: Sequence[TensorSpec], signature: Signature, device: Device, memory: Tensor
    ) -> None:
        self._device = memory
        self._host = device.host_bytes(len(memory))
        self.buffers = _pack(specs, signature, self._device)
        on_host = _pack(specs, signature, self._host)
        self._arrays = {name: buffer.flat.numpy() for name, buffer in on_host.items()}

    def upload(self, values: Uploads) -> None:
        for name, flat in values.items():
            self._arrays[name][: len(flat)] = flat
        self._device.copy_(self._host, non_blocking=True)

    def download(self) -> None:
        self._host.copy_(self._device, non_blocking=True)

    def arrays(self, sizes: Mapping[str, int]) -> Arrays:
        """The host's side of every tensor."""
        shapes = {name: buffer.spec.shape(sizes) for name, buffer in self.buffers.items()}
        return {
            name: self._arrays[name][: math.prod(shape)].reshape(shape)
            for name, shape in shapes.items()
        }


class StepBuffers:
    """All that a step binds, but the cache and the requests' settings."""

    def __init__(self, signature: Signature, device: Device) -> None:
        specs = signature.tensors

        def with_role(role: str) -> list[TensorSpec]:
            return [spec for spec in specs.values() if spec.role == role]

        def allocate(spec: TensorSpec) -> Buffer:
            dtype = getattr(torch, spec.dtype)
            return Buffer(spec, device.zeros([largest_size(spec, signature)], dtype))

        uploads = [*with_role("upload"), specs["flat_tokens"]]
        readbacks = with_role("readback")
        trees = [spec for spec in signature.outputs if spec.role == "tree"]
        upload_bytes, readback_bytes, tree_bytes = (
            sum(_aligned_sizes(group, signature)) for group in (uploads, readbacks, trees)
        )
        # All that the next step depends on, side by side, so that one message gives it to a rank.
        self.decisions = device.zeros([readback_bytes + tree_bytes], torch.uint8)
        self.uploads = Arena(uploads, signature, device, device.zeros([upload_bytes], torch.uint8))
        self.readback = Arena(readbacks, signature, device, self.decisions[:readback_bytes])
        unread = [*with_role("result"), *with_role("scratch")]
        self.results = {spec.name: allocate(spec) for spec in unread}
        self.tables = {spec.name: allocate(spec) for spec in with_role("table")}
        ranges = {spec.name: allocate(spec) for spec in with_role("range")}
        for buffer in ranges.values():
            buffer.flat.copy_(torch.arange(len(buffer.flat)))
        self._fixed = self.uploads.buffers | self.readback.buffers | self.results | ranges
        self._fixed |= self.tables

        # Fed tokens are a chain: their depths count up, and their mask is a triangle.
        self._chains: dict[int, dict[str, Buffer]] = {}  # by width
        for width in {profile["width"].max for profile in signature.profiles.values()}:
            depths, mask = (allocate(specs[name]) for name in ("position_offsets", "tree_mask"))
            depths.flat.copy_(torch.arange(len(depths.flat)) % width)
            triangle = torch.ones(width, width, dtype=torch.bool).tril().flatten()
            mask.flat.copy_(triangle[torch.arange(len(mask.flat)) % width**2])
            self._chains[width] = {buffer.spec.name: buffer for buffer in (depths, mask)}

        # A step may not write over its inputs, and swapping two buffers would double the graphs.
        self._tree_bytes = device.zeros([tree_bytes], torch.uint8)
        self._next_bytes = self.decisions[readback_bytes:]
        self._seen_bytes = device.host_bytes(tree_bytes)
        self._tree = _pack(trees, signature, self._tree_bytes)
        self._next_tree = _pack(trees, signature, self._next_bytes)
        self._seen_tree = _pack(trees, signature, self._seen_bytes)
        self._largest = signature.largest
        for tree in (self._tree, self._next_tree):  # a row that pads a call needs a valid tree
            tree["spec_decoding_mask"].view(self._largest).diagonal(0, 1, 2).fill_(True)

    def bind(self, sizes: Mapping[str, int], *, fed: bool) -> dict[str, Tensor]:
        """The nodes are the last step's tree, or if `fed` the tokens that the host has uploaded."""
        buffers = self._fixed | self._next_tree
        if fed:
            buffers |= self._chains[sizes["width"]]
        else:
            buffers |= {str(buffer.spec.feeds): buffer for buffer in self._tree.values()}
        return {name: buffer.view(sizes) for name, buffer in buffers.items()}

    def keep_trees(self) -> None:
        """After a decode step, its outputs become the next one's inputs."""
        self._tree_bytes.copy_(self._next_bytes)

    def keep_prompt_tree(self, row: int) -> None:
        self._copy_tree(self._next_tree, 0, row)

    def write_tree(self, row: int, tree: HostTree) -> None:
        """The nodes after its last are turned into padding by the step."""
        mask = np.eye(self._tree["spec_decoding_mask"].view(self._largest).shape[1], dtype=bool)
        for node, parent in enumerate(tree.parents[1:], start=1):
            mask[node] |= mask[parent]
        tokens = np.array(tree.tokens + [0] * (len(mask) - len(tree.tokens)))
        values = {"flat_tokens": tokens, "position_offsets": mask.sum(1) - 1, "tree_mask": mask}
        for buffer in self._tree.values():
            own = torch.from_numpy(values[str(buffer.spec.feeds)])
            buffer.view(self._largest)[row].copy_(own, non_blocking=True)

    def download_trees(self) -> None:
        self._seen_bytes.copy_(self._next_bytes, non_blocking=True)

    def drafted_paths(self, row: int, nodes: int) -> list[TokenPath]:
        """Of the first nodes of a tree that was downloaded."""
        names = ("next_flat_tokens", "spec_decoding_mask")
        tokens, mask = (self._seen_tree[name].view(self._largest)[row].numpy() for name in names)
        return [tuple(tokens[ancestors][1:].tolist()) for ancestors in mask[:nodes]]

    def move_row(self, source: int, target: int) -> None:
        self._copy_tree(self._tree, source, target)

    def _copy_tree(self, buffers: Mapping[str, Buffer], source: int, target: int) -> None:
        for name, tree in self._tree.items():
            tree.view(self._largest)[target] = buffers[name].view(self._largest)[source]


def _pack(specs: Sequence[TensorSpec], signature: Signature, memory: Tensor) -> dict[str, Buffer]:
    """An aligned buffer for each tensor, in one run of bytes."""
    parts = zip(specs, memory.split(_aligned_sizes(specs, signature)), strict=True)
    return {spec.name: Buffer(spec, part.view(getattr(torch, spec.dtype))) for spec, part in parts}


def _aligned_sizes(specs: Sequence[TensorSpec], signature: Signature) -> list[int]:
    return [math.ceil(largest_bytes(spec, signature) / ALIGNMENT) * ALIGNMENT for spec in specs]
