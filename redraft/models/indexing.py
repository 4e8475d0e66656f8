"""Indexing and reductions, in the forms that export to one cheap ONNX op that TensorRT accepts."""

from collections.abc import Callable

import torch
from torch import Tensor

from redraft.plugins import exporting


def has_rows(rows: Tensor) -> bool:
    """Whether a stage must run. A graph always has it, and may run it over no rows."""
    return exporting() or rows.shape[0] > 0


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def with_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A copy of `x` whose `rows` hold `values`."""
    if not exporting():
        return x.index_put((rows,), values)
    if x.dtype == torch.bool:  # which is not among the types of TensorRT's scatter
        return with_rows(x.int(), rows, values.int()) > 0
    return _onnx("ScatterND", (x, rows[:, None], values), x.shape)


def over_rows(rows: Tensor | None, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`function` of the `rows` of x, and zero in the others. With no row it reads no weight."""
    if rows is None:
        return function(x)
    computed = function(rows_of(x, rows))
    return with_rows(x.new_zeros(x.shape[0], computed.shape[1]), rows, computed)


def take(x: Tensor, index: Tensor, rows: Tensor | None = None) -> Tensor:
    """x[rows[r], index[r, j]], for x [B, K, C] and index [R, J]. `rows` defaults to all."""
    if rows is not None and not exporting():
        return torch.embedding(x.flatten(0, 1), rows[:, None] * x.shape[1] + index)
    if rows is not None:  # TensorRT would copy x to flatten it
        pairs = torch.stack([rows[:, None].expand_as(index), index], dim=2)
        return _onnx("GatherND", (x, pairs), (*index.shape, x.shape[2]))
    if exporting():
        return _onnx("GatherND", (x, index[:, :, None]), (*index.shape, x.shape[2]), batch_dims=1)
    return x.gather(1, index[:, :, None].expand(-1, -1, x.shape[2]))


def count(flags: Tensor, dim: int = -1) -> Tensor:
    """How many flags are set. TensorRT does not reduce booleans."""
    return flags.long().sum(dim)


def quotient(x: Tensor, divisor: Tensor) -> Tensor:
    """[..., 1] by [K], of integers from 0 up. torch's export divides in fp32, which loses bits."""
    if exporting():
        return _onnx("Div", (x, divisor), (*x.shape[:-1], divisor.shape[0]))
    return x // divisor


def _onnx(op: str, inputs: tuple[Tensor, ...], shape: tuple[int, ...], **attributes: int) -> Tensor:
    return torch.onnx.ops.symbolic(op, inputs, {**attributes}, dtype=inputs[0].dtype, shape=shape)
