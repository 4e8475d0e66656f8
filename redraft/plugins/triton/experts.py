"""The experts' products in Triton. Only the woken experts are read, and codes are never expanded
in memory. The grid follows from shapes alone, so a CUDA graph can hold it.

A pair is a token with one of its experts. In the experts' order, the pairs are cut into tiles that
each belong to one expert.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from redraft.plugins.triton import quantized
from redraft.plugins.triton.quantized import sum_products

_FEWEST_ROWS, _MOST_ROWS = 16, 64  # in a tile


@triton.jit(do_not_specialize=["pairs_per_row"])
def multiply_a_tile(
    x,  # [pairs / pairs_per_row, INPUTS]
    codes,  # [EXPERTS * OUTPUTS, INPUTS / codes in a byte]
    scales,  # [EXPERTS * OUTPUTS, INPUTS / BLOCK]
    bias,  # [EXPERTS * OUTPUTS]
    order,  # [pairs], sorted by expert
    ends,  # [EXPERTS], of each expert's pairs in `order`
    product,  # [pairs, OUTPUTS]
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
    every = tl.arange(0, EXPERT_TILE)
    all_ends = tl.load(ends + every, every < EXPERTS, 0)
    all_starts = tl.load(ends + every - 1, (every > 0) & (every < EXPERTS), 0)
    tiles = tl.cdiv(all_ends - all_starts, ROW_TILE)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32), 0)
    if expert < EXPERTS:  # or else the grid has more tiles than this step needs
        tile = tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0), 0)
        start = tl.sum(tl.where(every == expert, all_starts, 0), 0)
        end = tl.load(ends + expert)
        place = start + tile * ROW_TILE + tl.arange(0, ROW_TILE)
        output = tl.program_id(1) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
        # A tile that overhangs reads the last row again, so the loop needs no masks.
        pair = tl.load(order + tl.minimum(place, end - 1))
        weight_row = expert.to(tl.int64) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
        summed = sum_products(
            x, codes, scales, pair // pairs_per_row, weight_row, 0, INPUTS // INPUT_TILE,
            INPUTS, BLOCK, PRECISION, HAS_FP8, ROW_TILE, OUTPUT_TILE, INPUT_TILE,
        )  # fmt: skip
        if HAS_BIAS:
            summed += tl.load(bias + weight_row).to(tl.float32)[:, None]
        real = (place < end)[None, :] & (output < OUTPUTS)[:, None]
        cells = pair[None, :] * OUTPUTS + output[:, None]
        tl.store(product + cells, summed.to(product.dtype.element_ty), real)


def tiles(pairs: int, experts: int, inputs: int, precision: str, item_size: int) -> dict[str, int]:
    """A tile has room for twice an expert's average, so that most experts are read once."""
    rows = _FEWEST_ROWS if 2 * pairs <= _FEWEST_ROWS * experts else _MOST_ROWS
    sizes = quantized.tiles(rows, inputs, 1, precision, item_size)
    del sizes["SPLITS"]
    return {"EXPERT_TILE": triton.next_power_of_2(experts), **sizes}


def multiply(
    x: Tensor,  # a row for each token, or for each pair
    order: Tensor,
    ends: Tensor,
    weight: Tensor,  # [experts, outputs, inputs], or the codes
    scales: Tensor | None,
    bias: Tensor | None,
    precision: str,
) -> Tensor:
    """[pairs, outputs]: each pair's row of x times its expert's matrix."""
    pairs, inputs = len(order), x.shape[1]
    experts, outputs, _ = weight.shape
    sizes: dict[str, Any] = tiles(pairs, experts, inputs, precision, x.element_size())
    most_tiles = min(experts + pairs // sizes["ROW_TILE"], pairs)
    product = x.new_empty(pairs, outputs)
    optional = (x if tensor is None else tensor.contiguous() for tensor in (scales, bias))
    multiply_a_tile[most_tiles, math.ceil(outputs / sizes["OUTPUT_TILE"])](
        *(x.contiguous(), weight.contiguous(), *optional, order, ends, product, pairs // len(x)),
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        BLOCK=inputs if scales is None else inputs // scales.shape[2],
        PRECISION=precision,
        HAS_FP8=quantized.has_fp8(x),
        HAS_BIAS=bias is not None,
        **sizes,
    )
    return product
