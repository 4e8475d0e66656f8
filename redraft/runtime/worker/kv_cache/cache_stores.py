"""The memory of the caches. Those of one shape share an allocation, so one copy serves them all."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.format.sizes import largest_size
from redraft.format.tensors import Signature, TensorSpec
from redraft.plugins.int8_cache import encode
from redraft.runtime.worker.buffers import Buffer
from redraft.runtime.worker.device import ALIGNMENT, Device
from redraft.runtime.worker.kv_cache.slot_copier import SlotCopier
from redraft.runtime.worker.shapes import Shape


class Move(NamedTuple):
    row: int  # of the store
    source: int  # a slot in it
    target: int


class Store:
    """Caches that the graph updates in place, so that each is both an input and an output."""

    def __init__(self, outputs: list[TensorSpec], signature: Signature, device: Device, most: int):
        self._outputs, self._inputs = outputs, [signature.tensors[str(s.feeds)] for s in outputs]
        rows, self._heads, self._length, _ = shape = self._inputs[0].shape(signature.largest)
        flat = side_by_side(self._inputs, signature, device)
        # [caches, rows, heads, slots, head size]
        self.slots = flat[:, : rows * self._heads * self._length].unflatten(1, shape[:3])
        source = self._source(flat, signature, device)
        self._copier = SlotCopier(source, flat, self._heads, most, device)

    def tensors(self, rows: slice, shape: Shape) -> dict[str, Tensor]:
        pairs = zip(self._outputs, self.slots[:, rows], strict=True)
        return {name: part for spec, part in pairs for name in (spec.name, str(spec.feeds))}

    def copy(self, moves: list[Move], nodes: int) -> None:
        row_size = self._heads * self._length
        pairs = [
            (row * row_size + source, row * row_size + target) for row, source, target in moves
        ]
        self._copier.copy(pairs, (self._length, self._length))

    def write(self, row: int, slots: Sequence[int], layers: Tensor) -> None:
        """Store `layers` [L, heads, slots, head size] in those caches that are the layers'."""
        half = layers.shape[1] // 2
        heads = {
            "past_key_value": slice(None),
            "past_key": slice(half),
            "past_value": slice(half, None),
        }
        for spec, cache in zip(self._inputs, self.slots[:, row], strict=True):
            kind, _, index = spec.name.rpartition("_")
            if kind in heads:
                part = layers[int(index), heads[kind]].to(cache.device)
                part = encode(part) if spec.dtype == "int8" else part.to(cache.dtype)
                cache[:, list(slots)] = part

    def _source(self, flat: Tensor, signature: Signature, device: Device) -> Tensor:
        return flat


class Int8Store(Store):
    """Pools that the graph only reads. It returns the nodes' codes, [B, heads, N, slot size]."""

    def tensors(self, rows: slice, shape: Shape) -> dict[str, Tensor]:
        pools = {spec.name: pool for spec, pool in zip(self._inputs, self.slots, strict=True)}
        return pools | fresh_views(self._fresh, shape)

    def copy(self, moves: list[Move], nodes: int) -> None:
        """A source counts through the B * N nodes."""
        pairs = [(s // nodes * self._heads * nodes + s % nodes, target) for _, s, target in moves]
        self._copier.copy(pairs, (nodes, self._length))

    def _source(self, flat: Tensor, signature: Signature, device: Device) -> Tensor:
        new = side_by_side(self._outputs, signature, device)
        self._fresh = buffers_in(new, self._outputs)
        return new


def make_stores(signature: Signature, device: Device, most_moves: int) -> list[Store]:
    by_shape, specs = defaultdict(list), signature.tensors
    for spec in signature.outputs:
        if spec.feeds and specs[spec.feeds].role == "cache":
            by_shape[spec.role, spec.axes, spec.dtype].append(spec)
    return [
        (Int8Store if role == "fresh" else Store)(outputs, signature, device, most_moves)
        for (role, _, _), outputs in by_shape.items()
    ]


def side_by_side(specs: Sequence[TensorSpec], signature: Signature, device: Device) -> Tensor:
    """[tensors, slots, last axis], with so many slots that every tensor's address is aligned."""
    size, dtype = int(specs[0].axes[-1]), getattr(torch, specs[0].dtype)
    multiple = ALIGNMENT // math.gcd(ALIGNMENT, size * dtype.itemsize)
    slots = math.ceil(largest_size(specs[0], signature) / size / multiple) * multiple
    return device.zeros([len(specs), slots, size], dtype)


def buffers_in(whole: Tensor, specs: Sequence[TensorSpec]) -> list[Buffer]:
    return [Buffer(spec, part.view(-1)) for spec, part in zip(specs, whole, strict=True)]


def fresh_views(buffers: Sequence[Buffer], shape: Shape) -> dict[str, Tensor]:
    axes = {"batch": shape.batch, "nodes": shape.nodes}
    return {buffer.spec.name: buffer.view(axes) for buffer in buffers}
