"""A chat's messages in a request, and what a chat template makes of each."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, create_model, model_validator
from pydantic_core import PydanticCustomError

from redraft.checks import Rule, one_of
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol.fields import IGNORED
from redraft.server.protocol.objects import Json, Object, OptionalText, Text, list_of

MAX_MESSAGES = 4096
ROLES = ("system", "developer", "user", "assistant")
_TextPart: Any = create_model(
    "TextPart", type=Literal["text", "input_text", "output_text", "reasoning_text"], text=str
)
_RefusalPart: Any = create_model("RefusalPart", type=Literal["refusal"], refusal=str)
_Part: Any = str | _TextPart | _RefusalPart
_Parts: Any = _Part | Annotated[list[_Part], Field(fail_fast=True)]
Content = Annotated[Any, Rule(_Parts, "a string or a list of text parts")]


class CalledFunction(Object):
    called = "A call"
    ignored = IGNORED | {"parsed_arguments"}
    name: Text
    arguments: Text = ""

    def call(self, id_: str) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": id_, "type": "function", "function": function}


class ToolCall(Object):
    called = "A call"
    ignored = IGNORED | {"index"}
    id: Text
    type: Annotated[str, one_of(("function",))] = "function"
    function: CalledFunction


class Message(Object):
    called = "A message"
    role: Annotated[str, one_of((*ROLES, "tool"))]
    content: Content = None
    name: OptionalText = None
    refusal: OptionalText = None
    reasoning: OptionalText = None
    reasoning_content: OptionalText = None
    tool_calls: Annotated[list[ToolCall], list_of(ToolCall, "calls", MAX_TOOLS)] = Field([])
    tool_call_id: OptionalText = None

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise PydanticCustomError("must_be", "a message with content")
        if self.tool_calls and self.role != "assistant":
            raise PydanticCustomError("must_be", "the assistant's, since it has tool_calls")
        if (self.tool_call_id is None) == (self.role == "tool"):
            wanted = "a message with both the role tool and a tool_call_id, or with neither"
            raise PydanticCustomError("must_be", wanted)
        return self

    @property
    def turn(self) -> Json:
        return turn(
            self.role,
            "\n".join([*texts_of(self.content), *texts_of(self.refusal or None)]),
            self.reasoning or self.reasoning_content,
            name=self.name,
            tool_calls=[each.function.call(each.id) for each in self.tool_calls],
            tool_call_id=self.tool_call_id,
        )


def turn(role: str, content: str, reasoning: str | None = None, **more: Any) -> Json:
    """A message as the engine takes it."""
    more |= {"reasoning": reasoning}
    return {"role": role, "content": content} | {key: item for key, item in more.items() if item}


def texts_of(content: Any) -> list[str]:
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [getattr(part, "text", getattr(part, "refusal", part)) for part in parts]
    return [text for text in texts if text is not None]
