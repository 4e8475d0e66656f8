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
    exit_dim: int  # the width of the residual blocks
    blocks: int
    rnn: bool  # or else the state is the sum of the path's embeddings
    draft_vocab_size: int  # U, the tokens that it can guess

    def build(self) -> "ReDrafter":
        return ReDrafter(self)


class ReDrafter(GraphDrafter):
    config: ReDrafterConfig

    def __init__(self, config: ReDrafterConfig) -> None:
        super().__init__()
        self.config = config
        size = config.hidden_size
        exit_dim = config.exit_dim
        if config.rnn:
            self.rnn_u = nn.Linear(size, size)
            self.rnn_w = nn.Linear(size, size, bias=False)
        self.input_proj = nn.Identity() if exit_dim == 2 * size else nn.Linear(2 * size, exit_dim)
        self.blocks = nn.ModuleList(nn.Linear(exit_dim, exit_dim) for _ in range(config.blocks))
        self.head = nn.Linear(exit_dim, config.draft_vocab_size, bias=False)
        self.register_buffer("vocabulary", torch.arange(config.draft_vocab_size))

    def forward(self, hidden: Tensor, state: Tensor, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """Draft one depth. From three tensors [rows, H], return the next state and the logits.

        `hidden` is the model's state at the root, and `embedded` is each path's last token.
        """
        if self.config.rnn:
            state = F.silu(self.rnn_w(embedded) + self.rnn_u(state))
        else:
            state = state + embedded
        x = self.input_proj(torch.cat([hidden, state], dim=-1))
        for block in self.blocks:
            x = x + F.silu(block(x))
        return state, self.head(x)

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

        def advance(beam_state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            beam_hidden = hidden.expand_as(beam_state)
            embedded = embed(tokens)
            next_state, logits = self(
                beam_hidden.flatten(0, 1), beam_state.flatten(0, 1), embedded.flatten(0, 1)
            )
            return next_state.view(beam_state.shape), logits.view(*tokens.shape, logits.shape[1])

        first_state = torch.zeros_like(hidden)
        return beam_search(advance, first_state, root, self.vocabulary, noise, beams)
