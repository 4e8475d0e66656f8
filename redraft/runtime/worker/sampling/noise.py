"""Gumbel noise that depends on the seed, the position and the token id, and on nothing else."""

import torch
from torch import Tensor

from redraft.plugins import triton

_GOLDEN = 0x9E3779B97F4A7C15  # what SplitMix64 adds to its state for each number
# SplitMix64's output function: shifts, each but the last followed by a multiplication.
_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
_MASK = 2**64 - 1


def write_noise(table: Tensor, rows: Tensor, draws: list[tuple[int, int]]) -> None:
    """Fill `rows` of `table` [rows, V] with the noise of each (seed, position)."""
    if triton.has_kernels(table):
        from redraft.plugins.triton.noise import write_noise as kernel

        kernel(table, _keys(draws, table.device), rows)
    else:
        table.index_copy_(0, rows, gumbel_noise(draws, table.shape[1], table.device))


def gumbel_noise(draws: list[tuple[int, int]], vocab_size: int, device: torch.device) -> Tensor:
    """Return a row of noise, [V] in fp32, for each (seed, position)."""
    bits = _keys(draws, device)[:, None]
    bits = bits + torch.arange(1, vocab_size + 1, device=device) * _signed(_GOLDEN)
    for shift, factor in _ROUNDS:
        bits ^= _shift_right(bits, shift)
        bits *= _signed(factor)
    # In fp64, so that the uniform is never 0 or 1 and the rare large values keep their odds.
    uniform = _shift_right(bits, 12).double().add_(0.5).mul_(2.0**-52)
    return uniform.log_().neg_().float().log_().neg_()


def _keys(draws: list[tuple[int, int]], device: torch.device) -> Tensor:
    """Hash each (seed, position) to the 64 bits from which its row of noise is generated."""
    keys = [
        _signed(_mix((_mix(seed & _MASK) + position * _GOLDEN) & _MASK)) for seed, position in draws
    ]
    return torch.tensor(keys).to(device, non_blocking=True)


def _mix(bits: int) -> int:
    """Return SplitMix64's next output from this state."""
    bits = (bits + _GOLDEN) & _MASK
    for shift, factor in _ROUNDS:
        bits = ((bits ^ (bits >> shift)) * factor) & _MASK
    return bits


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """Shift in zeros, as for unsigned integers, which torch cannot shift."""
    return (bits >> shift).bitwise_and_(_MASK >> shift)


def _signed(bits: int) -> int:
    """Return the int64 that has these 64 bits."""
    return bits - 2**64 if bits >= 2**63 else bits
