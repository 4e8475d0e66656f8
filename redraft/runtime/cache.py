"""The linear key-value cache: one allocation for all layers, with a row for each request."""

import torch
from torch import Tensor

from redraft.runtime.device import Device
from redraft.tensors import Signature


class LinearCache:
    def __init__(self, signature: Signature, device: Device) -> None:
        self._outputs = [spec for spec in signature.outputs if spec.role == "cache"]
        shape = self._outputs[0].shape(signature.largest)
        dtype = getattr(torch, self._outputs[0].dtype)
        # [2 * layers, rows, key-value heads, capacity, head size]
        self._slots = device.zeros([len(self._outputs), *shape], dtype)
        self._written = [0] * shape[0]  # how far into each row a step may have written
        self._bindings: dict[range, dict[str, Tensor]] = {}

    def bind(self, rows: range, context: int) -> dict[str, Tensor]:
        """Each layer's part of `rows`, as both the step's input and its output."""
        for row in rows:
            self._written[row] = max(self._written[row], context)
        if rows not in self._bindings:
            parts = zip(self._outputs, self._slots[:, rows.start : rows.stop], strict=True)
            self._bindings[rows] = {
                name: part for spec, part in parts for name in (spec.name, str(spec.feeds))
            }
        return self._bindings[rows]

    def compact(self, moves: list[tuple[int, int, int]]) -> None:
        """Close up accepted paths. A move is (row, from slot, to slot); all are read first."""
        if moves:
            rows, sources, targets = torch.tensor(moves).to(self._slots.device, non_blocking=True).T
            self._slots[:, rows, :, targets] = self._slots[:, rows, :, sources]

    def move_row(self, source: int, target: int, length: int) -> None:
        self._slots[:, target, :, :length] = self._slots[:, source, :, :length]
        self._written[target] = max(self._written[target], length)
        self.clear_row(source)

    def clear_row(self, row: int) -> None:
        """A NaN spreads even through a mask, so a row's next request must find none."""
        self._slots[:, row, :, : self._written[row]] = 0
        self._written[row] = 0
