"""A request's settings, each declared with its rule and its help."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field, StrictStr

from redraft.checks import Flag, Rule, integers, lists, numbers, strings, validate_fields
from redraft.errors import OptionError
from redraft.format.tensors import MAX_LOGPROBS

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
CONSTRAINTS = ("json_schema", "regex", "choice", "grammar")
# These would overrule a constraint, which decides where the text ends.
_ENDING_SETTINGS = ("min_tokens", "ignore_eos", "force_eos")
_GREEDY_BELOW = 1e-5  # a temperature

# It takes the new token ids so far and the logits, a torch tensor [V], and returns new logits.
LogitsProcessor = Callable[[list[int], Any], Any]

TokenId = Annotated[int, integers(0)]
Bias = Annotated[float, numbers(-100, 100)]

# `stop` takes a list of strings, or just one.
_Stop = Annotated[str, strings(f"a string of 1 to {MAX_STOP_LENGTH} characters", MAX_STOP_LENGTH)]
_STOP_LIST = lists(_Stop, "strings", MAX_STOP_STRINGS, "TEXT")
_STOPS = replace(
    _STOP_LIST,
    prepare=lambda value: _STOP_LIST.prepare([value] if isinstance(value, str) else value),
    documented=_Stop | _STOP_LIST.kind,
)

_TOKEN_IDS = lists(TokenId, "token ids", metavar="ID,...")
_BIASES = Rule(
    kind=dict[TokenId, Bias],
    wanted="a mapping from token ids to numbers",
    prepare=lambda value: {} if value is None else value,
    metavar="ID=BIAS,...",
)
_SCHEMA = Rule(Annotated[dict[str, Any], Field(strict=True)], "a JSON schema, as a dict")

# `choice` keeps None as None, since an empty list of choices is a mistake.
_CHOICE_LIST = lists(StrictStr, "strings", metavar="TEXT")
_CHOICES = replace(
    _CHOICE_LIST,
    kind=Annotated[_CHOICE_LIST.kind, Field(min_length=1)],
    wanted="a list of one or more strings",
    prepare=lambda value: None if value is None else _CHOICE_LIST.prepare(value),
)

_PROCESSORS = lists(Callable[..., Any], "functions")
_ALTERNATIVES = integers(0, MAX_LOGPROBS)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. The names and their meanings are vLLM's."""

    # The wide ranges only keep the fp32 arithmetic finite.
    max_tokens: Annotated[int | None, integers(0), "Default: all that there is room for."] = None
    min_tokens: Annotated[int, integers(0), "Do not stop before this many tokens."] = 0
    temperature: Annotated[float, numbers(0, 1e6), "0 is greedy."] = 0.0
    top_k: Annotated[int, integers(-1), "Keep the k likeliest tokens. 0 keeps all."] = 0
    top_p: Annotated[
        float, numbers(0, 1, above=True), "Keep the likeliest tokens up to this mass."
    ] = 1.0
    min_p: Annotated[float, numbers(0, 1), "Drop tokens below this share of the likeliest."] = 0.0
    seed: Annotated[int | None, integers(-(2**63), 2**64 - 1), "Make sampling repeatable."] = None
    stop: Annotated[str | Sequence[str] | None, _STOPS, "Stop at any of these texts."] = None
    stop_token_ids: Annotated[Sequence[int] | None, _TOKEN_IDS, "Stop at these tokens."] = None
    ignore_eos: Annotated[Flag, "Go on past an end token."] = False
    repetition_penalty: Annotated[float, numbers(1e-3, 1e3), "Above 1, avoid repeats."] = 1.0
    frequency_penalty: Annotated[float, numbers(-2, 2), "Subtracted for each use of a token."] = 0.0
    presence_penalty: Annotated[float, numbers(-2, 2), "Subtracted once a token is used."] = 0.0
    logit_bias: Annotated[Mapping[int, float] | None, _BIASES, "Add to tokens' logits."] = None
    logprobs: Annotated[
        int | None, _ALTERNATIVES, "Report logprobs, with this many alternatives."
    ] = None
    banned_token_ids: Annotated[Sequence[int] | None, _TOKEN_IDS, "Never write these."] = None
    force_eos: Annotated[Flag, "Make the last token allowed the end token."] = False
    tree_size: Annotated[int | None, integers(1), "Fix the number of nodes in a step."] = None
    json_schema: Annotated[
        Mapping[str, Any] | None, _SCHEMA, "Write JSON that fits this schema."
    ] = None
    regex: Annotated[str | None, strings("a pattern"), "Write a text that matches this."] = None
    choice: Annotated[Sequence[str] | None, _CHOICES, "Write one of these texts."] = None
    grammar: Annotated[
        str | None, strings("a grammar's text"), "Write a text of this Lark or GBNF grammar."
    ] = None
    prompt_logprobs: Annotated[int | None, _ALTERNATIVES, "As logprobs, for the prompt."] = None
    logits_processors: Annotated[
        Sequence[LogitsProcessor] | None, _PROCESSORS, "Functions that change the logits."
    ] = None
    skip_special_tokens: Annotated[Flag, "Leave special tokens out of the text."] = True
    include_stop_str_in_output: Annotated[Flag, "Keep the stop string in the text."] = False
    thinking_token_budget: Annotated[
        int | None, integers(-1), "End a thought after this many tokens. -1 sets no limit."
    ] = None

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(
                f"min_tokens is {self.min_tokens}, above max_tokens ({self.max_tokens}). Lower it.",
                param="min_tokens",
            )
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise OptionError(
                "max_tokens must be at least 1, unless prompt_logprobs is given.",
                param="max_tokens",
            )
        exclusive = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if exclusive:
            exclusive += [name for name in _ENDING_SETTINGS if getattr(self, name)]
        if len(exclusive) > 1:
            raise OptionError(
                f"{exclusive[1]} cannot be used with {exclusive[0]}. Drop one of the two.",
                param=exclusive[1],
            )
        if self.force_eos and has_thinking_budget(self):  # each may force a token at one place
            raise OptionError(
                "force_eos cannot be used with thinking_token_budget. Drop one of the two.",
                param="force_eos",
            )


def constraint_name(params: SamplingParams) -> str | None:
    """Which of CONSTRAINTS is set, if any."""
    return next((name for name in CONSTRAINTS if getattr(params, name) is not None), None)


def has_thinking_budget(params: SamplingParams) -> bool:
    return params.thinking_token_budget not in (None, -1)


def is_sampled(params: SamplingParams) -> bool:
    return params.temperature >= _GREEDY_BELOW


@lru_cache(maxsize=8)
def stop_tokens(
    end_tokens: tuple[int, ...], stop_token_ids: tuple[int, ...] | None
) -> frozenset[int]:
    """All the tokens that end a text. Cached, so that requests with equal settings share a set."""
    return frozenset(end_tokens).union(stop_token_ids or ())
