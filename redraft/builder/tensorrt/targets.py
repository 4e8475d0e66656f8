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
    """The GPUs that the plan will be for. Refuse those that its compiler cannot serve."""
    if choice.library is None:
        return []
    targets = _targets(recipe, choice)
    if recipe.ranks > 1 and (old := _older_than(_FIRST_WITH_COLLECTIVES, targets)):
        raise OptionError(
            f"TensorRT has no collectives for {old[0]}: they begin at sm_80. Drop --tp-size, or "
            "use --backend torch."
        )
    if recipe.fp8_flag and (old := _older_than(_FIRST_WITH_FP8, targets)):
        remedy = "name only later GPUs in --gpu-targets, " if choice.library == RTX else ""
        raise OptionError(
            f"TensorRT has no fp8 kernels for {old[0]}: they begin at sm_89. Drop "
            f"{recipe.fp8_flag} for int8 or int4, {remedy}or use --backend torch."
        )
    return targets


def have_fp8(targets: list[str]) -> bool:
    return bool(targets) and not _older_than(_FIRST_WITH_FP8, targets)


def copying_targets(targets: list[str]) -> list[str]:
    """Those that cannot read a cache in place. One of them makes the whole plan copy it."""
    return _older_than(_FIRST_IN_PLACE, targets)


def asked_of_rtx(recipe: Recipe) -> list[str]:
    """By default this machine's GPU, or else every GPU that reads a cache in place."""
    if recipe.targets:
        return recipe.targets
    if (gpu := backends.gpu_target()) in RTX_TARGETS:
        return [str(gpu)]
    return [target for target in RTX_TARGETS if not copying_targets([target])]


def _targets(recipe: Recipe, choice: BackendChoice) -> list[str]:
    gpu = backends.gpu_target()
    wanted = recipe.targets
    if wanted == [CURRENT] or choice.library != RTX:
        if gpu is None:
            raise OptionError("--gpu-targets current needs a GPU, and torch finds none. Name one.")
        if wanted not in ([], [CURRENT], [gpu]):
            raise OptionError(
                f"Standard TensorRT builds for the GPU that it runs on, {gpu}. Drop "
                "--gpu-targets, or build on the other GPU."
            )
        return [gpu]
    if unknown := [target for target in wanted if target not in (_TURING, *RTX_TARGETS)]:
        raise OptionError(
            f"--gpu-targets has {unknown[0][:40]!r}, which TensorRT-RTX does not build for. Give "
            f"`current` alone, or some of {', '.join([_TURING, *RTX_TARGETS])}."
        )
    if _TURING in wanted and recipe.dtype not in ("fp16", "fp32"):
        raise OptionError(f"{_TURING} has no bf16. Add --dtype fp16.")
    return asked_of_rtx(recipe)


def _older_than(first: tuple[int, int], targets: list[str]) -> list[str]:
    return [name for name in targets if divmod(int(name.removeprefix("sm_")), 10) < first]
