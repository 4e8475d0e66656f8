"""Attention in ONNX: the parts that the back ends share.

The T tokens of a call belong to B requests, and none has more than Q of them. A mask covers each
request's first S positions. A cache is [rows, heads, capacity, head size]. A paged cache, or pool,
has one row for all the requests.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from redraft.plugins.lowering.emitter import Emitter


class AttentionSizes(NamedTuple):
    """The attributes of an attention node."""

    heads: int
    kv_heads: int
    head_size: int
    soft_cap: float = 0.0  # of the scores; 0 for none

    @property
    def group_size(self) -> int:
        """The number of query heads that share one key-value head."""
        return self.heads // self.kv_heads


class PackingValues(NamedTuple):
    """The tensors of a `Packing`, which says what they hold."""

    starts: ir.Value  # [B]
    sizes: ir.Value  # [B]
    rows: ir.Value  # [T]
    offsets: ir.Value  # [T]
    grid: ir.Value  # [B, Q]


def packing_and_sinks(inputs: Sequence[ir.Value]) -> tuple[PackingValues, ir.Value | None]:
    """Name the last inputs of an attention over a cache: the packing, and then any sinks."""
    count = len(PackingValues._fields)
    return PackingValues(*inputs[:count]), inputs[count] if len(inputs) > count else None


class AttentionOperands(NamedTuple):
    """The query and the mask are as below, or else still packed: [T, heads, C]."""

    query: ir.Value  # [B, heads, Q, head size]
    keys: ir.Value  # [B, key-value heads, S, head size]
    values: ir.Value
    mask: ir.Value  # booleans [B, 1, Q, S], or a bias [B, heads, Q, S] to add to the scores
    sinks: ir.Value | None = None  # [heads]: a score that takes part in the softmax, with no value

    @property
    def mask_is_bias(self) -> bool:
        return self.mask.dtype != ir.DataType.BOOL


class CacheShape(NamedTuple):
    """The sizes of a cache that are fixed. Its number of rows may not be."""

    heads: int
    capacity: int
    head_size: int


def cache_shape(cache: ir.Value) -> CacheShape:
    """A size that is not fixed is given as -1."""
    assert cache.shape is not None
    return CacheShape(*(size if isinstance(size, int) else -1 for size in cache.shape[1:]))


def gather_heads(op: Emitter, cache: ir.Value, slots: ir.Value, heads: range) -> ir.Value:
    """Gather some of a cache's heads, giving [B, heads, S, head size].

    `slots` [B, S] says where head 0 lies, in the cache flattened to [-1, head size].
    """
    shape = cache_shape(cache)
    head_offsets = op("Unsqueeze", [head * shape.capacity for head in heads], [1])
    indices = op("Add", op("Unsqueeze", slots, [1]), head_offsets)
    return op("Gather", op("Reshape", cache, [-1, shape.head_size]), indices)


def row_starts(op: Emitter, cache: ir.Value, rows: ir.Value) -> ir.Value:
    """[R] -> [R, 1]: where each of `rows` starts, in the cache flattened to [-1, head size]."""
    shape = cache_shape(cache)
    return op("Unsqueeze", op("Mul", rows, [shape.heads * shape.capacity]), [1])


def gather_rows(op: Emitter, cache: ir.Value, rows: ir.Value, slots: ir.Value) -> ir.Value:
    """Gather every head at `slots` [R or 1, S] of `rows` [R], giving [R, heads, S, head size]."""
    flat_slots = op("Add", row_starts(op, cache, rows), slots)
    return gather_heads(op, cache, flat_slots, range(cache_shape(cache).heads))


def write_to_pool(op: Emitter, pool: ir.Value, new: ir.Value) -> ir.Value:
    """Put `new` [T, heads, head size] in the pool's first slots, and return the updated pool."""
    return declare_like(pool, op("TensorScatter", pool, as_one_row(op, new), [0]))


def as_one_row(op: Emitter, x: ir.Value) -> ir.Value:
    """[T, heads, C] -> [1, heads, T, C]."""
    return op("Transpose", op("Unsqueeze", x, [0]), perm=[0, 2, 1, 3])


def to_grid(op: Emitter, x: ir.Value, grid: ir.Value) -> ir.Value:
    """[T, heads, C] -> [B, heads, Q, C], where `grid` [B, Q] has each cell's token."""
    padded = op("Transpose", op("Gather", x, grid), perm=[0, 2, 1, 3])
    padded.type = x.type
    return padded


def from_grid(op: Emitter, x: ir.Value, packing: PackingValues) -> ir.Value:
    """[B, heads, Q, C] -> [T, heads, C]."""
    rows = op("Unsqueeze", packing.rows, [1])
    offsets = op("Unsqueeze", packing.offsets, [1])
    by_cell = op("Transpose", x, perm=[0, 2, 1, 3])
    return op("GatherND", by_cell, op("Concat", rows, offsets, axis=1))


def on_grid(op: Emitter, operands: AttentionOperands, grid: ir.Value) -> AttentionOperands:
    """The operands with their packed query and mask laid out on the grid."""
    query = to_grid(op, operands.query, grid)
    return operands._replace(query=query, mask=to_grid(op, operands.mask, grid))


def soft_capped(op: Emitter, scores: ir.Value, cap: float) -> ir.Value:
    """cap * tanh(scores / cap), unless the cap is 0."""
    if not cap:
        return scores
    return op("Mul", op("Tanh", op("Mul", scores, 1 / cap)), cap)


def weighted_values(
    op: Emitter,
    scores: ir.Value,
    values: ir.Value,
    operands: AttentionOperands,
    sizes: AttentionSizes,
) -> ir.Value:
    """Finish a decomposed attention, giving [B, heads, Q, head size] in the keys' type.

    The masked `scores` and the `values` are fp32. Their heads may be grouped in any way.
    """
    weights = op("Softmax", scores, axis=-1)
    attended = op("Reshape", op("MatMul", weights, values), [0, sizes.heads, -1, sizes.head_size])
    if operands.sinks is not None:
        # Each weight is exp(score) / total, so the largest of each gives the total's logarithm.
        largest_score = op("ReduceMax", scores, [-1])
        largest_weight = op("ReduceMax", weights, [-1])
        log_total = op("Sub", largest_score, op("Log", largest_weight))
        log_total = op("Reshape", log_total, [0, sizes.heads, -1, 1])
        # A sink takes its share of the softmax, and leaves this much to the real positions.
        sinks = op("Unsqueeze", op("Cast", operands.sinks, to=ir.DataType.FLOAT), [0, 2, 3])
        real_share = op("Sigmoid", op("Sub", log_total, sinks))
        attended = op("Mul", attended, real_share)
    return op("CastLike", attended, operands.keys)


def arange(op: Emitter, end: ir.Value) -> ir.Value:
    """0, 1, 2 and so on, below `end`, which has the shape [1]."""
    return op("Range", op("Squeeze", [0]), op("Squeeze", end), op("Squeeze", [1]))


def size_of(op: Emitter, x: ir.Value, axis: int) -> ir.Value:
    """The size of one axis at run time, as a tensor of shape [1]."""
    return op("Shape", x, start=axis, end=axis + 1)


def declare_like(source: ir.Value, value: ir.Value) -> ir.Value:
    """Return `value`, declared to have the shape and the type of `source`."""
    value.shape = source.shape
    value.type = source.type
    return value
