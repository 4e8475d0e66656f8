"""The experts' products in Triton.

Only the chosen experts are read, and codes are never expanded in memory. The grid follows from
shapes alone, so a CUDA graph can hold it.

A pair is a token with one of its experts, and a token's pairs are numbered one after the other.
Sorted by expert, the pairs are cut into tiles that each belong to one expert.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from redraft.plugins.triton import quantized
from redraft.plugins.triton.quantized import sum_products

_SMALL_ROW_TILE = 16
_LARGE_ROW_TILE = 64


@triton.jit(do_not_specialize=["pairs_per_row"])
def multiply_a_tile(
    x,  # [pairs / pairs_per_row, INPUTS]
    codes,  # [EXPERTS * OUTPUTS, INPUTS / codes in a byte], or with no PRECISION the weights
    scales,  # [EXPERTS * OUTPUTS, INPUTS / BLOCK], or with no PRECISION None
    bias,  # [EXPERTS * OUTPUTS], or None
    order,  # [pairs], the pairs sorted by expert
    ends,  # [EXPERTS], where each expert's pairs end in `order`
    product,  # out: [pairs, OUTPUTS]
    pairs_per_row,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
    HAS_FP8: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    INPUT_TILE: tl.constexpr,
):
    """Compute a tile of outputs for a tile of one expert's pairs."""
    # The experts' tiles are numbered one after the other. Find whose tile this program has.
    expert_ids = tl.arange(0, EXPERT_TILE)
    all_ends = tl.load(ends + expert_ids, mask=expert_ids < EXPERTS, other=0)
    all_starts = tl.load(
        ends + expert_ids - 1, mask=(expert_ids > 0) & (expert_ids < EXPERTS), other=0
    )
    tile_counts = tl.cdiv(all_ends - all_starts, ROW_TILE)
    is_earlier = tl.cumsum(tile_counts, 0) <= tl.program_id(0)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert < EXPERTS:  # the grid may have more tiles than this step needs
        tile = tl.program_id(0) - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
        start = tl.sum(tl.where(expert_ids == expert, all_starts, 0), 0)
        end = tl.load(ends + expert)
        sorted_index = start + tile * ROW_TILE + tl.arange(0, ROW_TILE)
        output = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
        # A tile that overhangs reads the last row again, so the loop needs no masks.
        pair = tl.load(order + tl.minimum(sorted_index, end - 1))
        weight_row = expert.to(tl.int64) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
        sums = sum_products(
            x,
            codes,
            scales,
            row=pair // pairs_per_row,
            output=weight_row,
            first_tile=0,
            TILES=INPUTS // INPUT_TILE,
            INPUTS=INPUTS,
            BLOCK=BLOCK,
            PRECISION=PRECISION,
            HAS_FP8=HAS_FP8,
            ROW_TILE=ROW_TILE,
            OUTPUT_TILE=OUTPUT_TILE,
            INPUT_TILE=INPUT_TILE,
        )
        if HAS_BIAS:
            sums += tl.load(bias + weight_row).to(tl.float32)[:, None]
        is_real = (sorted_index < end)[None, :] & (output < OUTPUTS)[:, None]
        cells = pair[None, :] * OUTPUTS + output[:, None]
        tl.store(product + cells, sums.to(product.dtype.element_ty), mask=is_real)


def tiles(pairs: int, experts: int, inputs: int, precision: str, item_size: int) -> dict[str, int]:
    """The tile sizes and the launch options for `multiply_a_tile`.

    A tile should have room for twice an expert's average pairs, so that most experts are read once.
    """
    small_tile_is_enough = 2 * pairs <= _SMALL_ROW_TILE * experts
    rows = _SMALL_ROW_TILE if small_tile_is_enough else _LARGE_ROW_TILE
    tiling = quantized.tiles(rows, inputs, precision, item_size)
    return {"EXPERT_TILE": triton.next_power_of_2(experts), **tiling}


def multiply(
    x: Tensor,  # a row for each token, or a row for each pair
    *,
    order: Tensor,  # [pairs], the pairs sorted by expert
    ends: Tensor,  # [experts], where each expert's pairs end in `order`
    weight: Tensor,  # [experts, outputs, inputs], or the codes
    scales: Tensor | None,
    bias: Tensor | None,
    precision: str,  # empty unless the weight is quantized
) -> Tensor:
    """Each pair's row of x times its expert's matrix, [pairs, outputs]."""
    pairs = len(order)
    inputs = x.shape[1]
    experts, outputs, _ = weight.shape
    tiling: dict[str, Any] = tiles(pairs, experts, inputs, precision, x.element_size())
    # Each expert has at most one tile that is not full, and no tile is empty.
    most_row_tiles = min(experts + pairs // tiling["ROW_TILE"], pairs)
    output_tiles = math.ceil(outputs / tiling["OUTPUT_TILE"])
    product = x.new_empty(pairs, outputs)
    multiply_a_tile[most_row_tiles, output_tiles](
        x=x.contiguous(),
        codes=weight.contiguous(),
        scales=None if scales is None else scales.contiguous(),
        bias=None if bias is None else bias.contiguous(),
        order=order,
        ends=ends,
        product=product,
        pairs_per_row=pairs // len(x),
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=inputs if scales is None else inputs // scales.shape[2],
        PRECISION=precision,
        HAS_FP8=quantized.has_fp8(x),
        HAS_BIAS=bias is not None,
        **tiling,
    )
    return product
