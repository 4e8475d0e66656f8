"""What the ranks of a split model exchange. On one rank these do nothing."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from redraft.plugins import exporting


class Collective(nn.Module):
    # Runs the collective over the process group. The torch executor sets it.
    exchange: Callable[[Tensor], Tensor]

    def __init__(self, ranks: int = 1) -> None:
        super().__init__()
        self.ranks = ranks

    def _exchange_or_export(self, op_type: str, x: Tensor, result_rows: int) -> Tensor:
        if not exporting():
            return self.exchange(x)
        return torch.onnx.ops.symbolic(
            f"redraft::{op_type}",
            (x,),
            {"ranks": self.ranks},
            dtype=x.dtype,
            shape=(result_rows, x.shape[1]),
            version=1,
        )


class AllReduce(Collective):
    def forward(self, x: Tensor) -> Tensor:
        """The sum of every rank's x, [rows, C]."""
        if self.ranks == 1:
            return x
        return self._exchange_or_export("AllReduce", x, result_rows=x.shape[0])


class AllGather(Collective):
    def forward(self, x: Tensor) -> Tensor:
        """Every rank's x side by side: [rows, C] -> [rows, ranks * C]."""
        rows, columns = x.shape
        stacked = self._exchange_or_export("AllGather", x, result_rows=self.ranks * rows)
        by_rank = stacked.view(self.ranks, rows, columns)
        return by_rank.transpose(0, 1).reshape(rows, self.ranks * columns)
