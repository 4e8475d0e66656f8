"""A mixture of experts: each token goes through a few of many gated MLPs, and reads no others.

There are T tokens of width H, and E experts, of which each token chooses K. Four methods compute
the mixture, each for its own kind of device. All of them return [T, H], and take:

    x        [T, H]
    chosen   [T, K], each token's experts
    shares   [T, K], the weight of each of those in the token's result
    first    the matrices before the activation, with a first axis for the expert
    second   the matrices after it
    gate     the activation
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins import exporting, triton
from redraft.plugins.ops.quantized import BITS, dequantize, quantized_matmul

# On other GPUs torch's grouped product reads its sizes back, which a CUDA graph cannot do.
_GROUPED_CAPABILITIES = (9, 10)
# A tensor core's smallest tile. Our kernel needs widths that are multiples of it.
_LEAST_TILE = 16


class ExpertMatrices(NamedTuple):
    """One matrix for each expert, with their rows laid end to end."""

    weight: Tensor  # the codes, if it is quantized
    scales: Tensor | None = None
    bias: Tensor | None = None
    precision: str = ""  # empty unless it is quantized

    def split(self, experts: int) -> "ExpertMatrices":
        """The same matrices, with a first axis for the expert."""
        axes = (experts, -1)
        return ExpertMatrices(
            weight=self.weight.unflatten(0, axes),
            scales=None if self.scales is None else self.scales.unflatten(0, axes),
            bias=None if self.bias is None else self.bias.unflatten(0, axes),
            precision=self.precision,
        )

    @property
    def columns(self) -> int:
        """The number of inputs. A byte of 4-bit codes holds two of them."""
        if self.precision:
            return self.weight.shape[-1] * 8 // BITS[self.precision]
        return self.weight.shape[-1]


class GatedActivation(NamedTuple):
    """gate * sigmoid(alpha * gate + cubic * gate^3) * (up + beta). By default it is SwiGLU."""

    alpha: float = 1.0
    beta: float = 0.0
    limit: float = 0.0  # at which `gate` and `up` are clamped first; 0 for none
    cubic: float = 0.0

    def __call__(self, gate_and_up: Tensor) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=-1)
        if self.limit:
            gate = gate.clamp(max=self.limit)
            up = up.clamp(-self.limit, self.limit)
        slope = self.alpha + self.cubic * gate * gate if self.cubic else self.alpha
        return gate * (slope * gate).sigmoid() * (up + self.beta)


# GELU's tanh form, written with (1 + tanh(x)) / 2 = sigmoid(2x).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
TANH_GELU = GatedActivation(alpha=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)


def mix_experts(
    x: Tensor,  # [T, H]
    logits: Tensor,  # [T, E], the router's
    first: ExpertMatrices,  # each expert's gate projection, and then its up projection
    second: ExpertMatrices,  # the down projections
    active: int,
    gate: GatedActivation,
    expert_scales: Tensor | None = None,  # [E], a factor on each expert's result
) -> Tensor:
    """The sum over each token's `active` best experts, weighted by the softmax of their logits."""
    if exporting():
        weights = [
            first.weight,
            first.scales,
            first.bias,
            second.weight,
            second.scales,
            second.bias,
            expert_scales,
        ]
        inputs = [x, logits] + [weight for weight in weights if weight is not None]
        return torch.onnx.ops.symbolic(
            "redraft::Experts",
            inputs,
            {
                "experts": logits.shape[1],
                "active": active,
                "width": first.columns,
                "size": second.columns,
                **gate._asdict(),
                "has_expert_scales": int(expert_scales is not None),
                "precision": first.precision or "none",
            },
            dtype=x.dtype,
            shape=x.shape,
            version=1,
        )
    return _mix_experts_op(
        x,
        logits,
        first_weight=first.weight,
        first_scales=first.scales,
        first_bias=first.bias,
        second_weight=second.weight,
        second_scales=second.scales,
        second_bias=second.bias,
        expert_scales=expert_scales,
        precision=first.precision,
        active=active,
        gate_fields=list(gate),
    )


# This is a custom op so that torch.compile leaves the choice of method to each call. A custom op
# takes no records, so they are passed field by field.
@torch.library.custom_op("redraft::mix_experts", mutates_args=())
def _mix_experts_op(
    x: Tensor,
    logits: Tensor,
    first_weight: Tensor,
    first_scales: Tensor | None,
    first_bias: Tensor | None,
    second_weight: Tensor,
    second_scales: Tensor | None,
    second_bias: Tensor | None,
    expert_scales: Tensor | None,
    precision: str,
    active: int,
    gate_fields: list[float],
) -> Tensor:
    if not len(x):
        return torch.empty_like(x)
    experts = logits.shape[1]
    best_logits, chosen = logits.float().topk(active)
    shares = best_logits.softmax(-1)
    if expert_scales is not None:
        shares = shares * expert_scales[chosen]
    shares = shares.to(x.dtype)
    first = ExpertMatrices(first_weight, first_scales, first_bias, precision).split(experts)
    second = ExpertMatrices(second_weight, second_scales, second_bias, precision).split(experts)
    method = _choose_method(x, second)
    return method(x, chosen, shares, first, second, GatedActivation(*gate_fields))


