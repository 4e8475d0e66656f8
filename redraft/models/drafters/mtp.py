"""Qwen3.5's head for multi-token prediction (MTP): one more of the model's own layers.

It turns a state and the token after it into the next state, which the model's LM head reads. The
first state is the model's, *after* its final norm. Every depth runs the same layer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.decoder import LayerSpec
from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.draft_head import attend_to_parts, join_heads
from redraft.models.drafters.graph_drafter import GraphDrafter, GraphDrafterConfig, Observed, Past
from redraft.models.drafters.growing_draft import DraftCache, LiveNodes, Prediction, grow_draft
from redraft.models.forward_context import ForwardContext
from redraft.models.layers import Attention
from redraft.models.spec import CacheSpec, ModuleSpec
from redraft.plugins.context import AttentionContext
from redraft.plugins.ops.attention import store_nodes
from redraft.plugins.ops.collectives import AllReduce
from redraft.plugins.ops.rotary import rotate_plainly

# With this context `Attention.project` does not rotate. A step in which no request drafts runs the
# head on no rows, and only `rotate_plainly` can do that on every back end.
_UNROTATED = ForwardContext(attention=cast(AttentionContext, None))


@dataclass(frozen=True)
class MtpConfig(GraphDrafterConfig, kind="mtp"):
    vocab_size: int
    hidden_size: int
    layer: LayerSpec
    norm: ModuleSpec
    rotary_size: int
    positions: int  # the rows of its rotary tables
    ranks: int = 1  # that its MLP is split over

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return (self.layer.full.cache,)

    @property
    def reads_next_token(self) -> bool:
        return True

    def split(self, ranks: int) -> "MtpConfig":
        """The MLP has most of the weights, and nearly all of them if it has experts."""
        return replace(self, ranks=ranks)

    def build(self) -> "Mtp":
        return Mtp(self)


class _Projected(NamedTuple):
    residual: Tensor  # [R * T, H]
    queries: Tensor  # [R, heads, T, head size]
    keys_values: Tensor  # [R, 2 * key-value heads, T, head size]
    gates: Tensor | None  # [R * T, heads * head size]


class Mtp(GraphDrafter):
    config: MtpConfig
    rotary_cos: Tensor
    rotary_sin: Tensor

    def __init__(self, config: MtpConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.embedding_norm = config.norm.build(width)
        self.hidden_norm = config.norm.build(width)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.attention = Attention(config.layer.full, width)
        self.mlp = config.layer.mlp.split(config.ranks).build(width)
        self.mlp.all_reduce = AllReduce(config.ranks)
        self.norm = config.norm.build(width)
        self.register_buffer("vocabulary", torch.arange(config.vocab_size))
        self.register_buffer("rotary_cos", torch.empty(config.positions, config.rotary_size // 2))
        self.register_buffer("rotary_sin", torch.empty(config.positions, config.rotary_size // 2))

    def observe(self, observed: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Cache each node's keys and values. The rest of the layer runs only when a row drafts."""
        assert observed.context is not None and observed.next_tokens is not None
        (cache,) = caches
        positions = observed.nodes.positions[:, None]  # as T requests of one token
        projected = self._project(observed.hidden, observed.embed(observed.next_tokens), positions)
        cache = store_nodes(projected.keys_values.squeeze(2), cache, observed.context)
        return observed.hidden, [cache]

    def propose(
        self,
        state: Tensor,
        root: Tensor,
        embed: Callable[[Tensor], Tensor],
        noise: Tensor,
        beams: int,
        past: Past | None = None,
    ) -> Candidates:
        assert past is not None

        def predict(nodes: LiveNodes, cache: DraftCache) -> Prediction:
            states = self.norm(self._run_layer(nodes, embed(nodes.tokens.flatten()), cache))
            return Prediction(states, past.lm_head(states))

        return grow_draft(predict, state, root, self.vocabulary, noise, beams, past)

    def _run_layer(self, nodes: LiveNodes, embedded: Tensor, cache: DraftCache) -> Tensor:
        """The layer's output for the live nodes, [R * T, H]."""
        projected = self._project(nodes.states, embedded, nodes.positions)
        if not nodes.are_roots:
            cache.add(0, projected.keys_values)
        attended = join_heads(attend_to_parts(projected.queries, cache.parts(0)))
        if projected.gates is not None:
            attended = attended * projected.gates
        x = projected.residual + self.attention.output(attended)
        return x + self.mlp(x)

    def _project(self, states: Tensor, embedded: Tensor, positions: Tensor) -> _Projected:
        """All the work before attention, for inputs [R * T, H] at `positions` [R, T]."""
        x = self.fc(torch.cat([self.embedding_norm(embedded), self.hidden_norm(states)], dim=1))
        projections = self.attention.project(x, _UNROTATED)
        cos = F.embedding(positions, self.rotary_cos)
        sin = F.embedding(positions, self.rotary_sin)

        def by_request(flat: Tensor) -> Tensor:
            return flat.view(*positions.shape, *flat.shape[1:]).transpose(1, 2)

        kv_heads = self.attention.spec.kv_heads
        keys, values = by_request(projections.keys_values).split([kv_heads, kv_heads], dim=1)
        return _Projected(
            residual=x,
            queries=rotate_plainly(by_request(projections.query), cos, sin),
            keys_values=torch.cat([rotate_plainly(keys, cos, sin), values], dim=1),
            gates=projections.gates,
        )
