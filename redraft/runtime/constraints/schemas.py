"""From a user's JSON schema to one that llguidance enforces rightly, or to a refusal by name.

A rewrite may allow fewer texts than the user's schema, but never one that it forbids.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from redraft.errors import OptionError
from redraft.runtime.constraints.fractions import rewrite_fractional_bounds
from redraft.runtime.constraints.json_rules import JsonRules, spelling_of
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
_DRAFTS = ("draft-04", "draft-06", "draft-07", "draft/2019-09", "draft/2020-12")

_LEAP_ENDING = "([02468][48]|[2468]0|[13579][26])"
_LEAP_YEAR = f"([0-9]{{2}}{_LEAP_ENDING}|([02468][048]|[13579][26])00)"
_NOT_YEAR_ZERO = "^([1-9]|0[1-9]|00[1-9]|000[1-9])"
_REAL_DAY = f"^({_LEAP_YEAR}-|.{{5}}(.[^2]|1.)-|.{{8}}([^2]|2[^9]))"
_UUID = (
    "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-VERSION[0-9a-fA-F]{3}-VARIANT[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
)
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_KEY_FORMATS = {
    "date": f"^([1-9][0-9]{{3}}-({_DAYS})|((19|20){_LEAP_ENDING}|2000)-02-29)$",
    "uuid": re.sub("VERSION|VARIANT", "[0-9a-fA-F]", _UUID),
    **{
        f"uuid{n}": _UUID.replace("VERSION", str(n)).replace("VARIANT", "[89abAB]")
        for n in range(1, 9)
    },
}
# The formats that llguidance knows, with patterns for what it lets through, as 29 February 2023.
_FORMATS: dict[str, tuple[str, ...]] = {
    "date": (_NOT_YEAR_ZERO, _REAL_DAY),
    "date-time": (_NOT_YEAR_ZERO, _REAL_DAY, "^.{17}[0-5]"),
    "time": ("^.{6}[0-5]",),
    **dict.fromkeys(("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"), ()),
}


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
    key_patterns = False
    # Through such a reference, a property's schema may apply under any key.
    shares_properties = re.search(r'"\$ref": "[^"]*/properties/', json.dumps(root)) is not None
    for place, part, base, key in _parts(root, name):
        _drop_what_asserts_nothing(part)
        _rewrite_property_names(part, base)
        for keyword in sorted(part.keys() & _UNENFORCED):
            raise OptionError(
                f"{place} has the keyword {reprlib.repr(keyword)}, which redraft cannot enforce. "
                "Remove it."
            )
        _rewrite_format(part)
        numbers.rewrite(part, place, None if shares_properties else key)
        rewrite_fractional_bounds(part)
        key_patterns |= "patternProperties" in part
        escaped_keys.update(key for key in map(spelling_of, _named_keys(part)) if b"\\" in key)
    rules = JsonRules(frozenset(escaped_keys), key_patterns, numbers.constants)
    return Enforced(root | {"x-guidance": _STYLE}, rules)


class _Part(NamedTuple):
    place: str
    schema: Any
    base: Schema  # that its pointers start from: the nearest schema with an id
    key: bytes | None = None  # that its value lies under, in the nearest object, if only one can


def _parts(root: Schema, name: str) -> Iterator[_Part]:
    """Each subschema that can apply, once. The caller may change one before its own are found."""
    waiting = [_Part(name, root, root)]
    definitions: list[_Part] = []  # which apply only if a reference names them
    seen: dict[int, Schema] = {}
    has_anchors = False
    while waiting or (has_anchors and definitions):
        part = (waiting or definitions).pop()
        schema = part.schema
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen[id(schema)] = schema
        bases = [part.base]
        if isinstance(schema.get("$id", schema.get("id")), str):
            part = part._replace(base=schema)
            bases.append(schema)  # the drafts differ on which of these two keys makes a base
        yield part
        for keyword, value in schema.items():
            found = definitions if keyword in _DEFINITIONS else waiting
            found += _subschemas(part, keyword, value)
        if isinstance(reference := schema.get("$ref"), str):
            waiting += [_Part(reference, _pointed_at(b, reference), b) for b in (root, *bases)]
            has_anchors |= not (reference == "#" or reference.startswith("#/"))


def _subschemas(part: _Part, keyword: str, value: Any) -> Iterator[_Part]:
    place = f"{part.place[:200]}.{keyword}"
    if keyword in _HOLD_NAMED | _DEFINITIONS and isinstance(value, dict):
        for name, schema in value.items():
            key = spelling_of(name) if keyword == "properties" else None
            yield _Part(f"{place}.{name[:100]}", schema, part.base, key)
    elif keyword in _HOLD_LISTS and isinstance(value, list):
        for index, schema in enumerate(value):
            yield part._replace(place=f"{place}[{index}]", schema=schema)
    elif keyword in _HOLD_A_SCHEMA:
        key = None if keyword == "additionalProperties" else part.key
        yield _Part(place, value, part.base, key)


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
            _also(part, {"properties": dict.fromkeys(keys, True), "additionalProperties": False})
        case [("const", str(key))]:
            _also(part, {"properties": {key: True}, "additionalProperties": False})
        case [("pattern", str(pattern))]:
            part |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        case [("format", str(form))] if form in _KEY_FORMATS:
            part |= {
                "patternProperties": {_KEY_FORMATS[form]: values},
                "additionalProperties": False,
            }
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
    elif name in _KEY_FORMATS:  # pydantic's versions of a UUID
        patterns = (_KEY_FORMATS[name],)
    for pattern in patterns:
        _also(part, {"pattern": pattern})


def _also(part: Schema, other: Schema) -> None:
    if isinstance(others := part.setdefault("allOf", []), list):
        others.append(other)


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
