"""The plugin ops in the forms that ONNX Runtime runs fastest on a CPU.

Each public function lowers one op, and takes that op's inputs and attributes.

In sampling, a token's level is its distance below the likeliest token, in nats. Levels are
[R, K, V], for R requests, K nodes and V tokens. A cutoff, [R, K, 1], is the highest level to keep.

In attention, the T tokens of a call belong to B requests, and the mask covers S positions of each.
A cache holds the keys' heads and then the values', and so does `new`, which has the tokens' own.
"""

import math
from typing import Any

import onnx_ir as ir

from redraft.plugins.lowering.emitter import ONNXRUNTIME_DOMAIN, Emitter, Lowering
from redraft.plugins.lowering.lower_attention import (
    AttentionOperands,
    AttentionSizes,
    PackingValues,
    arange,
    cache_shape,
    declare_like,
    from_grid,
    gather_heads,
    gather_rows,
    on_grid,
    packing_and_sinks,
    row_starts,
    size_of,
    soft_capped,
    weighted_values,
    write_to_pool,
)
from redraft.plugins.lowering.lower_experts import experts_for_onnxruntime
from redraft.plugins.lowering.lower_quantized import for_onnxruntime
from redraft.plugins.ops.cutoff import DEEPEST_LEVEL

_BINS = 1024
_FINEST_BIN = 2.0**-24  # in nats: the resolution of an fp32 probability
_KERNEL_HEAD_MULTIPLE = 8  # the C kernel's head size must be a multiple of this


def top_k_cutoff(
    op: Emitter, levels: ir.Value, top_k: ir.Value, temperature: ir.Value, *, vocab_size: int
) -> tuple[ir.Value, ...]:
    """The least level that keeps `top_k` tokens."""
    levels_shape = op("Shape", levels)
    cutoff_shape = op("Concat", op("Shape", levels, end=2), [1], axis=0)
    target = op("Expand", top_k, cutoff_shape)
    ones = op("Expand", 1.0, levels_shape)
    return (_radix_select(op, levels, weights=ones, target=target),)


def top_p_cutoff(
    op: Emitter,
    levels: ir.Value,
    top_p: ir.Value,
    temperature: ir.Value,
    limit: ir.Value,
    *,
    vocab_size: int,
) -> tuple[ir.Value, ...]:
    """The least level that keeps the share `top_p` of the probability up to the level `limit`."""
    is_kept = op("Cast", op("LessOrEqual", levels, limit), to=ir.DataType.FLOAT)
    mass = op("Mul", op("Exp", op("Neg", levels)), is_kept)
    target = op("Mul", top_p, op("ReduceSum", mass, [2]))
    return (_radix_select(op, levels, weights=mass, target=target),)


def best_draw(op: Emitter, scores: ir.Value, *, vocab_size: int) -> tuple[ir.Value, ...]:
    return (op("ArgMax", scores, axis=2, keepdims=0),)


def _radix_select(op: Emitter, levels: ir.Value, weights: ir.Value, target: ir.Value) -> ir.Value:
    """The least level at which the tokens' weights add up to `target`.

    It takes three histograms, each over the bin in which the one before met the target.
    """
    histogram_shape = op("Concat", op("Shape", levels, end=2), [_BINS + 2], axis=0)
    zeros = op("Expand", 0.0, histogram_shape)
    range_start = op("Mul", target, 0.0)
    bin_width = (DEEPEST_LEVEL + 1) / _BINS
    while bin_width >= _FINEST_BIN:
        # Bin _BINS takes what lies above the range, and bin -1, the last, what lies below it.
        bins = op("Mul", op("Sub", levels, range_start), 1 / bin_width)
        bins = op("Cast", op("Floor", op("Clip", bins, -1.0, _BINS)), to=ir.DataType.INT32)
        histogram = op("ScatterElements", zeros, bins, weights, axis=2, reduction="add")

        below_range = op("Slice", histogram, [_BINS + 1], [_BINS + 2], [2])
        missing = op("Sub", target, below_range)
        # The range's own last bin is left out, so that it is chosen if no other meets the target.
        in_range = op("Slice", histogram, [0], [_BINS - 1], [2])
        running_total = op("CumSum", in_range, op("Squeeze", [2]))
        falls_short = op("Cast", op("Less", running_total, missing), to=ir.DataType.FLOAT)
        chosen_bin = op("ReduceSum", falls_short, [2])

        range_start = op("Add", range_start, op("Mul", chosen_bin, bin_width))
        bin_width /= _BINS
    return op("Add", range_start, _FINEST_BIN)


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
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Return the attended values and the updated cache, which has a row for each request."""
    packing, sinks = packing_and_sinks(others)
    cache = _append_to_rows(op, cache, new, lengths, packing)
    inputs = [query, cache, mask, lengths, *packing]
    return _attend_to_cache(op, "AttendPackedLinear", inputs, sinks, attributes), cache


def paged_attention(
    op: Emitter,
    query: ir.Value,
    new: ir.Value,
    pool: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    slots: ir.Value,  # [B, S], the pool's slot for each position
    *others: ir.Value,
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Return the attended values and the updated pool, whose one row all the requests share."""
    packing, sinks = packing_and_sinks(others)
    pool = write_to_pool(op, pool, new)
    inputs = [query, pool, mask, lengths, *packing, slots]
    return _attend_to_cache(op, "AttendPackedPaged", inputs, sinks, attributes), pool


