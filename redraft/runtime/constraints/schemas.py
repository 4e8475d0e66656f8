"""From a user's JSON schema to one that llguidance enforces rightly, or to a refusal by name.

A rewrite may allow fewer texts than the user's schema, but never one that it forbids.
"""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import NamedTuple

from redraft.errors import OptionError
from redraft.runtime.constraints.fractional_bounds import rewrite_fractional_bounds
from redraft.runtime.constraints.json_rules import Constants, JsonRules, spelling_of
from redraft.runtime.constraints.large_numbers import add_constants, rewrite_large_numbers
from redraft.runtime.constraints.schema_parts import (
    PROPERTY_KEYWORDS,
    Schema,
    nested_values,
    resolve_pointer,
    walk_schema,
)

# With free whitespace a small model may write nothing else, and few tokens would be forced.
_LLGUIDANCE_SETTINGS = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}
# The assertions of any draft that llguidance lacks, and the key that would change its settings.
_UNENFORCEABLE = {
    "not", "if", "contains", "uniqueItems", "propertyNames", "dependencies", "dependentRequired",
    "dependentSchemas", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef",
    "extends", "disallow", "divisibleBy", "x-guidance",
}  # fmt: skip
# Keywords that mean nothing without one of the above, and notes that llguidance would refuse.
_ALWAYS_DROPPED = {"then", "else", "minContains", "maxContains", "contentSchema"}
_DRAFTS = ("draft-04", "draft-06", "draft-07", "draft/2019-09", "draft/2020-12")
_REFERENCE_TO_A_PROPERTY = re.compile(r'"\$ref": "[^"]*/properties/')

_LEAP_ENDING = "([02468][48]|[2468]0|[13579][26])"  # the last two digits of a leap year, but 00
_LEAP_YEAR = f"([0-9]{{2}}{_LEAP_ENDING}|([02468][048]|[13579][26])00)"
_NOT_YEAR_ZERO = "^([1-9]|0[1-9]|00[1-9]|000[1-9])"
# A date in a leap year, or not in February, or not on the 29th.
_REAL_DAY = f"^({_LEAP_YEAR}-|.{{5}}(.[^2]|1.)-|.{{8}}([^2]|2[^9]))"
_UUID = (
    "^[0-9a-fA-F]{8}-[0-9a-fA-F]{4}-VERSION[0-9a-fA-F]{3}-VARIANT[0-9a-fA-F]{3}-[0-9a-fA-F]{12}$"
)
_DAYS = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
# Whole patterns for formats. llguidance takes no format for a key, and knows no version of a UUID.
_FORMAT_PATTERNS = {
    "date": f"^([1-9][0-9]{{3}}-({_DAYS})|((19|20){_LEAP_ENDING}|2000)-02-29)$",
    "uuid": re.sub("VERSION|VARIANT", "[0-9a-fA-F]", _UUID),
    **{
        f"uuid{version}": _UUID.replace("VERSION", str(version)).replace("VARIANT", "[89abAB]")
        for version in range(1, 9)
    },
}
# The formats that llguidance knows. The patterns rule out what it wrongly lets through, such as
# 29 February 2023, or a 60th second.
_LLGUIDANCE_FORMATS: dict[str, tuple[str, ...]] = {
    "date": (_NOT_YEAR_ZERO, _REAL_DAY),
    "date-time": (_NOT_YEAR_ZERO, _REAL_DAY, "^.{17}[0-5]"),
    "time": ("^.{6}[0-5]",),
    **dict.fromkeys(("duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"), ()),
}


class Enforced(NamedTuple):
    schema: Schema  # for llguidance, with its settings
    rules: JsonRules  # what is left to the host


def enforce(schema: Schema, name: str = "json_schema") -> Enforced:
    """Rewrite a copy of the schema, or refuse it. `name` is what a refusal calls the schema."""
    try:
        text = json.dumps(schema, allow_nan=False)
        root = json.loads(text)
    except (TypeError, ValueError, RecursionError) as cause:
        raise OptionError(f"{name} is not valid JSON ({cause}). Correct it.", param=name) from None
    # Through such a reference, a property's schema may apply under any key.
    keys_are_known = _REFERENCE_TO_A_PROPERTY.search(text) is None

    constants: Constants = {}
    escaped_keys: set[bytes] = set()
    has_key_patterns = False
    for location, subschema, base, key in walk_schema(root, name):
        _drop_what_asserts_nothing(subschema)
        _rewrite_property_names(subschema, base)
        _refuse_unenforceable(subschema, location)
        _rewrite_format(subschema)
        new_constants = rewrite_large_numbers(subschema, location, key if keys_are_known else None)
        add_constants(constants, new_constants, location)
        rewrite_fractional_bounds(subschema)

        if "patternProperties" in subschema:
            has_key_patterns = True
        for spelling in map(spelling_of, _named_keys(subschema)):
            if b"\\" in spelling:
                escaped_keys.add(spelling)

    rules = JsonRules(frozenset(escaped_keys), has_key_patterns, constants)
    return Enforced(root | {"x-guidance": _LLGUIDANCE_SETTINGS}, rules)


