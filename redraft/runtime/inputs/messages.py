"""A chat's messages and tools as a template reads them, from the forms that OpenAI's API has."""

import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.errors import PromptError


def read_message(message: Any) -> Message:
    """A checked copy of the message, whose content is one string and which has no field of None."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _malformed(message)
    fields = {key: value for key, value in message.items() if value is not None}
    if fields["role"] == "assistant":
        fields.setdefault("content", "")
    if isinstance(fields.get("content"), list):
        fields["content"] = "\n".join(_text_of(part, message) for part in fields["content"])
    if not isinstance(fields.get("content"), str):
        raise _malformed(message)

    refusal = fields.pop("refusal", None)
    if refusal:
        content = fields["content"]
        fields["content"] = f"{content}\n{refusal}" if content else str(refusal)

    reasoning = fields.get("reasoning") or fields.get("reasoning_content")
    if reasoning:  # A template may read it under either name.
        fields["reasoning"] = reasoning
        fields["reasoning_content"] = reasoning

    calls = fields.pop("tool_calls", None)
    if calls:
        if not isinstance(calls, list | tuple):
            raise PromptError(f"tool_calls must be a list of calls, not {reprlib.repr(calls)}.")
        fields["tool_calls"] = [_read_call(call) for call in calls]
    return fields


def read_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """The tool with its three usual fields, since some templates fail if one is missing.

    `strict` is left out, because it is not meant for the model.
    """
    function = tool.get("function")
    if not isinstance(function, Mapping):
        return tool
    fields = {
        "name": function.get("name"),
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
    }
    for key, value in function.items():
        if key not in fields and key != "strict":
            fields[key] = value
    return {"type": "function", "function": fields}


def _read_call(call: Any) -> Mapping[str, Any]:
    """The call with its arguments parsed. It may hold a function, or be the function itself."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise PromptError(f"A call of a tool needs a function: {reprlib.repr(call)}")
    function = {**function, "arguments": _parsed_arguments(function.get("arguments"))}
    return {**call, "function": function} if "function" in call else function


def _parsed_arguments(arguments: Any) -> Any:
    """Templates take a call's arguments as a dict. A text that is no JSON object stays a text."""
    if not isinstance(arguments, str):
        return arguments or {}
    text = arguments.strip() or "{}"
    try:
        parsed = from_json(text, allow_inf_nan=False)
    except ValueError:
        return text
    return parsed if isinstance(parsed, dict) else text


def _text_of(part: Any, message: Any) -> str:
    """The text of one part of a message's content."""
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise _malformed(message)


def _malformed(message: Any) -> PromptError:
    return PromptError(
        f"A chat message needs a role and a content, both strings: {reprlib.repr(message)}"
    )
