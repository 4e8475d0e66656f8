"""From the body of an OpenAI request to the engine's requests."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from pydantic_core import from_json

from redraft import checks
from redraft.errors import BusyError, ContextError, OptionError, PromptError
from redraft.runtime.inputs.encoding import Encoded, encode
from redraft.runtime.inputs.prompts import check_settings, request_for
from redraft.runtime.params import SamplingParams
from redraft.runtime.request import Request
from redraft.server.errors import ApiError
from redraft.server.parsers.answers import Expected
from redraft.server.protocol.bodies import (
    MAX_CHOICES,
    SAMPLING,
    Body,
    ChatBody,
    ChoicesBody,
    CompletionBody,
    StreamOptions,
)
from redraft.server.protocol.formats import Format, only_format
from redraft.server.protocol.logprobs import within_reply_limit
from redraft.server.protocol.objects import Object
from redraft.server.routes.chats import Chat, Prepared, prepare
from redraft.server.served import Served

_COMPLETION_TOKENS = 16  # OpenAI's default, where a chat has none

BodyT = TypeVar("BodyT", bound=Object)


class Call(NamedTuple):
    requests: list[Request]  # one for each choice: n for the first prompt, then the next's
    stream: bool
    expected: Expected


# Compiling a constraint may take seconds, so it is left until the body has been let go.
PendingCall = Callable[[], Call]


class Shown(NamedTuple):
    """What the reply of a completion or a chat is to show."""

    is_chat: bool
    n: int
    prompts: list[str]  # as text; of a chat, empty
    echo: bool
    include_usage: bool
    continuous_usage: bool  # in every event
    token_ids: bool
    spell_as_ids: bool  # the tokens of logprobs
    prompt_logprobs: int | None


@contextmanager
def reading(data: bytes, kind: type[BodyT], served: Served, prompt_field: str) -> Iterator[BodyT]:
    """Yield the body. A mistake in it, found now or in the block, is a 400 that names its field."""
    try:
        given = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as cause:
        raise ApiError(400, f"The body is not valid JSON: {cause}.") from None
    with _as_api_errors(kind, prompt_field):
        yield checks.validate(kind, given, "The body", served.name)


@contextmanager
def _as_api_errors(kind: type[Object], prompt_field: str) -> Iterator[None]:
    try:
        yield
    except BusyError as cause:
        raise ApiError(429, str(cause), code="too_many_constraints") from None
    except PromptError as cause:
        code = "context_length_exceeded" if isinstance(cause, ContextError) else None
        first = str(cause).split()[0]
        field = first if first in kind.model_fields else prompt_field
        raise ApiError(400, str(cause), field, code) from None
    except OptionError as cause:
        named = (word for word in re.findall(r"\w+", str(cause)) if word in kind.model_fields)
        raise ApiError(400, str(cause), next(named, None)) from None


def read_chat(data: bytes, served: Served) -> tuple[PendingCall, Shown]:
    with reading(data, ChatBody, served, "messages") as body:
        shown, most = _shown(body, [], echo=False), body.max_completion_tokens or body.max_tokens
        if body.max_tokens not in (None, most):
            raise OptionError("max_tokens and max_completion_tokens differ. Give one of them.")
        if body.top_logprobs and not body.logprobs:
            raise OptionError(
                "top_logprobs is read only when logprobs is true. Set that, or drop it."
            )
        chat = Chat(
            [message.turn for message in body.messages],
            [tool.function for tool in body.tools],
            body.tool_choice,
            body.parallel_tool_calls,
            body.reasoning_effort,
            shows_reasoning=body.include_reasoning,
        )
        wanted = only_format(body.response_format, body.structured_outputs)
        prepared = prepare(chat, body, body.cache_salt, wanted, served)
        own = {
            "logprobs": body.top_logprobs if body.logprobs else None,
            "prompt_logprobs": body.prompt_logprobs,
        }
        return chat_call(body, prepared, served, most, own, body.n), shown


def chat_call(
    body: Body, chat: Prepared, served: Served, most: int | None, own: dict[str, Any], n: int
) -> PendingCall:
    """`own` has the settings that a route spells in its own way."""
    own = own | {"max_tokens": most or _usual_length(body, served, None)}
    return _call(body, [chat.prompt], own, chat.constraint, chat.expected, n, served)


def read_completion(data: bytes, served: Served) -> tuple[PendingCall, Shown]:
    with reading(data, CompletionBody, served, "prompt") as body:
        is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
        given = [body.prompt] if is_one else body.prompt
        if len(given) * body.n > MAX_CHOICES:
            raise OptionError(f"n times the number of prompts may be {MAX_CHOICES}. Ask for fewer.")
        own, wanted = (
            _completion(body, served),
            only_format(body.response_format, body.structured_outputs),
        )
        prompts = [
            encode({"prompt": p, "cache_salt": body.cache_salt}, served.manifest, served.tokenizer)
            for p in given
        ]
        texts = [p if isinstance(p, str) else served.tokenizer.decode(p) for p in given]
        shown = _shown(body, texts, body.echo)
        return _call(body, prompts, own, wanted, Expected(), body.n, served), shown


def _completion(body: CompletionBody, served: Served) -> dict[str, Any]:
    most = body.max_tokens
    counts = [
        c for c in (body.prompt_logprobs, body.logprobs if body.echo else None) if c is not None
    ]
    if most == 0 and not (counts or body.echo):
        raise OptionError("max_tokens may be 0 only with echo or prompt_logprobs. Raise it.")
    return {
        "max_tokens": _usual_length(body, served, _COMPLETION_TOKENS) if most is None else most,
        "logprobs": body.logprobs,
        # The engine writes no token only for a request that scores its prompt.
        "prompt_logprobs": max(counts, default=0 if most == 0 else None),
    }


def _usual_length(body: Body, served: Served, otherwise: int | None) -> int | None:
    usual = served.defaults.get("max_tokens", otherwise)
    return usual and max(usual, body.min_tokens)


def _shown(body: ChoicesBody, prompts: list[str], echo: bool) -> Shown:
    options = body.stream_options or StreamOptions()
    if options.include_usage and not body.stream:
        raise OptionError("stream_options is read only when stream is true. Set that, or drop it.")
    if body.best_of not in (None, 1, body.n):
        raise OptionError("best_of is not supported, but for the value of n. Drop it.")
    if body.stream and body.prompt_logprobs is not None:
        raise OptionError("prompt_logprobs cannot be streamed. Drop it, or set stream to false.")
    return Shown(
        isinstance(body, ChatBody),
        body.n,
        prompts,
        echo,
        include_usage=options.include_usage,
        continuous_usage=options.include_usage and options.continuous_usage_stats,
        token_ids=body.return_token_ids,
        spell_as_ids=body.return_tokens_as_token_ids,
        prompt_logprobs=body.prompt_logprobs,
    )


def _call(
    body: Body,
    prompts: Sequence[Encoded],
    own: dict[str, Any],
    constraint: Format | None,
    expected: Expected,
    n: int,
    served: Served,
) -> PendingCall:
    settings = {name: getattr(body, name) for name in SAMPLING}
    settings |= {k: v for k, v in served.defaults.items() if k not in body.model_fields_set}
    settings["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    if body.top_p == 0:  # OpenAI takes it as greedy
        settings |= {"top_p": 1, "temperature": 0}
    if constraint:
        settings[constraint.name] = constraint.value
    manifest, tokenizer = served.manifest, served.tokenizer
    with _called_by_its_field(constraint):
        params = SamplingParams(**settings | own)
        for prompt in prompts:
            check_settings(prompt, params, manifest, tokenizer)
    params = within_reply_limit(params, prompts, n, manifest.max_seq_len)
    kind, stream, markers = type(body), body.stream, expected.markers(tokenizer)
    rules = constraint.json_rules if constraint else None

    def call() -> Call:
        requests = []
        with _as_api_errors(kind, ""), _called_by_its_field(constraint):
            for prompt in prompts:
                requests += [
                    request_for(prompt, params, manifest, tokenizer, markers, rules, sample)
                    for sample in range(n)
                ]
        return Call(requests, stream, expected)

    return call


@contextmanager
def _called_by_its_field(constraint: Format | None) -> Iterator[None]:
    """The engine's refusals name a field of SamplingParams, which the client never sent."""
    try:
        yield
    except OptionError as mistake:
        if constraint is None:
            raise
        message = re.sub(rf"\b{constraint.name}\b", constraint.source, str(mistake), count=1)
        raise OptionError(message) from None
