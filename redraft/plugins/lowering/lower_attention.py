"""Attention in ONNX: the parts that the back ends share."""

from typing import NamedTuple

import onnx_ir as ir

from redraft.plugins.emitter import Emitter


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    soft_cap: float = 0.0  # of the scores; 0 for none


class Operands(NamedTuple):
    query: ir.Value  # [B, heads, N, head size]
    keys: ir.Value  # [B, key-value heads, S, head size]
    values: ir.Value
    mask: ir.Value  # as in a Context
    sinks: ir.Value | None = None  # [heads]

    @property
    def mask_is_bias(self) -> bool:
        return self.mask.dtype != ir.DataType.BOOL


def gather_heads(op: Emitter, cache: ir.Value, slots: ir.Value, heads: range) -> ir.Value:
    """[B, heads, S, head size]. `slots` [B, S] is where head 0 lies, in the flattened cache."""
    _, _, capacity, head_size = fixed_sizes(cache)
    offsets = op("Unsqueeze", [head * capacity for head in heads], [1])
    places = op("Add", op("Unsqueeze", slots, [1]), offsets)
    return op("Gather", op("Reshape", cache, [-1, head_size]), places)


def read_context(op: Emitter, cache: ir.Value, rows: ir.Value, slots: ir.Value) -> ir.Value:
    """Every head at `slots` [R or 1, S] of `rows` [R]."""
    _, heads, capacity, _ = fixed_sizes(cache)
    row_starts = op("Unsqueeze", op("Mul", rows, [heads * capacity]), [1])
    return gather_heads(op, cache, op("Add", row_starts, slots), range(heads))


def append_to_rows(op: Emitter, cache: ir.Value, new: ir.Value, at: ir.Value) -> ir.Value:
    return shaped_like(cache, op("TensorScatter", cache, new, at))


def write_to_pool(op: Emitter, pool: ir.Value, new: ir.Value) -> ir.Value:
    """Put the B * N nodes in the pool's first slots."""
    _, heads, _, head_size = fixed_sizes(pool)
    nodes = op("Reshape", op("Transpose", new, perm=[1, 0, 2, 3]), [1, heads, -1, head_size])
    return shaped_like(pool, op("TensorScatter", pool, nodes, [0]))


def soft_capped(op: Emitter, scores: ir.Value, cap: float) -> ir.Value:
    return op("Mul", op("Tanh", op("Mul", scores, 1 / cap)), cap) if cap else scores


def weighted_values(
    op: Emitter, scores: ir.Value, values: ir.Value, operands: Operands, sizes: Sizes
) -> ir.Value:
    """The end of a decomposed attention, from its masked fp32 scores, however they are grouped."""
    weights = op("Softmax", scores, axis=-1)
    attended = op("Reshape", op("MatMul", weights, values), [0, sizes.heads, -1, sizes.head_size])
    if operands.sinks is not None:
        most, its_weight = (op("ReduceMax", x, [-1]) for x in (scores, weights))
        log_total = op("Reshape", op("Sub", most, op("Log", its_weight)), [0, sizes.heads, -1, 1])
        sinks = op("Unsqueeze", op("Cast", operands.sinks, to=ir.DataType.FLOAT), [0, 2, 3])
        attended = op("Mul", attended, op("Sigmoid", op("Sub", log_total, sinks)))
    return op("CastLike", attended, operands.keys)


def count_along(op: Emitter, x: ir.Value, axis: int) -> ir.Value:
    """0, 1, 2 and so on, up to the size of that axis."""
    return count_to(op, size_of(op, x, axis))


def count_to(op: Emitter, end: ir.Value) -> ir.Value:
    return op("Range", *(op("Squeeze", bound) for bound in ([0], end, [1])))


def size_of(op: Emitter, x: ir.Value, axis: int) -> ir.Value:
    return op("Shape", x, start=axis, end=axis + 1)


def fixed_sizes(cache: ir.Value) -> list[int]:
    """A cache's shape, with -1 for a dynamic number of rows."""
    assert cache.shape is not None
    return [size if isinstance(size, int) else -1 for size in cache.shape]


def shaped_like(source: ir.Value, value: ir.Value) -> ir.Value:
    value.shape = source.shape
    value.type = source.type
    return value