@_mix_experts_op.register_fake
def _mix_experts_shape(x: Tensor, *others: object) -> Tensor:
    return torch.empty_like(x)


def _choose_method(x: Tensor, second: ExpertMatrices) -> Callable[..., Tensor]:
    is_plain_bf16 = x.dtype == torch.bfloat16 and not second.precision
    if is_plain_bf16 and _has_grouped_product(x):
        return grouped
    fits_tiles = all(size % _LEAST_TILE == 0 for size in second.weight.shape[1:])
    if triton.has_kernels(x) and fits_tiles:
        return fused
    return gathered if x.is_cuda else one_by_one


def _has_grouped_product(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.get_device_capability(x.device)[0] in _GROUPED_CAPABILITIES


def one_by_one(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    first: ExpertMatrices,
    second: ExpertMatrices,
    gate: GatedActivation,
) -> Tensor:
    """Run each chosen expert on its own tokens. It is for a CPU, where sizes may depend on data."""

    def multiply(x: Tensor, matrices: ExpertMatrices, expert: int) -> Tensor:
        weight = matrices.weight[expert]
        if matrices.scales is None:
            product = F.linear(x, weight)
        else:
            product = quantized_matmul(x, weight, matrices.scales[expert], matrices.precision)
        return product if matrices.bias is None else product + matrices.bias[expert]

    total = torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        tokens, choices = torch.where(chosen == expert)
        middle = gate(multiply(x[tokens], first, expert))
        result = multiply(middle, second, expert)
        total.index_add_(0, tokens, result * shares[tokens, choices, None])
    return total


def grouped(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    first: ExpertMatrices,
    second: ExpertMatrices,
    gate: GatedActivation,
) -> Tensor:
    """Use torch's grouped product, in which each expert's tokens are one group."""
    tokens, active = chosen.shape
    pairs = _sort_by_expert(chosen, experts=len(first.weight))

    def multiply(x: Tensor, matrices: ExpertMatrices) -> Tensor:
        product = F.grouped_mm(x, matrices.weight.mT, offs=pairs.ends)
        return product if matrices.bias is None else product + matrices.bias[pairs.experts]

    middle = gate(multiply(x[pairs.order // active], first))
    by_expert = multiply(middle, second)
    by_token = torch.empty_like(by_expert).index_copy_(0, pairs.order, by_expert)
    return (by_token.view(tokens, active, -1) * shares[:, :, None]).sum(1)


def fused(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    first: ExpertMatrices,
    second: ExpertMatrices,
    gate: GatedActivation,
) -> Tensor:
    """Use our Triton kernel, which dequantizes the chosen experts as it reads them."""
    from redraft.plugins.triton import experts as triton_experts

    tokens, active = chosen.shape
    pairs = _sort_by_expert(chosen, experts=len(first.weight))

    def multiply(x: Tensor, matrices: ExpertMatrices) -> Tensor:
        return triton_experts.multiply(
            x,
            order=pairs.order,
            ends=pairs.ends,
            weight=matrices.weight,
            scales=matrices.scales,
            bias=matrices.bias,
            precision=matrices.precision,
        )

    middle = gate(multiply(x, first))
    by_token = multiply(middle, second)
    return (by_token.view(tokens, active, -1) * shares[:, :, None]).sum(1)


def gathered(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    first: ExpertMatrices,
    second: ExpertMatrices,
    gate: GatedActivation,
) -> Tensor:
    """Copy as many experts as the tokens could have chosen, and run each on all the tokens.

    It is for a GPU without Triton. No shape depends on data, so a CUDA graph can hold it.
    """
    experts = len(first.weight)
    all_shares = x.new_zeros(len(x), experts).scatter_(1, chosen, shares)  # [T, E]
    copied = all_shares.abs().amax(0).topk(min(chosen.numel(), experts)).indices
    copied_shares = all_shares.T[copied, :, None]  # [copied experts, T, 1]

    def multiply(x: Tensor, matrices: ExpertMatrices) -> Tensor:
        weight = matrices.weight[copied]
        if matrices.scales is not None:
            scales = matrices.scales[copied]
            rows = dequantize(weight.flatten(0, 1), scales.flatten(0, 1), matrices.precision)
            weight = rows.unflatten(0, weight.shape[:2])
        product = x @ weight.mT
        return product if matrices.bias is None else product + matrices.bias[copied, None]

    middle = gate(multiply(x, first))
    results = multiply(middle, second)
    # An expert may overflow on a token that did not choose it, so a share of zero is not enough.
    return torch.where(copied_shares != 0, results * copied_shares, 0).sum(0)


class _SortedPairs(NamedTuple):
    """The T * K pairs of a token and one of its experts, sorted by expert."""

    experts: Tensor  # [T * K]
    order: Tensor  # [T * K], each pair's index in the flattened `chosen`
    ends: Tensor  # [E], where each expert's pairs end


def _sort_by_expert(chosen: Tensor, experts: int) -> _SortedPairs:
    sorted_experts, order = chosen.flatten().sort()
    expert_ids = torch.arange(experts, device=chosen.device)
    ends = torch.searchsorted(sorted_experts, expert_ids, right=True, out_int32=True)
    return _SortedPairs(sorted_experts, order, ends)
