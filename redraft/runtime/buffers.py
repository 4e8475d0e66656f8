"""The buffers of one step, allocated once from the manifest's declarations."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor

from redraft.runtime.device import ALIGNMENT, Device
from redraft.tensors import Signature, TensorSpec

Uploads = Mapping[str, Sequence[float]]  # the values of inputs, flattened
Arrays = Mapping[str, npt.NDArray[Any]]


class Buffer:
    """Room for a tensor's largest shape. A smaller one is packed at its start."""

    def __init__(self, spec: TensorSpec, flat: Tensor) -> None:
        self.spec, self.flat = spec, flat
        self._views: dict[Hashable, Tensor] = {}
        self._sizes_of = _sizes_getter([spec])

    def view(self, sizes: Mapping[str, int]) -> Tensor:
        """The same shape gives the same object, so an executor can skip what has not changed."""
        if (key := self._sizes_of(sizes)) not in self._views:
            shape = self.spec.shape(sizes)
            self._views[key] = self.flat[: math.prod(shape)].view(shape)
        return self._views[key]


class Arena:
    """Small tensors side by side, on the host and on the device, so that one copy moves all."""

    def __init__(self, specs: Sequence[TensorSpec], signature: Signature, device: Device) -> None:
        dtypes = [getattr(torch, spec.dtype) for spec in specs]
        sizes = [
            -(-largest_size(spec, signature) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            for spec, dtype in zip(specs, dtypes, strict=True)
        ]
        self._host, self._device = (
            device.host_bytes(sum(sizes)),
            device.zeros([sum(sizes)], torch.uint8),
        )
        parts = list(
            zip(specs, dtypes, self._host.split(sizes), self._device.split(sizes), strict=True)
        )
        self._arrays = {spec.name: host.view(dtype).numpy() for spec, dtype, host, _ in parts}
        self.buffers = {spec.name: Buffer(spec, part.view(dtype)) for spec, dtype, _, part in parts}
        self._shaped: dict[Hashable, Arrays] = {}
        self._sizes_of = _sizes_getter(specs)

    def upload(self, values: Uploads) -> None:
        for name, flat in values.items():
            if flat:  # an engine without a stage has no input for its empty list
                self._arrays[name][: len(flat)] = flat
        self._device.copy_(self._host, non_blocking=True)

    def download(self) -> None:
        self._host.copy_(self._device, non_blocking=True)

    def arrays(self, sizes: Mapping[str, int]) -> Arrays:
        """The host's side of every tensor."""
        if (key := self._sizes_of(sizes)) not in self._shaped:
            shapes = {name: buffer.spec.shape(sizes) for name, buffer in self.buffers.items()}
            self._shaped[key] = {
                name: self._arrays[name][: math.prod(shape)].reshape(shape)
                for name, shape in shapes.items()
            }
        return self._shaped[key]


class StepBuffers:
    """All that a step binds, but the cache and the requests' settings."""

    def __init__(self, signature: Signature, device: Device) -> None:
        specs = signature.tensors

        def with_role(role: str) -> list[TensorSpec]:
            return [spec for spec in specs.values() if spec.role == role]

        def allocate(spec: TensorSpec) -> Buffer:
            dtype = getattr(torch, spec.dtype)
            return Buffer(spec, device.zeros([largest_size(spec, signature)], dtype))

        self.uploads = Arena([*with_role("upload"), specs["flat_tokens"]], signature, device)
        self.readback = Arena(with_role("readback"), signature, device)
        self.results = {spec.name: allocate(spec) for spec in with_role("result")}
        ranges = {spec.name: allocate(spec) for spec in with_role("range")}
        for buffer in ranges.values():
            buffer.flat.copy_(torch.arange(len(buffer.flat)))
        self._fixed = self.uploads.buffers | self.readback.buffers | self.results | ranges

        # Fed tokens are a chain: their depths count up, and their mask is a triangle.
        self._chains: dict[int, dict[str, Buffer]] = {}  # by width
        for profile in signature.profiles.values():
            width = profile["width"].max
            depths, mask = (allocate(specs[name]) for name in ("position_offsets", "tree_mask"))
            depths.flat.copy_(torch.arange(len(depths.flat)) % width)
            triangle = torch.ones(width, width, dtype=torch.bool).tril().flatten()
            mask.flat.copy_(triangle[torch.arange(len(mask.flat)) % width**2])
            self._chains[width] = {buffer.spec.name: buffer for buffer in (depths, mask)}

        self._tree_outputs = [spec for spec in signature.outputs if spec.role == "tree"]
        self._tree, self._next_tree = ([allocate(s) for s in self._tree_outputs] for _ in range(2))
        self._largest = signature.largest

    def bind(self, sizes: Mapping[str, int], *, fed: bool) -> dict[str, Tensor]:
        """The nodes are the last step's tree, or if `fed` the tokens that the host has uploaded."""
        buffers = self._fixed | {buffer.spec.name: buffer for buffer in self._next_tree}
        if fed:
            buffers |= self._chains[sizes["width"]]
        else:
            buffers |= {str(buffer.spec.feeds): buffer for buffer in self._tree}
        return {name: buffer.view(sizes) for name, buffer in buffers.items()}

    def swap_trees(self) -> None:
        """After a decode step, its outputs become the next one's inputs."""
        self._tree, self._next_tree = self._next_tree, self._tree

    def keep_prompt_tree(self, row: int) -> None:
        self._copy_tree(self._next_tree, 0, row)

    def move_row(self, source: int, target: int) -> None:
        self._copy_tree(self._tree, source, target)

    def _copy_tree(self, buffers: Iterable[Buffer], source: int, target: int) -> None:
        for old, new in zip(buffers, self._tree, strict=True):
            new.view(self._largest)[target] = old.view(self._largest)[source]


def largest_size(spec: TensorSpec, signature: Signature) -> int:
    return max(math.prod(spec.bounds(profile)[2]) for profile in signature.profiles.values())


def _sizes_getter(specs: Sequence[TensorSpec]) -> Callable[[Mapping[str, int]], Hashable]:
    """Picks the sizes that the shapes depend on, which is quicker than working the shapes out."""
    named = {axis for spec in specs for axis in spec.axes if isinstance(axis, str)}
    return itemgetter(*named) if named else lambda sizes: None
