"""A ReDrafter in training. Its inputs are whitened, and it has the model's LM head, frozen."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import save_drafter
from redraft.models.drafters.redrafter import ReDrafter, ReDrafterConfig
from redraft.plugins.ops.attention import soft_capped
from redraft.training.corpus import following
from redraft.training.shards import Shard
from redraft.training.students.student import Student, Whitening, draft_vocabulary


@dataclass(frozen=True)
class ReDrafterDesign:
    blocks: int = 2
    draft_vocab_size: int = 4096
    depth: int = 4
    # Each depth is trained on this share of the rows of the one before, as it is reached less.
    depth_share: float = 0.6


class ReDrafterStudent(Student):
    learning_rate = 2e-3

    def __init__(
        self,
        design: ReDrafterDesign,
        embedding: Tensor,
        lm_head: Tensor,
        token_counts: Tensor,
        sample: Shard,
        *,
        compact: bool = True,
        soft_cap: float | None = None,
    ) -> None:
        """`sample` is some data to fit the whitening to, and `soft_cap` caps the model's logits.

        Without `compact`, the drafter is saved in Apple's format.
        """
        super().__init__()
        self.design = design
        self.depth = design.depth
        self._embedding = embedding
        self._compact = compact
        self._soft_cap = soft_cap

        vocab_size, hidden_size = embedding.shape
        vocabulary = draft_vocabulary(token_counts, design.draft_vocab_size)
        config = ReDrafterConfig(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            exit_dim=hidden_size,
            blocks=design.blocks,
            rnn=True,
            draft_vocab_size=len(vocabulary),
        )
        self.drafter = ReDrafter(config)
        self.drafter.vocabulary = vocabulary
        self.drafter.head.weight = nn.Parameter(lm_head[vocabulary].float(), requires_grad=False)
        self.whiten_hidden = Whitening(sample.hidden.float())
        self.whiten_token = Whitening(embedding[sample.tokens].float())
        with torch.no_grad():
            self.drafter.input_proj.get_parameter("bias").copy_(self.whiten_hidden.mean)

    def forward(self, data: Shard, starts: Tensor, share: float = 1.0) -> Iterator[Tensor]:
        """Yield the logits at each depth of a draft from each start, with teacher forcing.

        Each depth keeps only the first `share` of the rows of the depth before it.
        """
        device = self.drafter.vocabulary.device
        fed_positions = following(data, starts - 1, self.depth).positions  # The start is fed first.
        hidden = self.whiten_hidden(data.hidden[starts].to(device).float())
        state = torch.zeros_like(hidden)
        for depth in range(self.depth):
            rows = max(1, round(len(starts) * share**depth))
            tokens = data.tokens[fed_positions[:rows, depth]]
            embedded = self.whiten_token(self._embedding[tokens].to(device).float())
            state, logits = self.drafter(hidden[:rows], state[:rows], embedded)
            yield logits

    def labels(self, data: Shard, positions: Tensor) -> Tensor:
        """The model's own distribution over the draft vocabulary, from its hidden states."""
        hidden = data.hidden[positions].to(self.drafter.vocabulary.device)
        logits = self.drafter.head(hidden.float())
        return soft_capped(logits, self._soft_cap).softmax(-1)

    def loss(self, data: Shard, starts: Tensor) -> Tensor:
        """The cross-entropy with the model's distribution, summed over the depths.

        A token counts only if it is in its start's answer and in the draft vocabulary.
        """
        targets = following(data, starts, self.depth)
        vocabulary = self.drafter.vocabulary
        total = self.whiten_hidden.mean.new_zeros(())
        for depth, logits in enumerate(self(data, starts, self.design.depth_share)):
            rows = len(logits)
            positions = targets.positions[:rows, depth]
            in_answer = targets.in_answer[:rows, depth].to(logits.device)
            in_vocabulary = torch.isin(data.tokens[positions].to(logits.device), vocabulary)
            losses = F.cross_entropy(logits, self.labels(data, positions), reduction="none")
            loss_mask = in_vocabulary & in_answer
            total = total + (losses * loss_mask).sum()
        return total / len(starts)

    @torch.no_grad()
    def to_drafter(self) -> ReDrafter:
        """Copy the drafter, and fold each whitening into the layer that reads its output."""
        drafter = copy.deepcopy(self.drafter)
        hidden_columns = drafter.input_proj.get_parameter("weight")[:, : drafter.config.hidden_size]
        self.whiten_hidden.fold_into(hidden_columns, drafter.input_proj.get_parameter("bias"))
        self.whiten_token.fold_into(drafter.rnn_w.weight, drafter.rnn_u.bias)
        return drafter.requires_grad_(False).cpu()

    def save(self, folder: Path, provenance: Provenance) -> None:
        save_drafter(self.to_drafter(), folder, provenance, compact=self._compact)
