"""The plugin ops in the forms that ONNX Runtime runs fastest on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from redraft.plugins.cutoff import DEEPEST_LEVEL
from redraft.plugins.emitter import Emitter, Lowering
from redraft.plugins.lowering.lower_attention import (
    Operands,
    Sizes,
    append_to_rows,
    count_along,
    fixed_sizes,
    gather_heads,
    read_context,
    soft_capped,
    weighted_values,
    write_to_pool,
)
from redraft.plugins.lowering.lower_experts import experts_for_onnxruntime
from redraft.plugins.lowering.lower_quantized import for_onnxruntime

_BINS = 1024
_FINEST_BIN = 2.0**-24  # in nats: the resolution of an fp32 probability
_KERNEL_HEAD_MULTIPLE = 8


def top_k_cutoff(op: Emitter, *inputs: ir.Value, vocab_size: int) -> tuple[ir.Value, ...]:
    levels, top_k, _ = inputs
    shape = op("Shape", levels)
    target = op("Expand", top_k, op("Concat", op("Shape", levels, end=2), [1], axis=0))
    return (_cutoff(op, levels, op("Expand", 1.0, shape), target),)


def top_p_cutoff(op: Emitter, *inputs: ir.Value, vocab_size: int) -> tuple[ir.Value, ...]:
    levels, top_p, _, limit = inputs
    is_kept = op("Cast", op("LessOrEqual", levels, limit), to=ir.DataType.FLOAT)
    mass = op("Mul", op("Exp", op("Neg", levels)), is_kept)
    return (_cutoff(op, levels, mass, op("Mul", top_p, op("ReduceSum", mass, [2]))),)


def best_draw(op: Emitter, scores: ir.Value, vocab_size: int) -> tuple[ir.Value, ...]:
    return (op("ArgMax", scores, axis=2, keepdims=0),)


def _cutoff(op: Emitter, levels: ir.Value, weights: ir.Value, target: ir.Value) -> ir.Value:
    """Radix selection: three histograms, each over the bin in which the last one met the target."""
    shape = op("Concat", op("Shape", levels, end=2), [_BINS + 2], axis=0)
    empty = op("Expand", 0.0, shape)
    found = op("Mul", target, 0.0)
    width = (DEEPEST_LEVEL + 1) / _BINS
    while width >= _FINEST_BIN:
        # Bin _BINS takes what lies above the range, and bin -1, the last, what lies below it.
        bins = op("Clip", op("Mul", op("Sub", levels, found), 1 / width), -1.0, _BINS)
        bins = op("Cast", op("Floor", bins), to=ir.DataType.INT32)
        histogram = op("ScatterElements", empty, bins, weights, axis=2, reduction="add")
        missing = op("Sub", target, op("Slice", histogram, [_BINS + 1], [_BINS + 2], [2]))
        running = op("CumSum", op("Slice", histogram, [0], [_BINS - 1], [2]), op("Squeeze", [2]))
        short = op("ReduceSum", op("Cast", op("Less", running, missing), to=ir.DataType.FLOAT), [2])
        found, width = op("Add", found, op("Mul", short, width)), width / _BINS
    return op("Add", found, _FINEST_BIN)


def _attend(op: Emitter, operands: Operands, sizes: Sizes) -> ir.Value:
    """A group's heads become rows of one product. The Attention op reads the keys for each head."""
    heads, kv_heads, head_size, cap = sizes
    query, keys, values = (op("Cast", x, to=ir.DataType.FLOAT) for x in operands[:3])
    grouped = op("Reshape", query, [0, kv_heads, -1, head_size])
    scale = head_size**-0.5
    scores = op("FusedMatMul", grouped, keys, domain="com.microsoft", transB=1, alpha=scale)
    if operands.mask_is_bias:
        bias = op("Reshape", op("Cast", operands.mask, to=ir.DataType.FLOAT), [0, kv_heads, -1, 0])
    else:
        bias = op("Tile", op("Where", operands.mask, 0.0, -math.inf), [1, 1, heads // kv_heads, 1])
    scores = op("Add", soft_capped(op, scores, cap), bias)
    return weighted_values(op, scores, values, operands, sizes)


def attention(op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
    return (_attend(op, Operands(*inputs), Sizes(**attributes)),)


def cached_attention(op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
    query, new, cache, lengths, mask, *sinks = inputs
    sizes = Sizes(**attributes)

    def attend(op: Emitter, query: ir.Value, cache: ir.Value, mask: ir.Value) -> ir.Value:
        """Gather copies on every thread, and Slice on one."""
        _, heads, capacity, _ = fixed_sizes(cache)
        row_starts = op("Unsqueeze", op("Mul", count_along(op, mask, 0), [heads * capacity]), [1])
        slots = op("Add", row_starts, count_along(op, mask, 3))
        return _attend(op, Operands(query, *_gathered(op, cache, slots), mask, *sinks), sizes)

    updated = append_to_rows(op, cache, new, lengths)
    return _with_kernel(op, "AttendLinear", attend, (query, updated, mask), sizes, sinks), updated


def paged_attention(op: Emitter, *inputs: ir.Value, **attributes: Any) -> tuple[ir.Value, ...]:
    query, new, pool, _, mask, slots, *sinks = inputs
    sizes = Sizes(**attributes)

    def attend(op: Emitter, *operands: ir.Value) -> ir.Value:
        query, pool, mask, slots = operands
        return _attend(op, Operands(query, *_gathered(op, pool, slots), mask, *sinks), sizes)

    updated = write_to_pool(op, pool, new)
    operands = (query, updated, mask, slots)
    return _with_kernel(op, "AttendPaged", attend, operands, sizes, sinks), updated


def store_nodes(op: Emitter, *inputs: ir.Value, paged: int) -> tuple[ir.Value, ...]:
    new, cache, lengths = inputs
    return (write_to_pool(op, cache, new) if paged else append_to_rows(op, cache, new, lengths),)


def _gathered(op: Emitter, cache: ir.Value, slots: ir.Value) -> tuple[ir.Value, ir.Value]:
    heads = fixed_sizes(cache)[1]
    keys = gather_heads(op, cache, slots, range(heads // 2))
    return keys, gather_heads(op, cache, slots, range(heads // 2, heads))


def _with_kernel(
    op: Emitter,
    kernel: str,
    attend: Callable[..., ir.Value],
    operands: tuple[ir.Value, ...],
    sizes: Sizes,
    sinks: list[ir.Value],
) -> ir.Value:
    """Our C kernel where it applies, and otherwise what `attend` writes."""
    _, cache, mask, *_ = operands
    is_plain = not (sinks or sizes.soft_cap or sizes.head_size % _KERNEL_HEAD_MULTIPLE)
    if not is_plain or (cache.dtype, mask.dtype) != (ir.DataType.FLOAT, ir.DataType.BOOL):
        return attend(op, *operands)
    named = "_".join(map(str, (*sizes[:3], fixed_sizes(cache)[2])))
    return op.kernel(kernel, attend, *operands, sizes=named)


LOWERINGS: dict[str, Lowering] = {
    "Attention": attention,
    "Experts": experts_for_onnxruntime,
    "CachedAttention": cached_attention,
    "PagedAttention": paged_attention,
    "QuantizedMatMul": for_onnxruntime,
    "ReadContext": lambda op, *inputs: (read_context(op, *inputs),),
    "StoreNodes": store_nodes,
    "TopKCutoff": top_k_cutoff,
    "TopPCutoff": top_p_cutoff,
    "BestDraw": best_draw,
}
