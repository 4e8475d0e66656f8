"""Cached tree attention: put the tokens' keys and values after the cached ones, then attend.

A layer's cache is one tensor, [rows, 2 * key-value heads, slots, head size]: the keys' heads, then
the values'. A linear cache has a row for each request. A paged cache has one row, cut into blocks.
Its first slots belong to no request: each step leaves its T tokens there, and the runtime then
copies the accepted ones into their requests' blocks.

The T tokens of a call belong to B requests, and a mask covers S positions of each.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting, triton
from redraft.plugins.context import AttentionContext


def cached_attention(
    query: Tensor,  # [T, heads, head size]
    new: Tensor,  # [T, 2 * key-value heads, head size], the tokens' keys and then their values
    cache: Tensor,
    context: AttentionContext,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,  # [heads]: a score that takes part in the softmax, with no value
) -> tuple[Tensor, Tensor]:
    """Return the attended values, shaped as `query`, and the cache, which is updated in place."""
    if exporting():
        op_type = "redraft::CachedAttention"
        inputs = [query, new, cache, context.lengths, context.mask]
        if context.slots is not None:
            op_type = "redraft::PagedAttention"
            inputs.append(context.slots)
        inputs += context.packing
        if sinks is not None:
            inputs.append(sinks)
        attended, updated_cache = torch.onnx.ops.symbolic_multi_out(
            op_type,
            inputs,
            _onnx_attributes(query, kv_heads=new.shape[1] // 2, soft_cap=soft_cap),
            dtypes=[query.dtype, query.dtype],
            shapes=[query.shape, cache.shape],
            version=1,
        )
        return attended, updated_cache

    _store(new, cache, context)
    return _attend_eagerly(query, cache, context, soft_cap, sinks), cache


def shared_attention(
    query: Tensor, cache: Tensor, context: AttentionContext, soft_cap: float | None = None
) -> Tensor:
    """The second half of `cached_attention`, for a cache that another layer has just updated."""
    if not exporting():
        return _attend_eagerly(query, cache, context, soft_cap, sinks=None)
    op_type = "redraft::SharedAttention"
    inputs = [query, cache, context.lengths, context.mask]
    if context.slots is not None:
        op_type = "redraft::SharedPagedAttention"
        inputs.append(context.slots)
    return torch.onnx.ops.symbolic(
        op_type,
        [*inputs, *context.packing],
        _onnx_attributes(query, kv_heads=cache.shape[1] // 2, soft_cap=soft_cap),
        dtype=query.dtype,
        shape=query.shape,
        version=1,
    )


def _attend_eagerly(
    query: Tensor,
    cache: Tensor,
    context: AttentionContext,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    if uses_triton(query, context):
        from redraft.plugins.triton import attention as triton_attention

        return triton_attention.attend_to_cache(query, cache, context, soft_cap, sinks)
    return attend_to_cache(query, cache, context, soft_cap, sinks)


def uses_triton(query: Tensor, context: AttentionContext) -> bool:
    """Whether the Triton kernel runs this attention. It takes only a boolean mask."""
    return not exporting() and triton.has_kernels(query) and context.mask.dtype == torch.bool


def soft_capped(x: Tensor, cap: float | None) -> Tensor:
    """Squash x smoothly into the range from -cap to cap, if there is a cap."""
    return (x / cap).tanh() * cap if cap else x


def store_nodes(new: Tensor, cache: Tensor, context: AttentionContext) -> Tensor:
    """Write the tokens' keys and values to the cache, and return the cache.

    This is the first half of `cached_attention`, for a drafter that attends only when it drafts.
    """
    if exporting():
        is_paged = context.slots is not None
        return torch.onnx.ops.symbolic(
            "redraft::StoreNodes",
            (new, cache, context.lengths, *context.packing),
            {"paged": int(is_paged)},  # ONNX has no boolean attributes
            dtype=cache.dtype,
            shape=cache.shape,
            version=1,
        )
    _store(new, cache, context)
    return cache


def read_context(
    cache: Tensor, rows: Tensor, positions: Tensor, context: AttentionContext
) -> Tensor:
    """Copy what a cache holds at the S `positions` of R batch `rows`: [R, heads, S, head size]."""
    if context.slots is None:
        return read_slots(cache, rows, positions[None])
    only_row = torch.zeros_like(rows)  # of a paged cache
    return read_slots(cache, only_row, context.slots.index_select(0, rows))


def read_slots(cache: Tensor, cache_rows: Tensor, slots: Tensor) -> Tensor:
    """Copy the `slots` [R or 1, S] of `cache_rows` [R], giving [R, heads, S, head size]."""
    _, heads, capacity, head_size = cache.shape
    if exporting():
        return torch.onnx.ops.symbolic(
            "redraft::ReadContext",
            (cache, cache_rows, slots),
            dtype=cache.dtype,
            shape=(cache_rows.shape[0], heads, slots.shape[1], head_size),
            version=1,
        )
    flat_heads = cache_rows[:, None] * heads + torch.arange(heads, device=cache.device)
    head_starts = flat_heads * capacity
    flat_slots = head_starts[:, :, None] + slots[:, None]
    return F.embedding(flat_slots, cache.reshape(-1, head_size))


def attend_to_cache(
    query: Tensor,
    cache: Tensor,
    context: AttentionContext,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend to a cache that already holds the tokens. This is the reference for the kernels.

    It pads the requests to one size and copies a paged cache's live context, which they do not.
    """
    if context.slots is None:
        live = cache[:, :, : context.mask.shape[2]]
    else:
        live = cache[0].index_select(1, context.slots.flatten())
        live = live.unflatten(1, context.slots.shape).transpose(0, 1)
    keys, values = live.chunk(2, dim=1)
    return attend_on_grid(query, keys, values, context, soft_cap, sinks)


