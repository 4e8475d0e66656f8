"""The decoder's inputs, and the forward context that is worked out from them for its layers.

A call has T tokens, of B requests, and none has more than Q of them. Attention covers the first S
positions of each request: its cached tokens, then those of this call, then padding.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.models.indexing import rows_of
from redraft.plugins.context import AttentionContext, Packing

# The window of a recurrent layer, which attends to no cache. Its mask is over the Q, [T, 1, Q].
NODES_ALONE = 0
# The tensors of a ForwardContext, in the order in which a traced layer takes them.
CONTEXT_TENSORS = (
    *("cos", "sin", *Packing._fields, "lengths", "mask", "slots"),
    *("skippable_rows", "layer_embeds", "shared_codes"),
)


class DecoderInputs(NamedTuple):
    tokens: Tensor  # [T]
    depths: Tensor  # [T], how far each stands after the first that its request has in this call
    mask: Tensor  # [T, Q], whether its request's token j is this token or an ancestor of it
    packing: Packing
    cache_lengths: Tensor  # [B]
    context_slots: Tensor  # [S], 0 to S - 1; S covers each request's cached and new tokens
    block_table: Tensor | None = None  # [B, S / block size], if the cache is paged
    skippable_rows: Tensor | None = None  # all T, or empty to skip the skippable sublayers
    watched_rows: Tensor | None = None  # those of the T whose state in every layer is reported
    embedded_nodes: Tensor | None = None  # [B], how many first tokens take `prompt_embeds`
    prompt_embeds: Tensor | None = None  # [chunk, H], a row for each depth

    @classmethod
    def of_text(cls, tokens: Tensor) -> "DecoderInputs":
        """The inputs that run one whole text, [T], over an empty cache."""
        positions = torch.arange(len(tokens), device=tokens.device)
        return cls(
            tokens=tokens,
            depths=positions,
            mask=positions[:, None] >= positions,
            packing=Packing.even(1, len(tokens), tokens.device),
            cache_lengths=positions.new_zeros(1),
            context_slots=positions,
        )

    @property
    def positions(self) -> Tensor:
        """Each token's position in its text, [T]."""
        return rows_of(self.cache_lengths, self.packing.rows) + self.depths


class ForwardContext(NamedTuple):
    """All that a layer needs to know about a call, besides its hidden states and its cache."""

    attention: AttentionContext  # whose the tokens are, what they see, and where that is cached
    cos: Tensor | None = None  # [T, rotary size / 2], if the model has rotary positions
    sin: Tensor | None = None
    skippable_rows: Tensor | None = None  # those of the T that are computed; None for all
    layer_embeds: Tensor | None = None  # [T, size], if each layer has embeddings of its own
    # For a layer that reads another's int8 cache: that layer's codes for the T tokens.
    shared_codes: Tensor | None = None

    def named_tensors(self) -> dict[str, Tensor]:
        """Those of CONTEXT_TENSORS that are present, in that order."""
        fields = self.attention.packing._asdict() | self.attention._asdict() | self._asdict()
        return {name: fields[name] for name in CONTEXT_TENSORS if fields[name] is not None}

    @classmethod
    def from_named_tensors(cls, tensors: Mapping[str, Tensor]) -> "ForwardContext":
        """The inverse of `named_tensors`."""
        packing = Packing._make(tensors[name] for name in Packing._fields)
        return cls(
            AttentionContext(packing, tensors["lengths"], tensors["mask"], tensors.get("slots")),
            cos=tensors.get("cos"),
            sin=tensors.get("sin"),
            skippable_rows=tensors.get("skippable_rows"),
            layer_embeds=tensors.get("layer_embeds"),
            shared_codes=tensors.get("shared_codes"),
        )


def attention_contexts(
    inputs: DecoderInputs, block_size: int, windows: Iterable[int | None]
) -> dict[int | None, AttentionContext]:
    """What the tokens attend to, for each size of sliding window. None stands for no window."""
    slots = None if inputs.block_table is None else _paged_slots(inputs, block_size)
    return {window: _attention_context(inputs, slots, window) for window in dict.fromkeys(windows)}


def full_attention_context(inputs: DecoderInputs, block_size: int = 0) -> AttentionContext:
    """What the tokens attend to where there is no sliding window."""
    return attention_contexts(inputs, block_size, windows=[None])[None]


def token_distances(inputs: DecoderInputs) -> Tensor:
    """How far each position lies before each token in that token's text, [T, S]."""
    layout = _locate_tokens(inputs)
    # A node's place in the text follows from its depth, and not from its slot.
    tokens = inputs.packing.grid.gather(1, layout.nearest)
    new_depths = rows_of(inputs.depths, tokens.flatten()).view(tokens.shape)
    depths = torch.where(layout.offset < 0, layout.offset, new_depths)
    return inputs.depths[:, None] - rows_of(depths, inputs.packing.rows)


class _Layout(NamedTuple):
    """Where each request's new tokens lie among its S positions. Each field is [B, S]."""

    offset: Tensor  # from the first new token's position; it is negative in the cache
    nearest: Tensor  # the same, within 0 to Q - 1
    is_new: Tensor


def _locate_tokens(inputs: DecoderInputs) -> _Layout:
    offset = inputs.context_slots - inputs.cache_lengths[:, None]
    nearest = offset.clamp(min=0).clamp(max=inputs.mask.shape[1] - 1).long()
    return _Layout(offset, nearest, is_new=(offset >= 0) & (offset < inputs.packing.sizes[:, None]))


def _paged_slots(inputs: DecoderInputs, block_size: int) -> Tensor:
    """Each position's slot in the pool, [B, S].

    A cached token lies in its request's blocks. This call's T tokens lie at the pool's start.
    """
    assert inputs.block_table is not None
    logical_block = inputs.context_slots.div(block_size, rounding_mode="trunc")
    physical_block = inputs.block_table.index_select(1, logical_block)
    shift = (physical_block - logical_block) * block_size
    layout = _locate_tokens(inputs)
    new_slots = inputs.packing.starts[:, None] + layout.offset
    return torch.where(layout.is_new, new_slots, inputs.context_slots + shift)


def _attention_context(
    inputs: DecoderInputs, slots: Tensor | None, window: int | None
) -> AttentionContext:
    """A context whose mask, [T, 1, S], shows each token the cache, its ancestors and itself."""
    packing = inputs.packing
    if window == NODES_ALONE:
        return AttentionContext(packing, inputs.cache_lengths, inputs.mask[:, None])
    layout = _locate_tokens(inputs)
    is_cached = rows_of(layout.offset < 0, packing.rows)
    is_ancestor = inputs.mask.gather(1, rows_of(layout.nearest, packing.rows))
    visible = is_cached | (rows_of(layout.is_new, packing.rows) & is_ancestor)
    if window is not None:
        visible = visible & (token_distances(inputs) < window)
    return AttentionContext(packing, inputs.cache_lengths, visible[:, None], slots, window)
