"""The MLPs. Each returns what it adds to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from redraft.models.layers import JoinedLinear
from redraft.models.norms import NO_NORM
from redraft.models.spec import ModuleSpec, per_rank
from redraft.plugins.ops.collectives import AllReduce

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class GatedMLPSpec(ModuleSpec, kind="gated_mlp"):
    norm: ModuleSpec
    size: int
    bias: bool = False
    activation: str = "silu"
    output_norm: ModuleSpec = NO_NORM

    def build(self, width: int) -> nn.Module:
        return GatedMLP(self, width)

    def split(self, ranks: int) -> ModuleSpec:
        return replace(self, size=per_rank(self.size, ranks, "MLP units"))


class GatedMLP(nn.Module):
    def __init__(self, spec: GatedMLPSpec, width: int) -> None:
        super().__init__()
        self.size = spec.size
        self.activation = spec.activation
        self.norm = spec.norm.build(width)
        self.gate_up = JoinedLinear(width, [spec.size, spec.size], spec.bias)
        self.down = nn.Linear(spec.size, width, spec.bias)
        self.all_reduce = AllReduce()
        self.output_norm = spec.output_norm.build(width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).split([self.size, self.size], dim=-1)
        activated = ACTIVATIONS[self.activation](gate) * up
        return self.output_norm(self.all_reduce(self.down(activated)))


@dataclass(frozen=True)
class PlainMLPSpec(ModuleSpec, kind="plain_mlp"):
    norm: ModuleSpec
    size: int
    bias: bool
    activation: str

    def build(self, width: int) -> nn.Module:
        return PlainMLP(self, width)

    def split(self, ranks: int) -> ModuleSpec:
        return replace(self, size=per_rank(self.size, ranks, "MLP units"))


class PlainMLP(nn.Module):
    def __init__(self, spec: PlainMLPSpec, width: int) -> None:
        super().__init__()
        self.activation = spec.activation
        self.norm = spec.norm.build(width)
        self.up = nn.Linear(width, spec.size, spec.bias)
        self.down = nn.Linear(spec.size, width, spec.bias)
        self.all_reduce = AllReduce()

    def forward(self, x: Tensor) -> Tensor:
        activated = ACTIVATIONS[self.activation](self.up(self.norm(x)))
        return self.all_reduce(self.down(activated))
