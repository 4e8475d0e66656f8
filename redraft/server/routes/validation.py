"""Parsing a request's body, and turning the engine's refusals into HTTP errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from pydantic_core import from_json

from redraft import checks
from redraft.errors import BusyError, ContextError, InputError, OptionError, PromptError
from redraft.server.errors import ApiError
from redraft.server.protocol.objects import RequestObject

BodyT = TypeVar("BodyT", bound=RequestObject)
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


def parse_body(data: bytes, body_type: type[BodyT], model_name: str) -> BodyT:
    """Call it within `as_api_errors`, since a field of the wrong type raises an OptionError."""
    try:
        fields = from_json(data.removeprefix(_BYTE_ORDER_MARK), allow_inf_nan=False)
    except ValueError as cause:
        raise ApiError(400, f"The body is not valid JSON: {cause}.") from None
    return checks.validate(body_type, fields, "The body", model_name)


@contextmanager
def as_api_errors(body_type: type[RequestObject], prompt_field: str) -> Iterator[None]:
    """Turn a refusal in the block into an ApiError, whose `param` is a field of `body_type`."""
    try:
        yield
    except BusyError as cause:
        raise ApiError(429, str(cause), code="too_many_constraints") from None
    except PromptError as cause:
        param = _field_at_fault(cause, body_type) or prompt_field
        code = "context_length_exceeded" if isinstance(cause, ContextError) else None
        raise ApiError(400, str(cause), param=param, code=code) from None
    except OptionError as cause:
        raise ApiError(400, str(cause), param=_field_at_fault(cause, body_type)) from None


def _field_at_fault(error: InputError, body_type: type[RequestObject]) -> str | None:
    """The body's own field, such as "text" for an error whose `param` is "text.format"."""
    field = (error.param or "").partition(".")[0]
    return field if field in body_type.model_fields else None
