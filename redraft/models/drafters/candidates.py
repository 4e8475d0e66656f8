"""What a drafter proposes: paths from the root, which the step merges into a tree."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TOKEN = -1


class Candidates(NamedTuple):
    """C paths from the root. The first is the root alone, and a path's prefixes are paths too."""

    paths: Tensor  # [B, C, D+1], padded with NO_TOKEN
    scores: Tensor  # [B, C], log-probabilities; -inf or NaN marks a path to leave out


def pad_paths(paths: Tensor, draft_len: int) -> Tensor:
    """Pad paths [B, C, any length] to [B, C, D+1]."""
    return F.pad(paths, (0, draft_len + 1 - paths.shape[2]), value=NO_TOKEN)


def concatenate(parts: Sequence[Candidates], dim: int) -> Candidates:
    """Join candidates: those of different rows along `dim` 0, or more for each row along 1."""
    paths = torch.cat([part.paths for part in parts], dim=dim)
    scores = torch.cat([part.scores for part in parts], dim=dim)
    return Candidates(paths, scores)
