"""The quantized matmul in Triton. Weights are expanded a tile at a time, and never stored.

A decode step has too few tiles of output to fill a GPU, so the inputs are split among several
programs, and a second kernel adds their sums. It adds them in a fixed order, which atomics would
not, so a seed gives the same text in every run.

The sizes here follow from an H100's layout and the limits of shared memory. None has been timed.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_MULTIPROCESSORS = 132  # of an H100
_MOST_SPLITS = 8  # each writes the whole product once more, in fp32
_LEAST_ROWS, _FEW_ROWS = 16, 64  # a tensor core's least tile; the most that one narrow tile takes
_LINE_BYTES = 128  # of a cache line, which is what a tile reads of each output's codes
_TILE_BYTES = 16_384  # of x, so that three stages of it and the codes fit in shared memory
_SUM_TILE = 1024  # eight values for each thread of four warps
_FIRST_WITH_FP8 = (8, 9)


@triton.jit
def _expand(codes, dtype: tl.constexpr, PRECISION: tl.constexpr, HAS_FP8: tl.constexpr):
    """A tile of codes as its levels, which every 16-bit type holds exactly."""
    if PRECISION == "":
        levels = codes
    elif PRECISION == "fp4":
        # Moved to fp16's places, a nibble's bits stand for the number over 2^14.
        nibbles = tl.interleave(codes & 0xF, codes >> 4).to(tl.uint16)
        bits = ((nibbles & 8) << 12) | ((nibbles & 7) << 9)
        levels = (bits.to(tl.float16, bitcast=True) * 16384).to(dtype)
    elif PRECISION == "int4":
        # From 128 in bf16, and 1024 in fp16, the lowest bits count in ones. So both nibbles become
        # numbers in two operations, where converting each would take longer than reading it.
        half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
        BASES: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
        ZERO: tl.constexpr = 128 + 8 if dtype == tl.bfloat16 else 1024 + 8
        pair = (codes.to(tl.uint32) * 0x1001) & 0x000F000F | BASES
        bits = tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16))
        levels = (bits.to(half, bitcast=True) - ZERO).to(dtype)
    elif PRECISION == "int8":
        levels = (codes ^ 0x80).to(tl.int8, bitcast=True).to(dtype)
    elif HAS_FP8:
        levels = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)
    else:
        # Moved to fp16's places, the bits stand for the number over 256, subnormals included.
        wide = codes.to(tl.uint16)
        bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        levels = (bits.to(tl.float16, bitcast=True) * 256).to(dtype)
    return levels


@triton.jit
def sum_products(
    x,  # [rows, INPUTS]
    codes,  # [outputs, INPUTS / PER_BYTE], or with no PRECISION the weights themselves
    scales,  # [outputs, INPUTS / BLOCK]
    row,  # [ROW_TILE], of x
    output,  # [OUTPUT_TILE], of the codes
    first_tile,
    TILES: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    HAS_FP8: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):
    """[OUTPUT_TILE, ROW_TILE] in fp32, over TILES tiles of the inputs."""
    PER_BYTE: tl.constexpr = 2 if PRECISION == "int4" or PRECISION == "fp4" else 1
    TILE_BLOCKS: tl.constexpr = (INPUT_TILE + BLOCK - 1) // BLOCK
    x += row[None, :] * INPUTS + tl.arange(0, INPUT_TILE)[:, None]
    codes += output[:, None] * (INPUTS // PER_BYTE)
    codes += tl.arange(0, INPUT_TILE // PER_BYTE)[None, :]
    scales += output[:, None] * (INPUTS // BLOCK)

    # The weights are the left operand: the only one that an H100 multiplies from registers.
    summed = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
    for tile in range(TILES):
        index = first_tile + tile
        values = tl.load(x + index * INPUT_TILE)
        packed = tl.load(codes + index * (INPUT_TILE // PER_BYTE))
        weights = _expand(packed, values.dtype, PRECISION, HAS_FP8)
        if BLOCK < INPUTS:
            blocks = index * INPUT_TILE // BLOCK + tl.arange(0, TILE_BLOCKS)
            grouped = tl.reshape(weights, [OUTPUT_TILE, TILE_BLOCKS, INPUT_TILE // TILE_BLOCKS])
            grouped *= tl.load(scales + blocks[None, :])[:, :, None]
            weights = tl.reshape(grouped, [OUTPUT_TILE, INPUT_TILE])
        summed = tl.dot(weights, values, summed, input_precision="ieee")
    if BLOCK == INPUTS and PRECISION != "":
        summed *= tl.load(scales).to(tl.float32)
    return summed


# Not specialised, so that a new number of rows with the same tiles compiles nothing.
@triton.jit(do_not_specialize=["rows"])
def multiply_a_split(
    x,  # [rows, INPUTS]
    codes,  # [OUTPUTS, INPUTS / PER_BYTE]
    scales,  # [OUTPUTS, INPUTS / BLOCK]
    partial,  # [SPLITS, rows, OUTPUTS]
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    HAS_FP8: tl.constexpr,
    SPLITS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):
    TILES: tl.constexpr = INPUTS // INPUT_TILE // SPLITS
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    output = tl.program_id(1).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    split = tl.program_id(2)
    # A tile that overhangs reads the last row again, so the loop needs no masks.
    read_row, read_output = tl.minimum(row, rows - 1), tl.minimum(output, OUTPUTS - 1)
    summed = sum_products(
        x, codes, scales, read_row, read_output, split * TILES,
        TILES, INPUTS, BLOCK, PRECISION, HAS_FP8, ROW_TILE, OUTPUT_TILE, INPUT_TILE,
    )  # fmt: skip

    cells = (split * rows + row[None, :]) * OUTPUTS + output[:, None]
    real = (row < rows)[None, :] & (output < OUTPUTS)[:, None]
    tl.store(partial + cells, summed.to(partial.dtype.element_ty), real)


@triton.jit(do_not_specialize=["rows"])
def add_splits(
    partial, product, rows, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr
):
    cell, cells = tl.program_id(0) * TILE + tl.arange(0, TILE), rows * OUTPUTS
    summed = tl.zeros([TILE], tl.float32)
    for split in tl.static_range(SPLITS):
        summed += tl.load(partial + split * cells + cell, cell < cells, 0.0)
    tl.store(product + cell, summed.to(product.dtype.element_ty), cell < cells)


def tiles(
    rows: int, inputs: int, outputs: int, precision: str, element_size: int
) -> dict[str, int]:
    """How the product is shared out. Shapes alone decide, so a capture sees no tuning."""
    if rows <= _FEW_ROWS:  # bound by memory: several small programs on each multiprocessor
        row_tile = max(triton.next_power_of_2(rows), _LEAST_ROWS)
        output_tile, warps, programs = 64, 4, 3 * _MULTIPROCESSORS
    else:  # bound by arithmetic: one large program on each
        row_tile, output_tile, warps, programs = 128, 128, 8, _MULTIPROCESSORS
    bits = {"int4": 4, "fp4": 4, "": 8 * element_size}.get(precision, 8)
    longest = min(_LINE_BYTES * 8 // bits, _TILE_BYTES // (row_tile * element_size))
    # fp32 has no tensor cores here, so its expanded weights pass through shared memory as well.
    input_tile = math.gcd(inputs, longest if element_size == 2 else min(longest, 64))
    unsplit = math.ceil(rows / row_tile) * math.ceil(outputs / output_tile)
    most = min(max(programs // unsplit, 1), _MOST_SPLITS)
    return {
        "SPLITS": next(n for n in range(most, 0, -1) if inputs // input_tile % n == 0),
        "ROW_TILE": row_tile,
        "OUTPUT_TILE": output_tile,
        "INPUT_TILE": input_tile,
        "num_warps": warps if element_size == 2 else 8,  # with fewer, fp32 spills
        "num_stages": 3,
    }


def multiply(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    """As `quantized.quantized_matmul`. With no rows it launches nothing."""
    (rows, inputs), outputs = x.shape, len(codes)
    product = x.new_empty(rows, outputs)
    if not rows:
        return product
    sizes: dict[str, Any] = tiles(rows, inputs, outputs, precision, x.element_size())
    splits = sizes["SPLITS"]
    partial = product if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    # Rows come first, so programs that run together share their weights in the GPU's cache.
    grid = math.ceil(rows / sizes["ROW_TILE"]), math.ceil(outputs / sizes["OUTPUT_TILE"]), splits
    multiply_a_split[grid](
        *(x.contiguous(), codes.contiguous(), scales.contiguous(), partial, rows),
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=inputs // scales.shape[1],
        PRECISION=precision,
        HAS_FP8=has_fp8(x),
        **sizes,
    )
    if splits > 1:
        add_splits[(math.ceil(product.numel() / _SUM_TILE),)](
            partial, product, rows, outputs, splits, _SUM_TILE
        )
    return product


def has_fp8(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= _FIRST_WITH_FP8
