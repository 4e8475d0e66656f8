"""The attention of an EAGLE-3 draft head in training, over pieces of text laid end to end.

It is written out, since on a CPU the fused kernel's backward pass takes several times as long.

The shapes' letters: T rows of text in P pieces, of which a query sees at most S. R rows start a
draft, and the first Q of those have a query. There are K key-value heads, each for G query heads.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.models.drafters.draft_head import bias_of


class PiecewiseAttention:
    """A query attends to its piece of text up to its start, and to its draft's earlier tokens.

    The pieces are padded to the longest and multiplied as a batch, so the cost is linear in their
    number. One mask over all T rows would make it quadratic.
    """

    def __init__(
        self,
        keys_values: Tensor,  # [1, 2K, T, head size], of the text
        piece: Tensor,  # [T], the number of each row's piece
        starts: Tensor,  # [R], the rows that start a draft
    ) -> None:
        piece_lengths = piece.bincount()
        first_rows = piece_lengths.cumsum(0) - piece_lengths
        self._piece_of_start = piece[starts].long()
        self._offset_of_start = starts - first_rows[self._piece_of_start]  # within its piece
        self._offsets = torch.arange(int(self._offset_of_start.max()) + 1, device=piece.device)

        rows = (first_rows[:, None] + self._offsets).clamp(max=len(piece) - 1)  # [P, S]
        padded = keys_values[0].index_select(1, rows.flatten()).unflatten(1, rows.shape)
        self._keys, self._values = padded.chunk(2)  # each [K, P, S, head size]

        # For each start, count the earlier starts that are in the same piece.
        running_counts = F.one_hot(self._piece_of_start, len(piece_lengths)).cumsum(0)
        self._index_in_piece = running_counts.gather(1, self._piece_of_start[:, None])[:, 0] - 1

    def __call__(self, queries: Tensor, drafted: Sequence[Tensor]) -> Tensor:
        """Attend with `queries`, [1, K * G, Q, head size], and return the same shape.

        `drafted` has the keys and values of each earlier depth, [1, 2K, Q or more, head size].
        """
        _, _, count, head_size = queries.shape
        kv_heads = len(self._keys)
        scaled = queries[0] * head_size**-0.5
        grouped = scaled.unflatten(0, (kv_heads, -1)).transpose(1, 2)  # [K, Q, G, head size]

        text_scores = self._matmul_by_piece(grouped, self._keys.mT)  # [K, Q, G, S]
        is_visible = self._offsets <= self._offset_of_start[:count, None, None]
        text_scores = text_scores + bias_of(is_visible).to(text_scores)

        draft_scores = []
        draft_values = []
        for keys_values in drafted:
            key, value = keys_values[0, :, :count, None].chunk(2)  # each [K, Q, 1, head size]
            draft_scores.append((grouped * key).sum(-1, keepdim=True).to(text_scores))
            draft_values.append(value)

        weights = torch.cat([text_scores, *draft_scores], dim=-1).softmax(-1)
        widths = [len(self._offsets)] + [1] * len(drafted)
        text_weights, *draft_weights = weights.split(widths, dim=-1)
        attended = self._matmul_by_piece(text_weights, self._values)
        for weight, value in zip(draft_weights, draft_values, strict=True):
            attended = attended + weight * value
        return attended.transpose(1, 2).flatten(0, 1)[None]

    def _matmul_by_piece(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each start's rows by its piece's matrix.

        [K, Q, G, X] times [K, P, X, Y] gives [K, Q, G, Y].
        """
        kv_heads, count, group_size, width = rows.shape
        pieces = matrices.shape[1]
        # Sort the starts by piece, and pad each piece to the one that has the most starts.
        most_starts = int(self._index_in_piece[:count].max()) + 1
        places = self._piece_of_start[:count] * most_starts + self._index_in_piece[:count]
        padded = rows.new_zeros(kv_heads, pieces * most_starts, group_size, width)
        padded = padded.index_copy_(1, places, rows).view(kv_heads, pieces, -1, width)

        products = (padded @ matrices).view(kv_heads, pieces * most_starts, group_size, -1)
        return products.index_select(1, places)
