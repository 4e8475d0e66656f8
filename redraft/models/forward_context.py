"""The decoder's inputs, and the forward context that is worked out from them for its layers.

There are B requests with N nodes each. Attention covers the first S positions of each request:
its cached tokens, then its nodes, then padding.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.plugins.context import AttentionContext

# The window of a recurrent layer, which attends to no cache. Its mask is the tree's, [B, 1, N, N].
NODES_ALONE = 0
# The tensors of a ForwardContext, in the order in which a traced layer takes them.
CONTEXT_TENSORS = ("cos", "sin", "lengths", "mask", "slots", "skippable_rows")


class DecoderInputs(NamedTuple):
    tokens: Tensor  # [B, N]
    depths: Tensor  # [B, N]
    mask: Tensor  # [B, N, N], whether node j is node i or an ancestor of it
    cache_lengths: Tensor  # [B]
    context_slots: Tensor  # [S], 0 to S - 1; S covers the longest row and its nodes
    block_table: Tensor | None = None  # [B, S / block size], if the cache is paged
    skippable_rows: Tensor | None = None  # all B * N, or empty to skip the skippable sublayers
    watched_rows: Tensor | None = None  # those of the B * N whose state in every layer is reported
    embedded_nodes: Tensor | None = None  # [B], how many first nodes take `prompt_embeds`
    prompt_embeds: Tensor | None = None  # [chunk, H], a row for each depth

    @classmethod
    def of_text(cls, tokens: Tensor) -> "DecoderInputs":
        """The inputs that run one whole text, [T], over an empty cache."""
        positions = torch.arange(len(tokens), device=tokens.device)
        causal = positions[:, None] >= positions
        return cls(
            tokens=tokens[None],
            depths=positions[None],
            mask=causal[None],
            cache_lengths=positions.new_zeros(1),
            context_slots=positions,
        )


class ForwardContext(NamedTuple):
    """All that a layer needs to know about a call, besides its hidden states and its cache."""

    attention: AttentionContext  # the cache's lengths, the mask, and the slots of a paged cache
    cos: Tensor | None = None  # [B, N, rotary size / 2], if the model has rotary positions
    sin: Tensor | None = None
    skippable_rows: Tensor | None = None  # those of the B * N that are computed; None for all

    def named_tensors(self) -> dict[str, Tensor]:
        """Those of CONTEXT_TENSORS that are present, in that order."""
        fields = self.attention._asdict() | self._asdict()
        return {name: fields[name] for name in CONTEXT_TENSORS if fields[name] is not None}

    @classmethod
    def from_named_tensors(cls, tensors: Mapping[str, Tensor]) -> "ForwardContext":
        """The inverse of `named_tensors`."""
        return cls(
            attention=AttentionContext(tensors["lengths"], tensors["mask"], tensors.get("slots")),
            cos=tensors.get("cos"),
            sin=tensors.get("sin"),
            skippable_rows=tensors.get("skippable_rows"),
        )


def attention_contexts(
    inputs: DecoderInputs, block_size: int, windows: Iterable[int | None]
) -> dict[int | None, AttentionContext]:
    """What the nodes attend to, for each size of sliding window. None stands for no window."""
    slots = None if inputs.block_table is None else _paged_slots(inputs, block_size)
    return {window: _attention_context(inputs, slots, window) for window in dict.fromkeys(windows)}


def full_attention_context(inputs: DecoderInputs, block_size: int = 0) -> AttentionContext:
    """What the nodes attend to where there is no sliding window."""
    return attention_contexts(inputs, block_size, windows=[None])[None]


def token_distances(inputs: DecoderInputs) -> Tensor:
    """How many tokens each position lies before each node in that node's text, [B, N, S]."""
    return _distances(inputs, _locate_nodes(inputs))


class _Layout(NamedTuple):
    """Where the nodes lie among the S positions. A position holds a node if its two are equal."""

    offset: Tensor  # [B, S], from the root's position; it is negative in the cache
    node: Tensor  # [B, S], the nearest node


def _locate_nodes(inputs: DecoderInputs) -> _Layout:
    offset = inputs.context_slots - inputs.cache_lengths[:, None]
    node = offset.clamp(min=0).clamp(max=inputs.depths.shape[1] - 1).long()
    return _Layout(offset, node)


def _paged_slots(inputs: DecoderInputs, block_size: int) -> Tensor:
    """Each position's slot in the pool, [B, S].

    A cached token lies in its request's blocks. This step's B * N nodes lie at the pool's start.
    """
    assert inputs.block_table is not None
    batch, nodes = inputs.depths.shape
    logical_block = inputs.context_slots.div(block_size, rounding_mode="trunc")
    physical_block = inputs.block_table.index_select(1, logical_block)
    shift = (physical_block - logical_block) * block_size
    offset, node = _locate_nodes(inputs)
    node_slots = torch.arange(batch, device=inputs.depths.device)[:, None] * nodes + node
    return torch.where(offset == node, node_slots, inputs.context_slots + shift)


def _attention_context(
    inputs: DecoderInputs, slots: Tensor | None, window: int | None
) -> AttentionContext:
    """A context whose mask, [B, 1, N, S], shows each node the cache, its ancestors and itself."""
    if window == NODES_ALONE:
        return AttentionContext(inputs.cache_lengths, inputs.mask[:, None])
    layout = _locate_nodes(inputs)
    is_cached = layout.offset < 0
    is_node = layout.offset == layout.node
    nodes = inputs.depths.shape[1]
    is_ancestor = inputs.mask.gather(2, layout.node[:, None].expand(-1, nodes, -1))
    visible = is_cached[:, None] | (is_node[:, None] & is_ancestor)
    if window is not None:
        visible = visible & (_distances(inputs, layout) < window)
    return AttentionContext(inputs.cache_lengths, visible[:, None], slots, window)


def _distances(inputs: DecoderInputs, layout: _Layout) -> Tensor:
    # A node's place in the text follows from its depth, and not from its slot.
    depths = torch.where(layout.offset < 0, layout.offset, inputs.depths.gather(1, layout.node))
    return inputs.depths[:, :, None] - depths[:, None]