def shared_attention(
    op: Emitter,
    query: ir.Value,
    cache: ir.Value,
    lengths: ir.Value,
    mask: ir.Value,
    *packing: ir.Value,
    **attributes: Any,
) -> tuple[ir.Value, ...]:
    """Attend to a linear cache that another layer has updated."""
    inputs = [query, cache, mask, lengths, *packing]
    return (_attend_to_cache(op, "AttendPackedLinear", inputs, None, attributes),)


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
    """Attend to a pool that another layer has updated."""
    inputs = [query, pool, mask, lengths, *packing, slots]
    return (_attend_to_cache(op, "AttendPackedPaged", inputs, None, attributes),)


def int8_attention(
    op: Emitter, attended: ir.Value, *inputs: ir.Value, head_size: int
) -> tuple[ir.Value, ...]:
    """`attended` comes from a decoded copy of the context. It is the kernel's last input, which
    only its fallback reads."""
    query, _, mask, *_ = inputs
    is_fp32 = query.dtype == ir.DataType.FLOAT
    if not is_fp32 or mask.dtype != ir.DataType.BOOL or head_size % _KERNEL_HEAD_MULTIPLE:
        return (op("Identity", attended),)

    def fallback(op: Emitter, *inputs: ir.Value) -> ir.Value:
        return op("Identity", inputs[-1])

    return (op.cpu_kernel("AttendPackedInt8", [*inputs, attended], fallback, str(head_size)),)


def store_nodes(
    op: Emitter, new: ir.Value, cache: ir.Value, lengths: ir.Value, *packing: ir.Value, paged: int
) -> tuple[ir.Value, ...]:
    if paged:
        return (write_to_pool(op, cache, new),)
    return (_append_to_rows(op, cache, new, lengths, PackingValues(*packing)),)


def read_context(
    op: Emitter, cache: ir.Value, rows: ir.Value, slots: ir.Value
) -> tuple[ir.Value, ...]:
    """Copy what a cache holds at `slots` of `rows`."""
    return (gather_rows(op, cache, rows, slots),)


def _append_to_rows(
    op: Emitter, cache: ir.Value, new: ir.Value, lengths: ir.Value, packing: PackingValues
) -> ir.Value:
    """Put each token after those that its row has cached, and return the updated cache."""
    heads = op("Unsqueeze", list(range(cache_shape(cache).heads)), [1])
    rows = op("Unsqueeze", packing.rows, [1, 2])
    positions = op("Add", op("Gather", lengths, packing.rows), packing.offsets)
    positions = op("Unsqueeze", positions, [1, 2])
    # For each token and head, the three indices of its place in the cache.
    indices = op("Add", op("Mul", rows, [1, 0, 0]), op("Mul", heads, [0, 1, 0]))
    indices = op("Add", indices, op("Mul", positions, [0, 0, 1]))
    return declare_like(cache, op("ScatterND", cache, indices, new))


