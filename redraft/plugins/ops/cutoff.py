"""Where top-k and top-p cut a distribution. Torch sorts the tokens, and the lowerings do not.

A token's level is its distance below the likeliest, in nats. Each cutoff is the highest level that
is kept, so tokens that tie are kept or dropped together.

Levels are [R, K, V], for R requests, K nodes and V tokens. Sampling settings are [R, 1, 1]. The
levels are already divided by the temperature, which only tells a lowering how far to search.
"""

import torch
from torch import Tensor

from redraft.plugins import exporting

# No token this far down can win a draw, since the noise spans less.
DEEPEST_LEVEL = 63.0


def levels_of(distance: Tensor) -> Tensor:
    """Cap distances at DEEPEST_LEVEL, which also takes the place of any NaN."""
    # A clamp would let a NaN through to become an index.
    return torch.where(distance < DEEPEST_LEVEL, distance, DEEPEST_LEVEL)


def top_k_cutoff(levels: Tensor, top_k: Tensor, temperature: Tensor) -> Tensor:
    """The least level that keeps `top_k` tokens, [R, K, 1]."""
    if exporting():
        return _export_cutoff("TopKCutoff", levels, top_k, temperature)
    return _cutoff_by_sorting(levels, weights=torch.ones_like(levels), target=top_k)


def top_p_cutoff(levels: Tensor, top_p: Tensor, temperature: Tensor, limit: Tensor) -> Tensor:
    """The least level that keeps the share `top_p` of the probability up to `limit` [R, K, 1].

    If `top_p` is above 1, it returns a level that keeps every token.
    """
    if exporting():
        return _export_cutoff("TopPCutoff", levels, top_p, temperature, limit)
    mass = (-levels).exp() * (levels <= limit)
    return _cutoff_by_sorting(levels, weights=mass, target=top_p * mass.sum(-1, keepdim=True))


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


def _cutoff_by_sorting(levels: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """The least level at which the tokens' weights add up to `target`, or else the highest."""
    sorted_levels, order = levels.sort(dim=-1)
    running_total = weights.gather(2, order).cumsum(-1)
    tokens_before_target = (running_total < target).sum(-1, keepdim=True)
    return sorted_levels.gather(2, tokens_before_target.clamp(max=levels.shape[2] - 1))


def _export_cutoff(op_type: str, levels: Tensor, *settings: Tensor) -> Tensor:
    requests, nodes, vocab_size = levels.shape
    return torch.onnx.ops.symbolic(
        f"redraft::{op_type}",
        (levels, *settings),
        {"vocab_size": vocab_size},
        dtype=levels.dtype,
        shape=(requests, nodes, 1),
        version=1,
    )
