"""Copying some slots of every layer at once: one gather and one scatter, with no allocation."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from redraft.runtime.worker.device import Device


class SlotCopier:
    """Use it at most once between two synchronisations, since it has one upload buffer."""

    def __init__(self, source: Tensor, target: Tensor, heads: int, most: int, device: Device):
        """Both tensors are [caches, places, head size]. `most` bounds the tokens of a copy."""
        self._source, self._target, self._heads = source, target, np.arange(heads)
        self._host = device.host_bytes(2 * most * heads * 8).view(torch.int64)
        self._places = device.zeros(self._host.shape, torch.int64)
        self._scratch = device.zeros([len(source) * most * heads * source.shape[2]], source.dtype)

    def copy(self, pairs: Sequence[tuple[int, int]], head_strides: tuple[int, int]) -> None:
        """Each pair is where a token's first head lies and where it goes. All are read first."""
        if not pairs:
            return
        places = np.array(pairs).T[:, :, None] + np.outer(head_strides, self._heads)[:, None]
        self._host.numpy()[: places.size] = places.ravel()
        self._places.copy_(self._host, non_blocking=True)
        sources, targets = self._places[: places.size].view(2, -1)
        tensors, _, size = self._source.shape
        scratch = self._scratch[: tensors * len(sources) * size].view(tensors, -1, size)
        torch.index_select(self._source, 1, sources, out=scratch)
        self._target.index_copy_(1, targets, scratch)
