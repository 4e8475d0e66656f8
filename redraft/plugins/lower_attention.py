"""Cached attention in standard ONNX ops, which TensorRT and ONNX Runtime both take."""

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
    live = (op("Slice", cache, [0], context, [2]) for cache in (keys, values))
    attended = op("Attention", by_head(query, heads), *live, mask, **attributes)
    attended = op("Transpose", attended, perm=[0, 2, 1, 3])
    return op("Reshape", attended, [0, 0, heads * head_size]), keys, values
