"""From a user's JSON schema to one that llguidance enforces rightly, or to a refusal by name.

A rewrite may allow fewer texts than the user's schema, but never one that it forbids.
"""

import json
import reprlib
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import unquote

from redraft.errors import OptionError
from redraft.runtime.constraints.json_rules import JsonRules, needs_escapes
from redraft.runtime.constraints.large_numbers import LargeNumbers

Schema = dict[str, Any]

# With free whitespace a small model may write nothing else, and few tokens would be forced.
_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
_HOLD_A_SCHEMA = {"items", "additionalItems", "additionalProperties"}
_HOLD_LISTS = {"anyOf", "allOf", "oneOf", "prefixItems", "items"}
_HOLD_NAMED = {"properties", "patternProperties"}
_DEFINITIONS = {"$defs", "definitions"}
# The assertions of any draft that llguidance lacks, and the key that would change its settings.
_UNENFORCED = {
    *("not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef"),
    *("$recursiveRef", "extends", "disallow", "divisibleBy", "x-guidance"),
}
# Those that mean nothing without one of the above, and notes that llguidance would stumble on.
_DROPPED = {"then", "else", "minContains", "maxContains", "contentSchema"}
_DIGITS = 14  # that a double holds with one to spare
_DRAFTS = ("draft-04", "draft-06", "draft-07", "draft/2019-09", "draft/2020-12")

_LEAP_YEAR = "([0-9]{2}([02468][48]|[2468]0|[13579][26])|([02468][048]|[13579][26])00)"
_NOT_YEAR_ZERO = "^([1-9]|0[1-9]|00[1-9]|000[1-9])"
_REAL_DAY = f"^({_LEAP_YEAR}-|.{{5}}(.[^2]|1.)-|.{{8}}([^2]|2[^9]))"
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"
# The formats that llguidance knows, with patterns for what it lets through, as 29 February 2023.
_FORMATS: dict[str, tuple[str, ...]] = {
    "date": (_NOT_YEAR_ZERO, _REAL_DAY),
    "date-time": (_NOT_YEAR_ZERO, _REAL_DAY, "^.{17}[0-5]"),
    "time": ("^.{6}[0-5]",),
    **dict.fromkeys(("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"), ()),
}
_UUID_VERSIONS = {f"uuid{version}": f"^.{{14}}{version}.{{4}}[89abAB]" for version in range(1, 9)}


class Enforced(NamedTuple):
    schema: Schema  # for llguidance, with its settings
    rules: JsonRules  # what is left to the host


def enforce(schema: Schema, name: str = "json_schema") -> Enforced:
    """`name` is what a refusal calls the schema."""
    try:
        root = json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as cause:
        raise OptionError(f"{name} is not valid JSON ({cause}). Correct it.") from None
    numbers, escaped_keys = LargeNumbers(), set[bytes]()
    for place, part in _parts(root, name):
        _drop_what_asserts_nothing(part)
        _rewrite_property_names(part, root)
        for keyword in sorted(part.keys() & _UNENFORCED):
            raise OptionError(
                f"{place} has the keyword {reprlib.repr(keyword)}, which redraft cannot enforce. "
                "Remove it."
            )
        _rewrite_format(part)
        numbers.rewrite(part, place)
        _rewrite_open_bounds(part)
        escaped_keys.update(needs_escapes(_named_keys(part)))
    rules = JsonRules(escaped_keys=frozenset(escaped_keys), numbers=numbers.by_prefix)
    return Enforced(root | {"x-guidance": _STYLE}, rules)


def _parts(root: Schema, name: str) -> Iterator[tuple[str, Schema]]:
    """Each subschema that can apply, once. The caller may change one before its own are found."""
    waiting: list[tuple[str, Any]] = [(name, root)]
    definitions: list[tuple[str, Any]] = []
    seen: dict[int, Schema] = {}
    has_anchors = False
    while waiting or (has_anchors and definitions):
        place, part = (waiting or definitions).pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen[id(part)] = part
        yield (place := place[:200]), part
        for keyword, value in part.items():
            found = definitions if keyword in _DEFINITIONS else waiting
            found += _subschemas(f"{place}.{keyword}", keyword, value)
        if isinstance(reference := part.get("$ref"), str):
            waiting.append((reference, _pointed_at(root, reference)))  # it may lie in any key
            has_anchors |= not reference.startswith("#/") or waiting[-1][1] is None
        # An id makes the pointers below it start from there.
        has_anchors |= part is not root and bool(part.keys() & {"$id", "id"})


