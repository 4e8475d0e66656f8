"""The decoder of every family, run over packed tokens. A family's specs choose its layers."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.delta_net import DeltaNetSpec
from redraft.models.experts import ExpertsSpec
from redraft.models.forward_context import (
    DecoderInputs,
    ForwardContext,
    attention_contexts,
    token_distances,
)
from redraft.models.indexing import over_rows, rows_of
from redraft.models.layer_embeddings import (
    LayerEmbeddingGate,
    LayerEmbeddings,
    LayerEmbeddingsSpec,
)
from redraft.models.layers import AttentionSpec
from redraft.models.norms import NO_NORM
from redraft.models.spec import CacheSpec, ModuleSpec, QuantScheme, Spec
from redraft.models.states import StateSpec
from redraft.plugins.context import AttentionContext
from redraft.plugins.ops.attention import soft_capped
from redraft.plugins.ops.collectives import AllGather, AllReduce
from redraft.plugins.stages import stage

SUBLAYERS = ("attention", "mlp")
# The row-parallel matrices. A rank has some of their columns, so the ranks' products are added up.
SUMMED = (
    *("attention.output", "attention.result"),
    *("mlp.down", "mlp.experts_out", "mlp.shared.down", "mlp.dense.down"),
)


@dataclass(frozen=True)
class LayerSpec(Spec, kind="layer"):
    attention: AttentionSpec | DeltaNetSpec
    mlp: ModuleSpec
    # The matrices whose scheme differs from the step's `quantize`, by names like "attention.qkv".
    forms: tuple[tuple[str, QuantScheme], ...] = ()

    @property
    def full(self) -> AttentionSpec:
        """The `attention` of a layer that is known not to be recurrent."""
        assert isinstance(self.attention, AttentionSpec)
        return self.attention

    @property
    def shares_layer(self) -> int | None:
        """The earlier layer whose cache it reads, if it has none of its own."""
        return self.attention.shares_layer if isinstance(self.attention, AttentionSpec) else None

    def split(self, ranks: int) -> "LayerSpec":
        """One rank's part of the layer. It may raise Indivisible."""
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
    tied_head: bool  # the LM head shares the embedding's weight
    skippable: tuple[str, ...] = ()  # sublayers that a draft skips, as "attention.3" and "mlp.3"
    embedding_norm: ModuleSpec = NO_NORM
    learned_positions: int = 0  # the rows of a table that is added to the embeddings
    first_position: int = 0  # that table's row for the first token
    alibi: bool = False
    soft_cap: float | None = None  # of the logits
    # transformers counts `embedding_norm` as part of the table, so `prompt_embeds` skip it.
    scaled_table: bool = False
    ranks: int = 1  # the tensor-parallel size; the sizes above are the whole model's
    layer_embeddings: LayerEmbeddingsSpec | None = None
    scaled_layers: bool = False  # each layer multiplies its output by a learned number

    @property
    def caches(self) -> list[CacheSpec | StateSpec]:
        """Each layer's KV cache or recurrent state, as one rank holds it.

        Layers that share an earlier layer's cache have no entry. They come last in a model.
        """
        owners = [layer for layer in self.layers if layer.shares_layer is None]
        return [layer.split(self.ranks).attention.cache for layer in owners]

    @property
    def attentions(self) -> list[AttentionSpec]:
        """The attention of each layer that is not recurrent."""
        specs = (layer.attention for layer in self.layers)
        return [spec for spec in specs if isinstance(spec, AttentionSpec)]

    @property
    def is_hybrid(self) -> bool:
        """Whether any layer is recurrent."""
        return len(self.attentions) < len(self.layers)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layers)

    def varied(
        self, attention: Callable[[int], Mapping[str, Any]], mlp: Mapping[str, Any] | None = None
    ) -> "DecoderConfig":
        """A copy with some fields of every layer's specs replaced.

        `attention(index)` gives the new fields of that layer's attention, unless it is recurrent.
        `mlp` holds the new fields of every MLP.
        """
        layers = []
        for index, layer in enumerate(self.layers):
            if isinstance(layer.attention, AttentionSpec):
                layer = replace(layer, attention=replace(layer.attention, **attention(index)))
            if mlp:
                layer = replace(layer, mlp=replace(layer.mlp, **mlp))
            layers.append(layer)
        return replace(self, layers=tuple(layers))


