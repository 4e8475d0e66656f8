"""Attention in TensorRT's native layers.

By TensorRT-RTX 1.7's kernel list, the fused kernel reads a cache in place only if:

- every target is sm_89 or later;
- keys and values have separate caches, and each is given whole, with a mask over its capacity;
- the queries are an input or an output of the network;
- there are more query heads than key-value heads.

The kernel then gets a table of the tiles that the mask leaves alive. If one of these conditions
fails, TensorRT copies the capacity once for each query head, so for Ampere we copy the live context
ourselves.

There are B requests with N nodes each, and the mask covers their first S positions. A cache holds
the keys' heads and then the values', and so does `new`, which has the nodes' own.
"""

import math
from typing import Any

import onnx_ir as ir

from redraft.format.tensors import Bounds, Profile
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.lowering.lower_attention import (
    AttentionOperands,
    AttentionSizes,
    append_to_rows,
    arange,
    cache_shape,
    declare_like,
    gather_heads,
    gather_rows,
    merge_requests,
    size_of,
    soft_capped,
    weighted_values,
    write_to_pool,
)

TILE = 64  # cache slots in a tile of the fused kernel
_FUSED_HEAD_SIZES = {"float16": (64, 80, 96, 128, 256), "bfloat16": (64, 80, 96, 128)}
# At other head sizes TensorRT fails on the Attention op, even to decompose it.
_ATTENTION_OP_HEAD_MULTIPLE = 8
# The kernel for one node gets no table of tiles, so its cost would follow the capacity.
_LEAST_NODES = 2
# Over a pool, a tile of queries reads the contexts of all the requests in it, one after the other.
# Padding each request to this many spreads a batch over more tiles, and so over more of the GPU.
_LEAST_POOL_NODES = 16


def attention_fuses(dtype: str, head_size: int) -> bool:
    """Whether TensorRT has a fused attention kernel for this dtype and head size."""
    return head_size in _FUSED_HEAD_SIZES.get(dtype.lower(), ())


def query_axes(profile: Profile) -> Profile:
    """The bounds of the axes of the graph's extra outputs, which hold the padded queries."""
    padded = [max(nodes, _LEAST_NODES) for nodes in profile["nodes"]]
    packed = [
        batch * max(nodes, _LEAST_POOL_NODES)
        for batch, nodes in zip(profile["batch"], profile["nodes"], strict=True)
    ]
    return {"padded_nodes": Bounds(*padded), "packed_nodes": Bounds(*packed)}


