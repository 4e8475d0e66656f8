"""The Llama-style decoder that serves every supported family, run over a tree of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.plugins.attention import LayerCache, cached_attention


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    norm_eps: float
    windows: tuple[int | None, ...]  # one per layer; None sees the whole context
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @property
    def layers(self) -> int:
        return len(self.windows)


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        # In fp32, because the squares overflow fp16.
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.sizes = [n * config.head_size for n in (config.heads, *[config.kv_heads] * 2)]
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.qkv = nn.Linear(config.hidden_size, sum(self.sizes), config.qkv_bias)
        self.output = nn.Linear(self.sizes[0], config.hidden_size, config.output_bias)
        self.query_norm = RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else None
        self.key_norm = RMSNorm(config.head_size, config.norm_eps) if config.qk_norm else None

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, lengths: Tensor, cache: LayerCache
    ) -> tuple[Tensor, LayerCache]:
        qkv = self.qkv(self.norm(x)).view(cos.shape[0], cos.shape[1], sum(self.sizes))
        query, key, value = qkv.split(self.sizes, dim=-1)
        query = self._rotate(query, self.query_norm, cos, sin)
        key = self._rotate(key, self.key_norm, cos, sin)
        attended, cache = cached_attention(query, key, value, cache, lengths, mask)
        return self.output(attended.reshape(-1, self.sizes[0])), cache

    def _rotate(self, x: Tensor, norm: RMSNorm | None, cos: Tensor, sin: Tensor) -> Tensor:
        heads = x.shape[-1] // self.config.head_size
        if norm is not None:
            x = norm(x.unflatten(-1, (heads, self.config.head_size))).flatten(2)
        return torch.onnx.ops.rotary_embedding(
            x, cos, sin, num_heads=heads, rotary_embedding_dim=self.config.rotary_size
        )


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.size = config.mlp_size
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.gate_up = nn.Linear(config.hidden_size, 2 * config.mlp_size, config.mlp_bias)
        self.down = nn.Linear(config.mlp_size, config.hidden_size, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).split([self.size, self.size], dim=-1)
        return self.down(F.silu(gate) * up)


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.mlp = MLP(config)

    def forward(
        self,
        x: Tensor,  # [B * N, H]
        cos: Tensor,  # [B, N, rotary size / 2]
        sin: Tensor,
        mask: Tensor,  # [B, 1, N, S]
        lengths: Tensor,  # [B]
        cache: LayerCache,
    ) -> tuple[Tensor, LayerCache]:
        attended, cache = self.attention(x, cos, sin, mask, lengths, cache)
        x = x + attended
        return x + self.mlp(x), cache


class Decoder(nn.Module):
    rotary_cos: Tensor
    rotary_sin: Tensor

    def __init__(self, config: DecoderConfig, capacity: int) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps)
        self.head: nn.Module | None = None
        if not config.tied_head:
            self.head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.register_buffer("rotary_cos", torch.empty(capacity, config.rotary_size // 2))
        self.register_buffer("rotary_sin", torch.empty(capacity, config.rotary_size // 2))

    def forward(
        self,
        tokens: Tensor,  # [B, N]
        depths: Tensor,  # [B, N]
        tree_mask: Tensor,  # [B, N, N]
        cache_lengths: Tensor,  # [B]
        context_slots: Tensor,  # [S], 0 to S - 1; S covers the longest row and its nodes
        caches: Sequence[LayerCache],
    ) -> tuple[Tensor, list[LayerCache]]:
        """Return the hidden states after the final norm, [B * N, H], and the caches."""
        positions = cache_lengths[:, None] + depths
        cos, sin = F.embedding(positions, self.rotary_cos), F.embedding(positions, self.rotary_sin)
        masks = {
            window: context_mask(tree_mask, depths, cache_lengths, context_slots, window)
            for window in dict.fromkeys(self.config.windows)
        }
        x = self.embedding(tokens.flatten())
        updated = []
        for layer, window, cache in zip(self.layers, self.config.windows, caches, strict=True):
            x, cache = layer(x, cos, sin, masks[window], cache_lengths, cache)
            updated.append(cache)
        return self.norm(x), updated

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, H] -> [rows, V], in fp32."""
        if self.head is None:
            return F.linear(hidden, self.embedding.weight).float()
        return self.head(hidden).float()


def context_mask(
    tree_mask: Tensor, depths: Tensor, cache_lengths: Tensor, slots: Tensor, window: int | None
) -> Tensor:
    """Which cache slots each node sees, [B, 1, N, S]: the cache, its ancestors and itself."""
    nodes = depths.shape[1]
    offset = slots - cache_lengths[:, None]  # [B, S]; negative in the cache, a node number after it
    node = offset.clamp(min=0).clamp(max=nodes - 1).long()
    cached, in_tree = offset < 0, offset == node
    ancestor = tree_mask.gather(2, node[:, None].expand(-1, nodes, -1))
    visible = cached[:, None] | (in_tree[:, None] & ancestor)
    if window is not None:
        # A node's distance is counted from its position, which its slot does not give.
        slot_depths = torch.where(cached, offset, depths.gather(1, node))
        visible = visible & (depths[:, :, None] - slot_depths[:, None] < window)
    return visible[:, None]
