"""An option is declared once, as a dataclass's field: `name: Annotated[type, rule, help]`."""

from collections.abc import Callable, Collection
from dataclasses import Field, fields
from inspect import Parameter, signature
from typing import Any, TypeVar, get_args

Function = TypeVar("Function", bound=Callable[..., Any])


def keywords_of(
    record: Any,
    annotate: Callable[[Field[Any]], Any] = lambda field: get_args(field.type)[0],
    without: Collection[str] = (),
) -> Callable[[Function], Function]:
    """Make a decorator that replaces `**options` in a signature with the fields of `record`.

    Only the signature that `help` and the CLI see is changed. `annotate` gives a field's
    annotation. Fields that the function already has, or that `without` names, are left out.
    A function may be given the fields of several records.
    """

    def decorate(function: Any) -> Any:
        original = signature(function)
        parameters = [
            parameter
            for parameter in original.parameters.values()
            if parameter.kind is not Parameter.VAR_KEYWORD
        ]
        keywords = [
            Parameter(
                field.name,
                Parameter.KEYWORD_ONLY,
                default=field.default,
                annotation=annotate(field),
            )
            for field in fields(record)
            if field.name not in original.parameters and field.name not in without
        ]
        # The new keywords go after the positional parameters, and before the function's keywords.
        ordered = sorted([*keywords, *parameters], key=lambda parameter: parameter.kind)
        function.__signature__ = original.replace(parameters=ordered)
        return function

    return decorate
