"""One prompt on its way through the engine: its tokens, its stops and its counts."""

import secrets
import time
from collections.abc import Collection, Sequence
from functools import lru_cache

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import GenerationError
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.constraint import Constraint, dead_end
from redraft.runtime.outputs.results import Chunk, Completion, FinishReason, Stats, TokenLogprobs
from redraft.runtime.outputs.text import Detokenizer, StopStrings
from redraft.runtime.params import SamplingParams
from redraft.runtime.virtual_tokens import NO_VIRTUAL_TOKENS, PLACEHOLDER, VirtualTokens
from redraft.runtime.worker.batch import Admit, Output, Scores


@lru_cache(maxsize=8)
def stop_tokens(end_tokens: tuple[int, ...], others: tuple[int, ...] | None) -> frozenset[int]:
    """Cached, so that the requests that share their settings share one set."""
    return frozenset((*end_tokens, *(others or ())))


class Request:
    """Each field has one writer: the request's own methods, unless a comment names another."""

    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        manifest: Manifest,
        tokenizer: Tokenizer | None,
        *,
        scored: bool = False,  # report on each of the prompt's tokens, and write none
        is_reply: bool = False,
        uses_ngrams: bool = True,  # off, to measure the engine's drafter alone
        constraint: Constraint | None = None,
        salt: bytes = b"",
        spelt: Collection[int] = (),  # special tokens that the text shows, for a parser to find
        virtual: VirtualTokens = NO_VIRTUAL_TOKENS,  # before `prompt`
    ) -> None:
        self.virtual, prompt = virtual, [*[PLACEHOLDER] * virtual.length, *prompt]
        self.params, self.scored, self.uses_ngrams = params, scored, uses_ngrams
        self.tokens = list(prompt)  # the prompt, then all that is generated
        self.prompt_length = len(prompt)
        room = manifest.max_seq_len - len(prompt)
        self.max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.tree_size, self.constraint = params.tree_size, constraint
        self.salt, self._spelt = salt, spelt
        self.has_host_tree = bool(constraint or params.logits_processors)

        # The scheduler writes these three, and the block manager the fourth.
        self.seq_slot = -1
        self.cached = 0  # how many of the tokens the cache holds
        self.prefix_hit: int | None = None  # how many it held already, when it was first admitted
        self.blocks: list[int] = []

        self.aborted = self.finished = False
        self.scores: dict[int, Scores] = {}  # by the position that each chunk starts at
        self.prompt_logprobs: list[TokenLogprobs | None] | None = None
        self.error: Exception | None = None
        self.chunks: list[Chunk] = []

        end_tokens = () if params.ignore_eos else tuple(manifest.end_tokens)
        self._stop_tokens = stop_tokens(end_tokens, params.stop_token_ids)
        self.is_reply = is_reply  # to a chat: a text of its own, so no space joins it to the prompt
        before = () if is_reply and not constraint else prompt  # a constraint counts that space
        self._detokenizer = Detokenizer(tokenizer, before) if tokenizer else None
        self._special_tokens = tokenizer.special_tokens if tokenizer else {}
        self._stop_strings = StopStrings(params.stop or ())
        self._unpublished: Output | None = None
        self._steps = self._drafted = 0
        self._accepted_at_depth = [0] * manifest.draft_len
        self._started = self._first_token_at = time.perf_counter()
        self._completed_at = 0  # the count of new tokens that left the constraint no way on
        if params.prompt_logprobs is not None:
            self.prompt_logprobs = [None]
            self.add_prompt_logprobs(0, [])

    @property
    def needs_every_logit(self) -> bool:
        """Whether its prompt is yet to be scored, for which no cached token will do."""
        logprobs = self.prompt_logprobs
        return self.scored or (logprobs is not None and len(logprobs) < self.prompt_length)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def done(self) -> bool:
        return self.finished or self.aborted or self.error is not None

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def admission(self) -> Admit:
        sizes = (self.prompt_length, self.max_tokens, self.virtual.length)
        return Admit(self.seq_slot, self.params, self.seed, list(self.tokens), *sizes)

    def abort(self) -> None:
        self.aborted = True

    def fail(self, error: Exception, cause: BaseException | None = None) -> None:
        error.__cause__, self.error = cause, error

    def stop_speculating(self) -> None:
        self.tree_size = 1

    def add_scores(self, start: int, scores: Scores) -> None:
        self.scores[start] = scores
        self.finished = start + len(scores.logits) == len(self.tokens)

    def add_prompt_logprobs(self, start: int, logprobs: Sequence[TokenLogprobs]) -> None:
        """Of the tokens after position `start`."""
        assert self.prompt_logprobs is not None
        self.prompt_logprobs[start + 1 :] = logprobs
        if not (self.max_tokens or self.needs_every_logit):
            self._first_token_at, own = time.perf_counter(), self.prompt_logprobs
            self.chunks.append(Chunk("", [], None, False, "length", self._stats(), own))
            self.finished = True

    def accept(self, run: Output) -> None:
        """Add a step's tokens, up to the first that ends the text. Unless one may end it, their
        chunks wait for `publish`, so that the next step need not."""
        if run.error is not None:
            problem = f"A logits processor failed ({type(run.error).__name__}: {run.error})."
            return self.fail(GenerationError(problem), run.error)
        try:
            constraint = self.constraint and self._followed(self.constraint, run.tokens)
        except GenerationError as error:
            return self.fail(error)
        self.tokens += run.tokens
        if constraint is not None:
            self.constraint, self._completed_at = (
                constraint,
                self.generated * constraint.is_complete,
            )
        self._unpublished = run
        goes_on = self.generated < self.max_tokens and self._stop_tokens.isdisjoint(run.tokens)
        if self.params.stop or self._completed_at or not goes_on:
            self.publish()

    def _followed(self, constraint: Constraint, tokens: list[int]) -> Constraint:
        """Only the last token of a run can complete it, since no node of a tree does."""
        for token in tokens[: self.max_tokens - self.generated]:
            if token in (self.params.banned_token_ids or ()):  # picked, as every token was banned
                raise dead_end()
            constraint = constraint.take(token)
        return constraint

    def publish(self) -> None:
        run, self._unpublished = self._unpublished, None
        try:
            if run is not None:
                self._add_chunks(run)
        except Exception as cause:  # of the tokenizer's, and so this request's alone
            message = f"The answer could not be decoded ({type(cause).__name__})."
            self.fail(GenerationError(message), cause)

    def _add_chunks(self, run: Output) -> None:
        if self.chunks:
            self._steps, self._drafted = self._steps + 1, self._drafted + run.drafted
        else:
            self._first_token_at = time.perf_counter()
        for depth, token in enumerate(run.tokens):
            if drafted := depth < len(run.tokens) - 1:
                self._accepted_at_depth[depth] += 1
            text, reason = self._read(token, count := len(self.chunks) + 1)
            logprobs = None if run.logprobs is None else [run.logprobs[depth]]
            if reason:
                del self.tokens[self.prompt_length + count :]
            stats = self._stats() if reason else None
            of_prompt = self.prompt_logprobs if count == 1 else None
            self.chunks.append(Chunk(text, [token], logprobs, drafted, reason, stats, of_prompt))
            if reason:
                self.finished = True
                return

    def completion(self) -> Completion:
        last = self.chunks[-1]
        assert last.finish_reason is not None and last.stats is not None
        logprobs = [entry for chunk in self.chunks for entry in chunk.logprobs or ()]
        return Completion(
            text="".join(chunk.text for chunk in self.chunks),
            token_ids=self.tokens[self.prompt_length :],
            finish_reason=last.finish_reason,
            logprobs=None if self.params.logprobs is None else logprobs,
            stats=last.stats,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _read(self, token: int, count: int) -> tuple[str, FinishReason | None]:
        """The text that the `count`th new token releases, and whether it ends the request."""
        stopped, full = token in self._stop_tokens, count == self.max_tokens
        text, completed = "", count == self._completed_at
        if self._detokenizer is not None:
            text = "" if stopped else self._detokenizer.push(token)
            text += self._detokenizer.flush() if stopped or completed or full else ""
            armed, special = count > self.params.min_tokens, self._special_tokens.get(token, "")
            if token in self._spelt and not stopped:
                text, special = text + special, ""
            text = self._stop_strings.push(text, armed=armed, special=special)
        if stopped or completed or self._stop_strings.found:
            return text + self._stop_strings.flush(), "stop"
        return (text + self._stop_strings.flush(), "length") if full else (text, None)

    def _stats(self) -> Stats:
        decoded, steps = max(self.generated - 1, 0), max(self._steps, 1)
        return Stats(
            prompt_tokens=self.prompt_length,
            completion_tokens=self.generated,
            steps=self._steps,
            tokens_per_step=decoded / steps,
            drafted_tokens=self._drafted,
            accepted_tokens=sum(self._accepted_at_depth),
            acceptance_by_depth=[count / steps for count in self._accepted_at_depth],
            time_to_first_token=self._first_token_at - self._started,
            tokens_per_second=decoded / max(time.perf_counter() - self._first_token_at, 1e-9),
            cached_tokens=self.prefix_hit or 0,
        )