def _subschemas(place: str, keyword: str, value: Any) -> Iterator[tuple[str, Any]]:
    if keyword in _HOLD_NAMED | _DEFINITIONS and isinstance(value, dict):
        yield from ((f"{place}.{name}", part) for name, part in value.items())
    elif keyword in _HOLD_LISTS and isinstance(value, list):
        yield from ((f"{place}[{index}]", part) for index, part in enumerate(value))
    elif keyword in _HOLD_A_SCHEMA:
        yield place, value


def _pointed_at(schema: Any, reference: str) -> Any:
    try:
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            schema = schema[int(key) if isinstance(schema, list) else key]
    except (LookupError, TypeError, ValueError):
        return None  # for the library to refuse
    return schema


def _drop_what_asserts_nothing(part: Schema) -> None:
    if part.get("not") in ({}, True):  # as zod writes "never"
        part["enum"] = []
        del part["not"]
    is_idle = {
        "uniqueItems": not part.get("uniqueItems") or part.get("maxItems") in (0, 1),
        "if": not part.keys() & {"then", "else"},
        "not": part.get("not") is False,
        "$schema": not any(
            f"json-schema.org/{d}/schema" in str(part.get("$schema")) for d in _DRAFTS
        ),
        **{
            key: not part.get(key)
            for key in ("dependencies", "dependentRequired", "dependentSchemas")
        },
        **{
            key: part.get(key) in ({}, True)
            for key in ("unevaluatedItems", "unevaluatedProperties")
        },
    }
    for keyword in _DROPPED | {keyword for keyword, idle in is_idle.items() if idle}:
        part.pop(keyword, None)


def _rewrite_property_names(part: Schema, root: Schema) -> None:
    """A record whose keys are any strings, some strings, or those of a pattern."""
    names = part.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = _pointed_at(root, str(names["$ref"]))
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    rules = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    if rules and part.keys() & _HOLD_NAMED:
        return
    values = part.get("additionalProperties", True)
    match [*rules.items()]:
        case []:
            pass
        case [("enum", [*keys])] if all(isinstance(key, str) for key in keys):
            part |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        case [("pattern", str(pattern))]:
            part |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case [("format", "uuid")]:
            part |= {"patternProperties": {_UUID: values}, "additionalProperties": False}
        case _ if rules.keys() <= {"minLength", "maxLength"}:
            lengths = f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
            part |= {"patternProperties": {lengths: values}, "additionalProperties": False}
        case _:
            return
    del part["propertyNames"]


def _rewrite_format(part: Schema) -> None:
    """By the standard, a format that is not known asserts nothing."""
    name = str(part.pop("format", None))
    patterns = _FORMATS.get(name, ())
    if name in _FORMATS:
        part["format"] = name
    elif name in _UUID_VERSIONS:
        part["format"] = "uuid"
        patterns = (_UUID_VERSIONS[name],)
    if patterns and isinstance(others := part.setdefault("allOf", []), list):
        others += [{"pattern": pattern} for pattern in patterns]


def _rewrite_open_bounds(part: Schema) -> None:
    """llguidance lets 0 through between an exclusive 0 and 0.5. So such a bound becomes an
    inclusive one, moved in its 14th digit."""
    for closed, open_, sign in (
        ("minimum", "exclusiveMinimum", 1),
        ("maximum", "exclusiveMaximum", -1),
    ):
        bound: Any = (
            part.get(closed) if part.get(open_) is True else part.get(open_)
        )  # as in draft 4
        if part.get("type") == "integer" or type(bound) not in (int, float):
            continue
        digits = len(str(int(abs(bound))))
        if bound != int(bound) or digits > _DIGITS - 1:
            continue
        moved = float(Decimal(int(bound)) + sign * Decimal(10) ** (digits - _DIGITS))
        del part[open_]
        if type(part.get(closed)) not in (int, float) or sign * part[closed] < sign * moved:
            part[closed] = moved


def _named_keys(part: Schema) -> Iterator[str]:
    """Those of its properties, and of any object in its constants."""
    for keyword in ("properties", "required"):
        if isinstance(part.get(keyword), dict | list):
            yield from (key for key in part[keyword] if isinstance(key, str))
    waiting = [part.get("const"), part.get("enum")]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            yield from value
        waiting += (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        )
