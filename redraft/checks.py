"""Rules for the values that users pass. pydantic checks them, and a refusal says what they take."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from numbers import Integral
from types import NoneType
from typing import Annotated, Any, Literal, get_args

import pydantic
from pydantic import AfterValidator, Field, StrictBool, StrictStr, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from redraft.errors import OptionError

_LONGEST_QUOTE = 120  # characters of a refused value


@dataclass(frozen=True)
class Rule:
    """The values that an option takes, and the words with which any other is refused.

    A rule goes in an annotation, as in `beams: Annotated[int | None, integers(1, 64)]`.
    """

    kind: Any  # the type that pydantic checks
    wanted: str  # completes "NAME must be ..."
    prepare: Callable[[Any], Any] = lambda value: value  # turns other spellings into `kind`
    metavar: str | None = None  # what stands for the value in --help
    documented: Any = None  # the type that a JSON schema shows, where it is not `kind`

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        is_optional = NoneType in get_args(source)
        kind = self.kind | None if is_optional else self.kind
        validator = WrapValidator(self._check, self.documented or self.kind)
        return handler.generate_schema(Annotated[kind, validator])

    def _check(self, value: object, check: Callable[[object], object]) -> object:
        try:
            return check(self.prepare(value))
        except ValidationError as failure:
            if failure.errors()[0]["type"] == "must_be":  # an inner rule's message is more exact
                raise
            raise PydanticCustomError("must_be", self.wanted) from None


def integers(low: int, high: int | None = None) -> Rule:
    span = f"of at least {low}" if high is None else f"from {low} to {high}"
    limits = Field(strict=True, ge=low, le=high)
    return Rule(Annotated[int, limits], f"an integer {span}", prepare=_to_builtin_int)


def numbers(low: float, high: float, *, above: bool = False, metavar: str | None = None) -> Rule:
    """With `above`, `low` itself is refused."""
    if above:
        wanted = f"a number above {low:g} and at most {high:g}"
        limits = Field(strict=True, gt=low, le=high)
    else:
        wanted = f"a number from {low:g} to {high:g}"
        limits = Field(strict=True, ge=low, le=high)
    return Rule(Annotated[float, limits], wanted, prepare=_to_builtin_int, metavar=metavar)


def one_of(choices: Iterable[str], aliases: Mapping[str, str] | None = None) -> Rule:
    """`aliases` maps other spellings to the choices that they stand for."""

    def to_choice(value: object) -> object:
        return aliases.get(value, value) if aliases and isinstance(value, str) else value

    wanted = f"one of {', '.join(choices)}"
    return Rule(Literal[*choices], wanted, prepare=to_choice, metavar="|".join(choices))


def strings(wanted: str, longest: int | None = None, metavar: str | None = None) -> Rule:
    """Accept a string that is not empty, of at most `longest` characters."""
    # After a validator, pydantic measures with len(), and so accepts a path that is not UTF-8.
    length = Field(min_length=1, max_length=longest)
    return Rule(Annotated[StrictStr, AfterValidator(str), length], wanted, metavar=metavar)


def lists(entry: Any, wanted: str, most: int | None = None, metavar: str | None = None) -> Rule:
    """Accept any collection of `entry`, such as a range or a set, as a tuple. None is empty."""
    kind = Annotated[tuple[entry, ...], Field(strict=True, max_length=most, fail_fast=True)]
    entries = f"at most {most:,} {wanted}" if most else wanted
    return Rule(kind, f"a list of {entries}", prepare=_to_tuple, metavar=metavar)


Flag = Annotated[bool, Rule(StrictBool, "True or False")]
_adapter: Callable[[Any], pydantic.TypeAdapter[Any]] = cache(pydantic.TypeAdapter)


def validate(kind: Any, value: object, name: str, context: object = None) -> Any:
    """Return `value` as pydantic makes it, or refuse it, naming the part that is wrong."""
    try:
        return _adapter(kind).validate_python(value, context=context)
    except ValidationError as failure:
        error = failure.errors()[0]
    wanted = error["msg"].removeprefix("Input should be ")
    location = error["loc"]
    # The outermost field, such as "messages" for "messages[0].role".
    field = location[0] if location and isinstance(location[0], str) else name
    raise refusal(_place_name(location, name), wanted, error["input"], param=field)


def validate_fields(record: Any) -> None:
    """Check a frozen dataclass as it is made, and keep each value as pydantic makes it."""
    record_class: Any = type(record)
    validated = validate(_pydantic_model(record_class), vars(record), "The options")
    vars(record).update(validated)


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    return validate(Annotated[int, integers(low, high)], value, name)


def flag(name: str, value: object) -> bool:
    return validate(Flag, value, name)


def refusal(name: str, wanted: str, value: object, param: str | None = None) -> OptionError:
    quoted = reprlib.repr(value)
    if len(quoted) > _LONGEST_QUOTE:
        quoted = f"{quoted[:_LONGEST_QUOTE]}..."
    return OptionError(f"{name} must be {wanted}, not {quoted}.", param=param or name)


def _place_name(location: tuple[int | str, ...], name: str) -> str:
    """Write pydantic's location of an error within `name` as a user would: "messages[0].role"."""
    if "[key]" in location:
        return f"Each key of {location[0]}"
    path = "".join(f"[{step}]" if str(step).isdigit() else f".{step}" for step in location)
    if path.startswith("."):  # a field's own name is enough
        return path.removeprefix(".") or name
    return name + path


@cache
def _pydantic_model(record_class: Any) -> type[pydantic.BaseModel]:
    """Return a model with the fields of a dataclass."""
    annotations: dict[str, Any] = {field.name: field.type for field in fields(record_class)}
    return pydantic.create_model("Options", **annotations)


def _to_builtin_int(value: object) -> object:
    """Convert numpy's integers, which strict validation would refuse along with "1" and True."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    return value


def _to_tuple(value: object) -> object:
    if value is None:
        return ()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(value)
    return value
