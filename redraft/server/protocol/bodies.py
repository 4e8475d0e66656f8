"""The bodies of requests for chats, completions and tokens.

A field's `Rule` has the type that pydantic checks, and the words for a refusal.
"""

import dataclasses
from collections.abc import Collection
from itertools import islice
from typing import Annotated, Any, get_args

from pydantic import Field, StrictInt, create_model

from redraft.checks import Flag, Rule, integers, lists, numbers, one_of
from redraft.format.tensors import MAX_LOGPROBS
from redraft.runtime.inputs.encoding import MAX_COUNTED_TOKENS
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS, Variables
from redraft.runtime.params import CONSTRAINTS, Bias, SamplingParams, TokenId
from redraft.server.protocol.fields import NEUTRAL_VALUES
from redraft.server.protocol.formats import ResponseFormat, StructuredOutputs
from redraft.server.protocol.messages import MAX_MESSAGES, Message
from redraft.server.protocol.objects import Json, OptionalText, RequestObject, list_of
from redraft.server.protocol.tools import ChatTool, ToolChoice

MAX_CHOICES = 64  # the number of prompts times n
MAX_TOKEN_IDS = 16_384  # in each list of a request's settings

_LOGPROB_FIELDS = ("logprobs", "prompt_logprobs")
# The fields of SamplingParams that every generating route takes under the same name.
SAMPLING_FIELDS = [
    field.name
    for field in dataclasses.fields(SamplingParams)
    if field.name not in (*CONSTRAINTS, *_LOGPROB_FIELDS, "max_tokens", "logits_processors")
]


def _copy_sampling_fields(names: Collection[str]) -> dict[str, Any]:
    """Return these fields of SamplingParams, with their rules and help, for `create_model`."""
    copies = {}
    for field in dataclasses.fields(SamplingParams):
        if field.name in names:
            help_text = get_args(field.type)[-1]
            copies[field.name] = (field.type, Field(field.default, description=help_text))
    return copies


_, _ENGINE_STOP_RULE, _STOP_HELP = get_args(SamplingParams.__annotations__["stop"])


def _drop_empty_stops(stops: object) -> object:
    """Clients send "" for no stop string, which SamplingParams would refuse."""
    if isinstance(stops, list):
        stops = [stop for stop in stops if stop != ""]
    elif stops == "":
        stops = None
    return _ENGINE_STOP_RULE.prepare(stops)


def _cut_long_mapping(biases: object) -> object:
    """pydantic counts a mapping's entries only after checking them all, so keep one too many."""
    if isinstance(biases, dict):
        return dict(islice(biases.items(), MAX_TOKEN_IDS + 1))
    return biases


STOPS = dataclasses.replace(_ENGINE_STOP_RULE, prepare=_drop_empty_stops)
_TOKEN_IDS = lists(TokenId, "token ids", MAX_TOKEN_IDS)
_TokenIdKey = Annotated[str, Rule(Annotated[str, Field(pattern="^[0-9]{1,9}$")], "a token id")]
_BIASES = Rule(
    Annotated[dict[_TokenIdKey, Bias], Field(max_length=MAX_TOKEN_IDS)],
    f"a mapping from at most {MAX_TOKEN_IDS:,} token ids to numbers",
    prepare=_cut_long_mapping,
)
_NOT_EMPTY = Field(min_length=1, fail_fast=True)
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_Prompts = str | Annotated[_Ids, _NOT_EMPTY] | Annotated[list[str | _Ids], _NOT_EMPTY]
_MESSAGES = list_of(Message, "messages", MAX_MESSAGES, min_length=1)
_ChatTools = Annotated[list[ChatTool], list_of(ChatTool, "tools", MAX_TOOLS)]
_Document = Annotated[Json, Rule(Json, "an object, such as one with a title and a text")]
ReasoningEffort = Annotated[
    str | None, one_of(("none", "minimal", "low", "medium", "high", "xhigh", "max"))
]


class StreamOptions(RequestObject):
    label = "stream_options"

    include_usage: Flag = False
    continuous_usage_stats: Flag = False


_WithSamplingFields = create_model(
    "WithSamplingFields", __base__=RequestObject, **_copy_sampling_fields(SAMPLING_FIELDS)
)


class GenerationBody(_WithSamplingFields):  # type: ignore[misc, valid-type]
    """What every route that generates takes."""

    model: str | None = None
    stream: Flag = False
    cache_salt: Annotated[OptionalText, Field(description="Share cached prompts by this.")] = None
    structured_outputs: StructuredOutputs | None = None
    # These fields of SamplingParams have other limits or defaults in the API.
    temperature: Annotated[float, numbers(0, 2), Field(description="0 is greedy.")] = 1.0
    top_p: Annotated[float, numbers(0, 1), Field(description="The mass kept. 0 is greedy.")] = 1.0
    stop: Annotated[Any, STOPS, Field(description=_STOP_HELP)] = None
    stop_token_ids: Annotated[Any, _TOKEN_IDS] = ()
    banned_token_ids: Annotated[Any, _TOKEN_IDS] = ()
    logit_bias: Annotated[dict[str, float], _BIASES] = Field({})


_WithLogprobFields = create_model(
    "WithLogprobFields", __base__=GenerationBody, **_copy_sampling_fields(_LOGPROB_FIELDS)
)


class ChoicesBody(_WithLogprobFields):  # type: ignore[misc, valid-type]
    """What the two routes whose replies have `choices` take: chats and completions."""

    n: Annotated[int, integers(1, MAX_CHOICES)] = 1
    stream_options: StreamOptions | None = None
    best_of: Annotated[Any, Field(description="Only 1 and the value of n are supported.")] = None
    response_format: ResponseFormat | None = None
    return_token_ids: Flag = False
    return_tokens_as_token_ids: Flag = False


class TemplateFields(RequestObject):
    """vLLM's settings for the chat template."""

    chat_template_kwargs: Variables = Field({})
    documents: Annotated[list[Json], list_of(_Document, "documents", MAX_MESSAGES)] = Field([])
    continue_final_message: Flag = False
    add_generation_prompt: Annotated[
        Flag | None, Field(description="Only the opposite of continue_final_message.")
    ] = None


class ChatBody(ChoicesBody, TemplateFields):
    neutral_values = NEUTRAL_VALUES | {"add_special_tokens": (False,)}  # the template adds them

    messages: Annotated[list[Message], _MESSAGES]
    max_tokens: Annotated[int | None, integers(1), Field(description="Default: all.")] = None
    max_completion_tokens: Annotated[int | None, integers(1)] = None
    logprobs: Flag = False
    top_logprobs: Annotated[int, integers(0, MAX_LOGPROBS)] = 0
    tools: _ChatTools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Flag = True
    reasoning_effort: ReasoningEffort = None
    include_reasoning: Flag = True


class CompletionBody(ChoicesBody):
    neutral_values = NEUTRAL_VALUES | {"add_special_tokens": (True,)}

    prompt: Annotated[Any, Rule(_Prompts, "a string, a list of token ids, or a list of either")]
    max_tokens: Annotated[int | None, integers(0), Field(description="Default: 16.")] = None
    echo: Flag = False


class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: OptionalText = None
    messages: Annotated[list[Message] | None, _MESSAGES] = None
    tools: _ChatTools = Field([])
    add_special_tokens: Annotated[Flag | None, Field(description="Default: to a prompt.")] = None
    return_token_strs: Flag = False


class DetokenizeBody(RequestObject):
    model: str | None = None
    tokens: Annotated[list[int], list_of(TokenId, "token ids", MAX_COUNTED_TOKENS)]
