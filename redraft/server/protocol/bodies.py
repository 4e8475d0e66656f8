"""The bodies of OpenAI's requests. What redraft does not support is refused."""

from dataclasses import fields, replace
from itertools import islice
from typing import Annotated, Any, get_args

from pydantic import Field, StrictInt, create_model

from redraft.checks import Flag, Rule, integers, lists, numbers, one_of
from redraft.format.tensors import MAX_LOGPROBS
from redraft.runtime.inputs.encoding import MAX_COUNTED_TOKENS
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS, Variables
from redraft.runtime.params import CONSTRAINTS, Bias, SamplingParams, TokenId
from redraft.server.protocol.fields import NEUTRAL
from redraft.server.protocol.formats import ResponseFormat, StructuredOutputs
from redraft.server.protocol.messages import MAX_MESSAGES, Message
from redraft.server.protocol.objects import SOME, Object, OptionalText, list_of
from redraft.server.protocol.tools import ChatTool, ToolChoice

MAX_CHOICES = 64  # prompts times n
MAX_TOKEN_IDS = 16_384  # in each list of a request's settings
_TOKEN_IDS = lists(TokenId, "token ids", MAX_TOKEN_IDS)
_Key = Annotated[str, Rule(Annotated[str, Field(pattern="^[0-9]{1,9}$")], "a token id")]
_BIASES = Rule(
    Annotated[dict[_Key, Bias], Field(max_length=MAX_TOKEN_IDS)],
    f"a mapping from at most {MAX_TOKEN_IDS:,} token ids to numbers",
    # pydantic counts a mapping's entries only after it has checked them all.
    lambda v: dict(islice(v.items(), MAX_TOKEN_IDS + 1)) if isinstance(v, dict) else v,
)
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_Prompts = str | Annotated[_Ids, SOME] | Annotated[list[str | _Ids], SOME]
_MESSAGES = list_of(Message, "messages", MAX_MESSAGES, least=1)
_ChatTools = Annotated[list[ChatTool], list_of(ChatTool, "tools", MAX_TOOLS)]
Effort = Annotated[str | None, one_of(("none", "minimal", "low", "medium", "high", "xhigh", "max"))]
_, _STOP_RULE, _STOP_HELP = get_args(SamplingParams.__annotations__["stop"])
_STOPS = replace(_STOP_RULE, prepare=lambda value: _STOP_RULE.prepare(_without_empty(value)))


def _without_empty(stops: object) -> object:
    """Clients send "" for no stop string."""
    if isinstance(stops, list):
        return [stop for stop in stops if stop != ""]
    return None if stops == "" else stops


class StreamOptions(Object):
    called = "stream_options"
    include_usage: Flag = False
    continuous_usage_stats: Flag = False


def _settings(*names: str) -> dict[str, Any]:
    declared = {field.name: field for field in fields(SamplingParams)}
    return {
        name: (f.type, Field(f.default, description=get_args(f.type)[-1]))
        for name, f in declared.items()
        if name in names
    }


_REPORTS = ("logprobs", "prompt_logprobs")
_SPELT_OTHERWISE = (*CONSTRAINTS, *_REPORTS, "max_tokens", "logits_processors")
SAMPLING = [field.name for field in fields(SamplingParams) if field.name not in _SPELT_OTHERWISE]


class Body(create_model("Sampling", __base__=Object, **_settings(*SAMPLING))):  # type: ignore[misc]
    """What every route that generates takes."""

    model: str | None = None
    stream: Flag = False
    cache_salt: Annotated[OptionalText, Field(description="Share cached prompts by this.")] = None
    structured_outputs: StructuredOutputs | None = None
    # The fields of SamplingParams whose limits or defaults differ here.
    temperature: Annotated[float, numbers(0, 2), Field(description="0 is greedy.")] = 1.0
    top_p: Annotated[float, numbers(0, 1), Field(description="The mass kept. 0 is greedy.")] = 1.0
    stop: Annotated[Any, _STOPS, Field(description=_STOP_HELP)] = None
    stop_token_ids: Annotated[Any, _TOKEN_IDS] = ()
    banned_token_ids: Annotated[Any, _TOKEN_IDS] = ()
    logit_bias: Annotated[dict[str, float], _BIASES] = Field({})


class ChoicesBody(create_model("Reports", __base__=Body, **_settings(*_REPORTS))):  # type: ignore[misc]
    """What both routes that complete take."""

    n: Annotated[int, integers(1, MAX_CHOICES)] = 1
    stream_options: StreamOptions | None = None
    best_of: Annotated[Any, Field(description="Only 1 and the value of n are supported.")] = None
    response_format: ResponseFormat | None = None
    return_token_ids: Flag = False
    return_tokens_as_token_ids: Flag = False


class Templated(Object):
    """vLLM's settings for the chat template."""

    chat_template_kwargs: Variables = Field({})
    continue_final_message: Flag = False
    add_generation_prompt: Annotated[
        Flag | None, Field(description="Only the opposite of continue_final_message.")
    ] = None


class ChatBody(ChoicesBody, Templated):
    neutral = NEUTRAL | {"add_special_tokens": (False,)}  # the template adds them
    messages: Annotated[list[Message], _MESSAGES]
    max_tokens: Annotated[int | None, integers(1), Field(description="Default: all.")] = None
    max_completion_tokens: Annotated[int | None, integers(1)] = None
    logprobs: Flag = False
    top_logprobs: Annotated[int, integers(0, MAX_LOGPROBS)] = 0
    tools: _ChatTools = Field([])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: Flag = True
    reasoning_effort: Effort = None
    include_reasoning: Flag = True


class CompletionBody(ChoicesBody):
    neutral = NEUTRAL | {"add_special_tokens": (True,)}
    prompt: Annotated[Any, Rule(_Prompts, "a string, a list of token ids, or a list of either")]
    max_tokens: Annotated[int | None, integers(0), Field(description="Default: 16.")] = None
    echo: Flag = False


class TokenizeBody(Templated):
    model: str | None = None
    prompt: OptionalText = None
    messages: Annotated[list[Message] | None, _MESSAGES] = None
    tools: _ChatTools = Field([])
    add_special_tokens: Annotated[Flag | None, Field(description="Default: to a prompt.")] = None
    return_token_strs: Flag = False


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Annotated[list[int], list_of(TokenId, "token ids", MAX_COUNTED_TOKENS)]
