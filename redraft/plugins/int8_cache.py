"""Attention over a paged cache of int8, whose scales need no calibration.

Each quarter of a head has a scale for each token. The scales are stored after the head's codes, as
exponents, so one gather reads both. TensorRT cannot update an int8 tensor in place, so the step
only reads the pool. It returns the nodes' codes, and the runtime stores the accepted ones.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting, triton
from redraft.plugins.attention import attend_to, store_nodes
from redraft.plugins.context import Context

SCALES = 4  # for each head
# Eight exponents to a doubling, from 2^-20 to nearly 2^12. The Triton kernel has the same.
_LOG_STEP, _LOG_MIDDLE, _LEAST_SCALE = math.log(2) / 8, -4 * math.log(2), 2.0**-19


def encode(x: Tensor) -> Tensor:
    """[..., head size] -> int8 [..., head size + SCALES]."""
    parts = _in_parts(x.float())
    least = (parts.abs().amax(-1) / 127).clamp(min=_LEAST_SCALE)
    exponents = ((least.log() - _LOG_MIDDLE) / _LOG_STEP).ceil().clamp(max=127)
    codes = (parts / _scales(exponents)).round().clamp(-127, 127)
    return torch.cat([codes.flatten(-2), exponents], dim=-1).to(torch.int8)


def decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    codes, exponents = stored.float().split([stored.shape[-1] - SCALES, SCALES], dim=-1)
    return (_in_parts(codes) * _scales(exponents)).flatten(-2).to(dtype)


def int8_attention(
    query: Tensor,
    new: Tensor,
    pool: Tensor,
    context: Context,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """As `cached_attention`, but it returns the nodes' codes in the place of the cache."""
    assert context.slots is not None
    (_, heads, length, size), device, codes = pool.shape, pool.device, encode(new)
    if not exporting() and triton.has_kernels(query) and context.mask.dtype == torch.bool:
        from redraft.plugins.triton.attention import attend as kernel

        return kernel(query, store_nodes(codes, pool, context), context, soft_cap, sinks), codes
    slots = context.slots[:, None] + torch.arange(heads, device=device)[:, None] * length
    live = decode(F.embedding(slots, pool.reshape(-1, size)), new.dtype)
    # A node sees the others as they will be stored, or the text would depend on the tree.
    positions = context.lengths[:, None] + torch.arange(new.shape[2], device=device)
    live = live.scatter(2, positions[:, None, :, None].expand(new.shape), decode(codes, new.dtype))
    keys, values = live.split([heads // 2] * 2, dim=1)
    return attend_to(query, keys, values, context.mask, soft_cap, sinks), codes


def _in_parts(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-1], SCALES, x.shape[-1] // SCALES)


def _scales(exponents: Tensor) -> Tensor:
    return (exponents * _LOG_STEP + _LOG_MIDDLE).exp()[..., None]
