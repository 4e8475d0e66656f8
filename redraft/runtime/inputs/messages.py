"""A chat's messages and tools as a template reads them, from the forms that OpenAI's API has."""

import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.errors import PromptError

_REASONING = ("reasoning", "reasoning_content")  # templates spell it in either way


def read_message(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise _malformed(message)
    turn = {key: value for key, value in message.items() if value is not None}
    if turn["role"] == "assistant":
        turn.setdefault("content", "")
    if isinstance(turn.get("content"), list):
        turn["content"] = "\n".join(_text_of(part, message) for part in turn["content"])
    if not isinstance(turn.get("content"), str):
        raise _malformed(message)
    if refusal := turn.pop("refusal", None):
        turn["content"] = "\n".join(filter(None, [turn["content"], str(refusal)]))
    if reasoning := next(filter(None, map(turn.get, _REASONING)), None):
        turn |= dict.fromkeys(_REASONING, reasoning)
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise PromptError(f"tool_calls must be a list of calls, not {reprlib.repr(calls)}.")
        turn["tool_calls"] = [*map(_read_call, calls)]
    return turn


def read_tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some templates fail on a field that is missing, and `strict` is not for the model."""
    function = tool.get("function")
    if not isinstance(function, Mapping):
        return tool
    shown = {
        "name": function.get("name"),
        "description": function.get("description") or "",
        "parameters": function.get("parameters") or {"type": "object", "properties": {}},
    }
    others = {key: value for key, value in function.items() if key not in (*shown, "strict")}
    return {"type": "function", "function": shown | others}


def _read_call(call: Any) -> Mapping[str, Any]:
    """Templates take the arguments as an object. Any that a model spoilt stay as its text."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping):
        raise PromptError(f"A call of a tool needs a function: {reprlib.repr(call)}")
    arguments = function.get("arguments") or "{}"
    if isinstance(arguments, str):
        arguments = arguments.strip() or "{}"
        with suppress(ValueError):
            parsed = from_json(arguments, allow_inf_nan=False)
            arguments = parsed if isinstance(parsed, dict) else arguments
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function


def _text_of(part: Any, message: Any) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise _malformed(message)


def _malformed(message: Any) -> PromptError:
    return PromptError(
        f"A chat message needs a role and a content, both strings: {reprlib.repr(message)}"
    )
