"""Indexing and reductions, in the forms that export to one cheap ONNX op that TensorRT accepts."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def with_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A copy of `x` whose `rows` hold `values`."""
    return x.index_put((rows,), values)


def take(x: Tensor, index: Tensor, rows: Tensor | None = None) -> Tensor:
    """x[rows[r], index[r, j]], for x [B, K, C] and index [R, J]. `rows` defaults to all."""
    if rows is None:
        rows = torch.arange(x.shape[0], device=x.device)
    return F.embedding(rows[:, None] * x.shape[1] + index, x.flatten(0, 1))


def count(flags: Tensor, dim: int = -1) -> Tensor:
    """How many flags are set. TensorRT does not reduce booleans."""
    return flags.long().sum(dim)
