"""The forms that a request may set for its answer: OpenAI's formats, and vLLM's."""

from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import Field, StrictStr
from pydantic_core import from_json

from redraft.checks import Flag, Rule, one_of
from redraft.errors import OptionError
from redraft.runtime.constraints.json_rules import JsonRules
from redraft.server.protocol.objects import Json, Object, OptionalText, Schema

_ANY_OBJECT = {"type": "object"}
_Type = Annotated[str, one_of(("text", "json_object", "json_schema"))]
_Strings = Annotated[list[StrictStr], Field(min_length=1, fail_fast=True)]


class Format(NamedTuple):
    source: str  # the request's field, for a refusal to name
    name: str  # the field of SamplingParams
    value: Any
    json_rules: JsonRules | None = None  # for the JSON within a grammar


class NamedSchema(Object):
    called = "A format"
    name: OptionalText = None
    description: OptionalText = None
    strict: Flag = True  # a schema is enforced in either case
    definition: Schema | None = Field(None, alias="schema")


class ResponseFormat(Object):
    called = "response_format"
    type: _Type
    json_schema: NamedSchema | None = None

    def formats(self) -> list[Format]:
        return _formats(
            "response_format", self.type, self.json_schema or NamedSchema.model_construct()
        )


class TextFormat(NamedSchema):
    type: _Type

    def formats(self) -> list[Format]:
        return _formats("text.format", self.type, self)


def _parsed(schema: object) -> object:
    with suppress(ValueError):
        return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    return schema


class StructuredOutputs(Object):
    called = "structured_outputs"
    neutral = {  # noqa: RUF012
        **dict.fromkeys(("disable_any_whitespace", "disable_fallback"), (True, False)),
        "disable_additional_properties": (False,),
    }
    json_schema: Annotated[
        Json | None,
        Rule(Json, "a JSON schema, as an object or its text", _parsed, None, Json | str),
    ] = Field(None, alias="json")
    json_object: Flag = False
    regex: OptionalText = None
    choice: Annotated[list[str] | None, Rule(_Strings, "a list of one or more strings")] = None
    grammar: OptionalText = None

    def formats(self) -> list[Format]:
        given = [
            ("json", "json_schema", self.json_schema),
            ("json_object", "json_schema", _ANY_OBJECT if self.json_object else None),
            *((name, name, getattr(self, name)) for name in ("regex", "choice", "grammar")),
        ]
        return [
            Format(f"structured_outputs.{key}", name, value)
            for key, name, value in given
            if value is not None
        ]


def only_format(*given: ResponseFormat | TextFormat | StructuredOutputs | None) -> Format | None:
    formats = [found for each in given if each for found in each.formats()]
    if len(formats) > 1:
        first, second = (each.source for each in formats[:2])
        raise OptionError(f"{second} cannot be used with {first}. Drop one of the two.")
    return formats[0] if formats else None


def _formats(source: str, kind: str, named: NamedSchema) -> list[Format]:
    if (named.definition is None) == (kind == "json_schema"):
        raise OptionError(f"{source} needs both the type json_schema and a schema, or neither.")
    schema = _ANY_OBJECT if named.definition is None else named.definition
    return [] if kind == "text" else [Format(source, "json_schema", schema)]
