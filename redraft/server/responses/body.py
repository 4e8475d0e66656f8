"""The body of a request for a response."""

from typing import Annotated, Any, Literal

from pydantic import Field

from redraft.checks import Flag, Rule, integers, one_of
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol.bodies import Body, Effort, Templated
from redraft.server.protocol.fields import IGNORED, NEUTRAL
from redraft.server.protocol.formats import TextFormat
from redraft.server.protocol.messages import MAX_MESSAGES, ROLES, CalledFunction, Content
from redraft.server.protocol.objects import Object, OptionalText, Text, list_of, one_kind_of
from redraft.server.protocol.tools import ResponsesTool, ToolChoice

_LABELS = IGNORED | {"id", "status", "phase"}  # of an earlier response's items


class MessageItem(Object):
    called, ignored = "A message", _LABELS
    type: Literal["message"] = "message"
    role: Annotated[str, one_of(ROLES)]
    content: Content


class CallItem(CalledFunction):
    ignored = _LABELS | CalledFunction.ignored
    type: Literal["function_call"]
    call_id: Text


class ResultItem(Object):
    called, ignored = "A call's output", _LABELS
    type: Literal["function_call_output"]
    call_id: Text
    name: OptionalText = None
    output: Content


class ReasoningItem(Object):
    called, ignored = "A reasoning item", _LABELS | {"summary"}
    type: Literal["reasoning"]
    content: Content = None


_Item = one_kind_of(
    {
        **{"message": MessageItem, "reasoning": ReasoningItem},
        **{"function_call": CallItem, "function_call_output": ResultItem},
    },
    default="message",
)
_ITEMS = list_of(_Item, "items", MAX_MESSAGES, least=1)
_INPUT = Rule(
    _ITEMS.kind,
    f"a string, or {_ITEMS.wanted}",
    lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
    documented=str | _ITEMS.kind,
)


class Reasoning(Object):
    called, neutral = "reasoning", NEUTRAL | {"summary": ("auto",)}  # the thought is given whole
    effort: Effort = None


class TextOptions(Object):
    called = "text"
    format: TextFormat | None = None


class ResponsesBody(Body, Templated):
    neutral = NEUTRAL | {
        **{"background": (False,), "truncation": ("disabled",), "top_logprobs": (0,)},
        # That is for sending reasoning back, which here is done with its own text.
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_obfuscation": True}),
    }
    ignored = IGNORED | {"max_tool_calls"}  # which counts only OpenAI's built-in tools
    input: Annotated[list[Any], _INPUT]
    instructions: OptionalText = None
    max_output_tokens: Annotated[int | None, integers(1)] = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    tools: Annotated[list[ResponsesTool], list_of(ResponsesTool, "tools", MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Flag = True
