"""Cached tree attention: append the nodes' keys and values to the cache, then attend."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class LayerCache(NamedTuple):
    keys: Tensor  # [B, key-value heads, capacity, head size]
    values: Tensor


def cached_attention(
    query: Tensor,  # [B, N, heads * head size]
    key: Tensor,  # [B, N, key-value heads * head size]
    value: Tensor,
    cache: LayerCache,
    cache_lengths: Tensor,  # [B], where each row's nodes are written
    mask: Tensor,  # [B, 1, N, S], over the first S cache slots
) -> tuple[Tensor, LayerCache]:
    """Return the attended values, shaped as `query`, and the cache, which is updated in place."""
    _, kv_heads, _, head_size = cache.keys.shape
    if torch.compiler.is_exporting():
        attended, keys, values = torch.onnx.ops.symbolic_multi_out(
            "redraft::CachedAttention",
            (query, key, value, *cache, cache_lengths, mask),
            {"heads": query.shape[-1] // head_size, "kv_heads": kv_heads, "head_size": head_size},
            dtypes=[query.dtype] * 3,
            shapes=[query.shape, cache.keys.shape, cache.values.shape],
            version=1,
        )
        return attended, LayerCache(keys, values)

    batch, _, nodes, context = mask.shape
    rows = torch.arange(batch, device=query.device)[:, None]
    slots = cache_lengths[:, None] + torch.arange(nodes, device=query.device)
    cache.keys[rows, :, slots] = key.unflatten(-1, (kv_heads, head_size))
    cache.values[rows, :, slots] = value.unflatten(-1, (kv_heads, head_size))
    # The heads of a group become extra query rows, so that their shared keys are read once.
    grouped = query.unflatten(-1, (kv_heads, -1, head_size)).permute(0, 2, 3, 1, 4)
    group = grouped.shape[2]
    attended = F.scaled_dot_product_attention(
        grouped.flatten(2, 3),
        cache.keys[:, :, :context],
        cache.values[:, :, :context],
        mask.repeat(1, 1, group, 1),
    )
    return attended.unflatten(2, (group, nodes)).permute(0, 3, 1, 2, 4).flatten(2), cache
