"""The replies of every route but /v1/responses.

The routes build these dicts, and FastAPI describes them in /openapi.json. They are not pydantic
models, so a streamed event costs no validation.
"""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot describe typing's before Python 3.12


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    accepted_prediction_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


# Log-probabilities


class TopLogprob(TypedDict):
    token: str
    bytes: list[int]
    logprob: float


class ChatTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatTokenLogprob]


class CompletionLogprobs(TypedDict):
    """Each list has an entry for each token. An echoed prompt's first token has no probability."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class PromptLogprob(TypedDict):
    logprob: float
    rank: int | None
    decoded_token: str


# What chats and completions share


class PromptExtras(TypedDict, total=False):
    """vLLM's additions. They are in each choice of a completion, but at the top of a chat."""

    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[str, PromptLogprob] | None]  # keyed by token id


class TokenExtras(TypedDict, total=False):
    """vLLM's addition to a choice."""

    token_ids: list[int]


# Chats

ChatFinishReason = Literal["stop", "length", "tool_calls"]


class ReplyFunction(TypedDict):
    name: str
    arguments: str


class ReplyToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReasoningFields(TypedDict, total=False):
    """Both have the same text, since clients look under either name."""

    reasoning: str
    reasoning_content: str


class MessageExtras(ReasoningFields, total=False):
    tool_calls: list[ReplyToolCall]


class ReplyMessage(MessageExtras):
    role: Literal["assistant"]
    content: str | None


class FunctionDelta(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallDelta(TypedDict):
    """Only a call's first delta has its id, its type and its function's name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionDelta


class MessageDelta(ReasoningFields):
    role: NotRequired[Literal["assistant"]]
    content: str
    tool_calls: NotRequired[list[ToolCallDelta]]


class ChatChoiceFields(TokenExtras):
    index: int
    finish_reason: ChatFinishReason | None
    logprobs: ChatLogprobs | None


class ChatChoice(ChatChoiceFields):
    message: ReplyMessage


class ChatChunkChoice(ChatChoiceFields):
    delta: MessageDelta


class ChatCompletion(PromptExtras):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage


class ChatCompletionChunk(PromptExtras):
    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage | None]


# Completions


class CompletionChoice(TokenExtras, PromptExtras):
    index: int
    finish_reason: Literal["stop", "length"] | None
    logprobs: CompletionLogprobs | None
    text: str


class TextCompletion(TypedDict):
    """A whole completion, or one event of its stream."""

    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: NotRequired[Usage | None]


# The other routes


class TokenizeReply(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeReply(TypedDict):
    prompt: str


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]