class Decoded(NamedTuple):
    hidden: Tensor  # [T, H], after the final norm
    taps: list[Tensor]  # each [T, H]
    layer_states: Tensor | None  # [layers + 1, watched, H]: the embeddings, then each layer's
    caches: list[Tensor]


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        spec = config.layers[index].split(config.ranks)
        self.attention = spec.attention.build(config.hidden_size)
        self.mlp = spec.mlp.build(config.hidden_size)
        self.attention.all_reduce = AllReduce(config.ranks)
        self.mlp.all_reduce = AllReduce(config.ranks)
        self.embedding_gate: LayerEmbeddingGate | None = None
        if config.layer_embeddings:
            self.embedding_gate = LayerEmbeddingGate(config.layer_embeddings, config.hidden_size)
        self.scale = nn.Parameter(torch.empty(1)) if config.scaled_layers else None
        self.can_skip_attention = f"attention.{index}" in config.skippable
        self.can_skip_mlp = f"mlp.{index}" in config.skippable

    def forward(self, x: Tensor, context: ForwardContext, cache: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output, shaped as x [T, H], and its updated cache."""
        mlp_rows = context.skippable_rows if self.can_skip_mlp else None
        if context.skippable_rows is not None and not self.can_skip_attention:
            context = context._replace(skippable_rows=None)
        with stage("attention"):
            x, cache = self.attention(x, context, cache)
        with stage("mlp"):
            return self.feed_forward(x, mlp_rows, context.layer_embeds), cache

    def feed_forward(self, x: Tensor, rows: Tensor | None, embeds: Tensor | None = None) -> Tensor:
        """Add the MLP's output to the `rows` of x, or to every row if that is None, and finish."""
        return self.finish(x + over_rows(rows, self.mlp, x), embeds)

    def finish(self, x: Tensor, embeds: Tensor | None) -> Tensor:
        """What follows the MLP, and is never skipped: the layer's own embeddings, and its scale."""
        if self.embedding_gate is not None:
            x = x + self.embedding_gate(x, embeds)
        return x if self.scale is None else x * self.scale


class Decoder(nn.Module):
    rotary_cos: Tensor
    rotary_sin: Tensor
    first_head: Tensor  # the model's index of this rank's first attention head, for ALiBi

    def __init__(
        self, config: DecoderConfig, capacity: int, block_size: int = 0, taps: Sequence[int] = ()
    ) -> None:
        """`taps` are the layers whose inputs are returned, for a drafter."""
        super().__init__()
        self.block_size = block_size
        self.taps = taps
        self.capacity = capacity
        self.first_position = config.first_position
        self.soft_cap = config.soft_cap
        self.has_rotary = config.rotary_size > 0
        self.scaled_table = config.scaled_table
        self.alibi_heads = config.attentions[0].heads if config.alibi else 0
        self.windows = [layer.attention.window for layer in config.layers]
        self.shared_layers = [layer.shares_layer for layer in config.layers]
        self.has_int8_cache = any(attention.int8_cache for attention in config.attentions)

        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_embedding: nn.Embedding | None = None
        if config.learned_positions:
            self.position_embedding = nn.Embedding(config.learned_positions, config.hidden_size)
        self.embedding_norm = config.embedding_norm.build(config.hidden_size)
        self.layer_embeddings: LayerEmbeddings | None = None
        if config.layer_embeddings:
            self.layer_embeddings = LayerEmbeddings(
                config.layer_embeddings, config.hidden_size, layers=len(config.layers)
            )
        self.layers = nn.ModuleList(DecoderLayer(config, i) for i in range(len(config.layers)))
        self.norm = config.norm.build(config.hidden_size)
        self.head: nn.Module | None = None  # the LM head, unless it is the embedding
        self.gather = AllGather(config.ranks)
        # A rank has the whole embedding but only a part of the LM head, so it cannot tie them.
        if not config.tied_head or config.ranks > 1:
            rows = math.ceil(config.vocab_size / config.ranks)
            self.head = nn.Linear(config.hidden_size, rows, bias=False)

        if config.alibi and config.ranks > 1:
            self.register_buffer("first_head", torch.empty(1, dtype=torch.long))
        if self.has_rotary:
            self.register_buffer("rotary_cos", torch.empty(capacity, config.rotary_size // 2))
            self.register_buffer("rotary_sin", torch.empty(capacity, config.rotary_size // 2))

    def forward(self, inputs: DecoderInputs, caches: Sequence[Tensor]) -> Decoded:
        with stage("tree"):
            positions = inputs.positions
            contexts = self._forward_contexts(inputs, positions)
            x = self.embed(inputs, positions)
            layer_embeds = self.embed_for_layers(inputs.tokens, x)

        watched = inputs.watched_rows
        watched_states = []
        tapped_inputs = {}
        updated_caches: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            if index in self.taps:
                tapped_inputs[index] = x
            if watched is not None:
                watched_states.append(rows_of(x, watched))
            context = contexts[self.windows[index]]._replace(layer_embeds=layer_embeds[index])
            shared = self.shared_layers[index]
            if shared is None:
                x, cache = layer(x, context, caches[index])
                updated_caches.append(cache)
            elif self.has_int8_cache:  # a layer returns its tokens' codes, and not the pool
                x, _ = layer(
                    x, context._replace(shared_codes=updated_caches[shared]), caches[shared]
                )
            else:
                x, _ = layer(x, context, updated_caches[shared])
        # The tap after the last layer is that layer's output.
        taps = [tapped_inputs.get(index, x) for index in self.taps]

        with stage("head"):
            if watched is None:
                return Decoded(self.norm(x), taps, None, updated_caches)
            watched_states.append(rows_of(x, watched))
            # torch.stack would export one more op for each layer.
            stacked = torch.cat(watched_states)
            shape = (len(watched_states), watched.shape[0], x.shape[1])
            return Decoded(self.norm(x), taps, stacked.view(shape), updated_caches)

    def _forward_contexts(
        self, inputs: DecoderInputs, positions: Tensor
    ) -> dict[int | None, ForwardContext]:
        """A context for each size of sliding window. Layers with equal windows share one."""
        cos, sin = self.rotary(positions)
        by_window = attention_contexts(inputs, self.block_size, self.windows)
        if self.alibi_heads:
            distances = token_distances(inputs)
            for window, attention in by_window.items():
                by_window[window] = self.with_alibi(attention, distances)
        return {
            window: ForwardContext(attention, cos, sin, inputs.skippable_rows)
            for window, attention in by_window.items()
        }

    def embed(self, inputs: DecoderInputs, positions: Tensor) -> Tensor:
        """The first layer's input, [T, H]."""
        x = self.embedding(inputs.tokens)
        if self.scaled_table:
            return _with_prompt_embeds(self.embedding_norm(x), inputs)
        x = _with_prompt_embeds(x, inputs)
        if self.position_embedding is not None:
            # Padding and drafts may lie past the last position, where nothing is accepted.
            last_row = self.position_embedding.num_embeddings - 1
            rows = (positions + self.first_position).clamp(max=last_row)
            x = x + self.position_embedding(rows.long())
        return self.embedding_norm(x)

    def embed_for_layers(self, tokens: Tensor, x: Tensor) -> Sequence[Tensor | None]:
        """Each layer's own embeddings of the tokens, if it has any. x is from `embed`."""
        if self.layer_embeddings is None:
            return [None] * len(self.layers)
        return self.layer_embeddings(tokens, x)

    def rotary(self, positions: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The cosines and the sines of `positions`, if the model has rotary positions."""
        if not self.has_rotary:
            return None, None
        return F.embedding(positions, self.rotary_cos), F.embedding(positions, self.rotary_sin)

    def with_alibi(self, attention: AttentionContext, distances: Tensor) -> AttentionContext:
        """Turn the mask into ALiBi's bias, which falls in step with `distances` [T, S]."""
        ranks = self.gather.ranks
        head_index = torch.arange(self.alibi_heads // ranks, device=distances.device)
        if ranks > 1:
            head_index = head_index + self.first_head
        slopes = _alibi_slopes(head_index.float(), self.alibi_heads)[:, None]
        bias = torch.where(attention.mask, -slopes * distances[:, None].float(), -torch.inf)
        return attention._replace(mask=bias.to(self.embedding.weight.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the LM head: [..., H] -> [..., V], in fp32."""
        rows = hidden.flatten(0, -2) if hidden.dim() > 2 else hidden
        logits = F.linear(rows, self.embedding.weight) if self.head is None else self.head(rows)
        if self.gather.ranks > 1:
            logits = self.gather(logits)[:, : self.embedding.num_embeddings]
        # They are reshaped before the cast, or TensorRT would copy the larger fp32 tensor.
        logits = logits.view(*hidden.shape[:-1], logits.shape[-1])
        return soft_capped(logits.float(), self.soft_cap)


def _with_prompt_embeds(x: Tensor, inputs: DecoderInputs) -> Tensor:
    """Replace the embeddings of each row's first `embedded_nodes` with `prompt_embeds`."""
    embeddings = inputs.prompt_embeds
    if embeddings is None or inputs.embedded_nodes is None:
        return x
    is_replaced = inputs.depths < rows_of(inputs.embedded_nodes, inputs.packing.rows)
    rows = inputs.depths.clamp(max=len(embeddings) - 1).long()
    return torch.where(is_replaced[:, None], rows_of(embeddings, rows), x)


def _alibi_slopes(head_index: Tensor, heads: int) -> Tensor:
    """The slope of each attention head in `head_index`, in a model that has `heads` of them.

    The first heads, as many as the largest power of two, form a geometric series. The slopes of
    the others fall in its gaps.
    """
    in_series = 1 << (heads.bit_length() - 1)
    steps = torch.where(head_index < in_series, head_index + 1, head_index - in_series + 0.5)
    return (steps * (-8 * math.log(2) / in_series)).exp()
