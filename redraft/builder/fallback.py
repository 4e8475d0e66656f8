"""When `--backend auto` takes torch on a GPU that has TensorRT."""

from redraft.backends import TORCH, BackendChoice
from redraft.format.recipe import PLAN_OPTIONS, Recipe
from redraft.models.decoder import DecoderConfig


def may_use_torch(recipe: Recipe) -> bool:
    """False if the user asked for a plan: by naming the back end, or with a plan's option."""
    has_plan_option = any(getattr(recipe, name) is not None for name in PLAN_OPTIONS)
    return recipe.backend == "auto" and not has_plan_option and not recipe.keep_onnx


def avoid_poor_plan(
    recipe: Recipe, choice: BackendChoice, model: DecoderConfig | None = None
) -> BackendChoice:
    """Return `choice`, or torch in the place of a plan that would be slow or might not load.

    `model` is None until the checkpoint has been read.
    """
    if not choice.traits.compiles_plan or not may_use_torch(recipe):
        return choice
    if recipe.ranks > 1:
        return on_torch("since TensorRT may refuse to load a plan that is split with --tp-size")
    if recipe.kv_dtype:
        return on_torch("since a plan would copy the int8 cache at every step")
    if model is not None and model.has_experts:
        return on_torch("since a plan would copy the experts' weights at every step")
    return choice


def on_torch(reason: str) -> BackendChoice:
    return BackendChoice(TORCH.name, for_gpu=True, library=None, reason=reason)
