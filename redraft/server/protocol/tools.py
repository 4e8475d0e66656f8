"""The tools that a request offers, and its choice among them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, StrictStr

from redraft.checks import Flag, Rule, one_of
from redraft.errors import OptionError
from redraft.runtime.constraints.schemas import Enforced, enforce
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol.objects import Json, OptionalText, RequestObject, Schema

_NAME = Rule(
    Annotated[StrictStr, Field(pattern=r"^[a-zA-Z0-9_.-]{1,128}$")],
    "1 to 128 letters, digits, underscores, dots and hyphens",
)
_FunctionType = Annotated[str, one_of(("function",))]
_VALID_CHOICES = "none, auto, required, or an object that names a function or the allowed_tools"
ToolChoice = Annotated[Any, Rule(Literal["none", "auto", "required"] | Json, _VALID_CHOICES)]
# With any of these keywords, a schema may need keys that its `properties` does not list.
_KEYWORDS_THAT_ADD_KEYS = {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}


class Function(RequestObject):
    label = "A tool"

    name: Annotated[str, _NAME]
    description: OptionalText = None
    parameters: Schema | None = None
    strict: Flag = False

    def to_engine_tool(self) -> Json:
        """Return what the chat template shows to the model."""
        function = self.model_dump(include={"name", "description", "parameters"})
        return {"type": "function", "function": function}

    def arguments_schema(self) -> Enforced:
        """Return the schema of its arguments, in the form that a grammar can enforce."""
        schema: Json = {"type": "object"} | (self.parameters or {"properties": {}})
        if schema["type"] != "object":
            raise OptionError(
                f"tools has {self.name}, whose parameters must have the type object.", param="tools"
            )
        # Schemas made from a signature seldom forbid other keys, and a small model invents some.
        if _lists_every_key(schema):
            schema = {"additionalProperties": False} | schema
        return enforce(schema, f"tools.{self.name}.parameters")


class ChatTool(RequestObject):
    label = "A tool"

    type: _FunctionType = "function"
    function: Function


class ToolSelection(NamedTuple):
    tools: list[Function]  # those that the model may call
    required: bool  # whether it must call one


def select_tools(tool_choice: str | Json, offered: Sequence[Function]) -> ToolSelection:
    """Apply a request's `tool_choice` to its tools."""
    by_name = {tool.name: tool for tool in offered}
    if len(by_name) < len(offered):
        raise OptionError("tools has two functions with the same name. Rename one.", param="tools")

    match tool_choice:
        case "none":
            return ToolSelection([], required=False)
        case "auto" | "required":
            names = list(by_name)
            required = tool_choice == "required"
        case {"type": "function"}:
            names = [_function_name(tool_choice)]
            required = True
        # A chat nests the allowed tools in an object of their own, and /v1/responses does not.
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*allowed]}} | {
            "type": "allowed_tools",
            "mode": mode,
            "tools": [*allowed],
        } if mode in ("auto", "required") and len(allowed) <= MAX_TOOLS:
            names = [_function_name(tool) for tool in allowed]
            required = mode == "required"
        case _:
            raise OptionError(f"tool_choice must be {_VALID_CHOICES}.", param="tool_choice")

    for name in names:
        if name not in by_name:
            raise OptionError(
                f"tool_choice names {name[:128]!r}, which is not in tools. Add it.",
                param="tool_choice",
            )
    if required and not names:
        raise OptionError(
            "tool_choice requires a call, but there is no tool to call. Give tools.",
            param="tool_choice",
        )
    unique_names = dict.fromkeys(names)
    return ToolSelection([by_name[name] for name in unique_names], required)


def _lists_every_key(schema: Json) -> bool:
    """Whether an object can fit the schema with no keys but those in its `properties`."""
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        return False
    if schema.keys() & _KEYWORDS_THAT_ADD_KEYS:
        return False
    return all(str(key) in properties for key in required)


def _function_name(reference: Any) -> str:
    """A chat nests the name in an object of its own, and /v1/responses does not."""
    match reference:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
        case {"type": "function", "name": str(name)}:
            return name
    raise OptionError("tool_choice must give each function's type and name.", param="tool_choice")
