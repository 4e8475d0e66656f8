"""What EAGLE-3 and DFlash share: a few transformer layers, a cache for each, and a vocabulary.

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
from redraft.plugins.rotary import rotate_plainly

Rotary = tuple[Tensor, Tensor]  # cos and sin, each [R, T, head size / 2]


@dataclass(frozen=True)
class DraftHeadConfig(GraphDrafterConfig):
    tapped: tuple[int, ...]
    tap_size: int  # the model's hidden size
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm: ModuleSpec
    positions: int  # in its rotary tables
    vocab_size: int
    draft_vocab_size: int
    own_embedding: bool  # or else it uses the model's
    own_head: bool

    @property
    def taps(self) -> tuple[int, ...]:
        return self.tapped

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.full.cache for layer in self.layers)


class Attended(NamedTuple):
    """Some keys and values, and which of them each of T queries sees."""

    keys_values: Tensor  # [R, 2 * key-value heads, S, head size]
    bias: Tensor  # [R or 1, T or 1, S] in fp32: 0 where it is seen, and otherwise -inf


def bias_of(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)


class DraftHeadLayer(nn.Module):
    """Its rows are flat, [R * T, width]. The rotary tables give R and T."""

    def __init__(self, spec: LayerSpec, width: int, attention_width: int) -> None:
        super().__init__()
        self.spec = own = spec.full
        self.norm = own.norm.build(width)
        self.query = nn.Linear(attention_width, own.heads * own.head_size, own.qkv_bias)
        sizes = [own.kv_heads * own.head_size] * 2
        self.key_value = JoinedLinear(attention_width, sizes, own.qkv_bias)
        self.output = nn.Linear(own.heads * own.head_size, width, own.output_bias)
        self.query_norm = own.head_norm.build(own.head_size) if own.head_norm else nn.Identity()
        self.key_norm = own.head_norm.build(own.head_size) if own.head_norm else nn.Identity()
        self.mlp = spec.mlp.build(width)

    def queries(self, u: Tensor, rotary: Rotary) -> Tensor:
        heads = self._by_head(self.query(u), rotary, self.spec.heads)
        return rotate_plainly(self.query_norm(heads), *rotary)

    def keys_values(self, u: Tensor, rotary: Rotary) -> Tensor:
        count = self.spec.kv_heads
        keys, values = self._by_head(self.key_value(u), rotary, 2 * count).split([count] * 2, 1)
        return torch.cat([rotate_plainly(self.key_norm(keys), *rotary), values], dim=1)

    def attend(self, queries: Tensor, parts: Sequence[Attended]) -> Tensor:
        """One softmax over all the parts. The result is shaped as `queries`."""
        (rows, heads, count, size), groups = queries.shape, self.spec.kv_heads
        # The heads of a group become extra query rows, so that their keys are read once.
        grouped = (queries * size**-0.5).reshape(rows, groups, heads // groups * count, size)
        scores, values = [], []
        for keys_values, bias in parts:
            keys, own_values = keys_values.split([groups] * 2, 1)
            products = (grouped @ keys.transpose(2, 3)).float()
            scores.append(products.view(rows, heads, count, keys.shape[2]) + bias[:, None])
            values.append(own_values)
        weights = torch.cat(scores, dim=3).softmax(3).to(queries.dtype)
        weights = weights.view(*grouped.shape[:3], weights.shape[3])
        shares = weights.split([part.shape[2] for part in values], dim=3)
        first, *others = (share @ part for share, part in zip(shares, values, strict=True))
        return sum(others, first).view(queries.shape)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        flat = attended.transpose(1, 2).flatten(2).flatten(0, 1)
        x = residual + self.output(flat)
        return x + self.mlp(x)

    def _by_head(self, flat: Tensor, rotary: Rotary, heads: int) -> Tensor:
        return flat.view(*rotary[0].shape[:2], heads, self.spec.head_size).transpose(1, 2)


class DraftHead(GraphDrafter):
    rotary_cos: Tensor
    rotary_sin: Tensor

    def __init__(self, config: DraftHeadConfig) -> None:
        super().__init__()
        size, half = config.hidden_size, config.layers[0].full.head_size // 2
        self.fc = nn.Linear(len(config.taps) * config.tap_size, size, bias=False)
        self.norm = config.norm.build(size)
        self.embedding = nn.Embedding(config.vocab_size, size) if config.own_embedding else None
        self.head = nn.Linear(size, config.draft_vocab_size, False) if config.own_head else None
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))
        self.register_buffer("rotary_cos", torch.empty(config.positions, half))
        self.register_buffer("rotary_sin", torch.empty(config.positions, half))

    def rotary(self, positions: Tensor) -> Rotary:
        return F.embedding(positions, self.rotary_cos), F.embedding(positions, self.rotary_sin)

    def embed(self, tokens: Tensor, models: Callable[[Tensor], Tensor]) -> Tensor:
        """[R, T] -> [R * T, H]."""
        return (models if self.embedding is None else self.embedding)(tokens.flatten())

    def logits(self, normed: Tensor, models: Callable[[Tensor], Tensor]) -> Tensor:
        return (models if self.head is None else self.head)(normed).float()
