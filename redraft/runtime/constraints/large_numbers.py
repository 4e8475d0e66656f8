"""Integers that llguidance would round, since it keeps a schema's numbers as doubles.

A bound moves inwards to the next double. A constant becomes the range between the doubles around
it, and the host makes a number that has begun as that range does go on as the constant.
"""

import math
import os
from typing import Any

from redraft.errors import OptionError
from redraft.runtime.constraints.json_rules import Constants

_EXACT = 2**53  # up to which a double holds every integer
_LARGEST = 2**63 - 1024  # that llguidance can write a range to
_LEAST_PREFIX = 12  # digits, so that no other number begins like a constant by chance
_FEW = 64  # integers between two bounds, which are then taken as constants
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")


class LargeNumbers:
    def __init__(self) -> None:
        self.constants: Constants = {}
        self._key: bytes | None = None  # of the part that is being rewritten
        self._made: set[int] = set()  # the ids of the ranges, which need no second look

    def rewrite(self, part: dict[str, Any], place: str, key: bytes | None) -> None:
        if id(part) in self._made:
            return
        self._key = key
        bounds = [part[key] for key in (*_LOWER, *_UPPER) if _is_number(part.get(key))]
        values = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(values, list) and any(map(_holds_large, values)):
            self._rewrite_constants(part, values, place)
        elif any(abs(bound) > _EXACT for bound in bounds):
            self._rewrite_bounds(part, place)

    def _rewrite_constants(self, part: dict[str, Any], values: list[Any], place: str) -> None:
        large = [value for value in values if _holds_large(value)]
        has_others = part.keys() & {"multipleOf", "$ref", "allOf", "anyOf", "oneOf"}
        if has_others or {"const", "enum"} <= part.keys() or not all(map(_is_number, large)):
            raise _too_large(place)
        low, high = _integer_bounds(part)
        ranges = self._ranges([value for value in large if low <= value <= high], place)
        small = {key: part.pop(key) for key in (*_LOWER, *_UPPER) if key in part}
        small["enum"] = [value for value in values if not _holds_large(value)]
        part.pop("const" if "const" in part else "enum")
        part["anyOf"] = [*ranges, small] if small["enum"] else ranges

    def _rewrite_bounds(self, part: dict[str, Any], place: str) -> None:
        low, high = _integer_bounds(part)
        if high - low < _FEW and low <= high:
            return self._as_constants(part, low, high, place)
        if (
            low > _LARGEST
            or high < -_LARGEST
            or (low <= high < math.inf and _double_at_most(high) < low)
        ):
            raise _too_large(place)
        is_far = low > _EXACT or high < -_EXACT  # where llguidance writes only integers rightly
        if is_far and part.get("type") == "number":
            part["type"] = "integer"
        elif is_far and part.get("type") != "integer":
            raise _too_large(place)
        for keywords, bound, sign in ((_LOWER, low, -1), (_UPPER, high, 1)):
            is_large = any(
                _is_number(part.get(key)) and abs(part[key]) > _EXACT for key in keywords
            )
            if is_large or is_far:
                inward = _double_at_most(min(sign * bound, _LARGEST))
                if part.get("type") != "integer":  # a power of ten is exact in any notation
                    inward = 10 ** (len(str(inward)) - 1)
                part.pop(keywords[1], None)
                part[keywords[0]] = sign * inward

    def _as_constants(self, part: dict[str, Any], low: Any, high: Any, place: str) -> None:
        if part.keys() & {"const", "enum"}:
            raise _too_large(place)
        part["enum"] = [*range(low, high + 1)]
        self._rewrite_constants(part, part["enum"], place)

    def _ranges(self, values: list[int], place: str) -> list[dict[str, Any]]:
        ranges = {}
        by_prefix: dict[bytes, set[bytes]] = {}
        for value in values:
            low, high = _double_at_most(value), -_double_at_most(-value)
            prefix = str(value)[:-4]
            if max(-low, high) > _LARGEST or not (str(low)[:-4] == prefix == str(high)[:-4]):
                prefix = os.path.commonprefix([str(low), str(high)])  # noqa: RUF071
            if max(-low, high) > _LARGEST or len(prefix) < _LEAST_PREFIX:
                raise _too_large(place)
            ranges[low, high] = {"type": "integer", "minimum": low, "maximum": high}
            by_prefix.setdefault(prefix.encode(), set()).add(str(value).encode())
        new = {prefix: {self._key: frozenset(values)} for prefix, values in by_prefix.items()}
        add_constants(self.constants, new, place)
        self._made.update(map(id, ranges.values()))
        return [*ranges.values()]


def add_constants(known: Constants, new: Constants, place: str) -> None:
    """The host tells fields apart by their keys alone, so others' numbers must not begin alike."""
    for prefix, by_key in new.items():
        for key, values in by_key.items():
            for other_key, others in known.setdefault(prefix, {}).items():
                if others != values and (key == other_key or None in (key, other_key)):
                    raise _too_large(place)
            known[prefix][key] = values


def _integer_bounds(part: dict[str, Any]) -> tuple[Any, Any]:
    """The least and the greatest integer within its bounds, or else infinity."""

    def greatest(inclusive: str, exclusive: str, sign: int) -> Any:
        limits = [math.inf]
        if _is_number(part.get(inclusive)):
            bound = sign * part[inclusive]
            # Draft 4 has a flag in the place of a second bound.
            limits.append(
                math.ceil(bound) - 1 if part.get(exclusive) is True else math.floor(bound)
            )
        if _is_number(part.get(exclusive)):
            limits.append(math.ceil(sign * part[exclusive]) - 1)
        return min(limits)

    return -greatest(*_LOWER, -1), greatest(*_UPPER, 1)


def _double_at_most(value: int) -> int:
    if abs(value) > 2**64:
        return value
    rounded = float(value)
    return int(rounded if rounded <= value else math.nextafter(rounded, -math.inf))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _holds_large(value: Any) -> bool:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, int) and abs(value) > _EXACT:
            return True
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return False


def _too_large(place: str) -> OptionError:
    return OptionError(
        f"{place} has an integer beyond 2^53 that redraft cannot enforce exactly there. "
        "Make it a string."
    )
