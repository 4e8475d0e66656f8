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
    DraftHead,
    DraftHeadConfig,
    DraftHeadLayer,
    attend_to_parts,
)
from redraft.models.drafters.graph_drafter import Observed, Past
from redraft.models.drafters.growing_draft import DraftCache, LiveNodes, Prediction, grow_draft
from redraft.plugins.ops.attention import cached_attention, store_nodes


@dataclass(frozen=True)
class Eagle3Config(DraftHeadConfig, kind="eagle3"):
    norm_before_residual: bool = False  # the first layer's residual is the normed state
    norm_before_fc: bool = False  # the taps are normed together, once they are side by side
    fc_norm: bool = False  # each tap is normed on its own
    norm_output: bool = False  # the next depth's state is taken after the final norm

    @property
    def reads_next_token(self) -> bool:
        return True

    def build(self) -> "Eagle3":
        return Eagle3(self)


class Eagle3(DraftHead):
    config: Eagle3Config

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__(config)
        self.config = config
        width = config.hidden_size
        self.tap_norms = nn.ModuleList(
            config.norm.build(config.tap_size) if config.fc_norm else nn.Identity()
            for _ in config.taps
        )
        taps_width = len(config.taps) * config.tap_size
        self.input_norm = config.norm.build(taps_width) if config.norm_before_fc else nn.Identity()
        self.hidden_norm = config.norm.build(width)
        # The first layer's attention reads the token's embedding and the state, side by side.
        self.layers: Sequence[DraftHeadLayer] = nn.ModuleList(  # type: ignore[assignment]
            DraftHeadLayer(spec, width, attention_width=2 * width if index == 0 else width)
            for index, spec in enumerate(config.layers)
        )

    def state_of(self, taps: Sequence[Tensor]) -> Tensor:
        """Join the model's taps, each [rows, tap size], into one state, [rows, H]."""
        normed = [norm(tap) for norm, tap in zip(self.tap_norms, taps, strict=True)]
        return self.fc(self.input_norm(torch.cat(normed, dim=1)))

    def enter(self, index: int, x: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residual of layer `index` for the input x, and the input to its attention."""
        layer = self.layers[index]
        if index > 0:
            return x, layer.norm(x)
        normed = self.hidden_norm(x)
        residual = normed if self.config.norm_before_residual else x
        return residual, torch.cat([layer.norm(embedded), normed], dim=1)

    def observe(self, observed: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Join each node's taps into a state, and run the layers far enough to fill the caches."""
        context = observed.context
        assert context is not None and observed.next_tokens is not None
        rotary = self.rotary(observed.nodes.positions[:, None])  # as T requests of one token
        state = self.state_of(observed.taps)
        embedded = self.embed(observed.next_tokens, observed.embed)
        x = state
        updated_caches = []
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            residual, normed = self.enter(index, x, embedded)
            keys_values = layer.keys_values(normed, rotary).squeeze(2)
            if index == len(caches) - 1:  # nothing reads the last layer's output until a row drafts
                cache = store_nodes(keys_values, cache, context)
            else:
                queries = layer.queries(normed, rotary).squeeze(2)
                attended, cache = cached_attention(queries, keys_values, cache, context)
                x = layer.finish(residual, attended[:, :, None])
            updated_caches.append(cache)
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
        assert past is not None

        def predict(nodes: LiveNodes, cache: DraftCache) -> Prediction:
            x = self._run_layers(nodes, self.embed(nodes.tokens, embed), cache)
            normed = self.norm(x)
            states = normed if self.config.norm_output else x
            return Prediction(states, self.logits(normed, past.lm_head))

        return grow_draft(predict, state, root, self.vocabulary, noise, beams, past)

    def _run_layers(self, nodes: LiveNodes, embedded: Tensor, cache: DraftCache) -> Tensor:
        """The last layer's output for the live nodes, [R * T, H]."""
        rotary = self.rotary(nodes.positions)
        x = nodes.states
        for index, layer in enumerate(self.layers):
            residual, normed = self.enter(index, x, embedded)
            if not nodes.are_roots:
                cache.add(index, layer.keys_values(normed, rotary))
            attended = attend_to_parts(layer.queries(normed, rotary), cache.parts(index))
            x = layer.finish(residual, attended)
        return x
