"""Finding the parts of a JSON schema: its subschemas, its numeric bounds and its nested values."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from redraft.runtime.constraints.json_rules import spelling_of

Schema = dict[str, Any]

# The keywords that hold subschemas, by the form in which they hold them.
PROPERTY_KEYWORDS = {"properties", "patternProperties"}
_DEFINITION_KEYWORDS = {"$defs", "definitions"}
_MAPPING_KEYWORDS = PROPERTY_KEYWORDS | _DEFINITION_KEYWORDS
_LIST_KEYWORDS = {"anyOf", "allOf", "oneOf", "prefixItems", "items"}
_SINGLE_KEYWORDS = {"items", "additionalItems", "additionalProperties"}


class GeneratedSchema(dict[str, Any]):
    """A subschema that a rewrite has made in its final form. `walk_schema` passes over it."""


class BoundSide(NamedTuple):
    """The two keywords that bound a number on one side."""

    inclusive: str
    exclusive: str
    outward: int  # the sign of the direction that leads out of the allowed range

    @property
    def keywords(self) -> tuple[str, str]:
        return self.inclusive, self.exclusive


LOWER = BoundSide("minimum", "exclusiveMinimum", outward=-1)
UPPER = BoundSide("maximum", "exclusiveMaximum", outward=1)


class Subschema(NamedTuple):
    location: str  # for messages, as in "json_schema.properties.age"
    schema: Any
    base: Schema  # the nearest enclosing schema that has an id. Its references start there
    # The key under which its value is written, in the nearest object. None if that is not known.
    key: bytes | None = None


def walk_schema(root: Schema, name: str) -> Iterator[Subschema]:
    """Yield each subschema that can apply, once. `name` is the root's location.

    The caller may change a subschema, since its children are looked for only afterwards.
    """
    pending = [Subschema(name, root, base=root)]
    # A definition applies only if a reference names it. A pointer is followed to its target, but an
    # anchor could name any of them, so then they are all visited.
    definitions: list[Subschema] = []
    has_anchors = False
    visited: dict[int, Schema] = {}  # by id. It holds each schema, so that no id is used again

    while pending or (has_anchors and definitions):
        current = pending.pop() if pending else definitions.pop()
        schema = current.schema
        if not isinstance(schema, dict) or isinstance(schema, GeneratedSchema):
            continue
        if id(schema) in visited:
            continue
        visited[id(schema)] = schema

        # The drafts differ on whether "$id" or "id" makes a base, so a pointer is tried from each.
        possible_bases = [root, current.base]
        if isinstance(schema.get("$id", schema.get("id")), str):
            current = current._replace(base=schema)
            possible_bases.append(schema)
        yield current

        for keyword, value in schema.items():
            if keyword in _DEFINITION_KEYWORDS:
                definitions += _children(current, keyword, value)
            else:
                pending += _children(current, keyword, value)
        reference = schema.get("$ref")
        if isinstance(reference, str):
            for base in possible_bases:
                pending.append(Subschema(reference, resolve_pointer(base, reference), base))
            if reference != "#" and not reference.startswith("#/"):
                has_anchors = True


def _children(parent: Subschema, keyword: str, value: Any) -> Iterator[Subschema]:
    """The subschemas that one keyword of the parent holds."""
    location = f"{parent.location[:200]}.{keyword}"
    if keyword in _MAPPING_KEYWORDS and isinstance(value, dict):
        for name, schema in value.items():
            key = spelling_of(name) if keyword == "properties" else None
            yield Subschema(f"{location}.{name[:100]}", schema, parent.base, key)
    elif keyword in _LIST_KEYWORDS and isinstance(value, list):
        for index, schema in enumerate(value):
            yield Subschema(f"{location}[{index}]", schema, parent.base, parent.key)
    elif keyword in _SINGLE_KEYWORDS:
        key = None if keyword == "additionalProperties" else parent.key
        yield Subschema(location, value, parent.base, key)


def resolve_pointer(base: Schema, reference: str) -> Any:
    """What a reference such as "#/$defs/name" points at. None if it leads nowhere."""
    target: Any = base
    try:
        for step in unquote(reference.partition("#")[2]).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key)] if isinstance(target, list) else target[key]
    except (LookupError, TypeError, ValueError):
        return None  # llguidance will refuse it
    return target


def nested_values(value: Any) -> Iterator[Any]:
    """A JSON value, and every value within it at any depth."""
    pending = [value]
    while pending:
        value = pending.pop()
        yield value
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
