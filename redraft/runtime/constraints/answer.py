"""The state of a constrained answer, which is the text that follows any thought.

It joins llguidance's matcher with the rules of JSON that the host enforces itself.

In a string with a pattern, llguidance knows an escape such as \\u00fc only for control codes. So
there the host holds an escape back until it is whole, and gives the matcher its character.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from redraft.runtime.constraints.json_rules import JsonCursor

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from redraft.runtime.constraints.vocabulary import Vocabulary

_BACKSLASH = b"\\"
_SINGLE_ESCAPE = rb"\\u(?!d[89a-f])[0-9a-f]{4}"
_SURROGATE_PAIR = rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"
_WHOLE_ESCAPE = re.compile(_SINGLE_ESCAPE + b"|" + _SURROGATE_PAIR, re.IGNORECASE)
_SAMPLE_ESCAPES = (rb"\u00fc", rb"\ud83d\ude00")  # one of each of those two forms
_FORCED_BYTES_CHECKED = 256


@dataclass(frozen=True)
class AnswerState:
    """It never changes. Each `after` method returns a new state, or None for a forbidden text."""

    # It is copied for each token, since after a rollback llguidance may give another branch's mask.
    matcher: "LLMatcher"
    vocabulary: "Vocabulary"
    cursor: JsonCursor | None = None  # None if the answer has no JSON rules to keep
    escape: bytes = b""  # the start of an escape that is held back from the matcher
    header: tuple[int, ...] = ()  # the tokens that must come before the constrained text begins

    @property
    def may_end(self) -> bool:
        return not self.header and self.matcher.is_accepting()

    @property
    def must_end(self) -> bool:
        return not self.header and self.matcher.is_stopped()

    def after(self, tokens: list[int]) -> Self | None:
        if self.header:
            return self._after_header(tokens)
        if self.cursor is None:
            return self._feed(tokens)
        text = b"".join(self.vocabulary.spellings[token] for token in tokens)
        cursor = self.cursor.after(text)
        if cursor is None:
            return None
        involves_escape = self.escape or _BACKSLASH in text
        state = self._feed_with_escapes(text) if involves_escape else self._feed(tokens)
        if state is None:
            return None
        if cursor.expects_key:
            # A key's pattern may force the rest of a key that the object already has.
            forced = state.matcher.compute_ff_bytes()[:_FORCED_BYTES_CHECKED]
            if cursor.after(forced) is None:
                return None
        return replace(state, cursor=cursor)

    def after_text(self, text: bytes) -> Self | None:
        return self.after(self.vocabulary.tokens_of(text)) if text else self

    def mask(self, size: int) -> bytearray:
        """`size` bytes, with a bit set for each token that may come next."""
        if self.header:
            return self._mask_by_trying(self.header[:1], size)
        if self.cursor is None:
            return bytearray(self.matcher.compute_bitmask()[:size])

        # Within an escape only a few tokens can fit, so each of them is tried.
        index = self.vocabulary.index
        if len(self.escape) > 1:
            return self._mask_by_trying(index.escape_parts, size)
        candidates = self.cursor.tokens_for_escaped_key(index)
        if candidates is not None:
            return self._mask_by_trying(candidates, size)

        # Elsewhere the matcher gives the mask, once it has any backslash that was held back.
        state = self._feed_text(self.escape) or self
        mask = bytearray(state.matcher.compute_bitmask()[:size])
        for token in self.cursor.risky_tokens(index):
            if has_bit(mask, token) and not self._keeps_json_rules(token):
                set_bit(mask, token, is_allowed=False)
        return mask

    def _after_header(self, tokens: list[int]) -> Self | None:
        count = min(len(tokens), len(self.header))
        if tuple(tokens[:count]) != self.header[:count]:
            return None
        state = replace(self, header=self.header[count:])
        return state.after(tokens[count:]) if tokens[count:] else state

    def _mask_by_trying(self, candidates: Iterable[int], size: int) -> bytearray:
        mask = bytearray(size)
        for token in candidates:
            set_bit(mask, token, is_allowed=self.after([token]) is not None)
        return mask

    def _keeps_json_rules(self, token: int) -> bool:
        assert self.cursor is not None
        cursor = self.cursor.after(self.vocabulary.spellings[token])
        if cursor is None:
            return False
        if cursor.expects_key and cursor.rules.has_key_patterns:
            return self.after([token]) is not None  # slower, but it sees what the pattern forces
        return True

    def _feed_with_escapes(self, text: bytes) -> Self | None:
        """Give the matcher a byte at a time, so that an escape in a value can be held back."""
        state: Self | None = self
        cursor = self.cursor
        for code in text:
            if state is None or cursor is None:
                return None
            byte = bytes([code])
            opens_escape = byte == _BACKSLASH and cursor.is_in_a_value and not cursor.is_escaped
            if state.escape or opens_escape:
                state = state._feed_escape(state.escape + byte)
            else:
                state = state._feed_text(byte)
            cursor = cursor.after(byte)
        return state

    def _feed_escape(self, escape: bytes) -> Self | None:
        """Give the matcher the escape so far, or its character, or else go on holding it back."""
        if escape == _BACKSLASH:
            return replace(self, escape=escape) if self._feed_text(escape) else None
        if not (escape.startswith(rb"\u") and self._needs_unescaped_characters()):
            return self._feed_text(escape)
        if _WHOLE_ESCAPE.fullmatch(escape):
            character = json.loads(b'"' + escape + b'"')
            return self._feed_text(json.dumps(character, ensure_ascii=False)[1:-1].encode())
        return replace(self, escape=escape) if _can_be_completed(escape) else None

    def _needs_unescaped_characters(self) -> bool:
        """Whether the matcher would take a sample character here, but not its escape."""
        takes_character = self._feed_text("ü".encode()) is not None
        return takes_character and self._feed_text(rb"\u00fc") is None

    def _feed_text(self, text: bytes) -> Self | None:
        return self._feed(self.vocabulary.byte_tokens(text)) if text else self

    def _feed(self, tokens: list[int]) -> Self | None:
        """Advance a copy of the matcher, but not the cursor. None if it refuses a token.

        A matcher that has hit one of its limits is kept, so that its error can be reported.
        """
        matcher = self.matcher.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) and not matcher.is_error():
            return None
        return replace(self, matcher=matcher, escape=b"")


def _can_be_completed(escape: bytes) -> bool:
    """Any sound start of an escape is made whole by the end of one of the samples."""
    completions = (escape + sample[len(escape) :] for sample in _SAMPLE_ESCAPES)
    return any(_WHOLE_ESCAPE.fullmatch(completion) for completion in completions)


def has_bit(mask: bytearray, token: int) -> bool:
    index = token // 8
    return index < len(mask) and mask[index] & (1 << token % 8) != 0


def set_bit(mask: bytearray, token: int, *, is_allowed: bool) -> None:
    """A token beyond the mask is ignored, since a tokenizer may have more than the model."""
    index = token // 8
    if index >= len(mask):
        return
    bit = 1 << token % 8
    if is_allowed:
        mask[index] |= bit
    else:
        mask[index] &= ~bit
