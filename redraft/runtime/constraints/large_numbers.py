"""Integers that llguidance would round, since it keeps a schema's numbers as doubles.

A large bound moves inwards to the next double. A large constant becomes the range between the
doubles around it. Once a number has the first digits of that range, the host's own rules allow only
the digits of the constant.
"""

import math
import os
from typing import Any

from redraft.errors import OptionError
from redraft.runtime.constraints.json_rules import Constants
from redraft.runtime.constraints.schema_parts import (
    LOWER,
    UPPER,
    BoundSide,
    GeneratedSchema,
    Schema,
    is_number,
    nested_values,
)

_EXACT = 2**53  # up to which a double holds every integer. Any number beyond it is "large"
_LARGEST = 2**63 - 1024  # the furthest bound that llguidance can make a range to
_SHORTEST_PREFIX = 12  # digits, so that no other number begins like a constant by chance
_NARROW_RANGE = 64  # a range with at most this many integers is taken as a list of constants
_BOUND_KEYWORDS = (*LOWER.keywords, *UPPER.keywords)
_COMBINING_KEYWORDS = {"multipleOf", "$ref", "allOf", "anyOf", "oneOf"}


def rewrite_large_numbers(schema: Schema, location: str, key: bytes | None) -> Constants:
    """Rewrite one subschema in place, and return the constants that the host must then enforce.

    `key` is the one that its value is written under, if that is known.
    """
    if _holds_large_integer(_listed_values(schema)):
        return _replace_constants_with_ranges(schema, location, key)
    if not any(_is_large(schema.get(keyword)) for keyword in _BOUND_KEYWORDS):
        return {}

    low, high = _integer_range(schema)
    if low <= high < low + _NARROW_RANGE:
        if "const" in schema or "enum" in schema:
            raise _too_large(location)
        schema["enum"] = list(range(low, high + 1))
        return _replace_constants_with_ranges(schema, location, key)
    _move_bounds_inwards(schema, low, high, location)
    return {}


def add_constants(known: Constants, new: Constants, location: str) -> None:
    """Add `new` to `known`, unless the host could not tell their numbers apart.

    The host knows a field only by its key. So different constants that begin alike are refused if
    they may lie under the same key.
    """
    for prefix, new_by_key in new.items():
        for key, numbers in new_by_key.items():
            known_by_key = known.setdefault(prefix, {})
            for known_key, known_numbers in known_by_key.items():
                may_share_key = key == known_key or key is None or known_key is None
                if may_share_key and known_numbers != numbers:
                    raise _too_large(location)
            known_by_key[key] = numbers