def _attend_to_cache(
    op: Emitter,
    kernel: str,
    inputs: list[ir.Value],
    sinks: ir.Value | None,
    attributes: dict[str, Any],
) -> ir.Value:
    """Call the C kernel with these inputs if it applies, and otherwise the standard ops."""
    sizes = AttentionSizes(**attributes)

    def in_standard_ops(
        op: Emitter,
        query: ir.Value,
        cache: ir.Value,
        mask: ir.Value,
        lengths: ir.Value,
        *others: ir.Value,
    ) -> ir.Value:
        count = len(PackingValues._fields)
        packing = PackingValues(*others[:count])
        # The live context is gathered, since Gather copies on every thread and Slice on only one.
        if len(others) > count:
            slots = others[count]
        else:
            starts = row_starts(op, cache, rows=arange(op, size_of(op, lengths, 0)))
            slots = op("Add", starts, arange(op, size_of(op, mask, 2)))
        keys, values = _gather_keys_and_values(op, cache, slots)
        operands = on_grid(op, AttentionOperands(query, keys, values, mask, sinks), packing.grid)
        return from_grid(op, _attend(op, operands, sizes), packing)

    _, cache, mask, *_ = inputs
    if not _kernel_applies(cache, mask, sinks, sizes):
        return in_standard_ops(op, *inputs)
    return op.cpu_kernel(kernel, inputs, in_standard_ops, _kernel_variant(cache, sizes))


def _attend(op: Emitter, operands: AttentionOperands, sizes: AttentionSizes) -> ir.Value:
    """Attention in elementary ops, where the heads of a group become the rows of one product.

    ONNX Runtime's own Attention op would read the group's keys again for each head.
    """
    query = op("Cast", operands.query, to=ir.DataType.FLOAT)
    keys = op("Cast", operands.keys, to=ir.DataType.FLOAT)
    values = op("Cast", operands.values, to=ir.DataType.FLOAT)
    grouped = op("Reshape", query, [0, sizes.kv_heads, -1, sizes.head_size])
    scale = sizes.head_size**-0.5
    scores = op("FusedMatMul", grouped, keys, domain=ONNXRUNTIME_DOMAIN, transB=1, alpha=scale)
    if operands.mask_is_bias:
        bias = op("Cast", operands.mask, to=ir.DataType.FLOAT)
        bias = op("Reshape", bias, [0, sizes.kv_heads, -1, 0])
    else:
        bias = op("Where", operands.mask, 0.0, -math.inf)
        bias = op("Tile", bias, [1, 1, sizes.group_size, 1])
    scores = op("Add", soft_capped(op, scores, sizes.soft_cap), bias)
    return weighted_values(op, scores, values, operands, sizes)


def _gather_keys_and_values(
    op: Emitter, cache: ir.Value, slots: ir.Value
) -> tuple[ir.Value, ir.Value]:
    kv_heads = cache_shape(cache).heads // 2
    keys = gather_heads(op, cache, slots, range(kv_heads))
    values = gather_heads(op, cache, slots, range(kv_heads, 2 * kv_heads))
    return keys, values


def _kernel_applies(
    cache: ir.Value, mask: ir.Value, sinks: ir.Value | None, sizes: AttentionSizes
) -> bool:
    """Whether our C kernel can run this attention."""
    return (
        sinks is None
        and not sizes.soft_cap
        and sizes.head_size % _KERNEL_HEAD_MULTIPLE == 0
        and cache.dtype == ir.DataType.FLOAT
        and mask.dtype == ir.DataType.BOOL
    )


def _kernel_variant(cache: ir.Value, sizes: AttentionSizes) -> str:
    """The sizes that are constants in the kernel's fallback function, as a part of its name."""
    return f"{sizes.heads}_{sizes.kv_heads}_{sizes.head_size}_{cache_shape(cache).capacity}"


LOWERINGS: dict[str, Lowering] = {
    "Attention": attention,
    "Experts": experts_for_onnxruntime,
    "CachedAttention": cached_attention,
    "Int8Attention": int8_attention,
    "PagedAttention": paged_attention,
    "QuantizedMatMul": for_onnxruntime,
    "ReadContext": read_context,
    "SharedAttention": shared_attention,
    "SharedPagedAttention": shared_paged_attention,
    "StoreNodes": store_nodes,
    "TopKCutoff": top_k_cutoff,
    "TopPCutoff": top_p_cutoff,
    "BestDraw": best_draw,
}
