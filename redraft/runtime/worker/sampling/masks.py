"""The table on the device that holds the token masks of a call's constrained requests."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from redraft.runtime.worker.device import Device


class MaskTable:
    """Each entry has a bit for each token, which bans that token if it is set.

    Entry 0 stays zero, for the nodes that have no mask.
    """

    def __init__(self, table: Tensor, device: Device) -> None:
        self._table = table
        self._host_table = device.host_bytes(table.nbytes).view(table.dtype).view(table.shape)
        self._host_array = self._host_table.numpy()
        self.entries: dict[int, list[int]] = {}  # for each row of the last call, each node's entry

    def upload(self, masks: Mapping[int, Sequence[bytes]]) -> None:
        """Store each row's masks, whose set bits allow tokens. Equal masks share an entry."""
        entry_of: dict[bytes, int] = {}
        self.entries = {
            row: [entry_of.setdefault(mask, len(entry_of) + 1) for mask in node_masks]
            for row, node_masks in masks.items()
        }
        for mask, entry in entry_of.items():
            np.invert(np.frombuffer(mask, np.int32), out=self._host_array[entry])
        if entry_of:
            used = slice(1, 1 + len(entry_of))
            self._table[used].copy_(self._host_table[used], non_blocking=True)
