"""Log-probabilities in a reply: how many it may hold, and their three shapes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import OptionError
from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.params import SamplingParams
from redraft.server.protocol.replies import (
    ChatLogprobs,
    ChatTokenLogprob,
    CompletionLogprobs,
    PromptLogprob,
    TopLogprob,
)

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
MAX_LOGPROBS_IN_A_REPLY = 500_000  # each takes about 100 bytes, and 800 while the reply is made


def fit_logprobs_limit(
    params: SamplingParams, prompt_lengths: Sequence[int], n: int, max_seq_len: int
) -> SamplingParams:
    """Refuse settings whose reply could hold too many log-probabilities.

    If they have no max_tokens, return them with the largest that fits instead.
    """
    budget = MAX_LOGPROBS_IN_A_REPLY
    if params.prompt_logprobs is not None:
        budget -= n * sum(prompt_lengths) * (params.prompt_logprobs + 1)
    if budget < 0:
        raise _too_many_logprobs()
    if params.logprobs is None:
        return params

    choices = n * len(prompt_lengths)
    tokens_that_fit = budget // (choices * (params.logprobs + 1))
    longest_answer = max_seq_len - min(prompt_lengths)
    if params.max_tokens is not None:
        longest_answer = min(longest_answer, params.max_tokens)
    if longest_answer <= tokens_that_fit:
        return params
    if params.max_tokens is None and tokens_that_fit >= max(params.min_tokens, 1):
        return replace(params, max_tokens=tokens_that_fit)
    raise _too_many_logprobs()


def _too_many_logprobs() -> OptionError:
    return OptionError(
        f"The reply could hold over {MAX_LOGPROBS_IN_A_REPLY:,} log-probabilities. Lower "
        "logprobs, prompt_logprobs, n or max_tokens, or send fewer prompts at once.",
        param="logprobs",
    )


class LogprobsFormatter:
    """Puts the engine's entries, one for each token, in the shapes of the API."""

    def __init__(self, tokenizer: Tokenizer, *, tokens_as_ids: bool) -> None:
        self._bytes_of = cache(tokenizer.bytes_of)
        self._special_tokens = tokenizer.special_tokens
        self._tokens_as_ids = tokens_as_ids

    def for_chat(self, entries: Sequence[TokenLogprobs]) -> ChatLogprobs:
        content: list[ChatTokenLogprob] = []
        for entry in entries:
            top = [self._chat_token(token, logprob) for token, logprob in entry.top.items()]
            content.append({**self._chat_token(entry.token_id, entry.logprob), "top_logprobs": top})
        return {"content": content}

    def for_completion(
        self,
        tokens: Sequence[int],
        entries: Sequence[TokenLogprobs | None],
        offsets: list[int],
        top_count: int,
    ) -> CompletionLogprobs:
        """`offsets` says where each token begins in the text."""
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        for entry in entries:
            if entry is None:  # a prompt's first token, which nothing predicts
                token_logprobs.append(None)
                top_logprobs.append(None)
                continue
            top = _top_and_chosen(entry, top_count)
            token_logprobs.append(top[entry.token_id])
            top_logprobs.append({self._spell(token): logprob for token, logprob in top.items()})
        return {
            "tokens": [self._spell(token) for token in tokens],
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def for_prompt(
        self, entries: Sequence[TokenLogprobs | None], top_count: int
    ) -> list[dict[str, PromptLogprob] | None]:
        """Return vLLM's `prompt_logprobs`."""
        return [None if entry is None else self._ranked(entry, top_count) for entry in entries]

    def prompt_offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """Return where each of a prompt's tokens begins in its text.

        The tokens may spell more than the text has: special tokens, and a space at the start.
        """
        offsets = []
        offset = 0
        for token in tokens:
            offsets.append(min(offset, len(text)))
            special_text = self._special_tokens.get(token)
            if special_text and not text.startswith(special_text, offset):
                continue
            length = self.text_length(token)
            if offset == 0 and self._bytes_of(token).startswith(b" ") and not text.startswith(" "):
                length -= 1
            offset += length
        return offsets

    def text_length(self, token: int) -> int:
        """Return how many characters begin in a token. UTF-8 continues one with bytes 10xxxxxx."""
        return sum(1 for byte in self._bytes_of(token) if byte >> 6 != 0b10)

    def _chat_token(self, token: int, logprob: float) -> TopLogprob:
        return {
            "token": self._spell(token),
            "bytes": list(self._bytes_of(token)),
            "logprob": max(logprob, _MIN_LOGPROB),
        }

    def _ranked(self, entry: TokenLogprobs, top_count: int) -> dict[str, PromptLogprob]:
        """The prompt's own token comes first. Its rank is unknown unless it is among the top."""
        ranks = {token: rank for rank, token in enumerate(entry.top, start=1)}
        top = _top_and_chosen(entry, top_count)
        others = [token for token in top if token != entry.token_id]
        return {
            str(token): {
                "logprob": top[token],
                "rank": ranks.get(token),
                "decoded_token": self._spell(token),
            }
            for token in (entry.token_id, *others)
        }

    def _spell(self, token: int) -> str:
        """Return a token's text, or its bytes if they are not whole characters."""
        if self._tokens_as_ids:
            return f"token_id:{token}"
        raw = self._bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _top_and_chosen(entry: TokenLogprobs, top_count: int) -> dict[int, float]:
    """Return the log-probabilities of the likeliest tokens, and of the one that is in the text."""
    logprobs = dict(islice(entry.top.items(), top_count))
    logprobs[entry.token_id] = entry.logprob
    return {token: max(logprob, _MIN_LOGPROB) for token, logprob in logprobs.items()}
