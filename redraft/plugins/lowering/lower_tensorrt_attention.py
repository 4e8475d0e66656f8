"""Attention in TensorRT's native layers.

By TensorRT-RTX 1.7's kernel list, the fused kernel reads a cache in place only if:

- every target is sm_89 or later;
- keys and values have separate caches, and each is given whole, with a mask over its capacity;
- the queries are an input or an output of the network;
- there are more query heads than key-value heads.

The kernel then gets a table of the tiles that the mask leaves alive. If one of these conditions
fails, TensorRT copies the capacity once for each query head, so for Ampere we copy the live context
ourselves.

The T tokens of a call belong to B requests, and the mask covers S positions of each. A cache holds
the keys' heads and then the values', and so does `new`, which has the tokens' own. A linear cache
needs as many queries in each row, so they are laid out on a grid of [B, Q]. Over a pool they stay
packed.
"""

import math
from typing import Any, NamedTuple

import onnx_ir as ir

from redraft.format.tensors import Bounds, Profile
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.lowering.lower_attention import (
    AttentionOperands,
    AttentionSizes,
    PackingValues,
    arange,
    as_one_row,
    cache_shape,
    declare_like,
    from_grid,
    gather_heads,
    gather_rows,
    on_grid,
    packing_and_sinks,
    size_of,
    soft_capped,
    to_grid,
    weighted_values,
    write_to_pool,
)

TILE = 64  # cache slots in a tile of the fused kernel
_FUSED_HEAD_SIZES = {"float16": (64, 80, 96, 128, 256), "bfloat16": (64, 80, 96, 128)}
_LARGEST_FUSED_HEAD = 256
# At other head sizes TensorRT fails on the Attention op, even to decompose it.
_ATTENTION_OP_HEAD_MULTIPLE = 8
# The kernel for one node gets no table of tiles, so its cost would follow the capacity.
_LEAST_NODES = 2
# Over a pool, a tile of queries reads the contexts of all the requests in it, one after the other.
# A gap of this many after each request spreads a batch over more tiles, and so over more SMs.
_POOL_GAP = 15


def attention_fuses(dtype: str, head_size: int) -> bool:
    """Whether TensorRT has a fused attention kernel for this dtype and head size."""
    return head_size in _FUSED_HEAD_SIZES.get(dtype.lower(), ())


def query_axes(profile: Profile) -> Profile:
    """The bounds of the axes of the graph's extra outputs, which hold the padded queries."""
    padded = [max(width, _LEAST_NODES) for width in profile["width"]]
    spread = [
        tokens + batch * _POOL_GAP
        for batch, tokens in zip(profile["batch"], profile["tokens"], strict=True)
    ]
    return {"padded_width": Bounds(*padded), "spread_tokens": Bounds(*spread)}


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
    *others: ir.Value,
    in_place: bool,  # whether every GPU that the plan is for can read a cache in place
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Return the attended values and the updated cache, which has a row for each request."""
    sizes = AttentionSizes(**attributes)
    packing, sinks = packing_and_sinks(others)
    keys, values = _append_keys_and_values(op, cache, new, lengths, packing)
    operands = AttentionOperands(query, keys, values, mask, sinks)
    if in_place and _can_read_in_place(operands, sizes):
        attended = _attend_to_rows(op, operands, packing, sizes)
    else:
        live_keys = op("Slice", keys, [0], size_of(op, mask, 2), [2])
        live_values = op("Slice", values, [0], size_of(op, mask, 2), [2])
        operands = operands._replace(keys=live_keys, values=live_values)
        attended = _attend_on_grid(op, operands, packing, sizes)
    return attended, _join_keys_and_values(op, keys, values, cache)


def paged_attention(
    op: Emitter,
    query: ir.Value,
    new: ir.Value,
    pool: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    slots: ir.Value,  # [B, S], the pool's slot for each position
    *others: ir.Value,
    in_place: bool,  # whether every GPU that the plan is for can read a cache in place
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Return the attended values and the updated pool, whose one row all the requests share."""
    sizes = AttentionSizes(**attributes)
    packing, sinks = packing_and_sinks(others)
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
        attended = _attend_to_pool(op, operands, slots, packing, sizes)
    else:
        live_keys = gather_heads(op, key_pool, slots, range(sizes.kv_heads))
        live_values = gather_heads(op, value_pool, slots, range(sizes.kv_heads))
        operands = operands._replace(keys=live_keys, values=live_values)
        attended = _attend_on_grid(op, operands, packing, sizes)
    return attended, _join_keys_and_values(op, key_pool, value_pool, pool)