def _drop_what_asserts_nothing(schema: Schema) -> None:
    """Remove keywords that llguidance would refuse, where they make no difference."""
    if schema.get("not") in ({}, True):  # This is how zod writes "never".
        schema["enum"] = []
        del schema["not"]

    dropped = set(_ALWAYS_DROPPED)
    if schema.get("not") is False:
        dropped.add("not")
    if "then" not in schema and "else" not in schema:
        dropped.add("if")
    if not schema.get("uniqueItems") or schema.get("maxItems") in (0, 1):
        dropped.add("uniqueItems")
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if not schema.get(keyword):
            dropped.add(keyword)
    for keyword in ("unevaluatedItems", "unevaluatedProperties"):
        if schema.get(keyword) in ({}, True):
            dropped.add(keyword)
    dialect = str(schema.get("$schema"))
    if not any(f"json-schema.org/{draft}/schema" in dialect for draft in _DRAFTS):
        dropped.add("$schema")

    for keyword in dropped:
        schema.pop(keyword, None)


def _rewrite_property_names(schema: Schema, base: Schema) -> None:
    """Say with other keywords what `propertyNames` says. Where that cannot be done, it stays."""
    names = schema.get("propertyNames")
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = resolve_pointer(base, str(names["$ref"]))
    if names is True:
        names = {}
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    assertions = {key: names[key] for key in names.keys() - {"type", "title", "description"}}
    if assertions and schema.keys() & PROPERTY_KEYWORDS:
        return

    match list(assertions.items()):
        case []:
            pass
        case [("enum", [*keys])] if all(isinstance(key, str) for key in keys):
            _allow_only_keys(schema, keys)
        case [("const", str(key))]:
            _allow_only_keys(schema, [key])
        case [("pattern", str(pattern))]:
            _allow_only_keys_matching(schema, pattern)
        case [("format", str(format_name))] if format_name in _FORMAT_PATTERNS:
            _allow_only_keys_matching(schema, _FORMAT_PATTERNS[format_name])
        case _ if assertions.keys() <= {"minLength", "maxLength"}:
            shortest = assertions.get("minLength", 0)
            longest = assertions.get("maxLength", "")
            _allow_only_keys_matching(schema, f"^.{{{shortest},{longest}}}$")
        case _:
            return
    del schema["propertyNames"]


def _allow_only_keys(schema: Schema, keys: list[str]) -> None:
    properties = dict.fromkeys(keys, True)
    _also_require(schema, {"properties": properties, "additionalProperties": False})


def _allow_only_keys_matching(schema: Schema, pattern: str) -> None:
    schema["patternProperties"] = {pattern: schema.get("additionalProperties", True)}
    schema["additionalProperties"] = False


def _refuse_unenforceable(schema: Schema, location: str) -> None:
    if keywords := schema.keys() & _UNENFORCEABLE:
        raise OptionError(
            f"{location} has the keyword {reprlib.repr(min(keywords))}, which redraft cannot "
            "enforce. Remove it.",
            param=location,
        )


def _rewrite_format(schema: Schema) -> None:
    """Make a known format exact. Drop any other, since by the standard it asserts nothing."""
    name = str(schema.pop("format", None))
    if name in _LLGUIDANCE_FORMATS:
        schema["format"] = name
        for pattern in _LLGUIDANCE_FORMATS[name]:
            _also_require(schema, {"pattern": pattern})
    elif name in _FORMAT_PATTERNS:  # pydantic's versions of a UUID
        _also_require(schema, {"pattern": _FORMAT_PATTERNS[name]})


def _also_require(schema: Schema, extra: Schema) -> None:
    all_of = schema.setdefault("allOf", [])
    if isinstance(all_of, list):  # llguidance will refuse anything else
        all_of.append(extra)


def _named_keys(schema: Schema) -> Iterator[str]:
    """The keys of its properties, and those of any object in its constants."""
    for keyword in ("properties", "required"):
        if isinstance(schema.get(keyword), dict | list):
            yield from (key for key in schema[keyword] if isinstance(key, str))
    for value in nested_values([schema.get("const"), schema.get("enum")]):
        if isinstance(value, dict):
            yield from value
