"""Refusing the options that a build cannot honour, and warning of those that will be slow."""

import torch

from redraft.backends import STANDARD, BackendChoice
from redraft.builder.drafting.speculative import SpeculativeConfig
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import OptionError
from redraft.format.recipe import PLAN_OPTIONS, Recipe
from redraft.models.quantization import matrices_of
from redraft.plugins.lowering.lower_quantized import TENSORRT_BLOCKS
from redraft.plugins.ops.quantized import BLOCK
from redraft.progress import Reporter
from redraft.step.config import StepConfig


def refuse_unused_options(recipe: Recipe, choice: BackendChoice) -> None:
    """Refuse each option that nothing in this build would read."""
    if not choice.traits.needs_onnx:
        _refuse_if_set(recipe, "keep_onnx", is_for="a back end that makes an ONNX graph")
    if recipe.drafter != "self":
        _refuse_if_set(recipe, "skip", is_for="--drafter self")
    if recipe.kv_cache == "linear":
        _refuse_if_set(recipe, "cache_memory", "kv_dtype", is_for="--kv-cache paged")
    if not choice.traits.compiles_plan:
        _refuse_if_set(recipe, *PLAN_OPTIONS, is_for="--backend tensorrt")


def _refuse_if_set(recipe: Recipe, *names: str, is_for: str) -> None:
    for name in names:
        value = getattr(recipe, name)
        if value is not None and value is not False:  # 0 is a value, as in --opt-level 0
            raise OptionError(f"--{name.replace('_', '-')} is for {is_for}. Use that, or drop it.")


def check_backend_support(recipe: Recipe, choice: BackendChoice, reporter: Reporter) -> None:
    """Refuse fp8 or several ranks where the back end lacks them, and warn of slow int8."""
    traits = choice.traits
    if recipe.fp8_flag and "fp8" not in traits.precisions:
        raise OptionError(
            f"{traits.title} has no fp8 kernels for a CPU. Drop {recipe.fp8_flag} for int8, which "
            "is as small, or use --backend tensorrt or torch."
        )
    if recipe.ranks > 1 and not traits.has_collectives:
        raise OptionError(
            f"{traits.title} has no collectives for a CPU. Drop --tp-size, or use --backend torch "
            "or tensorrt."
        )
    if choice.library == STANDARD and "int8" in (recipe.quantize, recipe.draft_quantize):
        reporter.say(
            "Standard TensorRT documents no kernel for int8 weights alone, so this plan may be "
            "slower than an unquantized one. It has kernels for int4, and from sm_89 for fp8."
        )


def check_draft_quantize(precision: str | None, speculative: SpeculativeConfig) -> None:
    """A draft model takes any precision. A drafter inside the graph takes only int8."""
    if precision is None or speculative.draft_model:
        return
    if speculative.graph_drafter is None:
        raise OptionError(
            "--draft-quantize is for a draft model, a ReDrafter or a head. Give one as --drafter, "
            "or drop it."
        )
    if precision != "int8":
        raise OptionError(
            f"--draft-quantize {precision} is for a draft model. A ReDrafter or a head takes int8."
        )
    with torch.device("meta"):
        matrices = matrices_of(speculative.graph_drafter.build()).values()
    if not any(matrix.in_features % BLOCK == 0 for matrix in matrices):
        raise OptionError(
            f"--draft-quantize needs a drafter whose width is a multiple of {BLOCK}. Drop it."
        )


def warn_of_slow_int4(
    step: StepConfig, checkpoint: Checkpoint, choice: BackendChoice, reporter: Reporter
) -> None:
    """Say so if a plan's int4 blocks are of a size for which TensorRT has no kernel."""
    is_int4_plan = choice.traits.compiles_plan and step.quantize == "int4"
    if is_int4_plan and step.int4_block not in TENSORRT_BLOCKS:
        reporter.say(
            f"TensorRT's int4 kernels are for widths that are multiples of {min(TENSORRT_BLOCKS)}. "
            f"{checkpoint.source.name} has another, so its plan may be slow."
        )
