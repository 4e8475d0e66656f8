"""From a request's new tokens to its chunks: their text, the reason to stop, and the statistics."""

import time
from collections.abc import Sequence

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import GenerationError
from redraft.format.manifest import Manifest
from redraft.runtime.outputs.results import Chunk, FinishReason, Stats, TokenLogprobs
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.outputs.text import Detokenizer, StopStrings
from redraft.runtime.params import constraint_name, stop_tokens
from redraft.runtime.request import Request
from redraft.runtime.worker.batch import Output


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        manifest: Manifest,
        tokenizer: Tokenizer | None,
    ) -> None:
        params = request.params
        self.stream = OutputStream(has_logprobs=params.logprobs is not None)
        self._request = request

        room = manifest.max_seq_len - request.prompt_length
        self.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        end_tokens = () if params.ignore_eos else tuple(manifest.end_tokens)
        self._stop_tokens = stop_tokens(end_tokens, params.stop_token_ids)
        self._stop_strings = StopStrings(
            request.stop_automaton, keeps_stop=params.include_stop_str_in_output
        )

        # A reply stands alone, but a constraint has counted the space that joins it to the prompt.
        stands_alone = request.is_reply and constraint_name(params) is None
        text_before = () if stands_alone else prompt
        self._detokenizer = Detokenizer(tokenizer, text_before) if tokenizer else None
        self._special_tokens = tokenizer.special_tokens if tokenizer else {}

        self._prompt_logprobs: list[TokenLogprobs | None] | None = None
        if params.prompt_logprobs is not None:
            self._prompt_logprobs = [None]  # nothing predicts the first token

        self._pending: Output | None = None  # a step whose chunks are yet to be made
        self._constraint_ends_at: int | None = None  # as a count of new tokens

        self._steps = 0
        self._drafted = 0
        self._accepted_at_depth = [0] * manifest.draft_len
        self._arrived_at = time.perf_counter()
        self._first_token_at = self._arrived_at

    @property
    def awaits_prompt_logprobs(self) -> bool:
        logprobs = self._prompt_logprobs
        return logprobs is not None and len(logprobs) < self._request.prompt_length

    def add_prompt_logprobs(self, start: int, logprobs: Sequence[TokenLogprobs]) -> None:
        """Take those of the prompt's tokens from position `start` on."""
        assert self._prompt_logprobs is not None
        self._prompt_logprobs[start:] = logprobs
        if self.max_tokens > 0 or self.awaits_prompt_logprobs:
            return
        self._first_token_at = time.perf_counter()
        empty = Chunk(
            text="",
            token_ids=[],
            logprobs=None,
            drafted=False,
            finish_reason="length",
            stats=self._stats(generated=0),
            prompt_logprobs=self._prompt_logprobs,
        )
        self.stream.put(empty)

    def add(self, step: Output, *, completes_constraint: bool) -> None:
        """Take a step's tokens. If they cannot end the request, their chunks wait for `publish`,
        so that the next step can be launched first."""
        self._pending = step
        generated = self.stream.chunk_count + len(step.tokens)
        if completes_constraint:
            self._constraint_ends_at = generated
        may_end = (
            completes_constraint
            or generated >= self.max_tokens
            or bool(self._request.params.stop)
            or not self._stop_tokens.isdisjoint(step.tokens)
        )
        if may_end:
            self.publish()

    def publish(self) -> None:
        """Put the pending step's chunks in the stream."""
        step = self._pending
        if step is None:
            return
        self._pending = None
        try:
            self._put_chunks(step)
        except Exception as cause:  # the tokenizer's, so it ends this request and no other
            message = f"The answer could not be decoded ({type(cause).__name__})."
            self.stream.fail(GenerationError(message), cause)

    def _put_chunks(self, step: Output) -> None:
        """A chunk for each token, up to the first that ends the request."""
        if self.stream.chunk_count == 0:
            self._first_token_at = time.perf_counter()
        else:
            self._steps += 1
            self._drafted += step.drafted
        for depth, token in enumerate(step.tokens):
            was_drafted = depth < len(step.tokens) - 1  # the last is the model's own pick
            if was_drafted:
                self._accepted_at_depth[depth] += 1
            generated = self.stream.chunk_count + 1
            text, finish_reason = self._read(token, generated)
            chunk = Chunk(
                text=text,
                token_ids=[token],
                logprobs=None if step.logprobs is None else [step.logprobs[depth]],
                drafted=was_drafted,
                finish_reason=finish_reason,
                stats=self._stats(generated) if finish_reason else None,
                prompt_logprobs=self._prompt_logprobs if generated == 1 else None,
            )
            self.stream.put(chunk)
            if finish_reason:
                return

    def _read(self, token: int, generated: int) -> tuple[str, FinishReason | None]:
        """The text that a new token releases, and why the request ends there, if it does."""
        params = self._request.params
        is_stop_token = token in self._stop_tokens
        stops = is_stop_token or generated == self._constraint_ends_at
        is_full = generated == self.max_tokens
        text = ""
        if self._detokenizer is not None:
            is_in_text = not is_stop_token or params.include_stop_str_in_output
            if is_in_text:
                text = self._detokenizer.push(token)
            if stops or is_full:
                text += self._detokenizer.flush()
            hidden_text = self._special_tokens.get(token, "")
            if hidden_text and is_in_text and self._shows_special(token):
                text += hidden_text
                hidden_text = ""
            may_stop = generated > params.min_tokens
            text = self._stop_strings.push(text, armed=may_stop, special=hidden_text)
        if stops or self._stop_strings.has_stopped:
            self.stream.stop_string = self._stop_strings.matched
            return text + self._stop_strings.flush(), "stop"
        if is_full:
            return text + self._stop_strings.flush(), "length"
        return text, None

    def _shows_special(self, token: int) -> bool:
        if not self._request.params.skip_special_tokens:
            return True
        return token in self._request.shown_special_tokens and token not in self._stop_tokens

    def _stats(self, generated: int) -> Stats:
        decoded = max(generated - 1, 0)  # the first token came from the prefill
        steps = max(self._steps, 1)
        decode_seconds = max(time.perf_counter() - self._first_token_at, 1e-9)
        return Stats(
            prompt_tokens=self._request.prompt_length,
            completion_tokens=generated,
            steps=self._steps,
            tokens_per_step=decoded / steps,
            drafted_tokens=self._drafted,
            accepted_tokens=sum(self._accepted_at_depth),
            acceptance_by_depth=[count / steps for count in self._accepted_at_depth],
            time_to_first_token=self._first_token_at - self._arrived_at,
            tokens_per_second=decoded / decode_seconds,
            cached_tokens=self.stream.cached_tokens,
        )
