"""Cached attention in standard ONNX ops, which TensorRT and ONNX Runtime both take."""

import math
from typing import Any

import onnx_ir as ir

from redraft.plugins.emitter import Emitter


def cached_attention(
    op: Emitter, *inputs: ir.Value, heads: int, kv_heads: int, head_size: int, **attributes: Any
) -> tuple[ir.Value, ...]:
    query, key, value, keys, values, lengths, mask = inputs

    def by_head(x: ir.Value, count: int) -> ir.Value:
        return op("Transpose", op("Reshape", x, [0, 0, count, head_size]), perm=[0, 2, 1, 3])

    keys = op("TensorScatter", keys, by_head(key, kv_heads), lengths)
    values = op("TensorScatter", values, by_head(value, kv_heads), lengths)
    context = op("Shape", mask, start=3)
    live_keys, live_values = (op("Slice", cache, [0], context, [2]) for cache in (keys, values))
    operands = (by_head(query, heads), live_keys, live_values, mask)
    if head_size % 8:  # at which TensorRT fails on the Attention op, even to decompose it
        attended = _spelt_out(op, operands, heads, kv_heads, head_size)
    else:
        attended = op("Attention", *operands, **attributes)
    attended = op("Transpose", attended, perm=[0, 2, 1, 3])
    return op("Reshape", attended, [0, 0, heads * head_size]), keys, values


def _spelt_out(
    op: Emitter, operands: tuple[ir.Value, ...], heads: int, kv_heads: int, head_size: int
) -> ir.Value:
    """Attention as two products and a softmax, in fp32."""
    query, keys, values = (op("Cast", x, to=ir.DataType.FLOAT) for x in operands[:3])
    keys, values, mask = (op("Unsqueeze", x, [2]) for x in (keys, values, operands[3]))
    grouped = op("Reshape", query, [0, kv_heads, heads // kv_heads, -1, head_size])
    scores = op("MatMul", grouped, op("Transpose", keys, perm=[0, 1, 2, 4, 3]))
    scores = op("Where", mask, op("Mul", scores, head_size**-0.5), -math.inf)
    attended = op("MatMul", op("Softmax", scores, axis=-1), values)
    return op("CastLike", op("Reshape", attended, [0, heads, -1, head_size]), operands[1])
