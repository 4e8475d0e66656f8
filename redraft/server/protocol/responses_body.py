"""The body of POST /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import Field

from redraft.checks import Flag, Rule, integers, one_of
from redraft.server.protocol.bodies import GenerationBody, ReasoningEffort, TemplateFields
from redraft.server.protocol.fields import IGNORED_FIELDS, NEUTRAL_VALUES
from redraft.server.protocol.formats import TextFormat
from redraft.server.protocol.messages import MAX_MESSAGES, ROLES, CalledFunction, Content
from redraft.server.protocol.objects import OptionalText, RequestObject, Text, list_of, tagged_union
from redraft.server.protocol.responses_tools import TOOLS, ResponsesTool
from redraft.server.protocol.tools import ToolChoice

# A client sends back the items of an earlier response with the labels that they had there.
_IGNORED_IN_ITEMS = IGNORED_FIELDS | {"id", "status", "phase"}
_NEUTRAL_IN_CALLS = NEUTRAL_VALUES | {"caller": ({"type": "direct"},), "async": (False,)}


class MessageItem(RequestObject):
    label = "A message"
    ignored_fields = _IGNORED_IN_ITEMS

    type: Literal["message"] = "message"
    role: Annotated[str, one_of(ROLES)]
    content: Content


class CallItem(CalledFunction):
    ignored_fields = _IGNORED_IN_ITEMS | CalledFunction.ignored_fields
    neutral_values = _NEUTRAL_IN_CALLS

    type: Literal["function_call"]
    call_id: Text
    namespace: OptionalText = None


class ResultItem(RequestObject):
    label = "A call's output"
    ignored_fields = _IGNORED_IN_ITEMS
    neutral_values = _NEUTRAL_IN_CALLS

    type: Literal["function_call_output"]
    call_id: Text
    namespace: OptionalText = None
    name: OptionalText = None
    output: Content


class ReasoningItem(RequestObject):
    label = "A reasoning item"
    ignored_fields = _IGNORED_IN_ITEMS | {"summary", "encrypted_content"}  # which only OpenAI reads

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
    ignored_fields = IGNORED_FIELDS | {"summary", "generate_summary"}  # the thought is given whole
    neutral_values = NEUTRAL_VALUES | {"context": ("auto",), "mode": ("standard",)}

    effort: ReasoningEffort = None


class TextOptions(RequestObject):
    label = "text"

    format: TextFormat | None = None


# None of these adds anything. Clients ask for encrypted reasoning to send it back, and here
# they send back its text. The rest are about hosted tools.
_Included = Annotated[
    str,
    one_of(
        (
            "reasoning.encrypted_content",
            "web_search_call.results",
            "web_search_call.action.sources",
            "file_search_call.results",
            "code_interpreter_call.outputs",
        )
    ),
]


class ResponsesBody(GenerationBody, TemplateFields):
    neutral_values = NEUTRAL_VALUES | {
        "background": (False,),
        "top_logprobs": (0,),
        "stream_options": ({}, {"include_obfuscation": False}, {"include_obfuscation": True}),
    }
    ignored_fields = IGNORED_FIELDS | {"max_tool_calls"}  # it counts only OpenAI's built-in tools

    input: Annotated[list[InputItem], _INPUT]
    instructions: OptionalText = None
    max_output_tokens: Annotated[int | None, integers(1)] = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    tools: Annotated[list[ResponsesTool], TOOLS] = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Flag = True
    truncation: Annotated[str, one_of(("disabled", "auto"))] = "disabled"
    include: Annotated[list[str], list_of(_Included, "names", 16)] = Field([])
