"""The formats that a request may set for its answer, as OpenAI and vLLM each spell them."""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, StrictStr
from pydantic_core import from_json

from redraft.checks import Flag, Rule, one_of
from redraft.errors import OptionError
from redraft.runtime.constraints.json_rules import JsonRules
from redraft.server.protocol.objects import Json, OptionalText, RequestObject, Schema

_ANY_OBJECT = {"type": "object"}
_FormatType = Annotated[str, one_of(("text", "json_object", "json_schema"))]
_Strings = Annotated[list[StrictStr], Field(min_length=1, fail_fast=True)]


class ConstraintSpec(NamedTuple):
    """A constraint on the answer, not yet compiled."""

    request_field: str  # where the client asked for it, for a refusal to name
    sampling_field: str  # the field of SamplingParams that takes `value`
    value: Any
    json_rules: JsonRules | None = None  # for the JSON within a grammar


class NamedSchema(RequestObject):
    label = "A format"

    name: OptionalText = None
    description: OptionalText = None
    strict: Flag = True  # a schema is enforced in either case
    definition: Schema | None = Field(None, alias="schema")


class ResponseFormat(RequestObject):
    """The format of a chat or a completion."""

    label = "response_format"

    type: _FormatType
    json_schema: NamedSchema | None = None

    def constraints(self) -> list[ConstraintSpec]:
        schema = self.json_schema.definition if self.json_schema else None
        return _json_constraints("response_format", self.type, schema)


class TextFormat(NamedSchema):
    """The format of a response."""

    type: _FormatType

    def constraints(self) -> list[ConstraintSpec]:
        return _json_constraints("text.format", self.type, self.definition)


def _parse_if_text(schema: object) -> object:
    """Text that is not JSON is returned as it is, for the field's rule to refuse."""
    if not isinstance(schema, str):
        return schema
    try:
        return from_json(schema, allow_inf_nan=False)
    except ValueError:
        return schema


_SCHEMA_OR_ITS_TEXT = Rule(
    Json, "a JSON schema, as an object or its text", prepare=_parse_if_text, documented=Json | str
)


class StructuredOutputs(RequestObject):
    """vLLM's constraints, of which a request may give one."""

    label = "structured_outputs"
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {
        "disable_any_whitespace": (True, False),
        "disable_fallback": (True, False),
        "disable_additional_properties": (False,),
    }

    json_schema: Annotated[Json | None, _SCHEMA_OR_ITS_TEXT] = Field(None, alias="json")
    json_object: Flag = False
    regex: OptionalText = None
    choice: Annotated[list[str] | None, Rule(_Strings, "a list of one or more strings")] = None
    grammar: OptionalText = None

    def constraints(self) -> list[ConstraintSpec]:
        any_object = _ANY_OBJECT if self.json_object else None
        candidates = [
            ConstraintSpec("structured_outputs.json", "json_schema", self.json_schema),
            ConstraintSpec("structured_outputs.json_object", "json_schema", any_object),
            ConstraintSpec("structured_outputs.regex", "regex", self.regex),
            ConstraintSpec("structured_outputs.choice", "choice", self.choice),
            ConstraintSpec("structured_outputs.grammar", "grammar", self.grammar),
        ]
        return [constraint for constraint in candidates if constraint.value is not None]


def requested_constraint(
    openai_format: ResponseFormat | TextFormat | None, structured_outputs: StructuredOutputs | None
) -> ConstraintSpec | None:
    """Return the constraint that a request asks for, if any. Two are refused."""
    constraints = []
    if openai_format:
        constraints += openai_format.constraints()
    if structured_outputs:
        constraints += structured_outputs.constraints()
    if len(constraints) > 1:
        first, second = constraints[:2]
        raise OptionError(
            f"{second.request_field} cannot be used with {first.request_field}. "
            "Drop one of the two.",
            param=second.request_field,
        )
    return constraints[0] if constraints else None


def _json_constraints(field: str, format_type: str, schema: Json | None) -> list[ConstraintSpec]:
    """Return no constraint for the type "text", and one for either type of JSON."""
    needs_schema = format_type == "json_schema"
    has_schema = schema is not None
    if needs_schema != has_schema:
        raise OptionError(
            f"{field} needs both the type json_schema and a schema, or neither.", param=field
        )
    if format_type == "text":
        return []
    return [ConstraintSpec(field, "json_schema", schema if has_schema else _ANY_OBJECT)]
