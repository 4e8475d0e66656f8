"""DFlash: a few layers that fill in a block of masked tokens, and so draft every depth at once.

Each layer caches keys and values that it projects straight from the model's taps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.draft_head import (
    DraftHead,
    DraftHeadConfig,
    DraftHeadLayer,
    MaskedKeysValues,
    attend_to_parts,
    bias_of,
)
from redraft.models.drafters.graph_drafter import Observed, Past
from redraft.models.drafters.pooled_search import Children, best_children, pooled_search
from redraft.plugins.ops.attention import store_nodes

# Qwen3-8B's taps exceed 20,000, and their products with `fc` overflow fp16 unless they are scaled.
_FP16_SCALE = 2.0**-8


@dataclass(frozen=True)
class DFlashConfig(DraftHeadConfig, kind="dflash"):
    block_size: int  # the root and the masked tokens after it
    mask_token: int
    causal: tuple[bool, ...]  # for each layer, whether a token of the block sees only earlier ones
    sample_from_anchor: bool = False  # the root's place in the block drafts a token too

    @property
    def deepest(self) -> int:
        """The most tokens that one block can draft."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    def build(self) -> "DFlash":
        return DFlash(self)


class DFlash(DraftHead):
    config: DFlashConfig

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__(config)
        self.config = config
        width = config.hidden_size
        self.hidden_norm = config.norm.build(width)
        self.layers: Sequence[DraftHeadLayer] = nn.ModuleList(  # type: ignore[assignment]
            DraftHeadLayer(spec, width, attention_width=width) for spec in config.layers
        )

    def observe(self, observed: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Join each node's taps into a state, and cache every layer's keys and values of that."""
        assert observed.context is not None
        taps = torch.cat(list(observed.taps), dim=1)
        if taps.dtype == torch.float16:
            state = self.hidden_norm(self.fc(taps * _FP16_SCALE).float() / _FP16_SCALE).half()
        else:
            state = self.hidden_norm(self.fc(taps))
        rotary = self.rotary(observed.nodes.positions[:, None])  # as T requests of one token
        updated_caches = [
            store_nodes(layer.keys_values(state, rotary).squeeze(2), cache, observed.context)
            for layer, cache in zip(self.layers, caches, strict=True)
        ]
        return state, updated_caches

    def propose(
        self,
        state: Tensor,
        root: Tensor,
        embed: Callable[[Tensor], Tensor],
        noise: Tensor,
        beams: int,
        past: Past | None = None,
    ) -> Candidates:
        """Run the block once, and search the combinations of each depth's likeliest tokens."""
        assert past is not None
        draft_len = noise.shape[1]
        first = 0 if self.config.sample_from_anchor else 1
        hidden = self._run_block(root, embed, past)[:, first : first + draft_len]
        logits = self.logits(self.norm(hidden.flatten(0, 1)), past.lm_head).view(noise.shape)
        by_depth = best_children(logits + noise, self.vocabulary, beams)

        def expand(depth: int, tokens: Tensor, parents: Tensor | None) -> Children:
            """All the nodes of one depth have the same children."""
            logprobs = by_depth.logprobs[:, depth : depth + 1]
            child_tokens = by_depth.tokens[:, depth : depth + 1]
            return Children(logprobs, child_tokens.expand(-1, tokens.shape[1], -1))

        return pooled_search(expand, root, beams, draft_len)

    def _run_block(self, root: Tensor, embed: Callable[[Tensor], Tensor], past: Past) -> Tensor:
        """The last layer's output for the root and the masked tokens, [R, block size, H].

        The block stays whole however few depths are wanted, since its tokens see each other.
        """
        config = self.config
        offsets = torch.arange(config.block_size, device=root.device)
        rotary = self.rotary(past.root_position + offsets)
        x = self.embed(torch.where(offsets == 0, root[:, None], config.mask_token), embed)
        for layer, cached, causal in zip(self.layers, past.keys_values, config.causal, strict=True):
            normed = layer.norm(x)
            cache_bias, block_bias = _biases(past, offsets, layer.spec.window, causal=causal)
            parts = [
                MaskedKeysValues(cached, cache_bias),
                MaskedKeysValues(layer.keys_values(normed, rotary), block_bias),
            ]
            x = layer.finish(x, attend_to_parts(layer.queries(normed, rotary), parts))
        return x.view(root.shape[0], config.block_size, config.hidden_size)


def _biases(
    past: Past, offsets: Tensor, window: int | None, *, causal: bool
) -> tuple[Tensor, Tensor]:
    """The additive masks of the block's tokens: over the cache, and over the block itself."""
    sees_cached = past.visible[:, None]
    distance = offsets[:, None] - offsets
    least_distance = 0 if causal else -len(offsets)
    sees_block = distance >= least_distance
    if window is not None:
        # The accepted nodes lie among others, so a slot's position is the count of those before it.
        behind_root = past.root_position + 1 - past.visible.int().cumsum(1, dtype=torch.int32)
        sees_cached = sees_cached & (offsets[:, None] + behind_root[:, None] < window)
        sees_block = sees_block & (distance.abs() < window)
    return bias_of(sees_cached), bias_of(sees_block)[None]
