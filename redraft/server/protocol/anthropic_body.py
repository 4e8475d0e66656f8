"""The body of Anthropic's POST /v1/messages, which /v1/messages/count_tokens takes too."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from redraft.checks import Flag, Rule, integers, one_of
from redraft.errors import OptionError
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.errors import ApiError
from redraft.server.protocol import hosted_tools
from redraft.server.protocol.bodies import STOPS, GenerationBody, TemplateFields
from redraft.server.protocol.fields import IGNORED_FIELDS, NEUTRAL_VALUES
from redraft.server.protocol.formats import ConstraintSpec, TextFormat
from redraft.server.protocol.hosted_tools import HOSTED, HostedTool
from redraft.server.protocol.messages import MAX_MESSAGES
from redraft.server.protocol.objects import Json, RequestObject, Schema, Text, list_of, tagged_union
from redraft.server.protocol.tools import Function


def _content_rule(classes: dict[str, Any]) -> Rule:
    """Return the rule for a list of these blocks. A string stands for one text block."""

    def as_blocks(value: Any) -> Any:
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    blocks = list_of(tagged_union(classes, default_type="text"), "blocks", MAX_MESSAGES)
    wanted = f"a string, or {blocks.wanted}"
    return Rule(blocks.kind, wanted, prepare=as_blocks, documented=str | blocks.kind)


class TextBlock(RequestObject):
    label = "A text block"
    ignored_fields = IGNORED_FIELDS | {"citations", "parsed_output"}  # from an earlier reply

    type: Literal["text"] = "text"
    text: Text


_Texts = Annotated[list[TextBlock], _content_rule({"text": TextBlock})]


class ThinkingBlock(RequestObject):
    label = "A thinking block"
    # Only Anthropic can check a signature, or read the data of a redacted thought.
    ignored_fields = IGNORED_FIELDS | {"signature", "data"}

    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class ToolUseBlock(RequestObject):
    label = "A tool_use block"
    neutral_values = NEUTRAL_VALUES | {"caller": ({"type": "direct"},)}

    type: Literal["tool_use"]
    id: Text
    name: Text
    input: Annotated[Json, Rule(Json, "a JSON object")]


class ToolResultBlock(RequestObject):
    label = "A tool_result block"

    type: Literal["tool_result"]
    tool_use_id: Text
    content: _Texts = Field([])
    is_error: Flag = False
    status: Annotated[str, one_of(("completed", "failed"))] = "completed"


Block = TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock
_BLOCK_CLASSES = {
    "text": TextBlock,
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
}


class InputMessage(RequestObject):
    label = "A message"

    role: Annotated[str, one_of(("user", "assistant", "system"))]
    content: Annotated[list[Block], _content_rule(_BLOCK_CLASSES)]


class CustomTool(Function):
    ignored_fields = IGNORED_FIELDS | {"eager_input_streaming"}
    neutral_values = NEUTRAL_VALUES | {
        "defer_loading": (False,),
        "allowed_callers": (["direct"],),
        "input_examples": ([],),
    }

    type: Literal["custom"] = "custom"
    parameters: Schema | None = Field(None, alias="input_schema")


_TOOL_CLASSES = {"custom": CustomTool, HOSTED: HostedTool}
_TOOLS = list_of(tagged_union(_TOOL_CLASSES, "custom", hosted_tools.tag_of), "tools", MAX_TOOLS)


class MessagesToolChoice(RequestObject):
    label = "tool_choice"

    type: Annotated[str, one_of(("auto", "any", "tool", "none"))]
    name: Text = ""
    disable_parallel_tool_use: Flag = False


class ThinkingOptions(RequestObject):
    label = "thinking"

    type: Annotated[str, one_of(("enabled", "adaptive", "disabled"))]
    budget_tokens: Annotated[int | None, integers(0)] = None
    display: Annotated[str, one_of(("summarized", "omitted"))] = "summarized"  # it is given whole


class OutputFormat(TextFormat):
    def constraints(self) -> list[ConstraintSpec]:
        if self.type != "json_schema" or self.definition is None:
            raise OptionError(
                "output_config.format needs the type json_schema and a schema.",
                param="output_config",
            )
        return [ConstraintSpec("output_config.format", "json_schema", self.definition)]


class OutputConfig(RequestObject):
    label = "output_config"

    effort: Annotated[str | None, one_of(("low", "medium", "high", "xhigh", "max"))] = None
    format: OutputFormat | None = None


_KEEP_ALL_THOUGHTS = {"type": "clear_thinking_20251015", "keep": "all"}
_MESSAGES = list_of(InputMessage, "messages", MAX_MESSAGES, min_length=1)


class MessagesBody(GenerationBody, TemplateFields):
    ignored_fields = IGNORED_FIELDS | {"diagnostics", "inference_geo", "speed"}
    neutral_values = NEUTRAL_VALUES | {
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_ALL_THOUGHTS]}),
        "mcp_servers": ([],),
    }

    messages: Annotated[list[InputMessage], _MESSAGES]
    system: _Texts = Field([])
    max_tokens: Annotated[int | None, integers(1), Field(description="Default: all.")] = None
    stop_sequences: Annotated[Any, STOPS] = None
    tools: Annotated[list[CustomTool | HostedTool], _TOOLS] = Field([])
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    thread: Annotated[Any, Field(description="Refused, since nothing is stored.")] = None

    @model_validator(mode="after")
    def _refuse_thread(self) -> Self:
        """On this code, Anthropic's tool runner asks again, with the whole history each time."""
        if self.thread is not None:
            message = "thread cannot be used, since nothing is stored. Send the whole history."
            raise ApiError(400, message, param="thread", code="thread_unsupported_request")
        return self
