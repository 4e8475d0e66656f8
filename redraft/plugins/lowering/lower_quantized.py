"""The quantized matmul in ONNX, for each back end."""

import math

import numpy as np
import onnx_ir as ir

from redraft.plugins.cpu.matmul import packed, packed_product, packed_shape
from redraft.plugins.emitter import Emitter
from redraft.plugins.quantized import BITS, pack_nibbles, unpack

# The int4 blocks that TensorRT supports, from "Quantization Schemes" in its documentation.
TENSORRT_BLOCKS = (128, 64)
# A row's largest value becomes 256: the greatest power of two in fp8, so the scale is exact.
_FP8_SCALE = 2.0**-8
_LEAST_PEAK = 2.0**-14  # fp16's least normal number. A row of zeros is divided by it
# MatMulNBits has fast kernels only at this level, which rounds each block of activations to int8.
INT8_COMPUTE = 4


def for_tensorrt(
    op: Emitter, *inputs: ir.Value, precision: str, rows: int, columns: int, block: int
) -> tuple[ir.Value, ...]:
    x, codes, scales = inputs
    assert scales.dtype is not None
    if precision == "int4":
        op.relayout(
            codes, ir.DataType.INT4, [columns, rows], lambda c: pack_nibbles(unpack(c, "int4").T)
        )
        repeats = block // (block := math.gcd(block, max(TENSORRT_BLOCKS)))
        shape = [columns // block, rows]
        op.relayout(scales, scales.dtype, shape, lambda s: s.repeat_interleave(repeats, 1).T)
        return (op("MatMul", x, op("DequantizeLinear", codes, scales, axis=0, block_size=block)),)
    stored = ir.DataType.FLOAT8E4M3FN if precision == "fp8" else ir.DataType.INT8
    op.relayout(codes, stored, [columns, rows], lambda c: unpack(c, precision).T)
    op.relayout(scales, scales.dtype, [rows], lambda s: s)
    weight = op("DequantizeLinear", codes, scales, axis=1)
    if precision == "fp8":
        return (_fp8_product(op, x, weight, scales.dtype),)
    return (op("MatMul", x, weight),)


def _fp8_product(op: Emitter, x: ir.Value, weight: ir.Value, dtype: ir.DataType) -> ir.Value:
    """TensorRT's fp8 kernel wants x in fp8 too, under one constant scale. So each row is divided
    by its own largest value, and its product multiplied by that again. This needs no calibration,
    and no row depends on another."""
    least, scale = (
        op("Constant", value=ir.tensor(np.array(number, dtype.numpy())))
        for number in (_LEAST_PEAK, _FP8_SCALE)
    )
    peak = op("Max", op("ReduceMax", op("Abs", x), [1]), least)
    codes = op("QuantizeLinear", op("Div", x, peak), scale, output_dtype=ir.DataType.FLOAT8E4M3FN)
    return op("Mul", op("MatMul", op("DequantizeLinear", codes, scale), weight), peak)


def onnxruntime_block(block: int, columns: int) -> int:
    """It has no scale for a whole row, so that is repeated for each block."""
    return math.gcd(block, 64 if block == columns else 128)


def for_onnxruntime(
    op: Emitter, *inputs: ir.Value, precision: str, rows: int, columns: int, block: int
) -> tuple[ir.Value, ...]:
    x, codes, scales = inputs
    assert scales.dtype is not None and precision != "fp8"
    if precision == "int8" and block == columns and scales.dtype == ir.DataType.FLOAT:
        shape = packed_shape(rows, columns, int8 := ir.DataType.INT8)
        op.relayout(codes, int8, shape, lambda c: packed(unpack(c, "int8"), int8))
        op.relayout(scales, scales.dtype, [rows], lambda s: s)
        return (packed_product(op, x, codes, scales),)
    repeats = block // (block := onnxruntime_block(block, columns))
    bits, blocks = BITS[precision], columns // block
    op.relayout(codes, ir.DataType.UINT8, [rows, blocks, block * bits // 8], lambda c: c)
    op.relayout(scales, scales.dtype, [rows, blocks], lambda s: s.repeat_interleave(repeats, 1))
    sizes = {"K": columns, "N": rows, "bits": bits, "block_size": block}
    product = op(
        "MatMulNBits",
        x,
        codes,
        scales,
        domain="com.microsoft",
        accuracy_level=INT8_COMPUTE,
        **sizes,
    )
    return (product,)
