"""Attention in TensorRT's native layers.

By TensorRT-RTX 1.7's kernel list, the fused kernel reads a cache in place only if:

- every target is sm_89 or later;
- keys and values have separate caches, and each is given whole, with a mask over its capacity;
- the queries are an input or an output of the network;
- there are more query heads than key-value heads.

The kernel then gets a table of the tiles that the mask leaves alive. If one of them fails, TensorRT
copies the capacity once for each query head, so for Ampere we copy the live context ourselves.
"""

import math
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from redraft.format.tensors import Bounds, Profile
from redraft.plugins.emitter import Emitter
from redraft.plugins.lowering.lower_attention import (
    Operands,
    Sizes,
    append_to_rows,
    count_to,
    fixed_sizes,
    gather_heads,
    read_context,
    shaped_like,
    size_of,
    soft_capped,
    weighted_values,
    write_to_pool,
)

TILE = 64  # cache slots in a tile of the fused kernel
_FUSED_HEAD_SIZES = {"float16": (64, 80, 96, 128, 256), "bfloat16": (64, 80, 96, 128)}
# The kernel for one node gets no table of tiles, so its cost would follow the capacity.
_LEAST_NODES = 2
# Over a pool, a tile of queries reads the contexts of all the requests in it, one after the other.
# Padding each request to this many spreads a batch over more tiles, and so over more of the GPU.
_LEAST_POOL_NODES = 16


def attention_fuses(dtype: str, head_size: int) -> bool:
    return head_size in _FUSED_HEAD_SIZES.get(dtype.lower(), ())


