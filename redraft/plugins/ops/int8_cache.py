"""Attention over a paged cache of int8, whose scales need no calibration.

Each quarter of a head has a scale for each token. The scales are stored after the head's codes, as
exponents, so one gather reads both. TensorRT cannot update an int8 tensor in place, so the step
only reads the pool. It returns the nodes' codes, and the runtime stores the accepted ones.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting
from redraft.plugins.context import AttentionContext
from redraft.plugins.ops.attention import (
    attend_on_grid,
    cached_attention,
    shared_attention,
    uses_triton,
)

SCALES = 4  # for each head
# The exponent e stands for the scale 2^(e / 8 - 4), from 2^-20 to nearly 2^12. The Triton kernel
# has the same formula.
_LOG_STEP = math.log(2) / 8
_LOG_MIDDLE = -4 * math.log(2)
_LEAST_SCALE = 2.0**-19


def encode(x: Tensor) -> Tensor:
    """[..., head size] -> int8 [..., head size + SCALES]: the codes, and then the exponents."""
    quarters = _split_into_quarters(x.float())
    needed_scales = (quarters.abs().amax(-1) / 127).clamp(min=_LEAST_SCALE)
    exponents = ((needed_scales.log() - _LOG_MIDDLE) / _LOG_STEP).ceil().clamp(max=127)
    codes = (quarters / _scales(exponents)).round().clamp(-127, 127)
    return torch.cat([codes.flatten(-2), exponents], dim=-1).to(torch.int8)


def decode(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `encode`, up to rounding."""
    codes, exponents = stored.float().split([stored.shape[-1] - SCALES, SCALES], dim=-1)
    return (_split_into_quarters(codes) * _scales(exponents)).flatten(-2).to(dtype)


def int8_attention(
    query: Tensor,  # [T, heads, head size]
    new: Tensor,  # [T, 2 * key-value heads, head size], the tokens' keys and then their values
    pool: Tensor,  # [1, 2 * key-value heads, slots, head size + SCALES]
    context: AttentionContext,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the attended values, shaped as `query`, and the encoded form of `new`."""
    codes = encode(new)
    if uses_triton(query, context):  # the kernel decodes the pool as it reads it
        attended, _ = cached_attention(query, codes, pool, context, soft_cap, sinks)
        return attended, codes
    return _attend_to_decoded(query, codes, pool, context, soft_cap, sinks), codes


def shared_int8_attention(
    query: Tensor, codes: Tensor, pool: Tensor, context: AttentionContext, soft_cap: float | None
) -> Tensor:
    """Attend to another layer's pool, and to the `codes` that `int8_attention` gave that layer."""
    if uses_triton(query, context):  # that layer has left them at the pool's start
        return shared_attention(query, pool, context, soft_cap)
    return _attend_to_decoded(query, codes, pool, context, soft_cap, sinks=None)


def read_int8_slots(
    pool: Tensor, codes: Tensor, slots: Tensor, is_new: Tensor, dtype: torch.dtype
) -> Tensor:
    """Decode the `slots` [R, S] of a pool, giving [R, heads, S, head size].

    Where `is_new`, a slot stands for one of the call's tokens, and is read from their `codes`.
    """
    _, heads, _, stored_size = pool.shape
    new = F.embedding(torch.where(is_new, slots, 0), codes.flatten(1))
    new = new.view(*slots.shape, heads, stored_size).transpose(1, 2)
    cached = _gather(pool, slots)
    return decode(torch.where(is_new[:, None, :, None], new.float(), cached.float()), dtype)


def _gather(pool: Tensor, slots: Tensor) -> Tensor:
    """What every head has stored at `slots` [R, S]: [R, heads, S, head size + SCALES]."""
    _, heads, capacity, stored_size = pool.shape
    head_starts = torch.arange(heads, device=pool.device)[:, None] * capacity
    return F.embedding(slots[:, None] + head_starts, pool.reshape(-1, stored_size))


def _attend_to_decoded(
    query: Tensor,
    codes: Tensor,
    pool: Tensor,
    context: AttentionContext,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attend to a decoded copy of each request's live context."""
    assert context.slots is not None
    heads = pool.shape[1]
    live = decode(_gather(pool, context.slots), query.dtype)

    # A node sees the others as they will be stored, or the text would depend on the tree.
    packing = context.packing
    stored = packing.to_grid(decode(codes, query.dtype))
    offsets = (packing.grid - packing.starts[:, None]).clamp(min=0)
    positions = (context.lengths[:, None] + offsets)[:, None, :, None].expand(stored.shape)
    live = live.scatter(2, positions, stored)

    keys, values = live.split([heads // 2, heads // 2], dim=1)
    attended = attend_on_grid(query, keys, values, context, soft_cap, sinks)
    if not exporting() or soft_cap or sinks is not None:
        return attended
    # A back end with a kernel that reads the pool in place can then drop all the ops above.
    inputs = (attended, query, pool, context.mask, context.lengths, *packing, context.slots, codes)
    return torch.onnx.ops.symbolic(
        "redraft::Int8Attention",
        inputs,
        {"head_size": query.shape[2]},
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )


def _split_into_quarters(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:-1], SCALES, x.shape[-1] // SCALES)


def _scales(exponents: Tensor) -> Tensor:
    """[..., SCALES] -> [..., SCALES, 1]: the scale that each exponent stands for."""
    return (exponents * _LOG_STEP + _LOG_MIDDLE).exp()[..., None]
