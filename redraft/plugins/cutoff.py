"""Where top-k and top-p cut a distribution, found without a sort when exported.

A token's level is its distance below the likeliest, in nats. Each cutoff is the highest level that
is kept, so tokens that tie are kept or dropped together.
"""

import torch
from torch import Tensor

from redraft.plugins import exporting

# No token this far down can win a draw, since the noise spans less.
DEEPEST_LEVEL = 63.0


def levels_of(distance: Tensor) -> Tensor:
    # Not a clamp, which would let a NaN through to become an index.
    return torch.where(distance < DEEPEST_LEVEL, distance, DEEPEST_LEVEL)


def top_k_cutoff(levels: Tensor, top_k: Tensor, temperature: Tensor) -> Tensor:
    """[R, K, V] -> [R, K, 1]: the least level that keeps `top_k` tokens. Settings are [R, 1, 1]."""
    if exporting():
        return _exported("TopKCutoff", levels, top_k, temperature)
    return _by_sorting(levels, torch.ones_like(levels), top_k)


def top_p_cutoff(levels: Tensor, top_p: Tensor, temperature: Tensor, limit: Tensor) -> Tensor:
    """The least level that keeps the share `top_p` of the probability up to `limit` [R, K, 1].

    If `top_p` is above 1, a level that keeps every token.
    """
    if exporting():
        return _exported("TopPCutoff", levels, top_p, temperature, limit)
    mass = (-levels).exp() * (levels <= limit)
    return _by_sorting(levels, mass, top_p * mass.sum(-1, keepdim=True))


def best_draw(scores: Tensor) -> Tensor:
    """The argmax of [R, K, V], for scores that are a token's noise less its level, or -inf."""
    if exporting():
        return torch.onnx.ops.symbolic(
            "redraft::BestDraw",
            (scores,),
            {"vocab_size": scores.shape[2]},
            dtype=torch.int64,
            shape=scores.shape[:2],
            version=1,
        )
    return scores.argmax(-1)


def _by_sorting(levels: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    ordered, order = levels.sort(dim=-1)
    short = (weights.gather(2, order).cumsum(-1) < target).sum(-1, keepdim=True)
    return ordered.gather(2, short.clamp(max=levels.shape[2] - 1))


def _exported(op: str, levels: Tensor, *settings: Tensor) -> Tensor:
    shape = (*levels.shape[:2], 1)
    return torch.onnx.ops.symbolic(
        f"redraft::{op}",
        (levels, *settings),
        {"vocab_size": levels.shape[2]},
        dtype=levels.dtype,
        shape=shape,
        version=1,
    )
