"""What every object in a request's body does: a field that it does not know is refused."""

import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    Discriminator,
    Field,
    StrictStr,
    Tag,
    ValidationInfo,
    model_validator,
)
from pydantic_core import PydanticCustomError

from redraft.checks import Rule
from redraft.server.errors import ApiError
from redraft.server.protocol.fields import IGNORED, NEUTRAL

Json = dict[str, Any]
SOME = Field(min_length=1, fail_fast=True)
Text = Annotated[str, Rule(StrictStr, "a string")]
OptionalText = Annotated[str | None, Rule(StrictStr, "a string")]


def _finite(schema: Json) -> Json:
    json.dumps(schema, allow_nan=False)  # a number such as 1e999 has been read as infinity
    return schema


_FiniteJson = Annotated[Json, AfterValidator(_finite)]
Schema = Annotated[Json, Rule(_FiniteJson, "a JSON schema, as an object with finite numbers")]


class Object(BaseModel):
    called: ClassVar[str] = "The body"
    neutral: ClassVar[dict[str, tuple[object, ...]]] = NEUTRAL
    ignored: ClassVar[set[str]] = IGNORED

    @model_validator(mode="before")
    @classmethod
    def _supported(cls, value: object, info: ValidationInfo) -> Json:
        """Drop the nulls, which ask for the default. A missing field is refused by its rule."""
        if not isinstance(value, dict):
            raise PydanticCustomError("must_be", "a JSON object")
        given = {name: item for name, item in value.items() if item is not None}
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        for name, item in given.items():
            if not (name in known or name in cls.ignored or item in cls.neutral.get(name, ())):
                problem = f"{cls.called} has {reprlib.repr(name)}, which redraft does not support."
                raise ApiError(400, f"{problem} Drop it.", name[:64], "unsupported_parameter")
        if given.get("model", "") not in ("", info.context):
            message = f"This server has the model {info.context!r} alone. Ask for that."
            raise ApiError(404, message, "model", "model_not_found")
        return {name: None for name, field in known.items() if field.is_required()} | given


def list_of(kind: Any, wanted: str, most: int, least: int = 0) -> Rule:
    limits = Field(min_length=least, max_length=most, fail_fast=True)
    return Rule(Annotated[list[kind], limits], f"a list of {least} to {most} {wanted}")


def one_kind_of(kinds: Mapping[str, Any], default: str | None = None) -> Any:
    """An object whose `type` chooses its class. A union's refusal would not say what is wrong."""

    def tag(value: Any) -> Any:
        kind = (value.get("type") or default) if isinstance(value, dict) else None
        return kind if isinstance(kind, str) else None

    first, *others = (Annotated[kind, Tag(name)] for name, kind in kinds.items())
    union: Any = first
    for other in others:
        union |= other
    wanted = f"an object whose type is one of {', '.join(kinds)}"
    return Annotated[
        union, Discriminator(tag, custom_error_type="must_be", custom_error_message=wanted)
    ]
