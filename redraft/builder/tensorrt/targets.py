"""The GPUs that a plan is compiled for, and what they can do."""

from redraft import backends
from redraft.backends import RTX, RTX_TARGETS, BackendChoice
from redraft.errors import OptionError
from redraft.format.recipe import Recipe

CURRENT = "current"
_TURING = "sm_75"
# The compute capabilities at which TensorRT begins to have each of these.
_FIRST_WITH_COLLECTIVES = (8, 0)
_FIRST_WITH_FP8 = (8, 9)
_FIRST_IN_PLACE = (8, 9)


def choose_targets(recipe: Recipe, choice: BackendChoice) -> list[str]:
    """The GPUs that the plan will be for, such as ["sm_89"], or none if there is no plan.

    GPUs that the compiler cannot serve, or that lack what the recipe needs, are refused.
    """
    if not choice.traits.compiles_plan:
        return []
    if choice.library == RTX and recipe.targets != [CURRENT]:
        _check_rtx_targets(recipe)
        targets = rtx_targets(recipe)
    else:
        targets = [_local_target(recipe.targets)]

    without_collectives = _older_than(_FIRST_WITH_COLLECTIVES, targets)
    if recipe.ranks > 1 and without_collectives:
        raise OptionError(
            f"TensorRT has no collectives for {without_collectives[0]}: they begin at sm_80. Drop "
            "--tp-size, or use --backend torch."
        )
    without_fp8 = _older_than(_FIRST_WITH_FP8, targets)
    if recipe.fp8_flag and without_fp8:
        remedy = "name only later GPUs in --gpu-targets, " if choice.library == RTX else ""
        raise OptionError(
            f"TensorRT has no fp8 kernels for {without_fp8[0]}: they begin at sm_89. Drop "
            f"{recipe.fp8_flag} for int8 or int4, {remedy}or use --backend torch."
        )
    return targets


def all_have_fp8(targets: list[str]) -> bool:
    return bool(targets) and not _older_than(_FIRST_WITH_FP8, targets)


def copying_targets(targets: list[str]) -> list[str]:
    """Those that cannot read a cache in place. One of them makes the whole plan copy it."""
    return _older_than(_FIRST_IN_PLACE, targets)


def rtx_targets(recipe: Recipe) -> list[str]:
    """The GPUs that TensorRT-RTX is asked to compile for.

    By default that is this machine's GPU, or else every GPU that reads a cache in place.
    """
    if recipe.targets:
        return recipe.targets
    gpu = backends.gpu_target()
    if gpu is not None and gpu in RTX_TARGETS:
        return [gpu]
    return [target for target in RTX_TARGETS if _capability(target) >= _FIRST_IN_PLACE]


def _local_target(wanted: list[str]) -> str:
    """This machine's GPU, which `current` means, and the only one for standard TensorRT."""
    gpu = backends.gpu_target()
    if gpu is None:
        raise OptionError("--gpu-targets current needs a GPU, and torch finds none. Name one.")
    if wanted not in ([], [CURRENT], [gpu]):
        raise OptionError(
            f"Standard TensorRT builds for the GPU that it runs on, {gpu}. Drop "
            "--gpu-targets, or build on the other GPU."
        )
    return gpu


def _check_rtx_targets(recipe: Recipe) -> None:
    supported = [_TURING, *RTX_TARGETS]
    for target in recipe.targets:
        if target not in supported:
            raise OptionError(
                f"--gpu-targets has {target[:40]!r}, which TensorRT-RTX does not build for. Give "
                f"`current` alone, or some of {', '.join(supported)}."
            )
    if _TURING in recipe.targets and recipe.dtype not in ("fp16", "fp32"):
        raise OptionError(f"{_TURING} has no bf16. Add --dtype fp16.")


def _older_than(capability: tuple[int, int], targets: list[str]) -> list[str]:
    return [target for target in targets if _capability(target) < capability]


def _capability(target: str) -> tuple[int, int]:
    """For example, (12, 1) for sm_121."""
    return divmod(int(target.removeprefix("sm_")), 10)
