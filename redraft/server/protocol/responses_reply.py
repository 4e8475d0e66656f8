"""The reply of POST /v1/responses, and the events that stream it, as OpenAI defines them."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot describe typing's before Python 3.12

from redraft.server.protocol.objects import Json

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class ContentPart(TypedDict):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: NotRequired[list[Any]]  # always empty


class OutputMessage(TypedDict):
    type: Literal["message"]
    id: str
    role: Literal["assistant"]
    status: ItemStatus
    content: list[ContentPart]


class OutputReasoning(TypedDict):
    type: Literal["reasoning"]
    id: str
    summary: list[Any]  # always empty
    status: ItemStatus
    content: list[ContentPart]


class OutputFunctionCall(TypedDict):
    type: Literal["function_call"]
    id: str
    call_id: str
    name: str
    namespace: NotRequired[str]
    status: ItemStatus
    arguments: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(TypedDict):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseSettings(TypedDict):
    """The request's settings, which a response repeats."""

    max_output_tokens: int | None
    temperature: float
    top_p: float
    instructions: str | None
    reasoning: Json
    text: Json
    tools: list[Json]
    tool_choice: str | Json
    parallel_tool_calls: bool
    store: bool
    truncation: str


class ResponseObject(ResponseSettings):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal[ItemStatus, "failed"]
    output: list[OutputItem]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    usage: ResponseUsage | None


class UnnumberedEvent(TypedDict):
    type: str
    # An event about the whole response has this.
    response: NotRequired[ResponseObject]
    # These say which item, and which part of it, any other event is about.
    item_id: NotRequired[str]
    output_index: NotRequired[int]
    content_index: NotRequired[int]
    # These say what has been added, or what is done.
    item: NotRequired[OutputItem]
    part: NotRequired[ContentPart]
    delta: NotRequired[str]
    text: NotRequired[str]
    arguments: NotRequired[str]
    name: NotRequired[str]
    logprobs: NotRequired[list[Any]]  # always empty


class ResponseEvent(UnnumberedEvent):
    """Its `type` decides which of the optional fields it has, as in OpenAI's Responses API."""

    sequence_number: int
