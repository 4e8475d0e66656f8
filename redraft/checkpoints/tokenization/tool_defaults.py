"""gpt-oss's template fails on a choice whose default is no string, such as `Literal[1, 2] = 1`."""

from collections.abc import Callable, Mapping
from typing import Any

from redraft.checkpoints.tokenization.call_formats import as_json

Tool = Mapping[str, Any]

_CHOICE = {"type": "integer", "description": "A size.", "enum": [1, 2], "default": 1}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "choose",
        "description": "Choose a size.",
        "parameters": {"type": "object", "properties": {"size": _CHOICE}, "required": []},
    },
}


def needs_text_defaults(renders: Callable[[Tool], bool]) -> bool:
    return not renders(_SAMPLE_TOOL) and renders(with_text_defaults(_SAMPLE_TOOL))


def with_text_defaults(tool: Tool) -> Tool:
    """Return the tool with the default of each choice written as JSON, if it is no string."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)} as parameters}}:
            rewritten = {key: _with_text_default(schema) for key, schema in properties.items()}
            function = {**tool["function"], "parameters": {**parameters, "properties": rewritten}}
            return {**tool, "function": function}
    return tool


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return {**schema, "default": as_json(schema["default"])}
    return schema
