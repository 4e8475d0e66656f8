"""The quantized matmul in Triton. Weights are expanded a tile at a time, and never stored.

A decode step has too few tiles of output to fill a GPU, so the inputs are split among several
programs, and a second kernel adds their sums. It adds them in a fixed order, which atomics would
not, so a seed gives the same text in every run.

A weight is its level, a small signed number, times the scale of its block of inputs. A code is a
level as it is stored: integers are offset by half their range, and 4-bit codes lie two to a byte.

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
_LEAST_ROWS = 16  # in a tensor core's tile
_FEW_ROWS = 64  # up to this many fit in one tile, and the product is bound by memory
_LINE_BYTES = 128  # of a cache line, which is what a tile reads of each output's codes
_TILE_BYTES = 16_384  # of x, so that three stages of it and the codes fit in shared memory
_SUM_TILE = 1024  # eight values for each thread of four warps
_FIRST_CAPABILITY_WITH_FP8 = (8, 9)


@triton.jit
def _expand(codes, dtype: tl.constexpr, PRECISION: tl.constexpr, HAS_FP8: tl.constexpr):
    """Turn a tile of codes into its levels, which every 16-bit type holds exactly."""
    if PRECISION == "":  # the weights are not quantized
        levels = codes
    elif PRECISION == "fp4":
        # Moved to fp16's places, a nibble's bits stand for its number divided by 2^14.
        nibbles = tl.interleave(codes & 0xF, codes >> 4).to(tl.uint16)
        bits = ((nibbles & 8) << 12) | ((nibbles & 7) << 9)
        levels = (bits.to(tl.float16, bitcast=True) * 16384).to(dtype)
    elif PRECISION == "int4":
        # From 128 in bf16, and 1024 in fp16, the lowest bits count in ones. So both nibbles become
        # numbers in two operations, where converting each would take longer than reading it.
        half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
        BASES: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400
        ZERO: tl.constexpr = 128 + 8 if dtype == tl.bfloat16 else 1024 + 8
        pair = ((codes.to(tl.uint32) * 0x1001) & 0x000F000F) | BASES  # a nibble in each 16 bits
        bits = tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16))
        levels = (bits.to(half, bitcast=True) - ZERO).to(dtype)
    elif PRECISION == "int8":
        levels = (codes ^ 0x80).to(tl.int8, bitcast=True).to(dtype)
    elif HAS_FP8:  # fp8, on a GPU that can convert it
        levels = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32).to(dtype)
    else:
        # Moved to fp16's places, fp8's bits stand for its number divided by 256, even a subnormal.
        wide = codes.to(tl.uint16)
        bits = ((wide & 0x80) << 8) | ((wide & 0x7F) << 7)
        levels = (bits.to(tl.float16, bitcast=True) * 256).to(dtype)
    return levels


@triton.jit
def sum_products(
    x,  # [rows, INPUTS]
    codes,  # [outputs, INPUTS / CODES_PER_BYTE], or with no PRECISION the weights themselves
    scales,  # [outputs, INPUTS / BLOCK], or with no PRECISION None
    row,  # [ROW_TILE], the rows of x to read
    output,  # [OUTPUT_TILE], the rows of the codes to read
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
    """Multiply over TILES tiles of the inputs, giving fp32 sums [OUTPUT_TILE, ROW_TILE]."""
    CODES_PER_BYTE: tl.constexpr = 2 if PRECISION == "int4" or PRECISION == "fp4" else 1
    BLOCKS_PER_TILE: tl.constexpr = (INPUT_TILE + BLOCK - 1) // BLOCK
    x += row[None, :] * INPUTS + tl.arange(0, INPUT_TILE)[:, None]
    codes += output[:, None] * (INPUTS // CODES_PER_BYTE)
    codes += tl.arange(0, INPUT_TILE // CODES_PER_BYTE)[None, :]
    if PRECISION != "":
        scales += output[:, None] * (INPUTS // BLOCK)

    # The weights are the left operand: the only one that an H100 multiplies from registers.
    sums = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
    for offset in range(TILES):
        tile = first_tile + offset
        x_tile = tl.load(x + tile * INPUT_TILE)
        code_tile = tl.load(codes + tile * (INPUT_TILE // CODES_PER_BYTE))
        weights = _expand(code_tile, x_tile.dtype, PRECISION, HAS_FP8)
        if BLOCK < INPUTS:
            blocks = tile * INPUT_TILE // BLOCK + tl.arange(0, BLOCKS_PER_TILE)
            by_block = tl.reshape(
                weights, [OUTPUT_TILE, BLOCKS_PER_TILE, INPUT_TILE // BLOCKS_PER_TILE]
            )
            by_block *= tl.load(scales + blocks[None, :])[:, :, None]
            weights = tl.reshape(by_block, [OUTPUT_TILE, INPUT_TILE])
        sums = tl.dot(weights, x_tile, sums, input_precision="ieee")
    if BLOCK == INPUTS and PRECISION != "":  # each output has one scale, which is applied last
        sums *= tl.load(scales).to(tl.float32)
    return sums


# `rows` is not specialised, so that a new number of rows with the same tiles compiles nothing.
@triton.jit(do_not_specialize=["rows"])
def multiply_a_split(
    x,  # [rows, INPUTS]
    codes,  # [OUTPUTS, INPUTS / codes in a byte]
    scales,  # [OUTPUTS, INPUTS / BLOCK]
    partial,  # out: [SPLITS, rows, OUTPUTS]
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
    """Compute one tile of the product, over one split of the inputs."""
    TILES_PER_SPLIT: tl.constexpr = INPUTS // INPUT_TILE // SPLITS
    row = tl.program_id(0).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)
    output = tl.program_id(1).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    split = tl.program_id(2)
    sums = sum_products(
        x,
        codes,
        scales,
        # A tile that overhangs reads the last row again, so the loop needs no masks.
        row=tl.minimum(row, rows - 1),
        output=tl.minimum(output, OUTPUTS - 1),
        first_tile=split * TILES_PER_SPLIT,
        TILES=TILES_PER_SPLIT,
        INPUTS=INPUTS,
        BLOCK=BLOCK,
        PRECISION=PRECISION,
        HAS_FP8=HAS_FP8,
        ROW_TILE=ROW_TILE,
        OUTPUT_TILE=OUTPUT_TILE,
        INPUT_TILE=INPUT_TILE,
    )

    cells = (split * rows + row[None, :]) * OUTPUTS + output[:, None]
    is_real = (row < rows)[None, :] & (output < OUTPUTS)[:, None]
    tl.store(partial + cells, sums.to(partial.dtype.element_ty), mask=is_real)


@triton.jit(do_not_specialize=["rows"])
def add_splits(
    partial, product, rows, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, TILE: tl.constexpr
):
    """Add up `partial` [SPLITS, rows, OUTPUTS] into one tile of the flattened `product`."""
    cell = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cell_count = rows * OUTPUTS
    sums = tl.zeros([TILE], tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partial + split * cell_count + cell, mask=cell < cell_count, other=0.0)
    tl.store(product + cell, sums.to(product.dtype.element_ty), mask=cell < cell_count)


def tiles(rows: int, inputs: int, precision: str, element_size: int) -> dict[str, int]:
    """The tile sizes and the launch options for x [rows, inputs].

    Shapes alone decide them, so no tuning runs while a CUDA graph is captured.
    """
    if rows <= _FEW_ROWS:
        row_tile = max(triton.next_power_of_2(rows), _LEAST_ROWS)
        output_tile = 64
        warps = 4
    else:
        row_tile = 128
        output_tile = 128
        warps = 8

    if not precision:
        weight_bits = 8 * element_size
    elif precision in ("int4", "fp4"):
        weight_bits = 4
    else:
        weight_bits = 8
    most_inputs = min(_LINE_BYTES * 8 // weight_bits, _TILE_BYTES // (row_tile * element_size))
    if element_size != 2:
        # fp32 has no tensor cores here, so its expanded weights pass through shared memory as well.
        most_inputs = min(most_inputs, 64)
        warps = 8  # with fewer, it spills registers
    return {
        "ROW_TILE": row_tile,
        "OUTPUT_TILE": output_tile,
        "INPUT_TILE": math.gcd(inputs, most_inputs),
        "num_warps": warps,
        "num_stages": 3,
    }


def count_splits(rows: int, inputs: int, outputs: int, tiling: dict[str, int]) -> int:
    """The number of programs that share each tile's inputs, evenly, so as to fill the GPU."""
    # A product that is bound by memory wants several small programs on each multiprocessor, and
    # one that is bound by arithmetic wants one large program on each.
    wanted_programs = 3 * _MULTIPROCESSORS if rows <= _FEW_ROWS else _MULTIPROCESSORS
    product_tiles = math.ceil(rows / tiling["ROW_TILE"]) * math.ceil(
        outputs / tiling["OUTPUT_TILE"]
    )
    input_tiles = inputs // tiling["INPUT_TILE"]
    splits = min(max(wanted_programs // product_tiles, 1), _MOST_SPLITS)
    while input_tiles % splits:
        splits -= 1
    return splits


def multiply(x: Tensor, codes: Tensor, scales: Tensor, precision: str) -> Tensor:
    """x [rows, inputs] times the transpose of the weight that the codes stand for.

    With no rows it launches nothing.
    """
    rows, inputs = x.shape
    outputs = len(codes)
    product = x.new_empty(rows, outputs)
    if not rows:
        return product
    tiling: dict[str, Any] = tiles(rows, inputs, precision, x.element_size())
    splits = count_splits(rows, inputs, outputs, tiling)
    partial = product if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    row_tiles = math.ceil(rows / tiling["ROW_TILE"])
    output_tiles = math.ceil(outputs / tiling["OUTPUT_TILE"])
    # Rows come first, so programs that run together share their weights in the GPU's cache.
    multiply_a_split[row_tiles, output_tiles, splits](
        x=x.contiguous(),
        codes=codes.contiguous(),
        scales=scales.contiguous(),
        partial=partial,
        rows=rows,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=inputs // scales.shape[1],
        PRECISION=precision,
        HAS_FP8=has_fp8(x),
        SPLITS=splits,
        **tiling,
    )
    if splits > 1:
        grid = (math.ceil(product.numel() / _SUM_TILE),)
        add_splits[grid](partial, product, rows, OUTPUTS=outputs, SPLITS=splits, TILE=_SUM_TILE)
    return product


def has_fp8(x: Tensor) -> bool:
    """Whether the GPU that holds x has instructions for fp8."""
    return x.is_cuda and torch.cuda.get_device_capability(x.device) >= _FIRST_CAPABILITY_WITH_FP8
