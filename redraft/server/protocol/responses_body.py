"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import Field

from redraft.checks import Flag, Rule, integers, one_of
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol.bodies import GenerationBody, ReasoningEffort, TemplateFields
from redraft.server.protocol.fields import IGNORED_FIELDS, NEUTRAL_VALUES
from redraft.server.protocol.formats import TextFormat
from redraft.server.protocol.messages import MAX_MESSAGES, ROLES, CalledFunction, Content
from redraft.server.protocol.objects import OptionalText, RequestObject, Text, list_of, tagged_union
from redraft.server.protocol.tools import ResponsesTool, ToolChoice

# A client sends back the items of an earlier response with the labels that they had there.
_IGNORED_IN_ITEMS = IGNORED_FIELDS | {"id", "status", "phase"}


class MessageItem(RequestObject):
    label = "A message"
    ignored_fields = _IGNORED_IN_ITEMS

    type: Literal["message"] = "message"
    role: Annotated[str, one_of(ROLES)]
    content: Content


class CallItem(CalledFunction):
    ignored_fields = _IGNORED_IN_ITEMS | CalledFunction.ignored_fields

    type: Literal["function_call"]
    call_id: Text


class ResultItem(RequestObject):
    label = "A call's output"
    ignored_fields = _IGNORED_IN_ITEMS

    type: Literal["function_call_output"]
    call_id: Text
    name: OptionalText = None
    output: Content


class ReasoningItem(RequestObject):
    label = "A reasoning item"
    ignored_fields = _IGNORED_IN_ITEMS | {"summary"}

    type: Literal["reasoning"]
    content: Content = None


InputItem = MessageItem | ReasoningItem | CallItem | ResultItem
_ITEM_CLASSES = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": CallItem,
    "function_call_output": ResultItem,
}


def _as_items(value: Any) -> Any:
    """A string stands for one message from the user."""
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


_ITEMS = list_of(
    tagged_union(_ITEM_CLASSES, default_type="message"), "items", MAX_MESSAGES, min_length=1
)
_INPUT = Rule(
    _ITEMS.kind, f"a string, or {_ITEMS.wanted}", prepare=_as_items, documented=str | _ITEMS.kind
)


class Reasoning(RequestObject):
    label = "reasoning"
    neutral_values = NEUTRAL_VALUES | {"summary": ("auto",)}  # the thought is given whole

    effort: ReasoningEffort = None


class TextOptions(RequestObject):
    label = "text"

    format: TextFormat | None = None


class ResponsesBody(GenerationBody, TemplateFields):
    neutral_values = NEUTRAL_VALUES | {
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        # Clients ask for encrypted reasoning to send it back. Here they send back its text.
        "include": ([], ["reasoning.encrypted_content"]),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_obfuscation": True}),
    }
    ignored_fields = IGNORED_FIELDS | {"max_tool_calls"}  # it counts only OpenAI's built-in tools

    input: Annotated[list[InputItem], _INPUT]
    instructions: OptionalText = None
    max_output_tokens: Annotated[int | None, integers(1)] = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    tools: Annotated[list[ResponsesTool], list_of(ResponsesTool, "tools", MAX_TOOLS)] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Flag = True
