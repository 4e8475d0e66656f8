"""A JSON schema as a flat list of alternatives, each of one type.

llguidance compiles a schema only into JSON. A tool's arguments may be written in another syntax,
whose grammar and parser need to know what lies under the references and the combinators.
"""

import json
import reprlib
from collections.abc import Sequence
from itertools import chain, product
from typing import Any, NamedTuple

from redraft.errors import OptionError
from redraft.runtime.constraints.schema_parts import Schema, resolve_pointer, walk_schema

TYPES = ("null", "boolean", "number", "string", "array", "object")  # a number may be an integer
_MAX_DEPTH = 64  # of references and combinators, with no value between them
# Combinators multiply alternatives, so the work is limited to this and the schema's length.
_SPARE_WORK = 20_000
# Each alternative or reference reads its part of the schema again. That is limited to this many
# characters, which take about a second, and a few readings of the whole.
_SPARE_CHARACTERS = 2_000_000
_READINGS = 8
_LONG_KEYWORDS = ("enum", "const", "pattern", "format")  # of those that are read for each branch


class Branch(NamedTuple):
    type: str
    parts: tuple[Schema, ...] = ()  # a value must fit all of them, leaving their combinators aside
    may_overlap: bool = False  # with another alternative of a oneOf

    def values_of(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def constants(self) -> list[Any] | None:
        """The only values that it allows, or None if it lists none."""
        lists = [values for values in self.values_of("enum") if isinstance(values, list)]
        lists += [[value] for value in self.values_of("const")]
        if not lists:
            return None
        spellings = set.intersection(*({json.dumps(value) for value in each} for each in lists))
        return [
            value
            for value in lists[0]
            if type_of(value) == self.type and json.dumps(value) in spellings
        ]

    @property
    def required_keys(self) -> list[str]:
        lists = [keys for keys in self.values_of("required") if isinstance(keys, list)]
        return [str(key) for key in chain(*lists)]

    @property
    def keys(self) -> list[str]:
        """The keys that an object's schema names, in its order."""
        return list(dict.fromkeys(chain(*map(_properties, self.parts), self.required_keys)))

    def schemas_under(self, key: str | None) -> list[Any]:
        """The schemas that a key's value must fit. None stands for any key that is not named."""
        return [
            _properties(part).get(key, part.get("additionalProperties", True))
            for part in self.parts
        ]


class BranchFinder:
    """Finds the branches of the subschemas of one root. `name` is what a refusal calls that."""

    def __init__(self, root: Schema, name: str) -> None:
        self.root = root
        self._name = name
        length = len(json.dumps(root))
        self._work_left = _SPARE_WORK + length
        self._characters_left = _SPARE_CHARACTERS + _READINGS * length
        self._known: dict[tuple[int, str], list[Branch]] = {}  # by the schema's id, and the type
        self._subschema_ids: set[int] | None = None

    def branches(self, schemas: Sequence[Any], types: Sequence[str] = TYPES) -> list[Branch]:
        """Return the alternatives for a value that must fit all of `schemas`."""
        branches = []
        for type_name in types:
            factors = [self._expand(schema, type_name, depth=0) for schema in schemas]
            branches += self._combine(factors, type_name)
        return branches

    def standalone(self, schema: Schema) -> Schema:
        """Return a copy of a schema made of the root's parts, which holds all that it refers to."""
        if self._subschema_ids is None:
            self._subschema_ids = {id(each.schema) for each in walk_schema(self.root, self._name)}
        subschema_ids = self._subschema_ids
        references: list[str] = []
        indexes: dict[str, int] = {}  # into `references`

        def copied(value: Any) -> Any:
            if isinstance(value, list):
                return [copied(item) for item in value]
            if not isinstance(value, dict):
                return value
            copy = {key: copied(item) for key, item in value.items()}
            if id(value) in subschema_ids:  # and so not a constant that looks like a schema
                for keyword in ("$defs", "definitions", "$id", "$schema", "x-guidance"):
                    copy.pop(keyword, None)
                if "$ref" in value:
                    if value["$ref"] not in indexes:
                        indexes[value["$ref"]] = len(references)
                        references.append(value["$ref"])
                    copy["$ref"] = f"#/$defs/{indexes[value['$ref']]}"
            return copy

        self.count_reading(len(json.dumps(schema)))
        whole = copied(schema)
        for index, reference in enumerate(references):  # which grows as its targets are copied
            target = self._resolve(reference)
            self.count_reading(len(json.dumps(target)))
            whole.setdefault("$defs", {})[str(index)] = copied(target)
        return whole

    def count_reading(self, characters: int) -> None:
        """Refuse the schema if it has been read over too often."""
        self._characters_left -= characters
        if self._characters_left < 0:
            raise self.refusal("too many alternatives or references for its size")

    def refuse_keywords(self, branch: Branch, keywords: Sequence[str] = ()) -> None:
        """Refuse a branch that has any of these keywords, or that a oneOf may rule out."""
        found = [keyword for keyword in keywords if branch.values_of(keyword)]
        if branch.may_overlap:
            found.append("oneOf")
        if found:
            raise self.refusal(f"the keyword {found[0]!r}")

    def refusal(self, what: str) -> OptionError:
        return OptionError(
            f"{self._name} has {what}, which redraft cannot enforce in this model's format of "
            "calls. Remove it, or call the tool without strict and with tool_choice auto.",
            param=self._name,
        )

    def _expand(self, schema: Any, type_name: str, depth: int) -> list[Branch]:
        if not isinstance(schema, dict):
            return [] if schema is False else [Branch(type_name)]
        if not _allows(schema, type_name):
            return []
        known = self._known.get((id(schema), type_name))
        if known is not None:
            for branch in known:
                self._count_branch(branch)
            return known
        if depth > _MAX_DEPTH:
            raise self.refusal("references that are nested too deeply")

        def expand_all(keyword: str) -> list[list[Branch]]:
            subschemas = schema.get(keyword, [])
            if not isinstance(subschemas, list):
                raise self.refusal(f"the keyword {keyword!r} with no list")
            return [self._expand(each, type_name, depth + 1) for each in subschemas]

        factors = [[Branch(type_name, (schema,))], *expand_all("allOf")]
        if "$ref" in schema:
            factors.append(self._expand(self._resolve(schema["$ref"]), type_name, depth + 1))
        if "anyOf" in schema:
            factors.append(list(chain(*expand_all("anyOf"))))
        if "oneOf" in schema:
            factors.append(_mark_overlaps(list(chain(*expand_all("oneOf")))))
        branches = self._combine(factors, type_name)
        self._known[id(schema), type_name] = branches
        return branches

    def _combine(self, factors: list[list[Branch]], type_name: str) -> list[Branch]:
        """Return a branch for each way to choose one from every factor."""
        branches = []
        for choice in product(*factors):
            parts = tuple(chain(*(branch.parts for branch in choice)))
            self._work_left -= 1 + len(parts)
            if self._work_left < 0:
                raise self.refusal("too many alternatives")
            combined = Branch(type_name, parts, any(branch.may_overlap for branch in choice))
            self._count_branch(combined)
            if combined.constants != []:
                branches.append(combined)
        return branches

    def _count_branch(self, branch: Branch) -> None:
        values = [branch.values_of(keyword) for keyword in _LONG_KEYWORDS]
        self.count_reading(len(branch.parts) + len(json.dumps(values)))

    def _resolve(self, reference: Any) -> Any:
        is_pointer = isinstance(reference, str) and (reference == "#" or reference[:2] == "#/")
        target = resolve_pointer(self.root, reference) if is_pointer else None
        if target is None:
            raise self.refusal(f"the reference {reprlib.repr(reference)}")
        return target


def type_of(value: Any) -> str:
    """Return which of `TYPES` a JSON value has."""
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
        case list():
            return "array"
    return "object"


def _allows(schema: Schema, type_name: str) -> bool:
    declared = schema.get("type", type_name)
    names = declared if isinstance(declared, list) else [declared]
    return type_name in names or (type_name == "number" and "integer" in names)


def _properties(schema: Schema) -> dict[Any, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _mark_overlaps(branches: list[Branch]) -> list[Branch]:
    """A oneOf's branches of one type are known to be apart only if each lists other constants."""
    lists = [branch.constants for branch in branches]
    spellings = [json.dumps(value) for constants in lists for value in constants or ()]
    if len(branches) < 2 or (None not in lists and len(set(spellings)) == len(spellings)):
        return branches
    return [branch._replace(may_overlap=True) for branch in branches]
