"""Gemma 4's assistant: a few narrow layers that have only queries, and read the model's cache.

It has no cache of its own. Every node of a draft takes the root's position, and attends to the text
before the root and to none of its ancestors. A node knows of those only by its parent's state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.decoder import DecoderConfig, DecoderLayer
from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.graph_drafter import (
    CacheRead,
    GraphDrafter,
    GraphDrafterConfig,
    Past,
    VisibleCache,
)
from redraft.models.drafters.pooled_search import Children, pooled_search
from redraft.models.indexing import take
from redraft.models.layers import AttentionSpec, GateLinear, SharedAttention
from redraft.plugins.ops.rotary import rotate_plainly


@dataclass(frozen=True)
class AssistantConfig(GraphDrafterConfig, kind="assistant"):
    decoder: DecoderConfig  # its own layers. Each one's `shares_layer` is a layer of the model
    model_hidden_size: int
    positions: int  # the rows of its rotary tables
    clusters: int = 0  # into which its LM head divides the tokens; 0 if it scores them all
    active_clusters: int = 0  # whose tokens it scores

    @property
    def model_caches(self) -> tuple[CacheRead, ...]:
        return tuple(dict.fromkeys(_cache_read(spec) for spec in self.decoder.attentions))

    @property
    def scored_tokens(self) -> int:
        """How many tokens get a logit at one node."""
        vocab_size = self.decoder.vocab_size
        return vocab_size // self.clusters * self.active_clusters if self.clusters else vocab_size

    def split(self, ranks: int) -> "AssistantConfig":
        """A rank has only some of the cache's heads, so the layers are split like the model's."""
        return replace(self, decoder=replace(self.decoder, ranks=ranks))

    def build(self) -> "Assistant":
        return Assistant(self)


def _cache_read(spec: AttentionSpec) -> CacheRead:
    """In transformers, an assistant's window is one token wider than its config says."""
    assert spec.shares_layer is not None
    return CacheRead(spec.shares_layer, window=spec.window + 1 if spec.window else None)


class ClusteredHead(nn.Module):
    """An LM head that scores clusters of tokens first, and then only the best clusters' tokens."""

    tokens: Tensor  # [clusters, tokens in one]

    def __init__(self, config: AssistantConfig) -> None:
        super().__init__()
        width = config.decoder.hidden_size
        cluster_size = config.decoder.vocab_size // config.clusters
        self.active = config.active_clusters
        self.scored_tokens = config.scored_tokens
        self.centroids = GateLinear(width, [config.clusters], bias=False)
        self.rows = nn.Embedding(config.clusters, cluster_size * width)  # its tokens', end to end
        self.register_buffer("tokens", torch.empty(config.clusters, cluster_size, dtype=torch.long))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For x [N, A], return logits and their tokens, each [N, scored tokens]."""
        nodes, width = x.shape
        chosen = self.centroids(x).float().topk(self.active).indices
        rows = self.rows(chosen).view(nodes, self.scored_tokens, width)
        logits = (rows @ x[:, :, None]).view(nodes, self.scored_tokens)
        return logits, F.embedding(chosen, self.tokens).view(nodes, self.scored_tokens)


class Assistant(GraphDrafter):
    config: AssistantConfig
    rotary_cos: Tensor
    rotary_sin: Tensor

    def __init__(self, config: AssistantConfig) -> None:
        super().__init__()
        self.config = config
        own = config.decoder
        width = own.hidden_size
        self.pre_projection = nn.Linear(2 * config.model_hidden_size, width, bias=False)
        self.layers = nn.ModuleList(DecoderLayer(own, index) for index in range(len(own.layers)))
        self.norm = own.norm.build(width)
        self.post_projection = nn.Linear(width, config.model_hidden_size, bias=False)
        self.head: nn.Module = (
            ClusteredHead(config)
            if config.clusters
            else nn.Linear(width, own.vocab_size, bias=False)
        )
        self.register_buffer("vocabulary", torch.arange(own.vocab_size))
        self.register_buffer("rotary_cos", torch.empty(config.positions, own.rotary_size // 2))
        self.register_buffer("rotary_sin", torch.empty(config.positions, own.rotary_size // 2))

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
        cos = F.embedding(past.root_position, self.rotary_cos)
        sin = F.embedding(past.root_position, self.rotary_sin)
        draft_len = noise.shape[1]
        states = state  # [R, live nodes, H]

        def expand(depth: int, tokens: Tensor, parents: Tensor | None) -> Children:
            nonlocal states
            if parents is not None:
                states = take(states, parents)
            embedded = embed(tokens) * self.config.model_hidden_size**0.5
            output = self._run(torch.cat([embedded, states], dim=2), cos, sin, past.model_caches)
            if depth + 1 < draft_len:
                states = self.post_projection(output).view(states.shape)
            return self._children(output, noise[:, depth], tokens.shape[1], beams)

        return pooled_search(expand, root, beams, draft_len)

    def _run(
        self, inputs: Tensor, cos: Tensor, sin: Tensor, caches: Sequence[VisibleCache]
    ) -> Tensor:
        """From the inputs of T nodes in each of R rows, [R, T, 2H], the output [R * T, A]."""
        cache_by_read = dict(zip(self.config.model_caches, caches, strict=True))
        nodes = inputs.shape[1]
        x = self.pre_projection(inputs.flatten(0, 1))
        layer: Any
        for layer in self.layers:
            cache = cache_by_read[_cache_read(layer.attention.spec)]
            x = x + _attend(layer.attention, x, nodes, cos, sin, cache)
            x = layer.feed_forward(x, rows=None)
        return self.norm(x)

    def _children(self, output: Tensor, noise: Tensor, nodes: int, beams: int) -> Children:
        """The likeliest tokens after each node, once `noise` [R, V] is added to the logits."""
        shape = (noise.shape[0], nodes, self.config.scored_tokens)
        if not self.config.clusters:
            noisy = self.head(output).view(shape).float() + noise[:, None]
            return Children(*F.log_softmax(noisy, dim=-1).topk(beams))
        logits, tokens = (part.view(shape) for part in self.head(output))
        noisy = logits.float() + noise.gather(1, tokens.flatten(1)).view(shape)
        logprobs, best = F.log_softmax(noisy, dim=-1).topk(beams)
        return Children(logprobs, tokens.gather(2, best))


def _attend(
    attention: SharedAttention,
    x: Tensor,  # [R * T, A]
    nodes: int,  # T
    cos: Tensor,  # [R, 1, rotary size / 2]
    sin: Tensor,
    cache: VisibleCache,
) -> Tensor:
    """What the attention adds to x. It is in elementary ops, which can all run over no rows."""
    spec = attention.spec
    rows = cos.shape[0]
    columns, _ = spec.rotary_columns
    query = attention.project_query(x).view(rows, nodes, spec.heads, spec.head_size)
    query = attention.query_norm(query).transpose(1, 2)
    query = rotate_plainly(query, cos[..., columns], sin[..., columns])

    # A row's nodes see the same keys, so they and a group's heads are columns of one product.
    group_queries = spec.heads // spec.kv_heads * nodes
    grouped = query.reshape(rows, spec.kv_heads, group_queries, spec.head_size)
    scores = (cache.keys @ grouped.transpose(2, 3)).transpose(2, 3).float()  # whose scale is 1
    weights = torch.where(cache.visible[:, None, None], scores, -torch.inf).softmax(3)
    attended = (weights.to(x.dtype) @ cache.values).view(query.shape)
    return attention.project_output(attended.transpose(1, 2).flatten(2).flatten(0, 1))