def attend_on_grid(
    query: Tensor,  # [T, heads, head size]
    keys: Tensor,  # [B, key-value heads, S, head size]
    values: Tensor,
    context: AttentionContext,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attend from each token to its own request's keys. The result is shaped as `query`."""
    packing = context.packing
    padded = packing.to_grid(query)
    mask = packing.to_grid(context.mask)
    return packing.from_grid(
        attend(padded, keys, values, mask=mask, soft_cap=soft_cap, sinks=sinks)
    )


def attend(
    query: Tensor,  # [B, heads, N, head size]
    keys: Tensor,  # [B, key-value heads, S, head size]
    values: Tensor,
    *,
    mask: Tensor,  # booleans [B, 1, N, S], or floats [B, heads, N, S] to add to the scores
    soft_cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Grouped-query attention with no cache. The result is shaped as `query`."""
    if exporting():
        inputs = [query, keys, values, mask]
        if sinks is not None:
            inputs.append(sinks)
        return torch.onnx.ops.symbolic(
            "redraft::Attention",
            inputs,
            _onnx_attributes(query, kv_heads=keys.shape[1], soft_cap=soft_cap),
            dtype=query.dtype,
            shape=query.shape,
            version=1,
        )
    _, heads, _, head_size = query.shape
    batch, kv_heads, _, _ = keys.shape
    _, _, nodes, width = mask.shape

    # The heads of a group become extra query rows, so that their shared keys are read once.
    group_size = heads // kv_heads
    grouped = query.reshape(batch, kv_heads, group_size * nodes, -1)
    if mask.dtype == torch.bool:
        mask = mask.repeat(1, 1, group_size, 1)
    else:
        mask = mask.reshape(batch, kv_heads, group_size * nodes, width)
    if not soft_cap and sinks is None:
        return F.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)

    scores = (grouped * head_size**-0.5) @ keys.mT
    scores = soft_capped(scores.float(), soft_cap).masked_fill(~mask, -torch.inf)
    attended = (scores.softmax(-1).to(values.dtype) @ values).reshape(query.shape)
    if sinks is None:
        return attended
    # A sink takes its share of the softmax, and leaves this much to the real positions.
    log_total = scores.logsumexp(-1).view(query.shape[:3])
    real_share = (log_total - sinks[:, None]).sigmoid()
    return attended * real_share[..., None].to(attended.dtype)


def _onnx_attributes(query: Tensor, kv_heads: int, soft_cap: float | None) -> dict[str, Any]:
    return {
        "heads": query.shape[1],
        "kv_heads": kv_heads,
        "head_size": query.shape[-1],
        "soft_cap": float(soft_cap or 0),
    }


def _store(new: Tensor, cache: Tensor, context: AttentionContext) -> None:
    """Write the tokens after each row's cached ones, or to a paged cache's first T slots."""
    packing = context.packing
    if context.slots is None:
        cache[packing.rows, :, context.lengths[packing.rows] + packing.offsets] = new
    else:
        cache[0, :, : len(new)] = new.transpose(0, 1)
