"""The quantized matmul in ONNX, for each back end.

The op multiplies x [T, columns] by the transpose of a weight [rows, columns]. It is given the
weight's codes, as bytes, and its scales, [rows, columns / block].
"""

import math

import numpy as np
import onnx_ir as ir
from torch import Tensor

from redraft.plugins.lowering import cpu_matmul_int4
from redraft.plugins.lowering.cpu_matmul import packed, packed_product, packed_shape
from redraft.plugins.lowering.emitter import ONNXRUNTIME_DOMAIN, Emitter
from redraft.plugins.ops.quantized import BITS, BLOCK, pack_nibbles, unpack

# The int4 blocks that TensorRT supports, from "Quantization Schemes" in its documentation.
TENSORRT_BLOCKS = (128, 64)
# A row's largest value becomes 256: the greatest power of two in fp8, so the scale is exact.
_FP8_SCALE = 2.0**-8
_LEAST_PEAK = 2.0**-14  # fp16's least normal number. A row of zeros is divided by it
# MatMulNBits has fast kernels only at this level, which rounds each block of activations to int8.
INT8_COMPUTE = 4


def for_tensorrt(
    op: Emitter,
    x: ir.Value,
    codes: ir.Value,
    scales: ir.Value,
    *,
    precision: str,
    rows: int,
    columns: int,
    block: int,
) -> tuple[ir.Value, ...]:
    """Emit DequantizeLinear and MatMul, which TensorRT fuses. The weight is stored transposed."""
    assert scales.dtype is not None
    if precision == "int4":
        new_block = math.gcd(block, max(TENSORRT_BLOCKS))

        def convert_codes(stored: Tensor) -> Tensor:
            return pack_nibbles(unpack(stored, "int4").T)

        def convert_scales(stored: Tensor) -> Tensor:
            return stored.repeat_interleave(block // new_block, 1).T

        op.relayout(codes, ir.DataType.INT4, [columns, rows], convert_codes)
        op.relayout(scales, scales.dtype, [columns // new_block, rows], convert_scales)
        weight = op("DequantizeLinear", codes, scales, axis=0, block_size=new_block)
        return (op("MatMul", x, weight),)

    code_type = ir.DataType.FLOAT8E4M3FN if precision == "fp8" else ir.DataType.INT8
    op.relayout(codes, code_type, [columns, rows], lambda stored: unpack(stored, precision).T)
    op.relayout(scales, scales.dtype, [rows])
    weight = op("DequantizeLinear", codes, scales, axis=1)
    if precision == "fp8":
        return (_fp8_product(op, x, weight, scales.dtype),)
    return (op("MatMul", x, weight),)


def _fp8_product(op: Emitter, x: ir.Value, weight: ir.Value, dtype: ir.DataType) -> ir.Value:
    """x times the weight, in the form that TensorRT's fp8 kernel takes.

    That kernel wants x in fp8 too, under one constant scale. So each row of x is divided by its own
    largest value, and its product is multiplied by that again. This needs no calibration, and no
    row depends on another.
    """
    least_peak = op("Constant", value=ir.tensor(np.array(_LEAST_PEAK, dtype.numpy())))
    scale = op("Constant", value=ir.tensor(np.array(_FP8_SCALE, dtype.numpy())))
    peak = op("Max", op("ReduceMax", op("Abs", x), [1]), least_peak)
    codes = op("QuantizeLinear", op("Div", x, peak), scale, output_dtype=ir.DataType.FLOAT8E4M3FN)
    product = op("MatMul", op("DequantizeLinear", codes, scale), weight)
    return op("Mul", product, peak)


def onnxruntime_block(block: int, columns: int) -> int:
    """The size of block that ONNX Runtime is given, which divides the stored `block`.

    It takes no scale for a whole row, so such a row is cut into blocks that repeat the scale.
    """
    has_one_scale_per_row = block == columns
    return math.gcd(block, 64 if has_one_scale_per_row else 128)


def for_onnxruntime(
    op: Emitter,
    x: ir.Value,
    codes: ir.Value,
    scales: ir.Value,
    *,
    precision: str,
    rows: int,
    columns: int,
    block: int,
) -> tuple[ir.Value, ...]:
    """In fp32, emit our C kernels for int4 and for int8 with one scale for each row. Otherwise
    emit MatMulNBits."""
    assert scales.dtype is not None and precision != "fp8"
    if precision == "int4" and block % BLOCK == 0 and scales.dtype == ir.DataType.FLOAT:
        codes_shape, scales_shape = cpu_matmul_int4.packed_shapes(rows, columns, block)
        op.relayout(codes, ir.DataType.UINT8, codes_shape, cpu_matmul_int4.packed_codes)
        op.relayout(scales, scales.dtype, scales_shape, cpu_matmul_int4.packed_scales)
        ones = op("Expand", 1.0, [rows])
        ones.dtype = ir.DataType.FLOAT
        return (cpu_matmul_int4.int4_product(op, x, codes, ones, scales),)

    if precision == "int8" and block == columns and scales.dtype == ir.DataType.FLOAT:

        def convert_codes(stored: Tensor) -> Tensor:
            return packed(unpack(stored, "int8"), ir.DataType.INT8)

        shape = packed_shape(rows, columns, ir.DataType.INT8)
        op.relayout(codes, ir.DataType.INT8, shape, convert_codes)
        op.relayout(scales, scales.dtype, [rows])
        return (packed_product(op, x, codes, scales),)

    bits = BITS[precision]
    new_block = onnxruntime_block(block, columns)
    blocks = columns // new_block

    def convert_scales(stored: Tensor) -> Tensor:
        return stored.repeat_interleave(block // new_block, 1)

    op.relayout(codes, ir.DataType.UINT8, [rows, blocks, new_block * bits // 8])
    op.relayout(scales, scales.dtype, [rows, blocks], convert_scales)
    product = op(
        "MatMulNBits",
        x,
        codes,
        scales,
        domain=ONNXRUNTIME_DOMAIN,
        accuracy_level=INT8_COMPUTE,
        K=columns,
        N=rows,
        bits=bits,
        block_size=new_block,
    )
    return (product,)
