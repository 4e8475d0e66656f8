"""Rotary position embedding: one ONNX op when exported, and maths that torch.compile can fuse."""

import torch
from torch import Tensor

from redraft.plugins import exporting


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first 2R values of each head of x [B, heads, N, head size].

    `cos` and `sin` are [B, N, R]. Value i is paired with value R + i.
    """
    if exporting():
        return torch.onnx.ops.rotary_embedding(x, cos, sin, rotary_embedding_dim=2 * cos.shape[2])
    return rotate_plainly(x, cos, sin)


def rotate_plainly(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The same rotation in elementary ops, which every back end can also run when B is 0."""
    half = cos.shape[2]
    cos = cos[:, None]
    sin = sin[:, None]
    first = x[..., :half]
    second = x[..., half : 2 * half]
    unrotated = x[..., 2 * half :]
    parts = [first * cos - second * sin, first * sin + second * cos]
    if unrotated.shape[-1]:
        parts.append(unrotated)
    return torch.cat(parts, dim=-1)
