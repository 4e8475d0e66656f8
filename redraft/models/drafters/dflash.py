"""DFlash: a few layers that fill in a block of masked tokens, and so draft every depth at once.

Each layer caches keys and values that it projects straight from the model's taps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.draft_head import (
    Attended,
    DraftHead,
    DraftHeadConfig,
    DraftHeadLayer,
    bias_of,
)
from redraft.models.drafters.graph_drafter import Observed, Past
from redraft.models.drafters.pooled_search import best_tokens, pooled_search
from redraft.plugins.attention import store_nodes

# Qwen3-8B's taps exceed 20,000, and their products with `fc` overflow fp16 unless they are scaled.
_FP16_SCALE = 2.0**-8


@dataclass(frozen=True)
class DFlashConfig(DraftHeadConfig, kind="dflash"):
    block_size: int
    mask_token: int
    causal: tuple[bool, ...]  # for each layer, whether a row of the block sees only earlier rows
    sample_from_anchor: bool = False  # the root's own row drafts too

    @property
    def deepest(self) -> int:
        return self.block_size - 1 + self.sample_from_anchor

    def build(self) -> "DFlash":
        return DFlash(self)


class DFlash(DraftHead):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__(config)
        self.config, size = config, config.hidden_size
        self.hidden_norm = config.norm.build(size)
        self.layers: Sequence[DraftHeadLayer] = nn.ModuleList(  # type: ignore[assignment]
            DraftHeadLayer(spec, size, size) for spec in config.layers
        )

    def observe(self, seen: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        assert seen.context is not None
        taps = torch.cat([*seen.taps], dim=1)
        if taps.dtype == torch.float16:
            context = self.hidden_norm(self.fc(taps * _FP16_SCALE).float() / _FP16_SCALE).half()
        else:
            context = self.hidden_norm(self.fc(taps))
        rotary = self.rotary(seen.nodes.cache_lengths[:, None] + seen.nodes.depths)
        return context, [
            store_nodes(layer.keys_values(context, rotary), cache, seen.context)
            for layer, cache in zip(self.layers, caches, strict=True)
        ]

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
        config, draft_len = self.config, noise.shape[1]
        # The block stays whole however few depths are wanted, since its rows see each other.
        row = torch.arange(config.block_size, device=root.device)
        rotary = self.rotary(past.root_position + row)
        z = self.embed(torch.where(row == 0, root[:, None], config.mask_token), embed)
        for layer, cached, causal in zip(self.layers, past.keys_values, config.causal, strict=True):
            u = layer.norm(z)
            before, within = _biases(past, row, layer.spec.window, causal=causal)
            parts = [Attended(cached, before), Attended(layer.keys_values(u, rotary), within)]
            z = layer.finish(z, layer.attend(layer.queries(u, rotary), parts))
        first = 0 if config.sample_from_anchor else 1
        z = z.view(root.shape[0], config.block_size, config.hidden_size)[
            :, first : first + draft_len
        ]
        logits = self.logits(self.norm(z.flatten(0, 1)), past.head).view(noise.shape)
        best = best_tokens(logits + noise, self.vocabulary, beams)

        def expand(depth: int, tokens: Tensor, parents: Tensor | None) -> tuple[Tensor, Tensor]:
            logprobs, children = (part[:, depth : depth + 1] for part in best)
            return logprobs, children.expand(-1, tokens.shape[1], -1)

        return pooled_search(expand, root, beams, draft_len)


def _biases(past: Past, row: Tensor, window: int | None, *, causal: bool) -> tuple[Tensor, Tensor]:
    """What each row of the block sees of the context, and of the block."""
    before, distance = past.visible[:, None], row[:, None] - row
    within = distance >= (0 if causal else -len(row))
    if window is not None:
        # The accepted nodes lie among others, so a slot's position is the count of those before it.
        behind_root = past.root_position + 1 - past.visible.int().cumsum(1, dtype=torch.int32)
        before = before & (row[:, None] + behind_root[:, None] < window)
        within = within & (distance.abs() < window)
    return bias_of(before), bias_of(within)[None]
