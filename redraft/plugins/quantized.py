"""Matmul with symmetric quantized weights, which have a scale for each row or for each block.

Codes are stored as bytes. Integers are offset by half their range, the first of a pair in the low
nibble. An fp8 code is the bits of an E4M3 number, and an fp4 code, which only experts have, of an
E2M1 number.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting, triton

BITS = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
BLOCK = 32  # int4's smallest block, and what every quantized width is a multiple of
_FP8 = torch.float8_e4m3fn
_ROWS_AT_ONCE = 1024  # bounds the fp32 scratch memory
_EXPANDED_AT_ONCE = 1 << 20  # weights: 4 MB in fp32, which a CPU's last-level cache holds
# A block's extreme value is tried at each of these levels. Clipping it a little often fits best.
_INT4_EXTREMES = (-8.0, -7.0, -7.5, -8.5, -9.0)


def quantized_matmul(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    """x [rows, in] times the transpose of the weight [out, in] that the codes stand for."""
    if exporting():
        rows, columns = codes.shape[0], codes.shape[1] * 8 // BITS[precision]
        block = columns // scales.shape[1]
        return torch.onnx.ops.symbolic(
            "redraft::QuantizedMatMul",
            (x, codes, scales),
            {"precision": precision, "rows": rows, "columns": columns, "block": block},
            dtype=x.dtype,
            shape=(x.shape[0], rows),
            version=1,
        )
    return _multiply(x, codes, scales, precision)


# An op of its own, so that torch.compile neither expands the weight nor compiles anew for each
# tile size that the kernel picks.
@torch.library.custom_op("redraft::quantized_matmul", mutates_args=())
def _multiply(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    if triton.has_kernels(x):
        from redraft.plugins.triton.quantized import multiply

        return multiply(x, codes, scales, precision)
    if not len(x):
        return x.new_empty(0, len(codes))
    rows = len(codes) if x.is_cuda else max(_EXPANDED_AT_ONCE // x.shape[1], 1)
    slices = zip(codes.split(rows), scales.split(rows), strict=True)
    return torch.cat([F.linear(x, dequantize(*part, precision)) for part in slices], dim=1)


@_multiply.register_fake
def _product_shape(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


def quantize(
    weight: Tensor, precision: str, scale_dtype: torch.dtype, block: int
) -> tuple[Tensor, Tensor]:
    """Return the codes, [out, in * bits / 8], and the scales: [out, in / block] for int4, and
    otherwise [out, 1]."""
    parts = [
        _quantize_blocks(rows.float(), block, scale_dtype)
        if precision == "int4"
        else _quantize_rows(rows.float(), precision, scale_dtype)
        for rows in weight.split(_ROWS_AT_ONCE)
    ]
    return torch.cat([codes for codes, _ in parts]), torch.cat([scales for _, scales in parts])


def dequantize(codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    levels = unpack(codes, precision).to(scales.dtype).unflatten(1, (scales.shape[1], -1))
    return (levels * scales[:, :, None]).flatten(1)


def unpack(codes: Tensor, precision: str) -> Tensor:
    """The signed levels, [out, in], as int8, fp8, or fp16 for fp4."""
    if precision == "fp8":
        return codes.view(_FP8)
    if precision == "int8":
        return (codes ^ 0x80).view(torch.int8)
    nibbles = torch.stack([codes & 0xF, codes >> 4], dim=-1).flatten(1).view(torch.int8)
    if precision == "int4":
        return nibbles - 8
    size = (nibbles & 7).half()  # stands for 0, 0.5, 1, 1.5, 2, 3, 4 or 6
    size = torch.maximum(torch.maximum(size / 2, size - 2), 2 * size - 8)
    return torch.where(nibbles < 8, size, -size)


def pack_nibbles(values: Tensor) -> Tensor:
    pairs = values.unflatten(-1, (-1, 2)).to(torch.uint8) & 0xF
    return pairs[..., 0] | pairs[..., 1] << 4


def _quantize_rows(weight: Tensor, precision: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    most = torch.finfo(_FP8).max if precision == "fp8" else 127
    scales = _positive(weight.abs().amax(1, keepdim=True) / most, dtype)
    levels = (weight / scales).clamp(-most, most)  # a scale may have been rounded down
    if precision == "fp8":
        return levels.to(_FP8).view(torch.uint8), scales.to(dtype)
    return (levels.round() + 128).to(torch.uint8), scales.to(dtype)


def _quantize_blocks(weight: Tensor, block: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    blocks = weight.unflatten(1, (-1, block))
    # TensorRT wants positive scales, so the level -8 is of use only below zero.
    low, high = blocks.amin(2, keepdim=True), blocks.amax(2, keepdim=True)
    best, least = torch.ones_like(low), torch.full_like(low, torch.inf)
    for extreme in _INT4_EXTREMES:
        scales = _positive(torch.maximum(low / extreme, high / (-extreme - 1)), dtype)
        error = ((blocks / scales).round().clamp(-8, 7) * scales - blocks).square().sum(2, True)
        best, least = torch.where(error < least, scales, best), torch.minimum(error, least)
    levels = (blocks / best).round().clamp(-8, 7).flatten(1)
    return pack_nibbles(levels + 8), best[:, :, 0].to(dtype)


def _positive(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales as `dtype` will hold them, and never zero."""
    return scales.clamp(min=2.0**-24).to(dtype).float()
