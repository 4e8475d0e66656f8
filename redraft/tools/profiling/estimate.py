"""The bytes that a plan's kernels move in one step, beside the least that any engine would."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from redraft.format.kernel_list import Kernel
from redraft.models.experts import Experts
from redraft.plugins.stages import STAGES
from redraft.step.config import StepConfig
from redraft.step.step import Step
from redraft.tools.bandwidth import live_cache_bytes


@dataclass(frozen=True)
class StageEstimate:
    kernels: list[tuple[str, int]]  # those that have work in this step, each with its bytes
    bytes: int
    least_bytes: int


def estimate(
    kernels: list[Kernel], step: StepConfig, axes: Mapping[str, int], context: int
) -> dict[str, StageEstimate]:
    """`axes` has the sizes of the call, and `context` is each request's length."""
    least = least_bytes(step, axes, context)
    by_stage = {}
    for stage in STAGES:
        moved = [(kernel.name, kernel.bytes(axes)) for kernel in kernels if kernel.stage == stage]
        working = [(name, size) for name, size in moved if size]
        by_stage[str(stage)] = StageEstimate(
            working, sum(size for _, size in working), least[stage]
        )
    return by_stage


def least_bytes(step: StepConfig, axes: Mapping[str, int], context: int) -> dict[str, int]:
    """By stage: each weight that the step uses, and the live cache, read once."""
    model = Step(step)
    decoder: Any = model.decoder
    tokens = axes["batch"] * axes["nodes"]
    least: dict[str, int] = dict.fromkeys(STAGES, 0)
    least["attention"] = axes["batch"] * live_cache_bytes(step, context)
    for layer in decoder.layers:
        least["attention"] += _weight_bytes(layer.attention)
        least["mlp"] += _weight_bytes(layer.mlp) - _idle_bytes(layer.mlp, tokens)
    least["head"] = _weight_bytes(decoder.head or decoder.embedding)
    if model.drafter is not None and axes["drafted"]:
        least["drafting"] = _weight_bytes(model.drafter)
    return least


def _weight_bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.state_dict().values())


def _idle_bytes(mlp: nn.Module, tokens: int) -> int:
    """Of the experts that no token wakes, if the tokens choose independently."""
    if not isinstance(mlp, Experts):
        return 0
    idle_share = (1 - mlp.spec.active / mlp.spec.count) ** tokens
    return int(idle_share * (_weight_bytes(mlp.experts_in) + _weight_bytes(mlp.experts_out)))
