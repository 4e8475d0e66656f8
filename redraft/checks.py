"""Checks on the values that users pass. Each names the setting and what it takes."""

import numbers
import reprlib
from collections.abc import Collection

from redraft.errors import OptionError


def refusal(name: str, wanted: str, value: object) -> OptionError:
    return OptionError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if low <= int(value) and (high is None or int(value) <= high):
            return int(value)
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise refusal(name, f"an integer {span}", value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """A number from `low` to `high`. With `above`, `low` itself is refused."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if value <= high and not (value <= low if above else value < low):
            return float(value)
    span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    raise refusal(name, f"a number {span}", value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise refusal(name, "True or False", value)
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise refusal(name, f"one of {', '.join(choices)}", value)
    return value
