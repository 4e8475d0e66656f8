"""The state of a request's constraint. Each token leads to a new state, so a tree can branch.

A reasoning model may think freely before it answers, between two markers such as <think> and
</think>. Only the answer must fit the grammar.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from redraft.errors import ConstraintError
from redraft.runtime.constraints.answer import AnswerState, set_bit
from redraft.runtime.thinking import Phase, Thinking

if TYPE_CHECKING:
    from llguidance import LLMatcher

LONGEST_FORCED = 8192  # bytes that a grammar may force in a row. Each step reads all of them
LONGEST_REASON = 400  # characters of llguidance's messages that an error shows
# The grammar may force some text, such as a value's opening quote, but not its token, since a token
# could also hold what follows. This is the chance of a token for that text alone. Not tuned.
_LONE_TOKEN_PROBABILITY = 0.9
_TOO_MANY_ITEMS = "items; max is"  # in llguidance's message


@dataclass(frozen=True)
class Constraint:
    """Like the server's parser, it knows a thought's markers by their text, not by their ids."""

    start: AnswerState  # of an empty answer, which is where the text goes on after a thought
    answer: AnswerState | None  # None while the text can only be the start of a thought's opener
    vocab_size: int
    end_tokens: Collection[int]
    thinking: Thinking
    blank_line: int | None = None  # the token that models put between a thought and the answer
    partial_marker: bytes = b""  # the end of the text, as far as it may begin a marker

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can be written."""
        is_answering = self.thinking.phase is Phase.ANSWERING
        return is_answering and self.answer is not None and self.answer.must_end

    def mask(self) -> bytes:
        """A bit for each token that may come next, the lowest id in the lowest bit."""
        size = 4 * math.ceil(self.vocab_size / 32)  # in bytes, of whole 32-bit words
        is_thinking = self.thinking.phase is Phase.THINKING
        if is_thinking:
            mask = bytearray(b"\xff" * size)
        elif self.answer is None:
            mask = bytearray(size)
        else:
            mask = self.answer.mask(size)

        for token in self._marker_tokens():
            if token < self.vocab_size:
                set_bit(mask, token, is_allowed=self._after(token) is not None)
        may_end = self._may_end
        if may_end or is_thinking:
            for token in self.end_tokens:
                set_bit(mask, token, is_allowed=may_end)
        return bytes(mask)

    def forced_token(self) -> dict[int, float]:
        """The next token and its probability, if the grammar forces some text. Otherwise empty."""
        if self.thinking.phase is not Phase.ANSWERING or self.answer is None or self.answer.escape:
            return {}
        if self.answer.header:
            return {self.answer.header[0]: 1.0}
        matcher = self.answer.matcher
        forced_text = matcher.compute_ff_bytes()
        if not forced_text:
            return {}
        if forced_tokens := matcher.compute_ff_tokens():
            return {forced_tokens[0]: 1.0}
        tokenizer = self.start.vocabulary.tokenizer
        likely_tokens = tokenizer.greedy_tokenize(forced_text.decode(errors="ignore"))
        return {likely_tokens[0]: _LONE_TOKEN_PROBABILITY} if likely_tokens else {}

    def after_draft(self, token: int) -> Self | None:
        """The state after a draft token. None if it is forbidden, or if nothing could follow it."""
        if token in self.end_tokens or token >= self.vocab_size:
            return None
        state = self._after(token)
        if state is None or state.is_complete or state._fault:
            return None
        return state

    def take(self, token: int) -> Self:
        """The state after a token that the model has written. A forbidden token is an error."""
        self._check_within_limits()
        if token in self.end_tokens:
            if self._may_end:
                return self
            if self.thinking.phase is Phase.THINKING:
                raise dead_end()
        state = self._after(token)
        if state is None:
            raise dead_end()
        state._check_within_limits()
        return state

    @property
    def _may_end(self) -> bool:
        is_thinking = self.thinking.phase is Phase.THINKING
        return not is_thinking and self.answer is not None and self.answer.may_end

    def _marker_tokens(self) -> Iterator[int]:
        """The tokens that might open or close a thought here, or pass from it to the answer."""
        phase = self.thinking.phase
        vocabulary = self.start.vocabulary
        if phase is Phase.UNDECIDED:
            rest_of_opener = self.thinking.opener.encode()[len(self.partial_marker) :]
            yield from vocabulary.tokens_along(rest_of_opener)
        elif phase is Phase.THINKING:
            for marker in self._thought_enders:
                written = _partial_marker(self.partial_marker, marker)
                yield from vocabulary.tokens_completing(marker, written)
        elif phase is Phase.CLOSED and self.blank_line is not None:
            yield self.blank_line

    @property
    def _thought_enders(self) -> list[bytes]:
        """A thought ends at its closing marker, or where a call of a tool starts."""
        return [text.encode() for text in (self.thinking.closer, *self.thinking.call_starts)]

    def _after(self, token: int) -> Self | None:
        """None if the token is forbidden."""
        phase = self.thinking.phase
        text = self.partial_marker + self.start.vocabulary.spellings[token]
        if phase is Phase.THINKING:
            return self._after_thought_text(text)
        if phase is Phase.CLOSED and token == self.blank_line:
            return self._answering(self.answer)
        answer = None if self.answer is None else self.answer.after([token])
        if phase is Phase.UNDECIDED:
            return self._after_opening_text(text.lstrip(), answer)
        return self._answering(answer)

    def _after_opening_text(self, text: bytes, answer: AnswerState | None) -> Self | None:
        """The reply so far is `text`, which may open a thought. `answer` reads it as an answer."""
        opener = self.thinking.opener.encode()
        if text.startswith(opener):
            return self._after_thought_text(text.removeprefix(opener))
        if opener.startswith(text):
            # A part of the opener that does not suit the answer is allowed only if the model has
            # no token for the whole of it.
            needs_parts = bool(text) and opener not in self.start.vocabulary.token_by_spelling
            answer_can_go_on = answer is not None and not answer.must_end
            if needs_parts or answer_can_go_on:
                return replace(self, answer=answer, partial_marker=text)
        return self._answering(answer)

    def _after_thought_text(self, text: bytes) -> Self | None:
        """The state after `text`, which is the newest part of a thought and may end it."""
        enders = self._thought_enders
        matches = [(text.index(marker), marker) for marker in enders if marker in text]
        if not matches:
            partial_marker = max((_partial_marker(text, marker) for marker in enders), key=len)
            thinking = self.thinking._replace(phase=Phase.THINKING)
            return replace(
                self, answer=self.start, thinking=thinking, partial_marker=partial_marker
            )

        position, marker = min(matches)
        rest = text[position + len(marker) :]
        if marker != self.thinking.closer.encode():
            return self._answering(self._answer_starting_with_call(marker + rest))
        if not rest and self.blank_line is not None:
            thinking = self.thinking._replace(phase=Phase.CLOSED)
            return replace(self, thinking=thinking, partial_marker=b"")
        return self._answering(self.start.after_text(rest.lstrip(b"\n")))

    def _answer_starting_with_call(self, text: bytes) -> AnswerState | None:
        """The call's tag is fed by itself, since the grammar may want it as a special token."""
        tag = self.thinking.call_opener.encode()
        after_tag = self.start.after_text(tag)
        return None if after_tag is None else after_tag.after_text(text.removeprefix(tag))

    def _answering(self, answer: AnswerState | None) -> Self | None:
        """The state in which any thought is over and the answer is `answer`, if that is allowed."""
        if answer is None:
            return None
        return replace(self, answer=answer, thinking=Thinking(), partial_marker=b"")

    @property
    def _fault(self) -> str:
        return fault_of(self.answer.matcher) if self.answer else ""

    def _check_within_limits(self) -> None:
        if fault := self._fault:
            raise ConstraintError(f"The constraint is too complex ({fault}). Simplify it.")


def fault_of(matcher: "LLMatcher") -> str:
    """Which limit keeps the matcher from going on, for a message. Empty if none does."""
    if len(matcher.compute_ff_bytes()) > LONGEST_FORCED:
        return f"it fixes over {LONGEST_FORCED:,} bytes of the text in a row"
    reason = " ".join(matcher.get_error().split())[:LONGEST_REASON]
    if _TOO_MANY_ITEMS in reason:
        return "it has over 2,000 optional properties, or as many alternatives, at one place"
    return reason


def dead_end() -> ConstraintError:
    """The error for a request that has no token left to write."""
    return ConstraintError(
        "The constraint allows no token that the other settings allow, or only a key that the "
        "object already has. Ban fewer tokens, or limit such an object with maxProperties."
    )


def _partial_marker(text: bytes, marker: bytes) -> bytes:
    """The longest start of `marker`, short of the whole, that `text` ends with."""
    for length in reversed(range(1, len(marker))):
        if text.endswith(marker[:length]):
            return marker[:length]
    return b""
