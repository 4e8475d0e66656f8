"""How results leave the core."""

from redraft.runtime.outputs.results import Chunk, Completion, Scores, TokenLogprobs


class OutputStream:
    """What one request has given so far: frozen chunks, and then an end or an error.

    Only the core writes to it, and only by appending, so any thread may read it without a lock.
    A reader should look at `done` before it takes the chunks, or it may miss the last of them.
    """

    def __init__(self, *, has_logprobs: bool) -> None:
        self._has_logprobs = has_logprobs
        self._chunks: list[Chunk] = []
        self._scores: dict[int, Scores] = {}  # by the position at which each chunk starts
        self._finished = False
        self._aborted = False
        self._error: Exception | None = None
        self._cached_tokens: int | None = None
        self.stop_string: str | None = None  # that ended the text. It is set before the last chunk

    @property
    def done(self) -> bool:
        return self._finished or self._aborted or self._error is not None

    @property
    def finished(self) -> bool:
        """Whether it came to its own end, with no error."""
        return self._finished and self._error is None

    @property
    def aborted(self) -> bool:
        return self._aborted

    @property
    def error(self) -> Exception | None:
        return self._error

    @property
    def chunk_count(self) -> int:
        return len(self._chunks)

    @property
    def cached_tokens(self) -> int:
        """How much of the prompt the cache held already, when the request was first admitted."""
        return self._cached_tokens or 0

    @property
    def prompt_logprobs(self) -> list[TokenLogprobs | None] | None:
        return self._chunks[0].prompt_logprobs if self._chunks else None

    def chunks(self, start: int = 0) -> list[Chunk]:
        return self._chunks[start:]

    def scores(self) -> list[Scores]:
        """Of a scored request, for each chunk of its prompt."""
        return list(self._scores.values())

    def completion(self) -> Completion:
        """The chunks of a finished request, joined."""
        last = self._chunks[-1]
        assert last.finish_reason is not None and last.stats is not None
        logprobs = [entry for chunk in self._chunks for entry in chunk.logprobs or ()]
        return Completion(
            text="".join(chunk.text for chunk in self._chunks),
            token_ids=[token for chunk in self._chunks for token in chunk.token_ids],
            finish_reason=last.finish_reason,
            logprobs=logprobs if self._has_logprobs else None,
            stats=last.stats,
            prompt_logprobs=self.prompt_logprobs,
        )

    # The core's side.

    def put(self, chunk: Chunk) -> None:
        self._chunks.append(chunk)
        self._finished = chunk.finish_reason is not None

    def put_scores(self, start: int, scores: Scores, *, is_last: bool) -> None:
        self._scores[start] = scores  # after a preemption, the same chunks come again
        self._finished = is_last

    def admitted(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:
            self._cached_tokens = cached_tokens

    def fail(self, error: Exception, cause: BaseException | None = None) -> None:
        error.__cause__ = cause
        self._error = error

    def abort(self) -> None:
        self._aborted = True
