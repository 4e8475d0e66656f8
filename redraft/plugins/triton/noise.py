"""The sampler's Gumbel noise, written straight into its table."""

import math

import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


@triton.jit
def write_a_tile(table, keys, rows, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    """SplitMix64 of a row's key and the token, as `gumbel_noise` has it."""
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    key = tl.load(keys + tl.program_id(1)).to(tl.uint64, bitcast=True)
    bits = key + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    bits ^= bits >> 31
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    noise = -tl.log((-tl.log(uniform)).to(tl.float32))
    tl.store(
        table + tl.load(rows + tl.program_id(1)) * VOCABULARY + token, noise, token < VOCABULARY
    )


def write_noise(table: Tensor, keys: Tensor, rows: Tensor) -> None:
    """Fill `rows` of `table` [rows, V], each from its key."""
    vocabulary = table.shape[1]
    write_a_tile[math.ceil(vocabulary / _TILE), len(rows)](table, keys, rows, vocabulary, _TILE)
