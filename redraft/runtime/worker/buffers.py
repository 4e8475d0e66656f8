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
from redraft.format.tensors import Role, Signature, TensorSpec
from redraft.runtime.worker.batch import HostTree, TokenPath
from redraft.runtime.worker.device import ALIGNMENT, Device

Values = Sequence[int] | npt.NDArray[Any]  # those of one input, flattened
Uploads = Mapping[str, Values]  # by the inputs' names
Arrays = Mapping[str, npt.NDArray[Any]]  # the host's copies of outputs, by name


class Buffer:
    """Room for a tensor's largest shape. A smaller shape is packed at its start."""

    def __init__(self, spec: TensorSpec, flat: Tensor) -> None:
        self.spec = spec
        self.flat = flat
        self._views: dict[Hashable, Tensor] = {}  # by the sizes of the tensor's dynamic axes
        dynamic_axes = [axis for axis in spec.axes if isinstance(axis, str)]
        self._view_key = itemgetter(*dynamic_axes) if dynamic_axes else lambda sizes: None

    def view(self, sizes: Mapping[str, int]) -> Tensor:
        """Return the tensor, with its dynamic axes at these sizes.

        The same shape gives the same object, so an executor can skip what has not changed.
        """
        key = self._view_key(sizes)
        if key not in self._views:
            shape = self.spec.shape(sizes)
            self._views[key] = self.flat[: math.prod(shape)].view(shape)
        return self._views[key]


class Arena:
    """Small tensors side by side, on the host and on the device, so that one copy moves all."""

    def __init__(
        self, specs: Sequence[TensorSpec], signature: Signature, device: Device, memory: Tensor
    ) -> None:
        """`memory` is the bytes on the device that hold the tensors."""
        self._on_device = memory
        self._on_host = device.host_bytes(len(memory))
        self.buffers = _pack(specs, signature, self._on_device)
        host_buffers = _pack(specs, signature, self._on_host)
        self._host_arrays = {name: buffer.flat.numpy() for name, buffer in host_buffers.items()}

    def upload(self, values: Uploads) -> None:
        for name, flat in values.items():
            self._host_arrays[name][: len(flat)] = flat
        self._on_device.copy_(self._on_host, non_blocking=True)

    def download(self) -> None:
        self._on_host.copy_(self._on_device, non_blocking=True)

    def arrays(self, sizes: Mapping[str, int]) -> Arrays:
        """Return a view of the host's copy of every tensor, which each download refreshes."""
        arrays = {}
        for name, buffer in self.buffers.items():
            shape = buffer.spec.shape(sizes)
            arrays[name] = self._host_arrays[name][: math.prod(shape)].reshape(shape)
        return arrays


