"""What a drafter proposes: paths from the root, which the step merges into a tree."""

from typing import NamedTuple

from torch import Tensor

NO_TOKEN = -1


class Candidates(NamedTuple):
    """C paths from the root, the first being the root alone. Each prefix of one is one too."""

    paths: Tensor  # [B, C, D+1], padded with NO_TOKEN
    scores: Tensor  # [B, C], log-probabilities; -inf or NaN marks a path to leave out
