"""EAGLE-3: a transformer layer that turns a state and a token into the next state and logits.

Slot t of its cache comes from the model's taps at position t and from the token at t + 1. Each node
of a step is paired with the model's pick there, which on the accepted path is that next token.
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
from redraft.models.indexing import take
from redraft.plugins.attention import cached_attention, store_nodes


@dataclass(frozen=True)
class Eagle3Config(DraftHeadConfig, kind="eagle3"):
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @property
    def reads_next_token(self) -> bool:
        return True

    def build(self) -> "Eagle3":
        return Eagle3(self)


class Eagle3(DraftHead):
    config: Eagle3Config

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config)
        self.config, size, taps = config, config.hidden_size, len(config.taps)
        self.tap_norms = nn.ModuleList(
            config.norm.build(config.tap_size) if config.fc_norm else nn.Identity()
            for _ in range(taps)
        )
        whole = taps * config.tap_size
        self.input_norm = config.norm.build(whole) if config.norm_before_fc else nn.Identity()
        self.hidden_norm = config.norm.build(size)
        # The first layer's attention reads the token's embedding and the state, side by side.
        self.layers: Sequence[DraftHeadLayer] = nn.ModuleList(  # type: ignore[assignment]
            DraftHeadLayer(spec, size, size if index else 2 * size)
            for index, spec in enumerate(config.layers)
        )

    def state_of(self, taps: Sequence[Tensor]) -> Tensor:
        normed = [norm(tap) for norm, tap in zip(self.tap_norms, taps, strict=True)]
        return self.fc(self.input_norm(torch.cat(normed, dim=1)))

    def enter(self, index: int, x: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's residual, and what its attention reads."""
        layer = self.layers[index]
        if index:
            return x, layer.norm(x)
        normed = self.hidden_norm(x)
        residual = normed if self.config.norm_before_residual else x
        return residual, torch.cat([layer.norm(embedded), normed], dim=1)

    def observe(self, seen: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        assert seen.context is not None and seen.next_tokens is not None
        rotary = self.rotary(seen.nodes.cache_lengths[:, None] + seen.nodes.depths)
        x = state = self.state_of(seen.taps)
        embedded, updated = self.embed(seen.next_tokens, seen.embed), []
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            residual, u = self.enter(index, x, embedded)
            new = layer.keys_values(u, rotary)
            if index == len(caches) - 1:  # nothing reads its output until a row drafts
                cache = store_nodes(new, cache, seen.context)
            else:
                attended, cache = cached_attention(
                    layer.queries(u, rotary), new, cache, seen.context
                )
                x = layer.finish(residual, attended)
            updated.append(cache)
        return state, updated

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
        seen = bias_of(past.visible)[:, None]
        drafted: list[list[Tensor]] = [[] for _ in self.layers]  # keys and values, by depth
        ancestors: Tensor | None = None  # [R, W, the drafted nodes], as a bias

        def expand(depth: int, tokens: Tensor, parents: Tensor | None) -> tuple[Tensor, Tensor]:
            nonlocal state, ancestors
            if parents is not None:  # the root's own slot is in the cache already
                state, beam = take(state, parents), torch.arange(beams, device=root.device)
                itself = bias_of(beam[:, None] == beam).expand(root.shape[0], -1, -1)
                earlier = [] if ancestors is None else [take(ancestors, parents)]
                ancestors = torch.cat([*earlier, itself], dim=2)
            rotary = self.rotary((past.root_position + (depth - 1)).expand_as(tokens))
            x, embedded = state.flatten(0, 1), self.embed(tokens, embed)
            for index, layer in enumerate(self.layers):
                residual, u = self.enter(index, x, embedded)
                parts = [Attended(past.keys_values[index], seen)]
                if ancestors is not None:
                    drafted[index].append(layer.keys_values(u, rotary))
                    parts.append(Attended(torch.cat(drafted[index], dim=2), ancestors))
                x = layer.finish(residual, layer.attend(layer.queries(u, rotary), parts))
            normed = self.norm(x)
            state = (normed if self.config.norm_output else x).view(state.shape)
            logits = self.logits(normed, past.head).view(*tokens.shape, noise.shape[2])
            return best_tokens(logits + noise[:, depth : depth + 1], self.vocabulary, beams)

        return pooled_search(expand, root, beams, noise.shape[1])
