"""The attention of an EAGLE-3 head in training, over pieces of text that are laid end to end.

It is written out, since on a CPU the fused kernel's backward pass takes several times as long.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.drafters.draft_head import bias_of


class PiecewiseAttention:
    """A query sees its own piece up to its start, and its own drafts. The P pieces are padded
    to the longest, so the cost grows only in step with their number."""

    def __init__(
        self,
        known: Tensor,  # [1, 2 * key-value heads, T, head size]
        piece: Tensor,  # [T], the number of each row's piece
        starts: Tensor,  # [R], the rows that draft
    ) -> None:
        lengths = piece.bincount()
        first_rows, self._piece = lengths.cumsum(0) - lengths, piece[starts].long()
        self._last_seen = starts - first_rows[self._piece]
        self._slots = torch.arange(int(self._last_seen.max()) + 1, device=piece.device)
        rows = (first_rows[:, None] + self._slots).clamp(max=len(piece) - 1)
        padded = known[0].index_select(1, rows.flatten()).unflatten(1, rows.shape)
        self._keys, self._values = padded.chunk(2)  # [key-value heads, P, S, head size]
        counts = F.one_hot(self._piece, len(lengths)).cumsum(0)
        self._rank = counts.gather(1, self._piece[:, None])[:, 0] - 1  # among its piece's starts

    def __call__(self, queries: Tensor, drafted: Sequence[Tensor]) -> Tensor:
        """For the first starts, [1, heads, their count, head size]. `drafted` has the keys and
        values of each earlier depth, for at least as many."""
        (_, _, count, size), (groups, pieces) = queries.shape, self._keys.shape[:2]
        grouped = (queries[0] * size**-0.5).unflatten(0, (groups, -1)).transpose(1, 2)
        width = int(self._rank[:count].max()) + 1
        places = self._piece[:count] * width + self._rank[:count]

        def times(rows: Tensor, matrices: Tensor) -> Tensor:
            """[groups, count, heads of a group, width], each row by its own piece's matrix."""
            padded = rows.new_zeros(groups, pieces * width, *rows.shape[2:])
            padded = padded.index_copy_(1, places, rows).view(groups, pieces, -1, rows.shape[3])
            products = (padded @ matrices).view(groups, pieces * width, rows.shape[2], -1)
            return products.index_select(1, places)

        scores = times(grouped, self._keys.mT)
        scores = scores + bias_of(self._slots <= self._last_seen[:count, None, None]).to(scores)
        own = [depth[0, :, :count, None].chunk(2) for depth in drafted]
        own_scores = [(grouped * key).sum(-1, keepdim=True).to(scores) for key, _ in own]
        weights = torch.cat([scores, *own_scores], dim=-1).softmax(-1)
        cached, *shares = weights.split([len(self._slots), *[1] * len(own)], dim=-1)
        attended = times(cached, self._values)
        for share, (_, value) in zip(shares, own, strict=True):
            attended = attended + share * value
        return attended.transpose(1, 2).flatten(0, 1)[None]
