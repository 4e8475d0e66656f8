"""An MLP that is a mixture of experts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from redraft.models.layers import GateLinear, JoinedLinear
from redraft.models.mlps import GatedMLPSpec
from redraft.models.norms import NO_NORM
from redraft.models.spec import ModuleSpec, per_rank
from redraft.plugins.ops.collectives import AllReduce
from redraft.plugins.ops.experts import ExpertMatrices, GatedActivation, mix_experts

MATRICES = ("mlp.experts_in", "mlp.experts_out")  # the stacked experts' names in a layer


@dataclass(frozen=True)
class ExpertsSpec(ModuleSpec, kind="experts"):
    norm: ModuleSpec
    count: int
    active: int  # the experts that each token is routed to
    size: int  # one expert's intermediate size
    normalised: bool = True  # the router's softmax is over the active experts, and not over all
    bias: bool = False
    gate: tuple[float, ...] = ()  # the fields of a GatedActivation, if it is not SiLU's
    shared_size: int = 0  # of one more expert, which every token passes through
    # For ExpertsBesideMLP: that MLP, and the norm of the router's input.
    dense: ModuleSpec | None = None
    router_norm: ModuleSpec = NO_NORM

    def build(self, width: int) -> nn.Module:
        return Experts(self, width) if self.dense is None else ExpertsBesideMLP(self, width)

    def split(self, ranks: int) -> ModuleSpec:
        """Each rank has a slice of every expert, so all do equal work whichever are active."""
        return replace(
            self,
            size=per_rank(self.size, ranks, "expert units"),
            shared_size=per_rank(self.shared_size, ranks, "expert units"),
            dense=None if self.dense is None else self.dense.split(ranks),
        )


class Experts(nn.Module):
    def __init__(self, spec: ExpertsSpec, width: int) -> None:
        super().__init__()
        self.spec = spec
        self.norm = spec.norm.build(width)
        self.all_reduce = AllReduce()
        self.router = GateLinear(width, [spec.count], spec.bias)
        # Each expert's gate and up matrices in turn, and then each one's down matrix.
        self.experts_in = JoinedLinear(width, [spec.size] * 2 * spec.count, spec.bias)
        self.experts_out = JoinedLinear(spec.size, [width] * spec.count, spec.bias)
        if spec.shared_size:
            self.shared = GatedMLPSpec(NO_NORM, spec.shared_size).build(width)
            self.shared_gate = GateLinear(width, [1], bias=False)

    def forward(self, x: Tensor) -> Tensor:
        spec = self.spec
        x = self.norm(x)
        logits = self.router(x)
        gate_up = _matrices(self.experts_in)
        down = _matrices(self.experts_out)
        mixed = mix_experts(x, logits, gate_up, down, spec.active, GatedActivation(*spec.gate))
        if not spec.normalised:  # mix_experts made the active experts' shares add up to 1
            share = logits.float().softmax(-1).topk(spec.active).values.sum(-1, keepdim=True)
            mixed = mixed * share.to(x.dtype)
        if spec.shared_size:
            mixed = mixed + self.shared_gate(x).sigmoid() * self.shared(x)
        return self.all_reduce(mixed)


class ExpertsBesideMLP(Experts):
    """Gemma 4's: experts and a dense MLP read the same state, and each has its own norms."""

    def __init__(self, spec: ExpertsSpec, width: int) -> None:
        super().__init__(replace(spec, norm=NO_NORM), width)
        assert spec.dense is not None and spec.normalised and not spec.shared_size
        self.experts_norm = spec.norm.build(width)
        self.router_norm = spec.router_norm.build(width)
        self.expert_scales = nn.Parameter(torch.empty(spec.count))
        self.dense = spec.dense.build(width)
        self.experts_output_norm = spec.norm.build(width)
        self.dense_output_norm = spec.norm.build(width)
        self.output_norm = spec.norm.build(width)

    def forward(self, x: Tensor) -> Tensor:
        mixed = mix_experts(
            self.experts_norm(x),
            logits=self.router(self.router_norm(x)),
            first=_matrices(self.experts_in),
            second=_matrices(self.experts_out),
            active=self.spec.active,
            gate=GatedActivation(*self.spec.gate),
            expert_scales=self.expert_scales,
        )
        # A norm needs the sum over the ranks, so each branch is summed apart.
        mixed = self.experts_output_norm(self.all_reduce(mixed))
        dense = self.dense_output_norm(self.all_reduce(self.dense(x)))
        return self.output_norm(mixed + dense)


def _matrices(linear: Any) -> ExpertMatrices:
    """The tensors of an nn.Linear or a QuantizedLinear, as `mix_experts` takes them."""
    if isinstance(linear, nn.Linear):
        return ExpertMatrices(linear.weight, None, linear.bias)
    return ExpertMatrices(linear.codes, linear.scales, linear.bias, linear.scheme.precision)
