"""Rotary position embedding: one ONNX op when exported, and maths that torch.compile can fuse."""

import torch
from torch import Tensor

from redraft.plugins import exporting


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the first 2R values of each head of x [T, heads, head size].

    `cos` and `sin` are [T, R]. Value i is paired with value R + i.
    """
    # ONNX's op wants a batch of sequences, so each token is a sequence of its own.
    x = x[:, :, None]
    cos = cos[:, None]
    sin = sin[:, None]
    if exporting():
        x = torch.onnx.ops.rotary_embedding(x, cos, sin, rotary_embedding_dim=2 * cos.shape[2])
    else:
        x = rotate_plainly(x, cos, sin)
    return x.squeeze(2)


def rotate_plainly(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The same for x [B, heads, N, head size] and tables [B, N, R], in elementary ops, which every
    back end can also run when B is 0."""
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
