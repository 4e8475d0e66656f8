"""Cached tree attention: put the nodes' keys and values after the cached ones, then attend.

A layer's cache is one tensor, [rows, 2 * key-value heads, slots, head size]: the keys' heads, then
the values'. A linear cache has a row for each request. A paged cache has one row, cut into blocks.
Its first slots belong to no request: each step leaves its B * N nodes there, and the runtime then
copies the accepted ones into their requests' blocks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting, triton
from redraft.plugins.context import Context


def cached_attention(
    query: Tensor,  # [B, heads, N, head size]
    new: Tensor,  # [B, 2 * key-value heads, N, head size]
    cache: Tensor,
    context: Context,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,  # [heads]: a score that takes part in the softmax, with no value
) -> tuple[Tensor, Tensor]:
    """Return the attended values, shaped as `query`, and the cache, which is updated in place."""
    if exporting():
        optional = [tensor for tensor in (context.slots, sinks) if tensor is not None]
        attended, updated = torch.onnx.ops.symbolic_multi_out(
            "redraft::CachedAttention" if context.slots is None else "redraft::PagedAttention",
            (query, new, cache, context.lengths, context.mask, *optional),
            _sizes(query, new.shape[1] // 2, soft_cap),
            dtypes=[query.dtype] * 2,
            shapes=[query.shape, cache.shape],
            version=1,
        )
        return attended, updated

    _store(new, cache, context)
    if triton.has_kernels(query) and context.mask.dtype == torch.bool:
        from redraft.plugins.triton.attention import attend as kernel

        return kernel(query, cache, context, soft_cap, sinks), cache
    return attend(query, cache, context, soft_cap, sinks), cache


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    return (x / cap).tanh() * cap if cap else x


def store_nodes(new: Tensor, cache: Tensor, context: Context) -> Tensor:
    """The first half of `cached_attention`, for a drafter that attends only when it drafts."""
    if exporting():
        return torch.onnx.ops.symbolic(
            "redraft::StoreNodes",
            (new, cache, context.lengths),
            {"paged": int(context.slots is not None)},
            dtype=cache.dtype,
            shape=cache.shape,
            version=1,
        )
    _store(new, cache, context)
    return cache


def read_context(cache: Tensor, rows: Tensor, positions: Tensor, context: Context) -> Tensor:
    """A copy of what a cache holds at the S `positions` of `rows`, [R, heads, S, head size]."""
    _, heads, length, size = cache.shape
    if context.slots is None:
        slots = positions[None]
    else:
        slots = context.slots.index_select(0, rows)
        rows = torch.zeros_like(rows)
    if exporting():
        return torch.onnx.ops.symbolic(
            "redraft::ReadContext",
            (cache, rows, slots),
            dtype=cache.dtype,
            shape=(rows.shape[0], heads, positions.shape[0], size),
            version=1,
        )
    head_starts = (rows[:, None] * heads + torch.arange(heads, device=cache.device)) * length
    return F.embedding(head_starts[:, :, None] + slots[:, None], cache.reshape(-1, size))


def attend(
    query: Tensor,
    cache: Tensor,
    context: Context,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The reference. Of a paged cache it gathers one copy, where the Triton kernel makes none."""
    if context.slots is None:
        live = cache[:, :, : context.mask.shape[3]]
    else:
        live = cache[0].index_select(1, context.slots.flatten())
        live = live.unflatten(1, context.slots.shape).transpose(0, 1)
    keys, values = live.chunk(2, dim=1)
    return attend_to(query, keys, values, context.mask, soft_cap, sinks)


def attend_to(
    query: Tensor,
    keys: Tensor,  # [B, key-value heads, S, head size]
    values: Tensor,
    mask: Tensor,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if exporting():
        return torch.onnx.ops.symbolic(
            "redraft::Attention",
            (query, keys, values, mask, *([] if sinks is None else [sinks])),
            _sizes(query, keys.shape[1], soft_cap),
            dtype=query.dtype,
            shape=query.shape,
            version=1,
        )
    # The heads of a group become extra query rows, so that their shared keys are read once.
    group, (_, _, nodes, width) = query.shape[1] // keys.shape[1], mask.shape
    grouped = query.reshape(*keys.shape[:2], group * nodes, -1)
    if mask.dtype == torch.bool:
        mask = mask.repeat(1, 1, group, 1)
    else:
        mask = mask.reshape(*grouped.shape[:3], width)
    if not soft_cap and sinks is None:
        return F.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)
    scores = soft_capped((grouped * query.shape[3] ** -0.5 @ keys.mT).float(), soft_cap)
    scores = scores.masked_fill(~mask, -torch.inf)
    attended = (scores.softmax(-1).to(values.dtype) @ values).reshape(query.shape)
    if sinks is None:
        return attended
    kept = (scores.logsumexp(-1).view(query.shape[:3]) - sinks[:, None]).sigmoid()
    return attended * kept[..., None].to(attended.dtype)


def _sizes(query: Tensor, kv_heads: int, soft_cap: float | None) -> dict[str, Any]:
    sizes = {"heads": query.shape[1], "kv_heads": kv_heads, "head_size": query.shape[3]}
    return {**sizes, "soft_cap": float(soft_cap or 0)}


def _store(new: Tensor, cache: Tensor, context: Context) -> None:
    batch, _, nodes, _ = new.shape
    if context.slots is None:
        rows = torch.arange(batch, device=new.device)[:, None]
        positions = context.lengths[:, None] + torch.arange(nodes, device=new.device)
        cache[rows, :, positions] = new.transpose(1, 2)
    else:
        cache[0, :, : batch * nodes].unflatten(1, (batch, nodes)).copy_(new.transpose(0, 1))
