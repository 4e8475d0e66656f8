"""The tools that a request offers, and its choice among them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, StrictStr

from redraft.checks import Flag, Rule, one_of
from redraft.errors import OptionError
from redraft.runtime.constraints.schemas import Enforced, enforce
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol.objects import Json, Object, OptionalText, Schema

_NAME = Rule(
    Annotated[StrictStr, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")],
    "1 to 128 letters, digits, underscores, dots and hyphens",
)
_FunctionType = Annotated[str, one_of(("function",))]
_CHOICES = "none, auto, required, or an object that names a function or the allowed_tools"
ToolChoice = Annotated[Any, Rule(Literal["none", "auto", "required"] | Json, _CHOICES)]
_ADD_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}


class Function(Object):
    called = "A tool"
    name: Annotated[str, _NAME]
    description: OptionalText = None
    parameters: Schema | None = None
    strict: Flag = False

    @property
    def shown(self) -> Json:
        return {
            "type": "function",
            "function": self.model_dump(include={"name", "description", "parameters"}),
        }

    def enforced(self) -> Enforced:
        """The schema of its arguments, for a grammar."""
        schema: Json = {"type": "object"} | (self.parameters or {"properties": {}})
        if schema["type"] != "object":
            raise OptionError(f"tools has {self.name}, whose parameters must have the type object.")
        # Schemas made from a signature seldom forbid other keys, and a small model invents some.
        if _lists_every_key(schema):
            schema = {"additionalProperties": False} | schema
        return enforce(schema, f"tools.{self.name}.parameters")


class ChatTool(Object):
    called = "A tool"
    type: _FunctionType = "function"
    function: Function


class ResponsesTool(Function):
    neutral = Object.neutral | {"defer_loading": (False,), "async": (False,)}
    type: _FunctionType


class Choice(NamedTuple):
    tools: list[Function]  # that the model may call
    required: bool


def read_choice(choice: Any, offered: Sequence[Function]) -> Choice:
    """A chat nests what it names in an object of its own, and /v1/responses does not."""
    by_name = {tool.name: tool for tool in offered}
    if len(by_name) < len(offered):
        raise OptionError("tools has two functions with the same name. Rename one.")
    match choice:
        case "none" | "auto" | "required":
            mode, names = choice, [] if choice == "none" else [*by_name]
        case {"type": "function"}:
            mode, names = "required", [_name_in(choice)]
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*allowed]}} | {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [*allowed],
        } if mode in ("auto", "required") and len(allowed) <= MAX_TOOLS:
            names = [*map(_name_in, allowed)]
        case _:
            raise OptionError(f"tool_choice must be {_CHOICES}.")
    if unknown := [name for name in names if name not in by_name]:
        raise OptionError(f"tool_choice names {unknown[0][:128]!r}, which is not in tools. Add it.")
    if mode == "required" and not names:
        raise OptionError("tool_choice requires a call, but there is no tool to call. Give tools.")
    return Choice([by_name[name] for name in dict.fromkeys(names)], mode == "required")


def _lists_every_key(schema: Json) -> bool:
    named, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(named, dict) and isinstance(required, list)):
        return False
    return not schema.keys() & _ADD_PROPERTIES and all(str(key) in named for key in required)


def _name_in(named: Any) -> str:
    match named:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name)}:
            return name
    raise OptionError("tool_choice must give each function's type and name.")
