"""A mixture of experts: each token goes through a few of many gated MLPs, and reads no others."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting, triton
from redraft.plugins.quantized import BITS, dequantize, quantized_matmul

# On other GPUs torch's grouped product reads its sizes back, which a CUDA graph cannot do.
_GROUPED_CAPABILITIES = (9, 10)
_LEAST_TILE = 16  # of a tensor core. Our kernel needs widths that are multiples of it


class Matrices(NamedTuple):
    """One for each expert, with their rows laid end to end."""

    weight: Tensor  # or the codes
    scales: Tensor | None = None
    bias: Tensor | None = None
    precision: str = ""

    def split(self, experts: int) -> "Matrices":
        """With a first axis for the expert."""
        weight, scales, bias = (x if x is None else x.unflatten(0, (experts, -1)) for x in self[:3])
        assert weight is not None
        return Matrices(weight, scales, bias, self.precision)


class Gate(NamedTuple):
    """The activation: gate * sigmoid(alpha * gate) * (up + beta), of values within any limit."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0

    def __call__(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        if self.limit:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * (self.alpha * gate).sigmoid() * (up + self.beta)


def mix_experts(
    x: Tensor,  # [T, H]
    logits: Tensor,  # [T, E], the router's
    first: Matrices,  # for each expert the gate's rows, and then as many more
    second: Matrices,
    active: int,
    gate: Gate,
) -> Tensor:
    """The sum over each token's `active` best experts, weighted by the softmax of their logits."""
    experts = logits.shape[1]
    if exporting():
        columns = (first.weight.shape[1], second.weight.shape[1])
        width, size = (count * 8 // BITS.get(first.precision, 8) for count in columns)
        sizes = {"experts": experts, "active": active, "width": width, "size": size}
        return torch.onnx.ops.symbolic(
            "redraft::Experts",
            (x, logits, *(t for each in (first, second) for t in each[:3] if t is not None)),
            {**sizes, **gate._asdict(), "precision": first.precision or "none"},
            dtype=x.dtype,
            shape=x.shape,
            version=1,
        )
    return _mix(x, logits, *first[:3], *second[:3], first.precision, active, list(gate))


# An op of its own, so that torch.compile leaves the choice of method to each call.
@torch.library.custom_op("redraft::mix_experts", mutates_args=())
def _mix(
    x: Tensor,
    logits: Tensor,
    first: Tensor,
    first_scales: Tensor | None,
    first_bias: Tensor | None,
    second: Tensor,
    second_scales: Tensor | None,
    second_bias: Tensor | None,
    precision: str,
    active: int,
    gate: list[float],
) -> Tensor:
    if not len(x):
        return torch.empty_like(x)
    best, chosen = logits.float().topk(active)
    pair = ((first, first_scales, first_bias), (second, second_scales, second_bias))
    one, two = (Matrices(*parts, precision).split(logits.shape[1]) for parts in pair)
    return _method(x, two)(x, chosen, best.softmax(-1).to(x.dtype), one, two, Gate(*gate))


@_mix.register_fake
def _mixed_shape(x: Tensor, *others: object) -> Tensor:
    return torch.empty_like(x)


def _method(x: Tensor, second: Matrices) -> Callable[..., Tensor]:
    is_native = x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in _GROUPED_CAPABILITIES
    if is_native and x.dtype == torch.bfloat16 and not second.precision:
        return grouped
    if triton.has_kernels(x) and not any(size % _LEAST_TILE for size in second.weight.shape[1:]):
        return fused
    return gathered if x.is_cuda else one_by_one


def one_by_one(
    x: Tensor, chosen: Tensor, weights: Tensor, first: Matrices, second: Matrices, gate: Gate
) -> Tensor:
    """On a CPU, where sizes may depend on data."""

    def apply(own: Matrices, expert: int, x: Tensor) -> Tensor:
        if own.scales is None:
            product = F.linear(x, own.weight[expert])
        else:
            product = quantized_matmul(x, own.weight[expert], own.scales[expert], own.precision)
        return product if own.bias is None else product + own.bias[expert]

    total = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        result = apply(second, expert, gate(apply(first, expert, x[tokens])))
        total.index_add_(0, tokens, result * weights[tokens, ranks, None])
    return total


def grouped(
    x: Tensor, chosen: Tensor, weights: Tensor, first: Matrices, second: Matrices, gate: Gate
) -> Tensor:
    """torch's own product of groups, over the pairs of token and expert in the experts' order."""
    experts, order, ends = _by_expert(chosen, len(first.weight))

    def apply(own: Matrices, x: Tensor) -> Tensor:
        product = F.grouped_mm(x, own.weight.mT, offs=ends)
        return product if own.bias is None else product + own.bias[experts]

    results = apply(second, gate(apply(first, x[order // chosen.shape[1]])))
    by_token = torch.empty_like(results).index_copy_(0, order, results).view(*chosen.shape, -1)
    return (by_token * weights[:, :, None]).sum(1)


def fused(
    x: Tensor, chosen: Tensor, weights: Tensor, first: Matrices, second: Matrices, gate: Gate
) -> Tensor:
    """Our Triton kernel, which dequantizes the woken experts as it reads them."""
    from redraft.plugins.triton.experts import multiply

    _, order, ends = _by_expert(chosen, len(first.weight))
    results = multiply(gate(multiply(x, order, ends, *first)), order, ends, *second)
    return (results.view(*chosen.shape, -1) * weights[:, :, None]).sum(1)


def _by_expert(chosen: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The pairs of token and expert, sorted: their experts, their indices, and each run's end."""
    experts, order = chosen.flatten().sort()
    every = torch.arange(count, device=chosen.device)
    return experts, order, torch.searchsorted(experts, every, right=True, out_int32=True)


def gathered(
    x: Tensor, chosen: Tensor, weights: Tensor, first: Matrices, second: Matrices, gate: Gate
) -> Tensor:
    """Without Triton: copy as many experts as the tokens could wake, and run each on them all."""
    shares = x.new_zeros(len(x), len(first.weight)).scatter_(1, chosen, weights)
    woken = shares.amax(0).topk(min(chosen.numel(), len(first.weight))).indices
    shares = shares.T[woken, :, None]

    def apply(own: Matrices, x: Tensor) -> Tensor:
        weight = own.weight[woken]
        if own.scales is not None:
            rows = dequantize(weight.flatten(0, 1), own.scales[woken].flatten(0, 1), own.precision)
            weight = rows.unflatten(0, weight.shape[:2])
        return x @ weight.mT if own.bias is None else x @ weight.mT + own.bias[woken, None]

    # An expert may overflow on a token that is not its own.
    return torch.where(shares > 0, apply(second, gate(apply(first, x))) * shares, 0).sum(0)
