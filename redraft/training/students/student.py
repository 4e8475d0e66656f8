"""What training asks of a drafter of any kind, and the parts that the kinds share."""

from pathlib import Path

import torch
from torch import Tensor, nn

from redraft.checkpoints.drafters.provenance import Provenance
from redraft.models.drafters.graph_drafter import GraphDrafter
from redraft.training.shards import Shard


class Student(nn.Module):
    """A drafter in the form in which it learns fastest."""

    learning_rate: float
    depth: int  # how many tokens ahead it is trained

    def loss(self, data: Shard, starts: Tensor) -> Tensor:
        """Of drafting from the positions `starts`, which come in a random order."""
        raise NotImplementedError

    def graduate(self) -> GraphDrafter:
        """The same function as the engine's drafter, on the CPU."""
        raise NotImplementedError

    def save(self, folder: Path, provenance: Provenance) -> None:
        raise NotImplementedError


def commonest(token_counts: Tensor, size: int) -> Tensor:
    """A draft vocabulary, in order of id."""
    # Ties go to the lower id, which in most vocabularies is the commoner token.
    return token_counts.argsort(descending=True, stable=True)[:size].sort().values


class Whitening(nn.Module):
    """Decorrelates vectors like `sample`. Hidden states have a few huge directions."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, sample: Tensor, *, centre: bool = True) -> None:
        """Without `centre` it is linear, so it folds into a layer that has no bias."""
        super().__init__()
        mean = sample.mean(0)
        variances, axes = torch.linalg.eigh(spread := sample.T.cov(correction=0))
        floor = 0.1 * variances.mean() + 1e-12
        if not centre:
            variances, axes = torch.linalg.eigh(spread + mean.outer(mean))
            # In a tap the huge directions swamp the mean, which would leave the rest too small.
            floor = torch.maximum(variances.median(), 0.1 * floor)
        self.register_buffer("mean", mean * centre)
        self.register_buffer("matrix", axes * (variances.clamp(min=0) + floor).rsqrt() @ axes.T)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.matrix

    def fold_into(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Change a layer that takes whitened vectors into one that takes the raw ones."""
        weight.copy_(weight @ self.matrix.T)
        if bias is not None:
            bias.sub_(weight @ self.mean)