def _listed_values(schema: Schema) -> list[Any]:
    """Its `const`, or else the values of its `enum`."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else []


def _replace_constants_with_ranges(schema: Schema, location: str, key: bytes | None) -> Constants:
    """Turn its `const` or `enum` into an `anyOf`, and return the large constants that it had."""
    values = _listed_values(schema)
    large_values = [value for value in values if _holds_large_integer(value)]
    small_values = [value for value in values if not _holds_large_integer(value)]
    is_combined = schema.keys() & _COMBINING_KEYWORDS or ("const" in schema and "enum" in schema)
    if is_combined or not all(is_number(value) for value in large_values):
        raise _too_large(location)

    ranges: dict[tuple[int, int], Schema] = {}
    by_prefix: dict[bytes, set[bytes]] = {}
    low, high = _integer_range(schema)
    for value in large_values:
        if not low <= value <= high:
            continue
        below = _double_at_most(value)
        above = -_double_at_most(-value)
        prefix = _shared_prefix(value, below, above)
        if max(-below, above) > _LARGEST or len(prefix) < _SHORTEST_PREFIX:
            raise _too_large(location)
        ranges[below, above] = GeneratedSchema(type="integer", minimum=below, maximum=above)
        by_prefix.setdefault(prefix.encode(), set()).add(str(value).encode())

    # The bounds have been applied to the large values, so they stay only with the small ones.
    bounds = {keyword: schema.pop(keyword) for keyword in _BOUND_KEYWORDS if keyword in schema}
    del schema["const" if "const" in schema else "enum"]
    schema["anyOf"] = list(ranges.values())
    if small_values:
        schema["anyOf"].append(bounds | {"enum": small_values})
    return {prefix: {key: frozenset(numbers)} for prefix, numbers in by_prefix.items()}


def _shared_prefix(value: int, below: int, above: int) -> str:
    """The first digits of every number from `below` to `above`: all but four, if those agree."""
    prefix = str(value)[:-4]
    if str(below)[:-4] == prefix == str(above)[:-4]:
        return prefix
    return os.path.commonprefix([str(below), str(above)])  # noqa: RUF071


def _move_bounds_inwards(schema: Schema, low: Any, high: Any, location: str) -> None:
    """Replace large bounds with ones that a double holds. `low` to `high` is the integer range."""
    has_no_double = low <= high < math.inf and _double_at_most(high) < low
    if low > _LARGEST or high < -_LARGEST or has_no_double:
        raise _too_large(location)

    # Where every allowed number is large, llguidance writes only integers rightly.
    is_all_large = low > _EXACT or high < -_EXACT
    if is_all_large:
        if schema.get("type") not in ("number", "integer"):
            raise _too_large(location)
        schema["type"] = "integer"

    for side, bound in ((LOWER, low), (UPPER, high)):
        numeric = [keyword for keyword in side.keywords if is_number(schema.get(keyword))]
        large = [keyword for keyword in numeric if _is_large(schema[keyword])]
        if len(numeric) == 2 and len(large) == 1 and schema.get("type") != "integer":
            del schema[large[0]]  # The small bound is the tighter, and is exact as it is.
        elif large or is_all_large:
            _replace_bound(schema, side, bound)


def _replace_bound(schema: Schema, side: BoundSide, bound: Any) -> None:
    """Give one side a single, inclusive bound that is exact and no further out than `bound`."""
    reach = _double_at_most(min(side.outward * bound, _LARGEST))
    if schema.get("type") != "integer":
        reach = 10 ** (len(str(reach)) - 1)  # a power of ten is exact in any notation
    schema.pop(side.exclusive, None)
    schema[side.inclusive] = side.outward * reach


def _integer_range(schema: Schema) -> tuple[Any, Any]:
    """The least and the greatest integer within its bounds. An open side gives infinity."""
    return -_reach(schema, LOWER), _reach(schema, UPPER)


def _reach(schema: Schema, side: BoundSide) -> Any:
    """The outermost integer that one side's bounds allow, measured in its outward direction."""
    inclusive: Any = schema.get(side.inclusive)
    exclusive: Any = schema.get(side.exclusive)
    reach = math.inf
    if is_number(inclusive):
        if exclusive is True:  # draft 4 has this flag in place of a second bound
            exclusive = inclusive
        else:
            reach = math.floor(side.outward * inclusive)
    if is_number(exclusive):
        reach = min(reach, math.ceil(side.outward * exclusive) - 1)
    return reach


def _double_at_most(value: int) -> int:
    """The greatest integer up to `value` that a double holds. Beyond 2^64 it is of no use."""
    if abs(value) > 2**64:
        return value
    rounded = float(value)
    return int(rounded if rounded <= value else math.nextafter(rounded, -math.inf))


def _is_large(value: Any) -> bool:
    return is_number(value) and abs(value) > _EXACT


def _holds_large_integer(value: Any) -> bool:
    return any(isinstance(inner, int) and abs(inner) > _EXACT for inner in nested_values(value))


def _too_large(location: str) -> OptionError:
    return OptionError(
        f"{location} has an integer beyond 2^53 that redraft cannot enforce exactly there. "
        "Make it a string.",
        param=location,
    )
