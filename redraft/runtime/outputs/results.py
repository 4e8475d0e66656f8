"""What a request gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprobs:
    """The model's raw log-probabilities at one position, before any control or temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens, likeliest first


@dataclass(frozen=True)
class Stats:
    prompt_tokens: int
    completion_tokens: int
    steps: int  # decode steps; the prompt's are left out
    tokens_per_step: float  # the first token, which the prompt yields, is left out; 0 with no step
    drafted_tokens: int  # guesses that the model checked
    accepted_tokens: int  # guesses that reached the text
    acceptance_by_depth: list[float]  # the share of steps that kept at least 1, 2, ... guesses
    time_to_first_token: float  # seconds
    tokens_per_second: float  # after the first token; 0 if there was no other
    cached_tokens: int = 0  # of the prompt, that a paged cache held already


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None
    stats: Stats
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # nothing precedes the first token


@dataclass(frozen=True)
class Chunk:
    """One token of a stream, with the text that has become certain. That may be none yet.

    With a max_tokens of 0 there is one chunk, which has no token.
    """

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs] | None
    drafted: bool  # whether the drafter guessed it
    finish_reason: FinishReason | None = None  # on the last chunk, as are the stats
    stats: Stats | None = None
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # on the first chunk


class Scores(NamedTuple):
    """What a scored request gives for each of its tokens, in the place of chunks."""

    logits: "Tensor"  # [tokens, V]
    layer_states: "Tensor"  # [layers + 1, tokens, H]
