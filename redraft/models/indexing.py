"""Indexing and reductions, in the forms that export to one cheap ONNX op that TensorRT accepts."""

from collections.abc import Callable

import torch
from torch import Tensor

from redraft.plugins import exporting


def has_rows(rows: Tensor) -> bool:
    """Whether the stage for `rows` must run. An exported graph always has it, even over none."""
    return exporting() or rows.shape[0] > 0


def rows_of(x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def with_rows(x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """A copy of `x` whose `rows` hold `values`."""
    if not exporting():
        return x.index_put((rows,), values)
    if x.dtype == torch.bool:  # TensorRT cannot scatter booleans
        return with_rows(x.int(), rows, values.int()) > 0
    return _onnx("ScatterND", (x, rows[:, None], values), x.shape)


def over_rows(rows: Tensor | None, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `function` to the `rows` of x, or to all if that is None. The other rows are zero.

    If `rows` is empty, no weight is read, which is how a sublayer is skipped.
    """
    if rows is None:
        return function(x)
    computed = function(rows_of(x, rows))
    return with_rows(x.new_zeros(x.shape[0], computed.shape[1]), rows, computed)


def take(x: Tensor, index: Tensor, rows: Tensor | None = None) -> Tensor:
    """x[rows[r], index[r, j]], for x [B, K, C] and index [R, J]. `rows` defaults to all."""
    if not exporting():
        if rows is None:
            return x.gather(1, index[:, :, None].expand(-1, -1, x.shape[2]))
        return torch.embedding(x.flatten(0, 1), rows[:, None] * x.shape[1] + index)
    shape = (*index.shape, x.shape[2])
    if rows is None:
        return _onnx("GatherND", (x, index[:, :, None]), shape, batch_dims=1)
    # x is indexed by pairs, since TensorRT would copy it to flatten it.
    pairs = torch.stack([rows[:, None].expand_as(index), index], dim=2)
    return _onnx("GatherND", (x, pairs), shape)


def count(flags: Tensor, dim: int = -1) -> Tensor:
    """How many flags are set. TensorRT does not reduce booleans."""
    return flags.long().sum(dim)


def quotient(x: Tensor, divisor: Tensor) -> Tensor:
    """Divide non-negative integers x [..., 1] by `divisor` [K], and round down."""
    if exporting():  # torch's own export divides in fp32, which loses bits
        return _onnx("Div", (x, divisor), (*x.shape[:-1], divisor.shape[0]))
    return x // divisor


def _onnx(op: str, inputs: tuple[Tensor, ...], shape: tuple[int, ...], **attributes: int) -> Tensor:
    """Export one ONNX op, whose result has `shape` and the dtype of its first input."""
    return torch.onnx.ops.symbolic(op, inputs, {**attributes}, dtype=inputs[0].dtype, shape=shape)
