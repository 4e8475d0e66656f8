"""What chats and completions share: a reply made of `choices`, whole or streamed."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from redraft.errors import OptionError
from redraft.runtime.outputs.results import Chunk, TokenLogprobs
from redraft.runtime.outputs.stream import OutputStream
from redraft.server.errors import ApiError
from redraft.server.protocol.bodies import ChoicesBody, StreamOptions
from redraft.server.protocol.logprobs import LogprobsFormatter
from redraft.server.protocol.replies import PromptExtras, TokenExtras, Usage
from redraft.server.routes.generation import Generation
from redraft.server.routes.replying import sse_data

_DONE = "data: [DONE]\n\n"


class ReplyOptions(NamedTuple):
    """What the client asked to see, besides the text."""

    include_usage: bool  # in a stream's last event
    continuous_usage: bool  # in every event
    token_ids: bool
    tokens_as_ids: bool  # in the log-probabilities
    prompt_logprobs: int | None  # how many alternatives to show for each token


def reply_options(body: ChoicesBody) -> ReplyOptions:
    """Return the body's options for its reply, or refuse those that do not go together."""
    stream_options = body.stream_options or StreamOptions()
    if stream_options.include_usage and not body.stream:
        raise OptionError(
            "stream_options is read only when stream is true. Set that, or drop it.",
            param="stream_options",
        )
    if body.best_of not in (None, 1, body.n):
        raise OptionError(
            "best_of is supported only if it is 1 or equals n. Drop it.", param="best_of"
        )
    if body.stream and body.prompt_logprobs is not None:
        raise OptionError(
            "prompt_logprobs cannot be streamed. Drop it, or set stream to false.",
            param="prompt_logprobs",
        )
    return ReplyOptions(
        include_usage=stream_options.include_usage,
        continuous_usage=stream_options.include_usage and stream_options.continuous_usage_stats,
        token_ids=body.return_token_ids,
        tokens_as_ids=body.return_tokens_as_token_ids,
        prompt_logprobs=body.prompt_logprobs,
    )


def logprobs_in(chunks: Sequence[Chunk]) -> list[TokenLogprobs]:
    """Return an entry for each token, or none if the request asked for no log-probabilities."""
    entries = []
    for chunk in chunks:
        if chunk.logprobs:
            entries += chunk.logprobs
    return entries


class ChoicesWriter(ABC):
    """Keeps count of what has been written. A choice's `index` is its place among the outputs."""

    id_prefix: str

    def __init__(
        self, generation: Generation, options: ReplyOptions, outputs: list[OutputStream]
    ) -> None:
        self._generation = generation
        self._options = options
        self._outputs = outputs
        self._id = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())
        self._logprobs = LogprobsFormatter(
            generation.model.tokenizer, tokens_as_ids=options.tokens_as_ids
        )
        self._chunks_taken = [0] * len(outputs)
        self._completion_tokens = 0
        self._accepted_tokens = 0

    def new_events(self) -> str:
        return "".join(sse_data(event) for event in self._choice_events())

    def closing_events(self) -> str:
        if self._options.include_usage:
            return sse_data(self._usage_event()) + _DONE
        return _DONE

    def error_event(self, error: ApiError) -> str:
        return sse_data(error.body)

    @abstractmethod
    def _choice_events(self) -> Iterator[Mapping[str, object]]:
        """Yield an event for each choice that has grown since the last call."""

    @abstractmethod
    def _usage_event(self) -> Mapping[str, object]:
        """Return an event with the usage and no choices."""

    def _take_chunks(self, index: int) -> list[Chunk]:
        """Return a choice's chunks that have not been written yet, and add them to the usage."""
        chunks = self._outputs[index].chunks(start=self._chunks_taken[index])
        self._chunks_taken[index] += len(chunks)
        for chunk in chunks:
            self._completion_tokens += len(chunk.token_ids)
            if chunk.drafted:  # a chunk holds at most one token
                self._accepted_tokens += 1
        return chunks

    def _token_extras(self, chunks: Sequence[Chunk]) -> TokenExtras:
        if not self._options.token_ids:
            return {}
        return {"token_ids": [token for chunk in chunks for token in chunk.token_ids]}

    def _prompt_extras(self, index: int) -> PromptExtras:
        """Return what the client asked to see of a choice's prompt."""
        extras: PromptExtras = {}
        if self._options.token_ids:
            prompt = self._generation.prompts[index // self._generation.n]
            extras["prompt_token_ids"] = prompt.tokens
        top_count = self._options.prompt_logprobs
        if top_count is not None:
            entries = self._outputs[index].prompt_logprobs or []
            extras["prompt_logprobs"] = self._logprobs.for_prompt(entries, top_count)
        return extras

    def _usage(self) -> Usage:
        """Return the usage of what has been written so far. A prompt counts once, whatever n is."""
        prompt_tokens = sum(prompt.length for prompt in self._generation.prompts)
        first_samples = self._outputs[:: self._generation.n]
        cached_tokens = sum(output.cached_tokens for output in first_samples)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
            # Rejected guesses are left out: OpenAI's field for them is part of completion_tokens.
            "completion_tokens_details": {"accepted_prediction_tokens": self._accepted_tokens},
        }
