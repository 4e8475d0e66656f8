"""Reading the model's own caches for a drafter, in the R rows that draft."""

from typing import NamedTuple

import torch
from torch import Tensor

from redraft.models.drafters.graph_drafter import VisibleCache
from redraft.models.forward_context import DecoderInputs
from redraft.models.indexing import rows_of
from redraft.plugins.context import AttentionContext
from redraft.plugins.ops.attention import read_slots
from redraft.plugins.ops.int8_cache import read_int8_slots


class Span(NamedTuple):
    """K places of each row's context, among which lie all the tokens that its root may see."""

    rows: Tensor  # [R], of the cache
    slots: Tensor  # [R or 1, K], of those rows
    visible: Tensor  # [R, K]
    is_new: Tensor  # [R, K], whether it is visible and one of this call's tokens


def span_before_root(
    nodes: DecoderInputs,
    context: AttentionContext,  # with no window
    parents: Tensor,  # [R], the one of the T tokens at which the model picked each root
    window: int | None,
    max_nodes: int,
) -> Span:
    """The root sees what its parent saw, or the last `window` tokens of that.

    A window's span has a fixed size, so that its cost does not grow with the context. It has room
    for the rejected nodes that lie among the accepted ones.
    """
    rows = rows_of(nodes.packing.rows, parents)
    lengths = rows_of(context.lengths, rows)[:, None]
    visible = rows_of(context.mask, parents).squeeze(1)
    places = nodes.context_slots[None]
    if window is not None:
        first = (rows_of(nodes.positions, parents)[:, None] - (window - 1)).clamp(min=0).long()
        last = lengths + rows_of(nodes.packing.offsets, parents)[:, None]  # the parent's own place
        wanted = first + torch.arange(window + max_nodes - 1, device=parents.device)
        places = torch.minimum(wanted, last)
        visible = visible.gather(1, places) & (wanted <= last)
    is_new = visible & (places >= lengths)
    if context.slots is None:
        return Span(rows, places, visible, is_new)
    slots = rows_of(context.slots, rows)
    if window is not None:
        slots = slots.gather(1, places)
    return Span(torch.zeros_like(rows), slots, visible, is_new)  # a pool has only one row


def read_span(span: Span, cache: Tensor, returned: Tensor, dtype: torch.dtype) -> VisibleCache:
    """Copy a span out of one layer's cache.

    That layer was given `cache`. It `returned` the updated cache, or if that is int8, its codes.
    """
    if cache.dtype == torch.int8:
        keys_values = read_int8_slots(cache, returned, span.slots, span.is_new, dtype)
    else:
        keys_values = read_slots(returned, span.rows, span.slots)
    kv_heads = cache.shape[1] // 2
    keys, values = keys_values.split([kv_heads, kv_heads], dim=1)
    return VisibleCache(keys, values, span.visible)
