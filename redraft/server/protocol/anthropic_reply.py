"""The reply of POST /v1/messages, and the events that stream it, as Anthropic defines them."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot describe typing's before Python 3.12

from redraft.server.protocol.objects import Json

StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class ReplyText(TypedDict):
    type: Literal["text"]
    text: str


class ReplyThinking(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ReplyToolUse(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


ReplyBlock = ReplyText | ReplyThinking | ReplyToolUse


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int  # those that were not read from the cache
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageStop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageReply(MessageStop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage


class BlockDelta(TypedDict):
    """It has the one optional field that its `type` names."""

    type: Literal["text_delta", "thinking_delta", "signature_delta", "input_json_delta"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    partial_json: NotRequired[str]


class MessageEvent(TypedDict):
    """Its `type` decides which of the optional fields it has."""

    type: str
    message: NotRequired[MessageReply]
    index: NotRequired[int]  # of a block
    content_block: NotRequired[ReplyBlock]
    delta: NotRequired[BlockDelta | MessageStop]
    usage: NotRequired[MessageUsage]


class TokenCount(TypedDict):
    input_tokens: int
