"""What training asks of a drafter of any kind, and the parts that the kinds share."""

from pathlib import Path

import torch
from torch import Tensor, nn

from redraft.checkpoints.drafters.provenance import Provenance
from redraft.models.drafters.graph_drafter import GraphDrafter
from redraft.training.shards import Shard


class Student(nn.Module):
    """A drafter, reparametrised so that it learns faster."""

    learning_rate: float
    depth: int  # how many tokens ahead it is trained

    def loss(self, data: Shard, starts: Tensor) -> Tensor:
        """The loss of drafting from the positions `starts`, which come in a random order."""
        raise NotImplementedError

    def to_drafter(self) -> GraphDrafter:
        """A copy on the CPU that computes the same function, in the form that an engine runs."""
        raise NotImplementedError

    def save(self, folder: Path, provenance: Provenance) -> None:
        raise NotImplementedError


def draft_vocabulary(token_counts: Tensor, size: int) -> Tensor:
    """The `size` commonest tokens, in order of id."""
    # Ties go to the lower id, which in most vocabularies is the commoner token.
    return token_counts.argsort(descending=True, stable=True)[:size].sort().values


class Whitening(nn.Module):
    """A fixed map that decorrelates vectors like those of `sample`, and evens out their scale.

    Hidden states have a few huge directions, which would otherwise slow the training down.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, sample: Tensor, *, centre: bool = True) -> None:
        """Without `centre` the map is linear, so it can fold into a layer that has no bias."""
        super().__init__()
        mean = sample.mean(0)
        covariance = sample.T.cov(correction=0)
        variances, axes = torch.linalg.eigh(covariance)
        # This is added to each variance, so that the weakest directions are not blown up.
        damping = 0.1 * variances.mean() + 1e-12
        if not centre:
            variances, axes = torch.linalg.eigh(covariance + mean.outer(mean))
            # A tap's huge directions swamp the mean variance, so that would damp the rest too much.
            damping = torch.maximum(variances.median(), 0.1 * damping)
        scales = (variances.clamp(min=0) + damping).rsqrt()
        self.register_buffer("mean", mean if centre else torch.zeros_like(mean))
        self.register_buffer("matrix", (axes * scales) @ axes.T)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.matrix

    def fold_into(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """Change a layer that takes whitened vectors into one that takes the raw ones."""
        weight.copy_(weight @ self.matrix.T)
        if bias is not None:
            bias.sub_(weight @ self.mean)
