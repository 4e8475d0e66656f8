"""The decoder of every family, run over a tree of tokens. A family's specs choose its layers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.delta_net import NODES_ALONE, DeltaNetSpec
from redraft.models.experts import ExpertsSpec
from redraft.models.indexing import over_rows, rows_of
from redraft.models.layers import AttentionSpec
from redraft.models.norms import NO_NORM
from redraft.models.spec import CacheSpec, ModuleSpec, QuantScheme, Spec
from redraft.models.states import StateSpec
from redraft.plugins.attention import soft_capped
from redraft.plugins.collectives import AllGather, AllReduce
from redraft.plugins.context import Context
from redraft.plugins.stages import stage

SUBLAYERS = ("attention", "mlp")
# A rank has some columns of these matrices, so the ranks' products are added up.
SUMMED = ("attention.output", "attention.result", "mlp.down", "mlp.experts_out", "mlp.shared.down")


@dataclass(frozen=True)
class LayerSpec(Spec, kind="layer"):
    attention: AttentionSpec | DeltaNetSpec
    mlp: ModuleSpec
    # Of the matrices that are not as the step's `quantize` says, by names like "attention.qkv".
    forms: tuple[tuple[str, QuantScheme], ...] = ()

    @property
    def full(self) -> AttentionSpec:
        """`attention`, for a layer that is known not to be recurrent."""
        assert isinstance(self.attention, AttentionSpec)
        return self.attention

    def split(self, ranks: int) -> "LayerSpec":
        """One rank's part. It may raise Indivisible."""
        if ranks == 1:
            return self
        return LayerSpec(self.attention.split(ranks), self.mlp.split(ranks), self.forms)


