"""The bytes that a plan's kernels move in one step, beside the least that any engine would."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from redraft.format.kernel_list import Kernel
from redraft.plugins.stages import STAGES
from redraft.step.config import StepConfig
from redraft.step.step import Step
from redraft.tools.bandwidth import idle_expert_bytes, live_cache_bytes, weight_bytes


@dataclass(frozen=True)
class StageEstimate:
    kernels: list[tuple[str, int]]  # those that have work in this step, each with its bytes
    bytes: int  # that they move in all
    least_bytes: int


def estimate(
    kernels: list[Kernel], step: StepConfig, axes: Mapping[str, int], context: int
) -> dict[str, StageEstimate]:
    """The estimate for each stage of a call whose sizes are `axes`, at a length of `context`."""
    least = least_bytes(step, axes, context)
    by_stage = {}
    for stage in STAGES:
        moved = [(kernel.name, kernel.bytes(axes)) for kernel in kernels if kernel.stage == stage]
        working = [(name, size) for name, size in moved if size]
        by_stage[str(stage)] = StageEstimate(
            kernels=working, bytes=sum(size for _, size in working), least_bytes=least[stage]
        )
    return by_stage


def least_bytes(step: StepConfig, axes: Mapping[str, int], context: int) -> dict[str, int]:
    """The bytes that each stage moves if it reads its weights and the live cache just once."""
    model = Step(step)
    decoder: Any = model.decoder
    tokens = axes["tokens"]
    least: dict[str, int] = dict.fromkeys(STAGES, 0)
    least["attention"] = axes["batch"] * live_cache_bytes(step, context)
    for layer in decoder.layers:
        least["attention"] += weight_bytes(layer.attention)
        least["mlp"] += weight_bytes(layer.mlp) - idle_expert_bytes(layer.mlp, tokens)
    least["head"] = weight_bytes(decoder.head or decoder.embedding)
    if model.drafter is not None and axes["drafted"]:
        drafted_nodes = axes["drafted"] * step.beams * step.draft_len
        idle = sum(idle_expert_bytes(module, drafted_nodes) for module in model.drafter.modules())
        least["drafting"] = weight_bytes(model.drafter) - idle
    return least