def shared_attention(
    op: Emitter,
    query: ir.Value,
    cache: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    *packing: ir.Value,
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Attend to a copy of the live context in a linear cache that another layer has updated."""
    key_cache, value_cache = _split_keys_and_values(op, cache)
    keys = op("Slice", key_cache, [0], size_of(op, mask, 2), [2])
    values = op("Slice", value_cache, [0], size_of(op, mask, 2), [2])
    operands = AttentionOperands(query, keys, values, mask)
    return (_attend_to_shared(op, operands, PackingValues(*packing), AttentionSizes(**attributes)),)


def shared_paged_attention(
    op: Emitter,
    query: ir.Value,
    pool: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    slots: ir.Value,
    *packing: ir.Value,
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """The same for a pool."""
    sizes = AttentionSizes(**attributes)
    key_pool, value_pool = _split_keys_and_values(op, pool)
    keys = gather_heads(op, key_pool, slots, range(sizes.kv_heads))
    values = gather_heads(op, value_pool, slots, range(sizes.kv_heads))
    operands = AttentionOperands(query, keys, values, mask)
    return (_attend_to_shared(op, operands, PackingValues(*packing), sizes),)


def store_nodes(
    op: Emitter, new: ir.Value, cache: ir.Value, lengths: ir.Value, *packing: ir.Value, paged: int
) -> tuple[ir.Value, ...]:
    if paged:
        key_pool, value_pool = _split_keys_and_values(op, cache)
        new_keys, new_values = _split_keys_and_values(op, new)
        keys = write_to_pool(op, key_pool, new_keys)
        values = write_to_pool(op, value_pool, new_values)
    else:
        keys, values = _append_keys_and_values(op, cache, new, lengths, PackingValues(*packing))
    return (_join_keys_and_values(op, keys, values, cache),)


def read_context(
    op: Emitter, cache: ir.Value, rows: ir.Value, slots: ir.Value
) -> tuple[ir.Value, ...]:
    """Copy what a cache holds at `slots` of `rows`."""
    key_cache, value_cache = _split_keys_and_values(op, cache)
    keys = gather_rows(op, key_cache, rows, slots)
    values = gather_rows(op, value_cache, rows, slots)
    return (op("Concat", keys, values, axis=1),)


def _attend_on_grid(
    op: Emitter, operands: AttentionOperands, packing: PackingValues, sizes: AttentionSizes
) -> ir.Value:
    """Attend from packed queries to a copy of each request's S positions."""
    return from_grid(op, _attend(op, on_grid(op, operands, packing.grid), sizes), packing)


def _attend_to_shared(
    op: Emitter, operands: AttentionOperands, packing: PackingValues, sizes: AttentionSizes
) -> ir.Value:
    """As `_attend_on_grid`. The builder leaves one copy for all the layers that share a cache.

    TensorRT-RTX 1.7's compiler crashes if two Attention ops have the same keys, so this uses none.
    """
    attended = _attend_by_group(op, on_grid(op, operands, packing.grid), sizes)
    return from_grid(op, attended, packing)


def _attend(op: Emitter, operands: AttentionOperands, sizes: AttentionSizes) -> ir.Value:
    """Attend to keys and values that hold just the S positions, in the best form that compiles."""
    query, keys, values, mask, _ = operands
    if _fuses(operands, sizes):
        # Since the op is not marked as decomposable, a build that succeeds proves that it fused.
        return op("Attention", query, keys, values, mask)
    if _is_plain(operands, sizes) and sizes.head_size > _LARGEST_FUSED_HEAD:
        return _attend_by_group(op, operands, sizes)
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


def _attend_by_group(op: Emitter, operands: AttentionOperands, sizes: AttentionSizes) -> ir.Value:
    """Two products in the model's dtype, in which the heads of a group are extra queries.

    TensorRT's own decomposition copies the keys and the values once for each query head. The keys
    are the left operand here, since TensorRT would copy them twice more to transpose them.
    """
    query, keys, values, mask, _ = operands
    positions = size_of(op, mask, 3)
    grouped = op("Reshape", query, [0, sizes.kv_heads, -1, sizes.head_size])
    scores = op("MatMul", keys, op("Transpose", grouped, perm=[0, 1, 3, 2]))
    scores = op("Cast", op("Transpose", scores, perm=[0, 1, 3, 2]), to=ir.DataType.FLOAT)
    scores = op("Reshape", scores, op("Concat", [0, sizes.heads, -1], positions, axis=0))
    scores = soft_capped(op, op("Mul", scores, sizes.head_size**-0.5), sizes.soft_cap)
    if operands.mask_is_bias:
        scores = op("Add", scores, op("Cast", mask, to=ir.DataType.FLOAT))
    else:
        scores = op("Where", mask, scores, -math.inf)
    weights = op("Cast", op("Softmax", scores, axis=-1), to=query.dtype)
    weights = op("Reshape", weights, op("Concat", [0, sizes.kv_heads, -1], positions, axis=0))
    return op("Reshape", op("MatMul", weights, values), [0, sizes.heads, -1, sizes.head_size])


def _attend_in_elementary_ops(
    op: Emitter, operands: AttentionOperands, sizes: AttentionSizes
) -> ir.Value:
    """The scores are fp32, [B, key-value heads, heads in a group, Q, S]."""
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


def _attend_to_rows(
    op: Emitter, operands: AttentionOperands, packing: PackingValues, sizes: AttentionSizes
) -> ir.Value:
    """Attend in place to whole caches that have a row for each request.

    The grid is padded to a width of _LEAST_NODES, and the mask to the capacity.
    """
    width = size_of(op, packing.grid, 1)
    places = arange(op, _hide_upper_bound(op, op("Max", width, [_LEAST_NODES]), operands.mask))
    grid = op("Gather", packing.grid, op("Min", places, op("Sub", width, [1])), axis=1)
    is_real = op("Less", places, op("Unsqueeze", packing.sizes, [1]))

    capacity = cache_shape(operands.keys).capacity
    mask = to_grid(op, _mask_over_capacity(op, operands.mask, capacity), grid)
    mask = _blind_padding(op, mask, op("Unsqueeze", is_real, [1, 3]), capacity)
    padded = operands._replace(query=to_grid(op, operands.query, grid), mask=mask)
    attended = _attend_in_place(op, padded, sizes, batch_axis="batch", node_axis="padded_width")
    return from_grid(op, attended, packing)


def _attend_to_pool(
    op: Emitter,
    operands: AttentionOperands,
    slots: ir.Value,
    packing: PackingValues,
    sizes: AttentionSizes,
) -> ir.Value:
    """Attend in place to whole pools: all the tokens are one row, with a mask over the pool."""
    pool_size = cache_shape(operands.keys).capacity
    spread = _spread_queries(op, packing, operands.mask)
    query = as_one_row(op, op("Gather", operands.query, spread.token_of_query))
    mask = _mask_over_pool(op, operands.mask, slots, packing.rows, pool_size)
    mask = as_one_row(op, op("Gather", mask, spread.token_of_query))
    mask = _blind_padding(op, mask, op("Unsqueeze", spread.is_real, [0, 1, 3]), pool_size)

    one_row = operands._replace(query=query, mask=mask)
    attended = _attend_in_place(op, one_row, sizes, batch_axis=1, node_axis="spread_tokens")
    attended = op("Transpose", op("Squeeze", attended, [0]), perm=[1, 0, 2])
    return op("Gather", attended, spread.query_of_token)


class _SpreadQueries(NamedTuple):
    """The T tokens, with a gap of _POOL_GAP queries after each request's."""

    token_of_query: ir.Value
    is_real: ir.Value  # False in a gap
    query_of_token: ir.Value


def _spread_queries(op: Emitter, packing: PackingValues, mask: ir.Value) -> _SpreadQueries:
    batch = size_of(op, packing.starts, 0)
    count = op("Add", size_of(op, packing.rows, 0), op("Mul", batch, [_POOL_GAP]))
    queries = arange(op, _hide_upper_bound(op, count, mask))
    first_queries = op("Add", packing.starts, op("Mul", arange(op, batch), [_POOL_GAP]))

    has_begun = op("GreaterOrEqual", op("Unsqueeze", queries, [1]), first_queries)
    begun = op("ReduceSum", op("Cast", has_begun, to=ir.DataType.INT64), [1], keepdims=0)
    rows = op("Sub", begun, [1])
    offsets = op("Sub", queries, op("Gather", first_queries, rows))
    is_real = op("Less", offsets, op("Gather", packing.sizes, rows))
    tokens = op("Add", op("Gather", packing.starts, rows), offsets)
    return _SpreadQueries(
        token_of_query=op("Where", is_real, tokens, [0]),
        is_real=is_real,
        query_of_token=op("Add", op("Gather", first_queries, packing.rows), packing.offsets),
    )


def _blind_padding(op: Emitter, mask: ir.Value, is_real: ir.Value, capacity: int) -> ir.Value:
    """Show the queries that are not real only the first slot, so that they keep no tile alive."""
    is_first = op("Equal", arange(op, op("Identity", [capacity])), [0])
    return op("Or", op("And", is_real, mask), op("And", op("Not", is_real), is_first))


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
    """Pad a mask with False: [T, 1, S] -> [T, 1, capacity]."""
    pads = op("Concat", [0], op("Sub", [capacity], size_of(op, mask, 2)), axis=0)
    padded = op("Pad", op("Cast", mask, to=ir.DataType.INT32), pads, None, [2])
    return op("Cast", op("Reshape", padded, [0, 1, capacity]), to=ir.DataType.BOOL)


def _mask_over_pool(
    op: Emitter, mask: ir.Value, slots: ir.Value, rows: ir.Value, pool_size: int
) -> ir.Value:
    """Turn a mask over positions, [T, 1, S], into one over slots, [T, 1, pool size].

    Each slot looks up the position that it holds. A slot that a request does not use looks up
    position S, a column of False that is added to the mask.
    """
    width = size_of(op, mask, 2)
    all_unused = op("Expand", width, op("Concat", size_of(op, slots, 0), [pool_size], axis=0))
    positions = op("Expand", arange(op, width), op("Shape", slots))
    all_unused = op("Cast", all_unused, to=ir.DataType.INT32)
    positions = op("Cast", positions, to=ir.DataType.INT32)
    position_of_slot = op("ScatterElements", all_unused, slots, positions, axis=1)

    position_of_slot = op("Unsqueeze", op("Gather", position_of_slot, rows), [1])
    padded_mask = op("Pad", op("Cast", mask, to=ir.DataType.INT32), [0, 1], None, [2])
    pool_mask = op("GatherElements", padded_mask, position_of_slot, axis=2)
    return op("Cast", pool_mask, to=ir.DataType.BOOL)


def _confine_overflows(op: Emitter, operands: AttentionOperands) -> AttentionOperands:
    """Keep one request's overflow from reaching the others.

    A NaN spreads even where it is masked, and every request reads the pool. So new keys and values
    that are not finite become zero, and their own token's queries become NaN instead.
    """
    query, keys, values, _, _ = operands
    zero = op("Cast", 0.0, to=query.dtype)
    nan = op("Cast", math.nan, to=query.dtype)
    infinity = op("Cast", math.inf, to=query.dtype)
    key_is_finite = op("Less", op("Abs", keys), infinity)
    value_is_finite = op("Less", op("Abs", values), infinity)
    overflows = op("Where", op("And", key_is_finite, value_is_finite), 0.0, 1.0)
    token_overflows = op("Greater", op("ReduceMax", overflows, [1, 2]), 0.0)
    return operands._replace(
        query=op("Where", token_overflows, nan, query),
        keys=op("Where", key_is_finite, keys, zero),
        values=op("Where", value_is_finite, values, zero),
    )


def _hide_upper_bound(op: Emitter, query_count: ir.Value, mask: ir.Value) -> ir.Value:
    """Return the same count, in a form that TensorRT believes could be a whole tile larger.

    TensorRT-RTX 1.7 fails to compile one row of queries whose number varies within a single tile,
    as with --max-batch-size 1. Its table of tiles then has two ops of one name. So this adds
    TILE * (S // 2 + (S + 1) // 2 - S), which TensorRT cannot tell is always zero.
    """
    width = size_of(op, mask, 2)
    lower_half = op("Div", width, [2])
    upper_half = op("Div", op("Add", width, [1]), [2])
    zero = op("Sub", op("Add", lower_half, upper_half), width)
    zero = op("Min", op("Max", zero, [0]), [1])  # to TensorRT, it is now 0 or 1
    return op("Add", query_count, op("Mul", zero, [TILE]))


def _append_keys_and_values(
    op: Emitter, cache: ir.Value, new: ir.Value, lengths: ir.Value, packing: PackingValues
) -> tuple[ir.Value, ir.Value]:
    """Put each row's tokens after its cached ones. Return the keys' cache and the values'.

    Every row takes Q slots. Zeros fill those past its tokens, so no other row's NaN gets in.
    """
    places = arange(op, size_of(op, packing.grid, 1))
    is_real = op("Unsqueeze", op("Less", places, op("Unsqueeze", packing.sizes, [1])), [1, 3])
    zero = op("Cast", 0.0, to=new.dtype)

    def append(half: ir.Value, new_half: ir.Value) -> ir.Value:
        padded = op("Where", is_real, to_grid(op, new_half, packing.grid), zero)
        return declare_like(half, op("TensorScatter", half, padded, lengths))

    key_cache, value_cache = _split_keys_and_values(op, cache)
    new_keys, new_values = _split_keys_and_values(op, new)
    return append(key_cache, new_keys), append(value_cache, new_values)


def _split_keys_and_values(op: Emitter, joined: ir.Value) -> tuple[ir.Value, ir.Value]:
    """This costs nothing: the step joined the two, and the builder cancels both nodes."""
    keys, values = op.multi_output("Split", joined, outputs=2, axis=1, num_outputs=2)
    for half in (keys, values):
        half.type = joined.type
        if joined.shape is not None:
            heads = joined.shape[1]
            assert isinstance(heads, int)
            half.shape = ir.Shape([None, heads // 2, *joined.shape[2:]])
    return keys, values


def _join_keys_and_values(
    op: Emitter, keys: ir.Value, values: ir.Value, cache: ir.Value
) -> ir.Value:
    """One tensor again, declared with the shape and the type of `cache`."""
    return declare_like(cache, op("Concat", keys, values, axis=1))
