"""What a call's tokens attend to, as attention and its kernels take it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """Whose the T tokens of a call are. Those of B requests lie side by side, with no gaps.

    A GPU pads T, and each token that it adds is a copy of the last real one. Where a kernel needs
    rows of equal length, the tokens are laid out on a grid of [B, Q]. With sizes 2, 0 and 3:

        token     0 1 2 3 4 5        grid   0 1 1
        rows      0 0 2 2 2 2               1 1 1
        offsets   0 1 0 1 2 2               2 3 4
    """

    starts: Tensor  # [B], each request's first token
    sizes: Tensor  # [B], how many tokens it has, which may be none
    rows: Tensor  # [T], each token's request
    offsets: Tensor  # [T], its index among that request's tokens
    grid: Tensor  # [B, Q], each request's tokens, and then the last one again

    @classmethod
    def of(cls, starts: Tensor, sizes: Tensor, rows: Tensor, query_range: Tensor) -> "Packing":
        """`query_range` is 0 to Q - 1, where Q is at least the largest size."""
        last_tokens = starts + sizes - 1
        tokens = torch.arange(rows.shape[0], device=rows.device)
        real_tokens = torch.minimum(tokens, last_tokens.index_select(0, rows))
        grid = torch.minimum(starts[:, None] + query_range, last_tokens[:, None]).clamp(min=0)
        return cls(starts, sizes, rows, real_tokens - starts.index_select(0, rows), grid)

    @classmethod
    def even(cls, batch: int, size: int, device: torch.device) -> "Packing":
        """The packing of `batch` requests that have `size` tokens each."""
        requests = torch.arange(batch, device=device)
        sizes = torch.full_like(requests, size)
        rows = requests.repeat_interleave(size)
        return cls.of(requests * size, sizes, rows, torch.arange(size, device=device))

    def to_grid(self, x: Tensor) -> Tensor:
        """[T, heads, C] -> [B, heads, Q, C]."""
        cells = x.index_select(0, self.grid.flatten())
        return cells.view(*self.grid.shape, *x.shape[1:]).transpose(1, 2)

    def from_grid(self, x: Tensor) -> Tensor:
        """[B, heads, Q, C] -> [T, heads, C]."""
        cells = self.rows * self.grid.shape[1] + self.offsets
        return x.transpose(1, 2).flatten(0, 1).index_select(0, cells)


class AttentionContext(NamedTuple):
    """The mask covers each request's first S positions: its cached tokens, and then this call's."""

    packing: Packing
    # [B], the number of cached tokens.
    lengths: Tensor
    # Booleans [T, 1, S] that say what each token sees, or floats [T, heads, S] that are added to
    # the scores.
    mask: Tensor
    # [B, S], the cache slot of each position, if the cache is paged.
    slots: Tensor | None = None
    # The size of a sliding window. The mask already has it; this lets a kernel skip older tokens.
    window: int | None = None
