"""The norms, and what some families have in a norm's place."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.spec import ModuleSpec


@dataclass(frozen=True)
class RMSNormSpec(ModuleSpec, kind="rms_norm"):
    eps: float
    offset: float = 0.0  # added to the stored weight
    gain: float = 1.0  # multiplies the weight, after the offset

    def build(self, width: int) -> nn.Module:
        return RMSNorm(self, width)


class RMSNorm(nn.Module):
    def __init__(self, spec: RMSNormSpec, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.spec = spec

    def forward(self, x: Tensor) -> Tensor:
        # It runs in fp32: the squares overflow fp16, and an offset would round a small weight away.
        spec = self.spec
        weight = self.weight.float()
        if spec.offset:
            weight = weight + spec.offset
        weight = scaled(weight, spec.gain)
        return F.rms_norm(x.float(), self.weight.shape, weight, spec.eps).to(x.dtype)


@dataclass(frozen=True)
class UnweightedRMSNormSpec(ModuleSpec, kind="unweighted_rms_norm"):
    eps: float

    def build(self, width: int) -> nn.Module:
        return UnweightedRMSNorm(self.eps)


class UnweightedRMSNorm(nn.Module):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        mean_square = (wide * wide).mean(-1, keepdim=True)
        return (wide * (mean_square + self.eps).rsqrt()).to(x.dtype)


@dataclass(frozen=True)
class LayerNormSpec(ModuleSpec, kind="layer_norm"):
    eps: float

    def build(self, width: int) -> nn.Module:
        return LayerNorm(width, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.float()
        bias = self.bias.float()
        return F.layer_norm(x.float(), self.normalized_shape, weight, bias, self.eps).to(x.dtype)


@dataclass(frozen=True)
class ScaleSpec(ModuleSpec, kind="scale"):
    """A constant factor. The default stands where a family has no norm."""

    factor: float = 1.0

    def build(self, width: int) -> nn.Module:
        return Scale(self.factor)


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return scaled(x, self.factor)


NO_NORM = ScaleSpec()


def scaled(x: Tensor, factor: float) -> Tensor:
    """Multiply x by `factor`. A factor of 1 adds no op to the graph."""
    return x if factor == 1 else x * factor
