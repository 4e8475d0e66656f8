"""What a layer's nodes attend to, as attention and its kernels take it."""

from typing import NamedTuple

from torch import Tensor


class AttentionContext(NamedTuple):
    """There are B requests with N nodes each, and the mask covers their first S positions."""

    # [B], the number of cached tokens. The nodes' positions follow them.
    lengths: Tensor
    # Booleans [B, 1, N, S] that say what each node sees, or floats [B, heads, N, S] that are added
    # to the scores.
    mask: Tensor
    # [B, S], the cache slot of each position, if the cache is paged.
    slots: Tensor | None = None
    # The size of a sliding window. The mask already has it; this lets a kernel skip older tokens.
    window: int | None = None
