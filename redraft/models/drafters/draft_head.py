"""What the draft heads share: attention for their drafts, and EAGLE-3's and DFlash's layers.

A cache can be written only once in a step. So the keys of drafted tokens stay in plain tensors, and
a draft's attention is written out, over the cached keys and those together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.decoder import LayerSpec
from redraft.models.drafters.graph_drafter import GraphDrafter, GraphDrafterConfig
from redraft.models.layers import JoinedLinear
from redraft.models.spec import CacheSpec, ModuleSpec
from redraft.plugins.ops.rotary import rotate_plainly

Rotary = tuple[Tensor, Tensor]  # cos and sin, each [R, T, head size / 2]


@dataclass(frozen=True)
class DraftHeadConfig(GraphDrafterConfig):
    tapped: tuple[int, ...]  # the model's layers whose inputs it reads
    tap_size: int  # the model's hidden size
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm: ModuleSpec
    positions: int  # the rows of its rotary tables
    vocab_size: int
    draft_vocab_size: int
    own_embedding: bool  # or else it uses the model's embedding
    own_head: bool  # or else it uses the model's LM head

    @property
    def taps(self) -> tuple[int, ...]:
        return self.tapped

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.full.cache for layer in self.layers)


class MaskedKeysValues(NamedTuple):
    """Some keys and values, and which of them each of T queries sees."""

    keys_values: Tensor  # [R, 2 * key-value heads, S, head size]
    bias: Tensor  # [R or 1, T or 1, S] in fp32: 0 where it is seen, and otherwise -inf


def bias_of(visible: Tensor) -> Tensor:
    """Turn a boolean mask into one that is added to attention's scores."""
    return torch.where(visible, 0.0, -torch.inf)


def attend_to_parts(queries: Tensor, parts: Sequence[MaskedKeysValues]) -> Tensor:
    """Attention with one softmax over all the parts, shaped as `queries` [R, heads, T, size]."""
    rows, heads, tokens, head_size = queries.shape
    kv_heads = parts[0].keys_values.shape[1] // 2
    # The heads of a group become extra query rows, so that their keys are read once.
    grouped_rows = heads // kv_heads * tokens
    grouped = (queries * head_size**-0.5).reshape(rows, kv_heads, grouped_rows, head_size)

    part_scores = []
    part_values = []
    for keys_values, bias in parts:
        keys, values = keys_values.split([kv_heads, kv_heads], dim=1)
        scores = (grouped @ keys.transpose(2, 3)).float()
        part_scores.append(scores.view(rows, heads, tokens, keys.shape[2]) + bias[:, None])
        part_values.append(values)

    weights = torch.cat(part_scores, dim=3).softmax(3).to(queries.dtype)
    weights = weights.view(*grouped.shape[:3], weights.shape[3])
    part_weights = weights.split([values.shape[2] for values in part_values], dim=3)
    products = [w @ values for w, values in zip(part_weights, part_values, strict=True)]
    return sum(products[1:], start=products[0]).view(queries.shape)


def join_heads(attended: Tensor) -> Tensor:
    """[R, heads, T, head size] -> [R * T, heads * head size]."""
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


class DraftHeadLayer(nn.Module):
    """A transformer layer in parts, which each kind of draft head puts together in its own way.

    Its activations are flat, [R * T, width], for R requests of T tokens. The shape of `rotary`
    gives R and T. Unlike the decoder's attention, it projects keys and values without the queries,
    which these heads need for few of the tokens that they cache.
    """

    def __init__(self, spec: LayerSpec, width: int, attention_width: int) -> None:
        """`attention_width` is that of the input to the queries, the keys and the values."""
        super().__init__()
        attention = spec.full
        query_size = attention.heads * attention.head_size
        kv_size = attention.kv_heads * attention.head_size
        head_norm = attention.head_norm

        self.spec = attention
        self.norm = attention.norm.build(width)
        self.query = nn.Linear(attention_width, query_size, attention.qkv_bias)
        self.key_value = JoinedLinear(attention_width, [kv_size, kv_size], attention.qkv_bias)
        self.output = nn.Linear(query_size, width, attention.output_bias)
        self.query_norm = head_norm.build(attention.head_size) if head_norm else nn.Identity()
        self.key_norm = head_norm.build(attention.head_size) if head_norm else nn.Identity()
        self.mlp = spec.mlp.build(width)

    def queries(self, x: Tensor, rotary: Rotary) -> Tensor:
        """The rotated queries, [R, heads, T, head size]."""
        queries = self._by_head(self.query(x), rotary, self.spec.heads)
        return rotate_plainly(self.query_norm(queries), *rotary)

    def keys_values(self, x: Tensor, rotary: Rotary) -> Tensor:
        """The rotated keys and then the values, [R, 2 * key-value heads, T, head size]."""
        kv_heads = self.spec.kv_heads
        projected = self._by_head(self.key_value(x), rotary, 2 * kv_heads)
        keys, values = projected.split([kv_heads, kv_heads], dim=1)
        return torch.cat([rotate_plainly(self.key_norm(keys), *rotary), values], dim=1)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        """The rest of the layer after attention: the output projection, and then the MLP."""
        x = residual + self.output(join_heads(attended))
        return x + self.mlp(x)

    def _by_head(self, flat: Tensor, rotary: Rotary, heads: int) -> Tensor:
        """[R * T, heads * head size] -> [R, heads, T, head size]."""
        rows, tokens = rotary[0].shape[:2]
        return flat.view(rows, tokens, heads, self.spec.head_size).transpose(1, 2)


class DraftHead(GraphDrafter):
    rotary_cos: Tensor
    rotary_sin: Tensor

    def __init__(self, config: DraftHeadConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.fc = nn.Linear(len(config.taps) * config.tap_size, width, bias=False)  # joins the taps
        self.norm = config.norm.build(width)
        self.embedding = nn.Embedding(config.vocab_size, width) if config.own_embedding else None
        self.head: nn.Linear | None = None  # its LM head
        if config.own_head:
            self.head = nn.Linear(width, config.draft_vocab_size, bias=False)
        frequencies = config.layers[0].full.head_size // 2
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))
        self.register_buffer("rotary_cos", torch.empty(config.positions, frequencies))
        self.register_buffer("rotary_sin", torch.empty(config.positions, frequencies))

    def rotary(self, positions: Tensor) -> Rotary:
        """The tables' rows for `positions` [R, T]."""
        return F.embedding(positions, self.rotary_cos), F.embedding(positions, self.rotary_sin)

    def embed(self, tokens: Tensor, model_embedding: Callable[[Tensor], Tensor]) -> Tensor:
        """A row [H] for each token, by the head's embedding, or the model's if it has none."""
        embedding = model_embedding if self.embedding is None else self.embedding
        return embedding(tokens.flatten())

    def logits(self, normed: Tensor, model_lm_head: Callable[[Tensor], Tensor]) -> Tensor:
        """Logits in fp32, by the draft head's LM head, or the model's if it has none."""
        lm_head = model_lm_head if self.head is None else self.head
        return lm_head(normed).float()
