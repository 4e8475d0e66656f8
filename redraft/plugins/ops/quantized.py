"""Matmul with symmetric quantized weights, which have a scale for each row or for each block.

A weight is its level, a small signed number, times its scale. A code is a level as it is stored, in
bytes. Integer codes are offset by half their range, and the first of a pair of 4-bit codes is in
the low nibble. An fp8 code is the bits of an E4M3 number, and an fp4 code is the bits of an E2M1
number.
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
        rows = codes.shape[0]
        columns = codes.shape[1] * 8 // BITS[precision]
        block = columns // scales.shape[1]
        return torch.onnx.ops.symbolic(
            "redraft::QuantizedMatMul",
            (x, codes, scales),
            {"precision": precision, "rows": rows, "columns": columns, "block": block},
            dtype=x.dtype,
            shape=(x.shape[0], rows),
            version=1,
        )
    return _quantized_matmul_op(x, codes, scales, precision)


# This is a custom op so that torch.compile neither expands the weight nor compiles anew for each
# tile size that the kernel picks.
@torch.library.custom_op("redraft::quantized_matmul", mutates_args=())
def _quantized_matmul_op(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    if triton.has_kernels(x):
        from redraft.plugins.triton.quantized import multiply

        return multiply(x, codes, scales, precision)
    if not len(x):
        return x.new_empty(0, len(codes))
    rows_in_slice = len(codes) if x.is_cuda else max(_EXPANDED_AT_ONCE // x.shape[1], 1)
    slices = zip(codes.split(rows_in_slice), scales.split(rows_in_slice), strict=True)
    products = [
        F.linear(x, dequantize(slice_codes, slice_scales, precision))
        for slice_codes, slice_scales in slices
    ]
    return torch.cat(products, dim=1)


@_quantized_matmul_op.register_fake
def _quantized_matmul_shape(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[0])


def quantize(
    weight: Tensor, precision: str, scale_dtype: torch.dtype, block: int, *, signed: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the codes, [out, in * bits / 8], and the scales of a weight [out, in].

    The scales are [out, in / block] for int4, and otherwise [out, 1]. With `signed`, those of int4
    may be negative, so that every block can use the level -8. TensorRT takes only positive ones.
    """
    all_codes = []
    all_scales = []
    for rows in weight.split(_ROWS_AT_ONCE):
        if precision == "int4":
            codes, scales = _quantize_blocks(rows.float(), block, scale_dtype, signed)
        else:
            codes, scales = _quantize_rows(rows.float(), precision, scale_dtype)
        all_codes.append(codes)
        all_scales.append(scales)
    return torch.cat(all_codes), torch.cat(all_scales)


def dequantize(codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    """The weight [out, in] that the codes stand for, in the scales' dtype."""
    blocks = scales.shape[1]
    levels = unpack(codes, precision).to(scales.dtype).unflatten(1, (blocks, -1))
    return (levels * scales[:, :, None]).flatten(1)


def unpack(codes: Tensor, precision: str) -> Tensor:
    """The signed levels, [out, in]. They are int8 for integers, fp8 for fp8, and fp16 for fp4."""
    if precision == "fp8":
        return codes.view(_FP8)
    if precision == "int8":
        return (codes ^ 0x80).view(torch.int8)  # which subtracts 128
    nibbles = torch.stack([codes & 0xF, codes >> 4], dim=-1).flatten(1).view(torch.int8)
    if precision == "int4":
        return nibbles - 8
    # fp4's low three bits stand for 0, 0.5, 1, 1.5, 2, 3, 4 or 6, which lie on three lines.
    index = (nibbles & 7).half()
    magnitude = torch.maximum(torch.maximum(index / 2, index - 2), 2 * index - 8)
    return torch.where(nibbles < 8, magnitude, -magnitude)


def pack_nibbles(values: Tensor) -> Tensor:
    """Put the low four bits of each two neighbours along the last axis into one byte."""
    pairs = values.unflatten(-1, (-1, 2)).to(torch.uint8) & 0xF
    return pairs[..., 0] | (pairs[..., 1] << 4)


def _quantize_rows(weight: Tensor, precision: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return int8 or fp8 codes, and scales that give each row's largest value the top level."""
    top_level = torch.finfo(_FP8).max if precision == "fp8" else 127
    scales = _round_scales(weight.abs().amax(1, keepdim=True) / top_level, dtype)
    levels = (weight / scales).clamp(-top_level, top_level)  # a scale may have been rounded down
    if precision == "fp8":
        return levels.to(_FP8).view(torch.uint8), scales.to(dtype)
    return (levels.round() + 128).to(torch.uint8), scales.to(dtype)


def _quantize_blocks(
    weight: Tensor, block: int, dtype: torch.dtype, signed: bool
) -> tuple[Tensor, Tensor]:
    """Return int4 codes and scales. Of a few scales, each block takes the one that errs least."""
    blocks = weight.unflatten(1, (-1, block))
    signs = torch.ones_like(blocks[:, :, :1])
    if signed:  # A block is negated if that puts its extreme value below zero.
        signs[blocks.amax(2) > -blocks.amin(2)] = -1
        blocks = blocks * signs
    low = blocks.amin(2, keepdim=True)
    high = blocks.amax(2, keepdim=True)
    best_scales = torch.ones_like(low)
    least_error = torch.full_like(low, torch.inf)
    for extreme in _INT4_EXTREMES:
        scales = _round_scales(torch.maximum(low / extreme, high / (-extreme - 1)), dtype)
        restored = (blocks / scales).round().clamp(-8, 7) * scales
        error = (restored - blocks).square().sum(2, keepdim=True)
        best_scales = torch.where(error < least_error, scales, best_scales)
        least_error = torch.minimum(error, least_error)
    levels = (blocks / best_scales).round().clamp(-8, 7).flatten(1)
    return pack_nibbles(levels + 8), (best_scales * signs)[:, :, 0].to(dtype)


def _round_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales in fp32, rounded as `dtype` will hold them, and never zero."""
    return scales.clamp(min=2.0**-24).to(dtype).float()
