"""The sampler's Gumbel noise, written straight into its table."""

import math

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


@triton.jit
def write_a_tile(table, keys, rows, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """Write the noise of a tile of tokens in one row.

    A token's random bits are SplitMix64 of the row's key and the token. They must be the same as
    in the runtime's `gumbel_noise`, which a CPU uses.
    """
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    key = tl.load(keys + tl.program_id(1)).to(tl.uint64, bitcast=True)
    bits = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52  # never 0 or 1
    noise = -tl.log((-tl.log(uniform)).to(tl.float32))
    row = tl.load(rows + tl.program_id(1))
    tl.store(table + row * VOCABULARY + token, noise, mask=token < VOCABULARY)


def write_noise(table: Tensor, keys: Tensor, rows: Tensor) -> None:
    """Fill `rows` of `table` [rows, vocabulary], each from its 64-bit key."""
    vocabulary = table.shape[1]
    grid = (math.ceil(vocabulary / _TILE), len(rows))
    write_a_tile[grid](table, keys, rows, VOCABULARY=vocabulary, TILE=_TILE)