@dataclass(frozen=True)
class DecoderConfig(Spec, kind="decoder"):
    vocab_size: int
    hidden_size: int
    rotary_size: int  # 0 for a model without rotary positions
    layers: tuple[LayerSpec, ...]
    norm: ModuleSpec  # after the last layer
    tied_head: bool
    skippable: tuple[str, ...] = ()  # sublayers, as "attention.3" and "mlp.3"
    embedding_norm: ModuleSpec = NO_NORM
    learned_positions: int = 0  # the rows of a table that is added to the embeddings
    first_position: int = 0  # its row for the first token
    alibi: bool = False
    soft_cap: float | None = None  # of the logits
    # transformers counts `embedding_norm` as part of the table, so given embeddings skip it.
    scaled_table: bool = False
    ranks: int = 1  # that it is split over. The sizes above are the whole model's

    @property
    def caches(self) -> list[CacheSpec | StateSpec]:
        """On one rank."""
        return [layer.split(self.ranks).attention.cache for layer in self.layers]

    @property
    def attentions(self) -> list[AttentionSpec]:
        """Of the layers that are not recurrent."""
        return [each.attention for each in self.layers if isinstance(each.attention, AttentionSpec)]

    @property
    def is_hybrid(self) -> bool:
        return len(self.attentions) < len(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    def varied(
        self, attention: Callable[[int], Mapping[str, Any]], mlp: Mapping[str, Any] | None = None
    ) -> "DecoderConfig":
        """With other fields in each layer's attention, by the layer's index, and in its MLP."""

        def changed(index: int, layer: LayerSpec) -> LayerSpec:
            fields = attention(index) if isinstance(layer.attention, AttentionSpec) else {}
            own = replace(layer.attention, **fields), replace(layer.mlp, **mlp or {})
            return LayerSpec(*own, layer.forms)

        return replace(self, layers=tuple(starmap(changed, enumerate(self.layers))))


class DecoderInputs(NamedTuple):
    tokens: Tensor  # [B, N]
    depths: Tensor  # [B, N]
    mask: Tensor  # [B, N, N]
    cache_lengths: Tensor  # [B]
    context_slots: Tensor  # [S], 0 to S - 1; S covers the longest row and its nodes
    block_table: Tensor | None = None  # [B, S / block size], if the cache is paged
    skippable_rows: Tensor | None = None  # all B * N, or none to skip the skippable sublayers
    watched_rows: Tensor | None = None  # of the B * N, those whose every layer is reported
    embedded_nodes: Tensor | None = None  # [B], how many first nodes have given embeddings
    prompt_embeds: Tensor | None = None  # those, by depth

    @classmethod
    def of_text(cls, tokens: Tensor) -> "DecoderInputs":
        """One whole text, for an empty cache."""
        places = torch.arange(len(tokens), device=tokens.device)
        causal = places[:, None] >= places
        return cls(tokens[None], places[None], causal[None], places.new_zeros(1), places)


class Decoded(NamedTuple):
    hidden: Tensor  # [B * N, H], after the final norm
    taps: list[Tensor]  # each [B * N, H]
    layer_states: Tensor | None  # [layers + 1, watched, H]: the embeddings, then each layer's
    caches: list[Tensor]


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        own = config.layers[index].split(config.ranks)
        self.attention = own.attention.build(config.hidden_size)
        self.mlp = own.mlp.build(config.hidden_size)
        self.attention.total, self.mlp.total = AllReduce(config.ranks), AllReduce(config.ranks)
        self.skippable = tuple(f"{kind}.{index}" in config.skippable for kind in SUBLAYERS)

    def forward(
        self,
        x: Tensor,  # [B * N, H]
        cos: Tensor | None,  # [B, N, rotary size / 2]
        sin: Tensor | None,
        context: Context,
        cache: Tensor,
        skippable_rows: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        attention_rows, mlp_rows = (skippable_rows if flag else None for flag in self.skippable)
        with stage("attention"):
            x, cache = self.attention(x, cos, sin, context, cache, attention_rows)
        with stage("mlp"):
            return self.feed_forward(x, mlp_rows), cache

    def feed_forward(self, x: Tensor, rows: Tensor | None) -> Tensor:
        return x + over_rows(rows, self.mlp, x)


class Decoder(nn.Module):
    rotary_cos: Tensor
    rotary_sin: Tensor
    first_head: Tensor  # this rank's, where a head's place in the model matters

    def __init__(
        self, config: DecoderConfig, capacity: int, block_size: int = 0, taps: Sequence[int] = ()
    ) -> None:
        """`taps` are the layers whose inputs are returned, for a drafter."""
        super().__init__()
        self.block_size, self.taps, self.capacity = block_size, taps, capacity
        self.first_position, self.soft_cap = config.first_position, config.soft_cap
        self.has_rotary, self.scaled_table = config.rotary_size > 0, config.scaled_table
        self.alibi_heads = config.attentions[0].heads if config.alibi else 0
        self.windows = [layer.attention.window for layer in config.layers]
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding: nn.Embedding | None = None
        if config.learned_positions:
            self.position_embedding = nn.Embedding(config.learned_positions, config.hidden_size)
        self.embedding_norm = config.embedding_norm.build(config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(len(config.layers)))
        self.norm = config.norm.build(config.hidden_size)
        self.head: nn.Module | None = None
        self.gather = AllGather(config.ranks)
        if not config.tied_head or config.ranks > 1:  # every rank has all of the embeddings
            rows = math.ceil(config.vocab_size / config.ranks)
            self.head = nn.Linear(config.hidden_size, rows, bias=False)
        if config.alibi and config.ranks > 1:
            self.register_buffer("first_head", torch.empty(1, dtype=torch.long))
        for name in ("rotary_cos", "rotary_sin") if self.has_rotary else ():
            self.register_buffer(name, torch.empty(capacity, config.rotary_size // 2))

    def forward(self, inputs: DecoderInputs, caches: Sequence[Tensor]) -> Decoded:
        with stage("tree"):
            positions = inputs.cache_lengths[:, None] + inputs.depths
            cos, sin = self.rotary(positions)
            contexts = contexts_of(inputs, self.block_size, self.windows)
            if self.alibi_heads:
                distances = _distances(inputs, *_nodes_at(inputs))
                contexts = {w: self.with_alibi(c, distances) for w, c in contexts.items()}
            x = self.embed(inputs, positions)
        watched, states, updated = inputs.watched_rows, [], []
        tapped: dict[int, Tensor] = {}
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            if index in self.taps:
                tapped[index] = x
            states += [] if watched is None else [rows_of(x, watched)]
            context = contexts[self.windows[index]]
            x, cache = layer(x, cos, sin, context, cache, inputs.skippable_rows)
            updated.append(cache)
        taps = [tapped.get(index, x) for index in self.taps]  # the last output is tap L
        with stage("head"):
            if watched is None:
                return Decoded(self.norm(x), taps, None, updated)
            # Not torch.stack, which would export one more op for each layer.
            stacked = torch.cat([*states, rows_of(x, watched)])
            shape = (len(states) + 1, watched.shape[0], x.shape[1])
            return Decoded(self.norm(x), taps, stacked.view(shape), updated)

    def embed(self, inputs: DecoderInputs, positions: Tensor) -> Tensor:
        """The first layer's input, [B * N, H]."""
        x = self.embedding(inputs.tokens.flatten())
        if self.scaled_table:
            return _or_given(self.embedding_norm(x), inputs)
        x = _or_given(x, inputs)
        if (table := self.position_embedding) is not None:
            # Padding and drafts may lie past the last position, where nothing is accepted.
            rows = (positions.flatten() + self.first_position).clamp(max=table.num_embeddings - 1)
            x = x + table(rows.long())
        return self.embedding_norm(x)

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if not self.has_rotary:
            return None, None
        return F.embedding(positions, self.rotary_cos), F.embedding(positions, self.rotary_sin)

    def with_alibi(self, context: Context, distances: Tensor) -> Context:
        """With a mask that lowers each head's scores in step with `distances`, [B, N, S]."""
        head = torch.arange(self.alibi_heads // self.gather.ranks, device=distances.device)
        head = head + self.first_head if self.gather.ranks > 1 else head
        slopes = _alibi_slopes(head.float(), self.alibi_heads)[:, None, None]
        bias = torch.where(context.mask, -slopes * distances[:, None].float(), -torch.inf)
        return context._replace(mask=bias.to(self.embedding.weight.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., H] -> [..., V], in fp32."""
        rows = hidden.flatten(0, -2) if hidden.dim() > 2 else hidden
        logits = F.linear(rows, self.embedding.weight) if self.head is None else self.head(rows)
        if self.gather.ranks > 1:
            logits = self.gather(logits)[:, : self.embedding.num_embeddings]
        # Shaped before it is widened, or TensorRT would copy the wide one.
        logits = logits.view(*hidden.shape[:-1], logits.shape[-1])
        return soft_capped(logits.float(), self.soft_cap)


def _or_given(x: Tensor, inputs: DecoderInputs) -> Tensor:
    if (given := inputs.prompt_embeds) is None or inputs.embedded_nodes is None:
        return x
    is_given = (inputs.depths < inputs.embedded_nodes[:, None]).flatten()
    rows = inputs.depths.flatten().clamp(max=len(given) - 1).long()
    return torch.where(is_given[:, None], rows_of(given, rows), x)


def _alibi_slopes(head: Tensor, heads: int) -> Tensor:
    """A geometric series over the largest power of two of the heads. The rest fall in its gaps."""
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.where(head < whole, head + 1, head - whole + 0.5)
    return (steps * (-8 * math.log(2) / whole)).exp()


def contexts_of(
    inputs: DecoderInputs, block_size: int, windows: Iterable[int | None]
) -> dict[int | None, Context]:
    """What the nodes attend to, for each size of window."""
    slots = None if inputs.block_table is None else _paged_slots(inputs, block_size)
    return {window: _context(inputs, slots, window) for window in dict.fromkeys(windows)}


def _nodes_at(inputs: DecoderInputs) -> tuple[Tensor, Tensor]:
    """Each position's distance from the root, which is negative in the cache, and the nearest
    node to it. Both are [B, S], and they are equal where a position holds a node."""
    offset = inputs.context_slots - inputs.cache_lengths[:, None]
    return offset, offset.clamp(min=0).clamp(max=inputs.depths.shape[1] - 1).long()


def _paged_slots(inputs: DecoderInputs, block_size: int) -> Tensor:
    """Where each position lies in the pool, [B, S]: in its block, or among this step's nodes."""
    assert inputs.block_table is not None
    (batch, nodes), device = inputs.depths.shape, inputs.depths.device
    column = inputs.context_slots.div(block_size, rounding_mode="trunc")
    moved_by = (inputs.block_table.index_select(1, column) - column) * block_size
    offset, node = _nodes_at(inputs)
    among_nodes = torch.arange(batch, device=device)[:, None] * nodes + node
    return torch.where(offset == node, among_nodes, inputs.context_slots + moved_by)


def _context(inputs: DecoderInputs, slots: Tensor | None, window: int | None) -> Context:
    """Which positions each node sees, [B, 1, N, S]: the cache, its ancestors and itself."""
    if window == NODES_ALONE:
        return Context(inputs.cache_lengths, inputs.mask[:, None])
    depths, (offset, node) = inputs.depths, _nodes_at(inputs)
    cached, in_tree = offset < 0, offset == node
    ancestor = inputs.mask.gather(2, node[:, None].expand(-1, depths.shape[1], -1))
    visible = cached[:, None] | (in_tree[:, None] & ancestor)
    if window is not None:
        visible = visible & (_distances(inputs, offset, node) < window)
    return Context(inputs.cache_lengths, visible[:, None], slots, window)


def _distances(inputs: DecoderInputs, offset: Tensor, node: Tensor) -> Tensor:
    """From each node back to each position, [B, N, S]. Nodes count by depth, and not by slot."""
    slot_depths = torch.where(offset < 0, offset, inputs.depths.gather(1, node))
    return inputs.depths[:, :, None] - slot_depths[:, None]