@dataclass(frozen=True)
class CachedAttention:
    in_place: bool  # whether every GPU that the plan is for can read a cache in place

    def linear(self, op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
        query, new, cache, lengths, mask, *sinks = inputs
        sizes = Sizes(**attributes)
        keys, values = _append(op, cache, new, lengths)
        operands = Operands(query, keys, values, mask, *sinks)
        if self._reads_in_place(operands, sizes):
            attended = _attend_to_rows(op, operands, sizes)
        else:
            live = [op("Slice", x, [0], size_of(op, mask, 3), [2]) for x in (keys, values)]
            attended = _attend(op, operands._replace(keys=live[0], values=live[1]), sizes)
        return attended, _joined(op, keys, values, cache)

    def paged(self, op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
        query, new, pool, _, mask, slots, *sinks = inputs
        sizes = Sizes(**attributes)
        operands = Operands(query, *_halves(op, new), mask, *sinks)
        in_place = self._reads_in_place(operands, sizes)
        if in_place:
            operands = _confine_overflows(op, operands)
        key_pool, value_pool = _halves(op, pool)
        keys = write_to_pool(op, key_pool, operands.keys)
        values = write_to_pool(op, value_pool, operands.values)
        if in_place:
            attended = _attend_to_pool(
                op, operands._replace(keys=keys, values=values), slots, sizes
            )
        else:
            live = [gather_heads(op, x, slots, range(sizes.kv_heads)) for x in (keys, values)]
            attended = _attend(op, operands._replace(keys=live[0], values=live[1]), sizes)
        return attended, _joined(op, keys, values, pool)

    def _reads_in_place(self, operands: Operands, sizes: Sizes) -> bool:
        return self.in_place and _fuses(operands, sizes) and not operands.mask_is_bias


def attention(op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
    return (_attend(op, Operands(*inputs), Sizes(**attributes)),)


def store_nodes(op: Emitter, *inputs: ir.Value, paged: int) -> tuple[ir.Value, ...]:
    new, cache, lengths = inputs
    if paged:
        pairs = zip(_halves(op, cache), _halves(op, new), strict=True)
        keys, values = (write_to_pool(op, pool, nodes) for pool, nodes in pairs)
    else:
        keys, values = _append(op, cache, new, lengths)
    return (_joined(op, keys, values, cache),)


def read_both(op: Emitter, *inputs: ir.Value) -> tuple[ir.Value, ...]:
    cache, rows, slots = inputs
    parts = (read_context(op, half, rows, slots) for half in _halves(op, cache))
    return (op("Concat", *parts, axis=1),)


def query_axes(profile: Profile) -> Profile:
    """The axes of the outputs that hold the queries."""
    pairs = zip(profile["batch"], profile["nodes"], strict=True)
    return {
        "padded_nodes": Bounds(*(max(nodes, _LEAST_NODES) for nodes in profile["nodes"])),
        "packed_nodes": Bounds(*(rows * max(nodes, _LEAST_POOL_NODES) for rows, nodes in pairs)),
    }


def _attend_to_rows(op: Emitter, operands: Operands, sizes: Sizes) -> ir.Value:
    nodes = size_of(op, operands.mask, 2)
    padded_nodes = _maybe_more_than_a_tile(op, op("Max", nodes, [_LEAST_NODES]), operands.mask)
    sources = op("Min", count_to(op, padded_nodes), op("Sub", nodes, [1]))
    query, mask = (op("Gather", x, sources, axis=2) for x in (operands.query, operands.mask))
    mask = _widened(op, mask, fixed_sizes(operands.keys)[2])
    padded = operands._replace(query=query, mask=mask)
    attended = _attend_in_place(op, padded, sizes, "batch", "padded_nodes")
    return op("Gather", attended, count_to(op, nodes), axis=2)


def _attend_to_pool(op: Emitter, operands: Operands, slots: ir.Value, sizes: Sizes) -> ir.Value:
    """All requests' nodes are the queries of one row, with a mask over the whole pool."""
    heads, _, head_size, _ = sizes
    pool_size = fixed_sizes(operands.keys)[2]
    sources, places = _packing(op, operands.mask)
    query = op(
        "Reshape", op("Transpose", operands.query, perm=[1, 0, 2, 3]), [1, heads, -1, head_size]
    )
    mask = op(
        "Reshape", _mask_over_pool(op, operands.mask, slots, pool_size), [1, 1, -1, pool_size]
    )
    query, mask = (op("Gather", x, sources, axis=2) for x in (query, mask))
    attended = _attend_in_place(
        op, operands._replace(query=query, mask=mask), sizes, 1, "packed_nodes"
    )
    by_request = op("Gather", op("Reshape", attended, [heads, -1, head_size]), places, axis=1)
    return op("Transpose", by_request, perm=[1, 0, 2, 3])


def _packing(op: Emitter, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    """For each packed query its node among the B * N, and for each node [B, N] its packed query.

    By gathers, since TensorRT finds no kernel after a reshape that merges B with a fixed size."""
    batch, nodes = size_of(op, mask, 0), size_of(op, mask, 2)
    stride = op("Max", nodes, [_LEAST_POOL_NODES])
    place = count_to(op, _maybe_more_than_a_tile(op, op("Mul", batch, stride), mask))
    request = op("Div", place, stride)
    node = op("Min", op("Sub", place, op("Mul", request, stride)), op("Sub", nodes, [1]))
    starts = op("Unsqueeze", op("Mul", count_to(op, batch), stride), [1])
    return op("Add", op("Mul", request, nodes), node), op("Add", starts, count_to(op, nodes))


def _attend_in_place(
    op: Emitter, operands: Operands, sizes: Sizes, rows: int | str, nodes: str
) -> ir.Value:
    """`rows` and `nodes` are the queries' axes. A head that is in no group is given twice."""
    query, keys, values, mask, _ = operands
    is_grouped = sizes.heads > sizes.kv_heads
    heads = sizes.heads if is_grouped else 2 * sizes.heads
    if not is_grouped:
        query = op("Gather", query, [head // 2 for head in range(heads)], axis=1)
    query.type = keys.type
    op.make_output(query, [rows, heads, nodes, sizes.head_size])
    attended = op("Attention", query, keys, values, mask)
    return attended if is_grouped else op("Slice", attended, [0], [heads], [1], [2])


def _mask_over_pool(op: Emitter, mask: ir.Value, slots: ir.Value, pool_size: int) -> ir.Value:
    """From a mask over positions, [B, 1, N, S], one over the slots that hold them."""
    context = size_of(op, mask, 3)
    unused = op("Expand", context, op("Concat", size_of(op, mask, 0), [pool_size], axis=0))
    positions = op("Expand", count_to(op, context), op("Shape", slots))
    unused, positions = (op("Cast", x, to=ir.DataType.INT32) for x in (unused, positions))
    by_slot = op("Unsqueeze", op("ScatterElements", unused, slots, positions, axis=1), [1, 2])
    by_slot = op("Expand", by_slot, op("Concat", op("Shape", mask, end=3), [pool_size], axis=0))
    with_unused = op("Pad", op("Cast", mask, to=ir.DataType.INT32), [0, 1], None, [3])
    return op("Cast", op("GatherElements", with_unused, by_slot, axis=3), to=ir.DataType.BOOL)


def _confine_overflows(op: Emitter, operands: Operands) -> Operands:
    """A NaN spreads even where it is masked, and every request reads the pool. So keys and values
    that are not finite become zero, and their own request's queries become NaN instead."""
    query, keys, values, *_ = operands
    zero, nan, infinity = (op("Cast", x, to=query.dtype) for x in (0.0, math.nan, math.inf))
    finite = [op("Less", op("Abs", x), infinity) for x in (keys, values)]
    faults = op("ReduceMax", op("Where", op("And", *finite), 0.0, 1.0), [1, 2, 3])
    return operands._replace(
        query=op("Where", op("Greater", faults, 0.0), nan, query),
        keys=op("Where", finite[0], keys, zero),
        values=op("Where", finite[1], values, zero),
    )


def _maybe_more_than_a_tile(op: Emitter, queries: ir.Value, mask: ir.Value) -> ir.Value:
    """The same number, with a zero added that TensorRT cannot tell is zero.

    TensorRT-RTX 1.7 fails to compile one row of queries whose number varies within a single tile,
    as with --max-batch-size 1. Its table of tiles then has two ops of one name."""
    context = size_of(op, mask, 3)
    halves = op("Add", op("Div", context, [2]), op("Div", op("Add", context, [1]), [2]))
    zero = op("Min", op("Max", op("Sub", halves, context), [0]), [1])
    return op("Add", queries, op("Mul", zero, [TILE]))


def _widened(op: Emitter, mask: ir.Value, capacity: int) -> ir.Value:
    pads = op("Concat", [0], op("Sub", [capacity], size_of(op, mask, 3)), axis=0)
    padded = op("Pad", op("Cast", mask, to=ir.DataType.INT32), pads, None, [3])
    return op("Cast", op("Reshape", padded, [0, 1, 0, capacity]), to=ir.DataType.BOOL)


def _append(
    op: Emitter, cache: ir.Value, new: ir.Value, lengths: ir.Value
) -> tuple[ir.Value, ir.Value]:
    pairs = zip(_halves(op, cache), _halves(op, new), strict=True)
    keys, values = (append_to_rows(op, half, nodes, lengths) for half, nodes in pairs)
    return keys, values


def _halves(op: Emitter, joined: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The keys and the values. The step joins them, and the builder cancels the two ops."""
    keys, values = op.several("Split", 2, joined, axis=1, num_outputs=2)
    if joined.shape is not None:
        _, heads, slots, size = fixed_sizes(joined)
        keys.shape = values.shape = ir.Shape([None, heads // 2, slots, size])
    keys.type = values.type = joined.type
    return keys, values


def _joined(op: Emitter, keys: ir.Value, values: ir.Value, cache: ir.Value) -> ir.Value:
    return shaped_like(cache, op("Concat", keys, values, axis=1))


def _fuses(operands: Operands, sizes: Sizes) -> bool:
    assert operands.query.dtype is not None
    is_plain = not sizes.soft_cap and operands.sinks is None
    return is_plain and attention_fuses(operands.query.dtype.name, sizes.head_size)


def _attend(op: Emitter, operands: Operands, sizes: Sizes) -> ir.Value:
    heads, kv_heads, head_size, cap = sizes
    if _fuses(operands, sizes):
        # Undecomposable, it fails the build unless the kernel fuses, which proves that it does.
        return op("Attention", *operands[:4])
    if head_size % 8 == 0 and not cap and operands.sinks is None:  # the op has neither
        return op("Attention", *operands[:4], TRT_decomposable=1)
    # At other sizes TensorRT fails on the Attention op, even to decompose it.
    query, keys, values = (op("Cast", x, to=ir.DataType.FLOAT) for x in operands[:3])
    keys, values, mask = (op("Unsqueeze", x, [2]) for x in (keys, values, operands.mask))
    grouped = op("Reshape", query, [0, kv_heads, heads // kv_heads, -1, head_size])
    scores = op("MatMul", grouped, op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
    scores = soft_capped(op, op("Mul", scores, head_size**-0.5), cap)
    if operands.mask_is_bias:
        bias = op("Reshape", mask, [0, kv_heads, heads // kv_heads, -1, 0])
        scores = op("Add", scores, op("Cast", bias, to=ir.DataType.FLOAT))
    else:
        scores = op("Where", mask, scores, -math.inf)
    return weighted_values(op, scores, values, operands, sizes)
