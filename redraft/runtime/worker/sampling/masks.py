"""The table on the device that holds a call's token masks."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from redraft.runtime.worker.device import Device


class MaskTable:
    """Its bits ban tokens. Row 0 stays zero, for the nodes that have no mask."""

    def __init__(self, table: Tensor, device: Device) -> None:
        self._table = table
        self._host = device.host_bytes(table.nbytes).view(table.dtype).view(table.shape)
        self._array = self._host.numpy()
        self.entries: dict[int, list[int]] = {}  # for each row of the last call, its nodes' masks

    def upload(self, masks: Mapping[int, Sequence[bytes]]) -> None:
        """Each mask has a bit for each allowed token. Equal ones are sent once."""
        places: dict[bytes, int] = {}
        self.entries = {
            row: [places.setdefault(mask, len(places) + 1) for mask in own]
            for row, own in masks.items()
        }
        for mask, place in places.items():
            np.invert(np.frombuffer(mask, np.int32), out=self._array[place])
        if used := len(places):
            self._table[1 : used + 1].copy_(self._host[1 : used + 1], non_blocking=True)

    def entries_of(self, rows: Sequence[int], nodes: int) -> list[int]:
        padded = ([*self.entries.get(row, ()), *[0] * nodes][:nodes] for row in rows)
        return [entry for own in padded for entry in own]
