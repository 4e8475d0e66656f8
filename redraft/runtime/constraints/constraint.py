"""A place in a request's grammar. Each token leads to a new one, so a tree can branch from it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from redraft.errors import ConstraintError
from redraft.runtime.constraints.answer import Answer, set_bit
from redraft.runtime.thinking import Phase, Thinking

if TYPE_CHECKING:
    from llguidance import LLMatcher

LONGEST_FORCED = 8192  # bytes that a grammar may fix in a row. Each step reads all of them
# The grammar fixes some text, such as a value's opening quote, but not its token, which might also
# hold what follows. Not tuned.
_ODDS_OF_SPELLING_IT_ALONE = 0.9
_TOO_MANY_ITEMS = "items; max is"


@dataclass(frozen=True)
class Constraint:
    """It finds a thought's start and end in the text, as the server's parser does."""

    start: Answer
    answer: Answer | None  # None while the text can only be the start of a thought's opener
    vocab_size: int
    endings: Collection[int]
    thinking: Thinking
    blank_line: int = -1  # the token that models put between a thought and the answer
    held: bytes = b""  # the end of the text, as far as it may begin a marker

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can be written."""
        is_answering = self.thinking.phase is Phase.ANSWERING
        return is_answering and self.answer is not None and self.answer.matcher.is_stopped()

    def mask(self) -> bytes:
        """A bit for each token that may come next, the lowest id in the lowest bit."""
        size = 4 * -(-self.vocab_size // 32)
        if self.thinking.phase is Phase.THINKING:
            mask = bytearray(b"\xff" * size)
        else:
            mask = self.answer.mask(size) if self.answer else bytearray(size)
        for token in self._marker_tokens():
            if token < self.vocab_size:
                set_bit(mask, token, self._after(token) is not None)
        if self._may_end or self.thinking.phase is Phase.THINKING:
            for token in self.endings:
                set_bit(mask, token, self._may_end)
        return bytes(mask)

    def foreseen(self) -> dict[int, float]:
        """The next token and its odds, if the grammar fixes the text that comes next."""
        if self.thinking.phase is not Phase.ANSWERING or self.answer is None or self.answer.escape:
            return {}
        matcher = self.answer.matcher
        if not (text := matcher.compute_ff_bytes()):
            return {}
        if forced := matcher.compute_ff_tokens():
            return {forced[0]: 1.0}
        spelt = self.start.vocabulary.tokenizer.greedy_tokenize(text.decode(errors="ignore"))
        return dict.fromkeys(spelt[:1], _ODDS_OF_SPELLING_IT_ALONE)

    def guess(self, token: int) -> Self | None:
        """The place after `token`, if the text can go on from there."""
        if token in self.endings or token >= self.vocab_size:
            return None
        after = self._after(token)
        return None if after is None or after.is_complete or after._fault else after

    def take(self, token: int) -> Self:
        """The place after a token that the model has written."""
        self._check_within_limits()
        if token in self.endings and self._may_end:
            return self
        is_cut_short = token in self.endings and self.thinking.phase is Phase.THINKING
        after = None if is_cut_short else self._after(token)
        if after is None:
            raise dead_end()
        after._check_within_limits()
        return after

    @property
    def _may_end(self) -> bool:
        is_thinking = self.thinking.phase is Phase.THINKING
        return not is_thinking and self.answer is not None and self.answer.matcher.is_accepting()

    def _marker_tokens(self) -> Iterator[int]:
        """Those whose place in the mask depends on a marker."""
        phase, opener, *_ = self.thinking
        vocabulary = self.start.vocabulary
        if phase is Phase.UNDECIDED:
            yield from vocabulary.continuing(opener.encode()[len(self.held) :])
        elif phase is Phase.CLOSED:
            yield self.blank_line
        elif phase is Phase.THINKING:
            for marker in self._thought_enders:
                yield from vocabulary.finishing(marker, _begun(self.held, marker))

    @property
    def _thought_enders(self) -> list[bytes]:
        return [text.encode() for text in (self.thinking.closer, *self.thinking.call_starts)]

    def _after(self, token: int) -> Self | None:
        phase = self.thinking.phase
        text = self.held + self.start.vocabulary.spellings[token]
        if phase is Phase.THINKING:
            return self._in_thought(text)
        if phase is Phase.CLOSED and token == self.blank_line:
            return self._answering(self.answer)
        answer = self.answer and self.answer.after([token])
        if phase is Phase.UNDECIDED:
            text, opener = text.lstrip(), self.thinking.opener.encode()
            if text.startswith(opener):
                return self._in_thought(text.removeprefix(opener))
            # A start that does not suit the answer is allowed only where the model needs it.
            is_needed = bool(text) and opener not in self.start.vocabulary.whole_tokens
            if opener.startswith(text) and (
                is_needed or (answer and not answer.matcher.is_stopped())
            ):
                return replace(self, answer=answer, held=text)
        return self._answering(answer)

    def _in_thought(self, text: bytes) -> Self | None:
        """`text` is the thought's newest part."""
        found = [(text.index(marker), marker) for marker in self._thought_enders if marker in text]
        if not found:
            held = max((_begun(text, marker) for marker in self._thought_enders), key=len)
            thinking = self.thinking._replace(phase=Phase.THINKING)
            return replace(self, answer=self.start, thinking=thinking, held=held)
        position, marker = min(found)
        rest = text[position + len(marker) :]
        if marker != self.thinking.closer.encode():
            tag = self.thinking.call_opener.encode()
            opened = self.start.after_text(tag)
            return self._answering(opened and opened.after_text(marker.removeprefix(tag) + rest))
        if not rest and self.blank_line >= 0:
            return replace(self, thinking=self.thinking._replace(phase=Phase.CLOSED), held=b"")
        return self._answering(self.start.after_text(rest.lstrip(b"\n")))

    def _answering(self, answer: Answer | None) -> Self | None:
        if answer is None:
            return None
        return replace(self, answer=answer, thinking=Thinking(), held=b"")

    @property
    def _fault(self) -> str:
        return fault_of(self.answer.matcher) if self.answer else ""

    def _check_within_limits(self) -> None:
        if fault := self._fault:
            raise ConstraintError(f"The constraint is too complex ({fault}). Simplify it.")


def fault_of(matcher: "LLMatcher") -> str:
    """Why it cannot go on, if it cannot."""
    if len(matcher.compute_ff_bytes()) > LONGEST_FORCED:
        return f"it fixes over {LONGEST_FORCED:,} bytes of the text in a row"
    reason = " ".join(matcher.get_error().split())[:400]
    if _TOO_MANY_ITEMS in reason:
        return "it has over 2,000 optional properties, or as many alternatives, at one place"
    return reason


def dead_end() -> ConstraintError:
    return ConstraintError(
        "The constraint allows no token that the other settings allow, or only a key that the "
        "object already has. Ban fewer tokens, or limit such an object with maxProperties."
    )


def _begun(text: bytes, marker: bytes) -> bytes:
    """The longest start of `marker` that `text` ends with."""
    sizes = range(len(marker) - 1, -1, -1)
    return next(marker[:size] for size in sizes if text.endswith(marker[:size]))