class StepBuffers:
    """Every tensor that a step binds, except for the KV cache and the sampling tables.

    A step verifies one tree for each row, and drafts the next. The two have separate buffers,
    since a step may not write over its inputs. The next tree is copied over the current one after
    each step: swapping the buffers would need twice as many CUDA graphs.
    """

    def __init__(
        self, signature: Signature, device: Device, also_uploaded: Sequence[TensorSpec] = ()
    ) -> None:
        self._largest = signature.largest
        upload_specs = [*_specs_with_role(signature, "upload"), *also_uploaded]
        readback_specs = _specs_with_role(signature, "readback")
        tree_specs = [spec for spec in signature.outputs if spec.role == "tree"]
        upload_size = sum(_aligned_sizes(upload_specs, signature))
        readback_size = sum(_aligned_sizes(readback_specs, signature))
        tree_size = sum(_aligned_sizes(tree_specs, signature))

        # The accepted paths and the next trees lie side by side, so that one broadcast gives
        # another rank all that its next step depends on.
        self.decisions = device.zeros([readback_size + tree_size], torch.uint8)
        upload_memory = device.zeros([upload_size], torch.uint8)
        self.uploads = Arena(upload_specs, signature, device, upload_memory)
        self.readback = Arena(readback_specs, signature, device, self.decisions[:readback_size])

        self.results = _allocate_role("result", signature, device)
        self.results |= _allocate_role("scratch", signature, device)
        self.tables = _allocate_role("table", signature, device)
        ranges = _allocate_role("range", signature, device)
        for buffer in ranges.values():
            buffer.flat.copy_(torch.arange(len(buffer.flat)))
        self._always_bound = (
            self.uploads.buffers | self.readback.buffers | self.results | ranges | self.tables
        )

        # All four sets of trees are keyed by the names of the step's outputs.
        self._tree_bytes = device.zeros([tree_size], torch.uint8)
        self._next_tree_bytes = self.decisions[readback_size:]
        self._downloaded_tree_bytes = device.host_bytes(tree_size)
        self._tree = _pack(tree_specs, signature, self._tree_bytes)
        self._next_tree = _pack(tree_specs, signature, self._next_tree_bytes)
        self._downloaded_tree = _pack(tree_specs, signature, self._downloaded_tree_bytes)
        self._host_tree = _pack(tree_specs, signature, device.host_bytes(tree_size))  # to upload
        self._host_arrays = {
            str(buffer.spec.feeds): buffer.view(self._largest).numpy()
            for buffer in self._host_tree.values()
        }
        self._max_nodes = self._host_arrays["tree_mask"].shape[1]
        for tree in (self._tree, self._next_tree, self._host_tree):
            # A row that only pads a call needs a valid tree too, in which each node sees itself.
            masks = tree["spec_decoding_mask"].view(self._largest)
            masks.diagonal(dim1=1, dim2=2).fill_(True)

    def bind(self, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        """Return a call's tensors, by name, with their dynamic axes at these sizes."""
        buffers = self._always_bound | self._next_tree | self._tree_inputs(sizes)
        return {name: buffer.view(sizes) for name, buffer in buffers.items()}

    def keep_trees(self) -> None:
        """Make the trees that a call drafted the inputs of the next, if it had every tree."""
        self._tree_bytes.copy_(self._next_tree_bytes)

    def keep_prompt_tree(self, row: int) -> None:
        """Give `row` the tree that was drafted in a call that it had to itself."""
        for name, buffer in self._tree.items():
            buffer.view(self._largest)[row] = self._next_tree[name].view(self._largest)[0]

    def swap_rows(self, first: int, second: int) -> None:
        for buffer in self._tree.values():
            trees = buffer.view(self._largest)
            swap(trees[first], trees[second])

    def write_trees(self, trees: Mapping[int, HostTree]) -> None:
        """Replace these rows' trees. The step treats the nodes after a tree's last as padding."""
        for row, tree in trees.items():
            nodes = len(tree.tokens)
            mask = _ancestor_mask(tree.parents, self._max_nodes)
            self._host_arrays["flat_tokens"][row, :nodes] = tree.tokens
            self._host_arrays["position_offsets"][row, :nodes] = mask.sum(1) - 1
            self._host_arrays["tree_mask"][row, :nodes] = mask
        for name, buffer in self._tree.items():
            on_host = self._host_tree[name].view(self._largest)
            for rows in _runs_of(sorted(trees)):
                buffer.view(self._largest)[rows].copy_(on_host[rows], non_blocking=True)

    def download_trees(self) -> None:
        """Start to copy the newly drafted trees to the host, for `drafted_paths`."""
        self._downloaded_tree_bytes.copy_(self._next_tree_bytes, non_blocking=True)

    def drafted_paths(self, row: int, nodes: int) -> list[TokenPath]:
        """Return the path to each of the first `nodes` nodes of a row's downloaded tree."""
        tokens = self._downloaded_tree["next_flat_tokens"].view(self._largest)[row].numpy()
        mask = self._downloaded_tree["spec_decoding_mask"].view(self._largest)[row].numpy()
        return [tuple(tokens[ancestors][1:].tolist()) for ancestors in mask[:nodes]]

    def _tree_inputs(self, sizes: Mapping[str, int]) -> dict[str, Buffer]:
        """Return the trees that the last step drafted, by the names of the step's inputs."""
        return {str(buffer.spec.feeds): buffer for buffer in self._tree.values()}


def swap(first: Tensor, second: Tensor) -> None:
    """Exchange the values of two tensors of one shape."""
    saved = first.clone()
    first.copy_(second)
    second.copy_(saved)


def _ancestor_mask(parents: Sequence[int], width: int) -> npt.NDArray[np.uint8]:
    """[nodes, width]: a node attends to itself and to its ancestors."""
    bits = [1]
    for node, parent in enumerate(parents[1:], start=1):
        bits.append(bits[parent] | 1 << node)
    size = math.ceil(width / 8)
    packed = np.frombuffer(b"".join([row.to_bytes(size, "little") for row in bits]), np.uint8)
    return np.unpackbits(packed.reshape(-1, size), axis=1, count=width, bitorder="little")


def _runs_of(rows: Sequence[int]) -> list[slice]:
    """Sorted rows as runs of consecutive ones, so that one copy serves each run."""
    runs: list[slice] = []
    for row in rows:
        start = runs.pop().start if runs and runs[-1].stop == row else row
        runs.append(slice(start, row + 1))
    return runs


def _specs_with_role(signature: Signature, role: Role) -> list[TensorSpec]:
    return [spec for spec in signature.tensors.values() if spec.role == role]


def allocate(spec: TensorSpec, signature: Signature, device: Device) -> Buffer:
    flat = device.zeros([largest_size(spec, signature)], getattr(torch, spec.dtype))
    return Buffer(spec, flat)


def _allocate_role(role: Role, signature: Signature, device: Device) -> dict[str, Buffer]:
    specs = _specs_with_role(signature, role)
    return {spec.name: allocate(spec, signature, device) for spec in specs}


def _pack(specs: Sequence[TensorSpec], signature: Signature, memory: Tensor) -> dict[str, Buffer]:
    """Divide one run of bytes into an aligned buffer for each tensor."""
    parts = memory.split(_aligned_sizes(specs, signature))
    return {
        spec.name: Buffer(spec, part.view(getattr(torch, spec.dtype)))
        for spec, part in zip(specs, parts, strict=True)
    }


def _aligned_sizes(specs: Sequence[TensorSpec], signature: Signature) -> list[int]:
    """Return the bytes of each tensor's largest shape, rounded up to the alignment."""
    return [math.ceil(largest_bytes(spec, signature) / ALIGNMENT) * ALIGNMENT for spec in specs]
