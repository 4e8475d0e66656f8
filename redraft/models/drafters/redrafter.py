"""The ReDrafter: a small recurrent network that guesses tokens from the model's hidden state."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.drafters.beam_search import beam_search
from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.graph_drafter import GraphDrafter, GraphDrafterConfig, Past


@dataclass(frozen=True)
class ReDrafterConfig(GraphDrafterConfig, kind="redrafter"):
    vocab_size: int
    hidden_size: int
    exit_dim: int
    blocks: int
    rnn: bool
    draft_vocab_size: int  # U, the tokens that it can guess

    def build(self) -> "ReDrafter":
        return ReDrafter(self)


class ReDrafter(GraphDrafter):
    config: ReDrafterConfig

    def __init__(self, config: ReDrafterConfig) -> None:
        super().__init__()
        self.config = config
        size, exit_dim = config.hidden_size, config.exit_dim
        if config.rnn:
            self.rnn_u = nn.Linear(size, size)
            self.rnn_w = nn.Linear(size, size, bias=False)
        self.input_proj = nn.Identity() if exit_dim == 2 * size else nn.Linear(2 * size, exit_dim)
        self.blocks = nn.ModuleList(nn.Linear(exit_dim, exit_dim) for _ in range(config.blocks))
        self.head = nn.Linear(exit_dim, config.draft_vocab_size, bias=False)
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))

    def forward(self, hidden: Tensor, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """One depth, over rows [rows, H]: the next state, and logits [rows, U]."""
        if self.config.rnn:
            state = F.silu(self.rnn_w(embedded) + self.rnn_u(state))
        else:
            state = state + embedded
        z = self.input_proj(torch.cat([hidden, state], dim=-1))
        for block in self.blocks:
            z = z + F.silu(block(z))
        return state, self.head(z)

    def propose(
        self,
        state: Tensor,  # [R, 1, H], the model's hidden state whose logits chose the root
        root: Tensor,  # [R]
        embed: Callable[[Tensor], Tensor],
        noise: Tensor,  # [R, D, U]
        beams: int,
        past: Past | None = None,
    ) -> Candidates:
        hidden = state

        def advance(state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            rows = (part.flatten(0, 1) for part in (hidden.expand_as(state), state, embed(tokens)))
            new_state, logits = self(*rows)
            return new_state.view(state.shape), logits.view(*tokens.shape, logits.shape[1])

        return beam_search(advance, torch.zeros_like(hidden), root, self.vocabulary, noise, beams)
