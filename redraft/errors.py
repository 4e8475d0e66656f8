"""Errors that a user can cause. Each message names the cause and the remedy."""

from collections.abc import Sequence


class RedraftError(Exception):
    """Base of every error that redraft raises on purpose."""


class InputError(RedraftError, ValueError):
    """`param` names the setting or the field at fault, which the server reports to its client."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class OptionError(InputError):
    """A setting is out of range, or does not go with another."""


class PromptError(InputError):
    """A prompt is empty, malformed or too long."""


class ContextError(PromptError):
    """A prompt leaves no room in the context."""


class BusyError(RedraftError):
    """Nothing is wrong with the request, but there is no room for it just now."""


class CheckpointError(RedraftError):
    """A model or a drafter is missing, damaged or unsupported."""


class BackendError(RedraftError):
    """A back end is not installed, or cannot run on this machine."""


class BuildError(RedraftError):
    """An engine or a drafter could not be made or written."""


class PlanError(BuildError):
    """TensorRT could not compile a plan, or the plan does not load or gives wrong results."""

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem} {remedy}".strip())
        self.problem = problem


class PlanLimitError(PlanError, OptionError):
    """A tensor would be larger than TensorRT allows."""


class UnprovedError(PlanError):
    """A plan cannot be tried on this machine, so nothing is known against it."""


class NoReferenceError(UnprovedError):
    """A plan runs, but the torch step that it should be compared with does not."""


class FusionError(PlanError):
    """TensorRT has no fused kernel for attention that reads its cache in place."""


class EngineError(RedraftError):
    """An engine folder cannot be opened, or the engine is closed."""


class GenerationError(RedraftError):
    """A request failed as it ran. `results` has each request's result, or None if it failed."""

    def __init__(self, message: str, results: Sequence[object] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class ConstraintError(GenerationError):
    """A request's constraint could not be followed to its end."""
