"""A ReDrafter in training: its inputs are whitened, and its head is the model's, frozen."""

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
from redraft.plugins.attention import soft_capped
from redraft.training.corpus import following
from redraft.training.shards import Shard
from redraft.training.students.student import Student, Whitening, commonest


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
        head: Tensor,
        token_counts: Tensor,
        sample: Shard,
        *,
        compact: bool = True,  # or else it is saved in Apple's format
        soft_cap: float | None = None,  # of the model's logits
    ) -> None:
        super().__init__()
        self._soft_cap = soft_cap
        self.design, self.depth = design, design.depth
        self._embedding, self._compact = embedding, compact
        vocab_size, size = embedding.shape
        vocabulary = commonest(token_counts, design.draft_vocab_size)
        shape = ReDrafterConfig(vocab_size, size, size, design.blocks, True, len(vocabulary))
        self.drafter = ReDrafter(shape)
        self.drafter.vocabulary = vocabulary
        self.drafter.head.weight = nn.Parameter(head[self.drafter.vocabulary].float(), False)
        self.whiten_hidden = Whitening(sample.hidden.float())
        self.whiten_token = Whitening(embedding[sample.tokens].float())
        with torch.no_grad():
            self.drafter.input_proj.get_parameter("bias").copy_(self.whiten_hidden.mean)

    def forward(self, data: Shard, starts: Tensor, share: float = 1.0) -> Iterator[Tensor]:
        """The logits at each depth, fed with the true tokens, for a `share` of the last's rows."""
        device = self.drafter.vocabulary.device
        positions, _ = following(data, starts - 1, self.depth)
        hidden = self.whiten_hidden(data.hidden[starts].to(device).float())
        state = torch.zeros_like(hidden)
        for depth in range(self.depth):
            rows = max(1, round(len(starts) * share**depth))
            embedded = self._embedding[data.tokens[positions[:rows, depth]]].to(device).float()
            state, logits = self.drafter(hidden[:rows], state[:rows], self.whiten_token(embedded))
            yield logits

    def labels(self, data: Shard, at: Tensor) -> Tensor:
        """The model's own distribution over the draft vocabulary, which its hidden states give."""
        hidden = data.hidden[at].to(self.drafter.vocabulary.device)
        return soft_capped(self.drafter.head(hidden.float()), self._soft_cap).softmax(-1)

    def loss(self, data: Shard, starts: Tensor) -> Tensor:
        positions, inside = following(data, starts, self.depth)
        vocabulary = self.drafter.vocabulary
        total = self.whiten_hidden.mean.new_zeros(())
        for depth, logits in enumerate(self(data, starts, self.design.depth_share)):
            at = positions[: len(logits), depth]
            labels = self.labels(data, at)
            known = torch.isin(data.tokens[at].to(logits.device), vocabulary)
            counted = known & inside[: len(logits), depth].to(logits.device)
            total = total + (F.cross_entropy(logits, labels, reduction="none") * counted).sum()
        return total / len(starts)

    @torch.no_grad()
    def graduate(self) -> ReDrafter:
        drafter, size = copy.deepcopy(self.drafter), self.drafter.config.hidden_size
        weight, bias = (drafter.input_proj.get_parameter(name) for name in ("weight", "bias"))
        self.whiten_hidden.fold_into(weight[:, :size], bias)
        self.whiten_token.fold_into(drafter.rnn_w.weight, drafter.rnn_u.bias)
        return drafter.requires_grad_(False).cpu()

    def save(self, folder: Path, provenance: Provenance) -> None:
        save_drafter(self.graduate(), folder, provenance, compact=self._compact)
