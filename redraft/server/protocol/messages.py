"""A chat's messages in a request, and the dicts in which the engine takes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from pydantic_core import PydanticCustomError

from redraft.checks import Rule, one_of
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol.fields import IGNORED_FIELDS
from redraft.server.protocol.objects import Json, OptionalText, RequestObject, Text, list_of

MAX_MESSAGES = 4096
ROLES = ("system", "developer", "user", "assistant")  # and, in a chat only, "tool"


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str


_Part = str | TextPart | RefusalPart
_PartOrParts = _Part | Annotated[list[_Part], Field(fail_fast=True)]
Content = Annotated[Any, Rule(_PartOrParts, "a string or a list of text parts")]


class CalledFunction(RequestObject):
    label = "A call"
    ignored_fields = IGNORED_FIELDS | {"parsed_arguments"}

    name: Text
    arguments: Text = ""

    def to_engine_call(self, call_id: str) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": call_id, "type": "function", "function": function}


class ToolCall(RequestObject):
    label = "A call"
    ignored_fields = IGNORED_FIELDS | {"index"}

    id: Text
    type: Annotated[str, one_of(("function",))] = "function"
    function: CalledFunction


class Message(RequestObject):
    label = "A message"

    role: Annotated[str, one_of((*ROLES, "tool"))]
    content: Content = None
    name: OptionalText = None
    refusal: OptionalText = None
    reasoning: OptionalText = None
    reasoning_content: OptionalText = None
    tool_calls: Annotated[list[ToolCall], list_of(ToolCall, "calls", MAX_TOOLS)] = Field([])
    tool_call_id: OptionalText = None

    @model_validator(mode="after")
    def _check_fields_suit_role(self) -> Self:
        """Each error's text completes "messages[0] must be ..."."""
        if self.content is None and self.role != "assistant":
            raise PydanticCustomError("must_be", "a message with content")
        if self.tool_calls and self.role != "assistant":
            raise PydanticCustomError("must_be", "the assistant's, since it has tool_calls")
        is_from_tool = self.role == "tool"
        has_call_id = self.tool_call_id is not None
        if is_from_tool != has_call_id:
            wanted = "a message with both the role tool and a tool_call_id, or with neither"
            raise PydanticCustomError("must_be", wanted)
        return self

    def to_engine_message(self) -> Json:
        return engine_message(
            self.role,
            texts_of(self.content),
            refusal=self.refusal,
            name=self.name,
            tool_calls=[call.function.to_engine_call(call.id) for call in self.tool_calls],
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning or self.reasoning_content,
        )


def engine_message(role: str, content: str | list[str], **optional_fields: object) -> Json:
    """Return a message without its empty fields. The engine joins a list of texts by newlines."""
    filled = {name: value for name, value in optional_fields.items() if value}
    return {"role": role, "content": content, **filled}


def texts_of(content: _Part | list[_Part] | None) -> list[str]:
    """Return the text of each part of a message's content."""
    if content is None:
        return []
    parts = content if isinstance(content, list) else [content]
    return [_text_of(part) for part in parts]


def _text_of(part: _Part) -> str:
    if isinstance(part, TextPart):
        return part.text
    if isinstance(part, RefusalPart):
        return part.refusal
    return part
