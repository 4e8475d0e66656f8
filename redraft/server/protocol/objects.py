"""The base of every object in a request's body, and the types that their fields share."""

import json
import operator
import reprlib
from collections.abc import Callable, Mapping
from functools import reduce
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
from redraft.server.protocol.fields import IGNORED_FIELDS, NEUTRAL_VALUES

Json = dict[str, Any]
# A Rule has the type that pydantic checks, and the words that complete "FIELD must be ...".
Text = Annotated[str, Rule(StrictStr, "a string")]
OptionalText = Annotated[str | None, Rule(StrictStr, "a string")]


def _check_finite(schema: Json) -> Json:
    json.dumps(schema, allow_nan=False)  # a number such as 1e999 has been read as infinity
    return schema


_FiniteJson = Annotated[Json, AfterValidator(_check_finite)]
Schema = Annotated[Json, Rule(_FiniteJson, "a JSON schema, as an object with finite numbers")]


class RequestObject(BaseModel):
    """It refuses a field that it does not declare, unless the field cannot affect the answer."""

    label: ClassVar[str] = "The body"  # what a refusal calls this object
    ignored_fields: ClassVar[set[str]] = IGNORED_FIELDS  # taken with any value
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = NEUTRAL_VALUES  # with these alone

    @model_validator(mode="before")
    @classmethod
    def _check_fields(cls, value: object, info: ValidationInfo) -> Json:
        """The validation's context must be the name of the served model."""
        if not isinstance(value, dict):
            raise PydanticCustomError("must_be", "a JSON object")
        # A null asks for the field's default.
        sent = {name: item for name, item in value.items() if item is not None}
        declared = {field.alias or name: field for name, field in cls.model_fields.items()}
        for name, item in sent.items():
            if name not in declared and not cls._is_harmless(name, item):
                problem = f"{cls.label} has {reprlib.repr(name)}, which redraft does not support."
                raise ApiError(
                    400, f"{problem} Drop it.", param=name[:64], code="unsupported_parameter"
                )
        model_name = info.context
        if sent.get("model", "") not in ("", model_name):
            message = f"This server has the model {model_name!r} alone. Ask for that."
            raise ApiError(404, message, param="model", code="model_not_found")
        # A missing field is given None, so that its own rule refuses it and says what it takes.
        required = {name: None for name, field in declared.items() if field.is_required()}
        return required | sent

    @classmethod
    def _is_harmless(cls, name: str, value: object) -> bool:
        return name in cls.ignored_fields or value in cls.neutral_values.get(name, ())


def list_of(item_type: Any, noun: str, max_length: int, min_length: int = 0) -> Rule:
    """Return the rule for a bounded list. `noun` is what a refusal calls its items."""
    limits = Field(min_length=min_length, max_length=max_length, fail_fast=True)
    wanted = f"a list of {min_length} to {max_length} {noun}"
    return Rule(Annotated[list[item_type], limits], wanted)


def tagged_union(
    classes: Mapping[str, Any], default_type: str, tag_of: Callable[[str], str] = str
) -> Any:
    """Return the type of an object whose `type` field chooses among `classes`.

    A plain union would try them all, and its refusal would not say what is wrong. `tag_of` turns
    a type into a key of `classes`, where several types share a class.
    """

    def type_of(value: Any) -> str | None:
        if not isinstance(value, dict):
            return None
        name = value.get("type") or default_type
        return tag_of(name) if isinstance(name, str) else None

    members: list[Any] = [Annotated[cls, Tag(name)] for name, cls in classes.items()]
    wanted = f"an object whose type is one of {', '.join(classes)}"
    discriminator = Discriminator(type_of, custom_error_type="must_be", custom_error_message=wanted)
    return Annotated[reduce(operator.or_, members), discriminator]