def attention(op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
    """Attention to keys and values that are in no cache."""
    return (_attend(op, AttentionOperands(*inputs), AttentionSizes(**attributes)),)


def cached_attention(
    op: Emitter,
    query: ir.Value,
    new: ir.Value,
    cache: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    sinks: ir.Value | None = None,
    *,
    in_place: bool,  # whether every GPU that the plan is for can read a cache in place
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Return the attended values and the updated cache, which has a row for each request."""
    sizes = AttentionSizes(**attributes)
    keys, values = _append_keys_and_values(op, cache, new, lengths)
    operands = AttentionOperands(query, keys, values, mask, sinks)
    if in_place and _can_read_in_place(operands, sizes):
        attended = _attend_to_rows(op, operands, sizes)
    else:
        live_keys = op("Slice", keys, [0], size_of(op, mask, 3), [2])
        live_values = op("Slice", values, [0], size_of(op, mask, 3), [2])
        attended = _attend(op, operands._replace(keys=live_keys, values=live_values), sizes)
    return attended, _join_keys_and_values(op, keys, values, cache)


def paged_attention(
    op: Emitter,
    query: ir.Value,
    new: ir.Value,
    pool: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    slots: ir.Value,  # [B, S], the pool's slot for each position
    sinks: ir.Value | None = None,
    *,
    in_place: bool,  # whether every GPU that the plan is for can read a cache in place
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Return the attended values and the updated pool, whose one row all the requests share."""
    sizes = AttentionSizes(**attributes)
    new_keys, new_values = _split_keys_and_values(op, new)
    operands = AttentionOperands(query, new_keys, new_values, mask, sinks)
    reads_in_place = in_place and _can_read_in_place(operands, sizes)
    if reads_in_place:
        operands = _confine_overflows(op, operands)

    key_pool, value_pool = _split_keys_and_values(op, pool)
    key_pool = write_to_pool(op, key_pool, operands.keys)
    value_pool = write_to_pool(op, value_pool, operands.values)
    if reads_in_place:
        operands = operands._replace(keys=key_pool, values=value_pool)
        attended = _attend_to_pool(op, operands, slots, sizes)
    else:
        live_keys = gather_heads(op, key_pool, slots, range(sizes.kv_heads))
        live_values = gather_heads(op, value_pool, slots, range(sizes.kv_heads))
        attended = _attend(op, operands._replace(keys=live_keys, values=live_values), sizes)
    return attended, _join_keys_and_values(op, key_pool, value_pool, pool)


def store_nodes(
    op: Emitter, new: ir.Value, cache: ir.Value, lengths: ir.Value, *, paged: int
) -> tuple[ir.Value, ...]:
    if paged:
        key_pool, value_pool = _split_keys_and_values(op, cache)
        new_keys, new_values = _split_keys_and_values(op, new)
        keys = write_to_pool(op, key_pool, new_keys)
        values = write_to_pool(op, value_pool, new_values)
    else:
        keys, values = _append_keys_and_values(op, cache, new, lengths)
    return (_join_keys_and_values(op, keys, values, cache),)


def read_context(
    op: Emitter, cache: ir.Value, rows: ir.Value, slots: ir.Value
) -> tuple[ir.Value, ...]:
    """Copy what a cache holds at `slots` of `rows`."""
    key_cache, value_cache = _split_keys_and_values(op, cache)
    keys = gather_rows(op, key_cache, rows, slots)
    values = gather_rows(op, value_cache, rows, slots)
    return (op("Concat", keys, values, axis=1),)


def _attend(op: Emitter, operands: AttentionOperands, sizes: AttentionSizes) -> ir.Value:
    """Attend to keys and values that hold just the S positions, in the best form that compiles."""
    query, keys, values, mask, _ = operands
    if _fuses(operands, sizes):
        # Since the op is not marked as decomposable, a build that succeeds proves that it fused.
        return op("Attention", query, keys, values, mask)
    if _is_plain(operands, sizes) and sizes.head_size % _ATTENTION_OP_HEAD_MULTIPLE == 0:
        return op("Attention", query, keys, values, mask, TRT_decomposable=1)
    return _attend_in_elementary_ops(op, operands, sizes)


def _is_plain(operands: AttentionOperands, sizes: AttentionSizes) -> bool:
    """TensorRT's Attention op has neither a soft cap nor sinks."""
    return not sizes.soft_cap and operands.sinks is None


def _fuses(operands: AttentionOperands, sizes: AttentionSizes) -> bool:
    dtype = operands.query.dtype
    assert dtype is not None
    return _is_plain(operands, sizes) and attention_fuses(dtype.name, sizes.head_size)


def _can_read_in_place(operands: AttentionOperands, sizes: AttentionSizes) -> bool:
    return _fuses(operands, sizes) and not operands.mask_is_bias


def _attend_in_elementary_ops(
    op: Emitter, operands: AttentionOperands, sizes: AttentionSizes
) -> ir.Value:
    """The scores are fp32, [B, key-value heads, heads in a group, N, S]."""
    query = op("Cast", operands.query, to=ir.DataType.FLOAT)
    keys = op("Cast", operands.keys, to=ir.DataType.FLOAT)
    values = op("Cast", operands.values, to=ir.DataType.FLOAT)
    keys = op("Unsqueeze", keys, [2])
    values = op("Unsqueeze", values, [2])
    mask = op("Unsqueeze", operands.mask, [2])
    grouped = op("Reshape", query, [0, sizes.kv_heads, sizes.group_size, -1, sizes.head_size])
    scores = op("MatMul", grouped, op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
    scores = soft_capped(op, op("Mul", scores, sizes.head_size**-0.5), sizes.soft_cap)
    if operands.mask_is_bias:
        bias = op("Reshape", mask, [0, sizes.kv_heads, sizes.group_size, -1, 0])
        scores = op("Add", scores, op("Cast", bias, to=ir.DataType.FLOAT))
    else:
        scores = op("Where", mask, scores, -math.inf)
    return weighted_values(op, scores, values, operands, sizes)


def _attend_to_rows(op: Emitter, operands: AttentionOperands, sizes: AttentionSizes) -> ir.Value:
    """Attend in place to whole caches that have a row for each request.

    The nodes are padded to _LEAST_NODES with copies of the last, and the mask to the capacity.
    """
    nodes = size_of(op, operands.mask, 2)
    padded_nodes = _hide_upper_bound(op, op("Max", nodes, [_LEAST_NODES]), operands.mask)
    source_nodes = op("Min", arange(op, padded_nodes), op("Sub", nodes, [1]))
    query = op("Gather", operands.query, source_nodes, axis=2)
    mask = op("Gather", operands.mask, source_nodes, axis=2)
    mask = _mask_over_capacity(op, mask, cache_shape(operands.keys).capacity)

    padded = operands._replace(query=query, mask=mask)
    attended = _attend_in_place(op, padded, sizes, batch_axis="batch", node_axis="padded_nodes")
    return op("Gather", attended, arange(op, nodes), axis=2)


def _attend_to_pool(
    op: Emitter, operands: AttentionOperands, slots: ir.Value, sizes: AttentionSizes
) -> ir.Value:
    """Attend in place to whole pools.

    All the requests' nodes are packed as the queries of one row, with a mask over the whole pool.
    """
    pool_size = cache_shape(operands.keys).capacity
    node_of_query, query_of_node = _packing_indices(op, operands.mask)
    query = merge_requests(op, operands.query, sizes.heads, sizes.head_size)
    mask = _mask_over_pool(op, operands.mask, slots, pool_size)
    mask = op("Reshape", mask, [1, 1, -1, pool_size])
    query = op("Gather", query, node_of_query, axis=2)
    mask = op("Gather", mask, node_of_query, axis=2)

    packed = operands._replace(query=query, mask=mask)
    attended = _attend_in_place(op, packed, sizes, batch_axis=1, node_axis="packed_nodes")
    attended = op("Reshape", attended, [sizes.heads, -1, sizes.head_size])
    by_head = op("Gather", attended, query_of_node, axis=1)  # [heads, B, N, head size]
    return op("Transpose", by_head, perm=[1, 0, 2, 3])


def _packing_indices(op: Emitter, mask: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return each packed query's node among the B * N, and each node's packed query, [B, N].

    A request is padded to _LEAST_POOL_NODES with copies of its last node. The packing is done by
    gathers, since TensorRT finds no kernel after a reshape that merges B with a fixed size.
    """
    batch = size_of(op, mask, 0)
    nodes = size_of(op, mask, 2)
    stride = op("Max", nodes, [_LEAST_POOL_NODES])
    queries = arange(op, _hide_upper_bound(op, op("Mul", batch, stride), mask))
    request = op("Div", queries, stride)
    padded_node = op("Sub", queries, op("Mul", request, stride))
    node = op("Min", padded_node, op("Sub", nodes, [1]))
    first_queries = op("Unsqueeze", op("Mul", arange(op, batch), stride), [1])
    node_of_query = op("Add", op("Mul", request, nodes), node)
    query_of_node = op("Add", first_queries, arange(op, nodes))
    return node_of_query, query_of_node


def _attend_in_place(
    op: Emitter,
    operands: AttentionOperands,
    sizes: AttentionSizes,
    batch_axis: int | str,
    node_axis: str,
) -> ir.Value:
    """Emit the Attention op so that it meets the last two of this module's conditions.

    The queries become an output of the graph, declared with `batch_axis` and `node_axis`. If the
    heads are not grouped, each query head is given twice, and half of the results are dropped.
    """
    query = operands.query
    heads = sizes.heads
    is_grouped = sizes.heads > sizes.kv_heads
    if not is_grouped:
        heads = 2 * sizes.heads
        query = op("Gather", query, [head // 2 for head in range(heads)], axis=1)
    query.type = operands.keys.type
    op.add_graph_output(query, [batch_axis, heads, node_axis, sizes.head_size])
    attended = op("Attention", query, operands.keys, operands.values, operands.mask)
    if is_grouped:
        return attended
    return op("Slice", attended, [0], [heads], [1], [2])  # every second head


def _mask_over_capacity(op: Emitter, mask: ir.Value, capacity: int) -> ir.Value:
    """Pad a mask with False: [B, 1, N, S] -> [B, 1, N, capacity]."""
    pads = op("Concat", [0], op("Sub", [capacity], size_of(op, mask, 3)), axis=0)
    padded = op("Pad", op("Cast", mask, to=ir.DataType.INT32), pads, None, [3])
    return op("Cast", op("Reshape", padded, [0, 1, 0, capacity]), to=ir.DataType.BOOL)


def _mask_over_pool(op: Emitter, mask: ir.Value, slots: ir.Value, pool_size: int) -> ir.Value:
    """Turn a mask over positions, [B, 1, N, S], into one over slots, [B, 1, N, pool size].

    Each slot looks up the position that it holds. A slot that a request does not use looks up
    position S, a column of False that is added to the mask.
    """
    width = size_of(op, mask, 3)
    all_unused = op("Expand", width, op("Concat", size_of(op, mask, 0), [pool_size], axis=0))
    positions = op("Expand", arange(op, width), op("Shape", slots))
    all_unused = op("Cast", all_unused, to=ir.DataType.INT32)
    positions = op("Cast", positions, to=ir.DataType.INT32)
    position_of_slot = op("ScatterElements", all_unused, slots, positions, axis=1)

    position_of_slot = op("Unsqueeze", position_of_slot, [1, 2])
    result_shape = op("Concat", op("Shape", mask, end=3), [pool_size], axis=0)
    position_of_slot = op("Expand", position_of_slot, result_shape)
    padded_mask = op("Pad", op("Cast", mask, to=ir.DataType.INT32), [0, 1], None, [3])
    pool_mask = op("GatherElements", padded_mask, position_of_slot, axis=3)
    return op("Cast", pool_mask, to=ir.DataType.BOOL)


def _confine_overflows(op: Emitter, operands: AttentionOperands) -> AttentionOperands:
    """Keep one request's overflow from reaching the others.

    A NaN spreads even where it is masked, and every request reads the pool. So new keys and values
    that are not finite become zero, and their own request's queries become NaN instead.
    """
    query, keys, values, _, _ = operands
    zero = op("Cast", 0.0, to=query.dtype)
    nan = op("Cast", math.nan, to=query.dtype)
    infinity = op("Cast", math.inf, to=query.dtype)
    key_is_finite = op("Less", op("Abs", keys), infinity)
    value_is_finite = op("Less", op("Abs", values), infinity)
    overflows = op("Where", op("And", key_is_finite, value_is_finite), 0.0, 1.0)
    request_overflows = op("Greater", op("ReduceMax", overflows, [1, 2, 3]), 0.0)
    return operands._replace(
        query=op("Where", request_overflows, nan, query),
        keys=op("Where", key_is_finite, keys, zero),
        values=op("Where", value_is_finite, values, zero),
    )


def _hide_upper_bound(op: Emitter, query_count: ir.Value, mask: ir.Value) -> ir.Value:
    """Return the same count, in a form that TensorRT believes could be a whole tile larger.

    TensorRT-RTX 1.7 fails to compile one row of queries whose number varies within a single tile,
    as with --max-batch-size 1. Its table of tiles then has two ops of one name. So this adds
    TILE * (S // 2 + (S + 1) // 2 - S), which TensorRT cannot tell is always zero.
    """
    width = size_of(op, mask, 3)
    lower_half = op("Div", width, [2])
    upper_half = op("Div", op("Add", width, [1]), [2])
    zero = op("Sub", op("Add", lower_half, upper_half), width)
    zero = op("Min", op("Max", zero, [0]), [1])  # to TensorRT, it is now 0 or 1
    return op("Add", query_count, op("Mul", zero, [TILE]))


def _append_keys_and_values(
    op: Emitter, cache: ir.Value, new: ir.Value, lengths: ir.Value
) -> tuple[ir.Value, ir.Value]:
    """Put each row's nodes after its cached tokens. Return the keys' cache and the values'."""
    key_cache, value_cache = _split_keys_and_values(op, cache)
    new_keys, new_values = _split_keys_and_values(op, new)
    key_cache = append_to_rows(op, key_cache, new_keys, lengths)
    value_cache = append_to_rows(op, value_cache, new_values, lengths)
    return key_cache, value_cache


def _split_keys_and_values(op: Emitter, joined: ir.Value) -> tuple[ir.Value, ir.Value]:
    """This costs nothing: the step joined the two, and the builder cancels both nodes."""
    keys, values = op.multi_output("Split", joined, outputs=2, axis=1, num_outputs=2)
    for half in (keys, values):
        half.type = joined.type
        if joined.shape is not None:
            shape = cache_shape(joined)
            half.shape = ir.Shape([None, shape.heads // 2, shape.capacity, shape.head_size])
    return keys, values


def _join_keys_and_values(
    op: Emitter, keys: ir.Value, values: ir.Value, cache: ir.Value
) -> ir.Value:
    """One tensor again, declared with the shape and the type of `cache`."""
    return declare_like(cache, op("Concat", keys, values, axis=1))
