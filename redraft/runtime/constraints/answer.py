"""A place in the answer, which is the text after any thought: the grammar's, and the host's rules.

In a string with a pattern, llguidance knows an escape such as \\u00fc only for control codes. So
there the host holds an escape back until it is whole, and gives the grammar its letter.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from redraft.runtime.constraints.json_rules import JsonCursor

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from redraft.runtime.constraints.vocabulary import Vocabulary

_BACKSLASH = b"\\"
_PLAIN = rb"\\u(?!d[89a-f])[0-9a-f]{4}"
_PAIR = rb"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}"  # of surrogates
_WHOLE_ESCAPE = re.compile(_PLAIN + b"|" + _PAIR, re.IGNORECASE)
_SAMPLE_ESCAPES = (rb"\u00fc", rb"\ud83d\ude00")  # whose ends complete any sound start of one


@dataclass(frozen=True)
class Answer:
    # It is copied for each token. After a rollback, llguidance may give another branch's mask.
    matcher: "LLMatcher"
    vocabulary: "Vocabulary"
    cursor: JsonCursor | None = None
    escape: bytes = b""  # that has been written, and that the matcher has not yet been given

    def after(self, tokens: list[int]) -> Self | None:
        if self.cursor is None:
            return self._fed(tokens)
        text = b"".join(self.vocabulary.spellings[token] for token in tokens)
        cursor = self.cursor.after(text)
        if cursor is None:
            return None
        place = self._by_bytes(text) if self.escape or _BACKSLASH in text else self._fed(tokens)
        if place is None:
            return None
        # A key's pattern may leave no way on but into a key that the object has.
        is_doomed = cursor.expects_key and not cursor.after(place.matcher.compute_ff_bytes()[:256])
        return None if is_doomed else replace(place, cursor=cursor)

    def after_text(self, text: bytes) -> Self | None:
        return self.after(self.vocabulary.tokens_of(text)) if text else self

    def mask(self, size: int) -> bytearray:
        if self.cursor is None:
            return bytearray(self.matcher.compute_bitmask()[:size])
        index = self.vocabulary.index
        only = index.in_an_escape if self.escape[1:] else self.cursor.only_tokens(index)
        if only is not None:
            mask = bytearray(size)
            for token in only:
                set_bit(mask, token, self.after([token]) is not None)
            return mask
        place = self._fed_text(self.escape) or self
        mask = bytearray(place.matcher.compute_bitmask()[:size])
        for token in self.cursor.suspects(index):
            if has_bit(mask, token) and not self._keeps_the_rules(token):
                set_bit(mask, token, False)
        return mask

    def _keeps_the_rules(self, token: int) -> bool:
        assert self.cursor is not None
        cursor = self.cursor.after(self.vocabulary.spellings[token])
        if cursor is not None and cursor.expects_key and cursor.rules.has_key_patterns:
            return self.after([token]) is not None
        return cursor is not None

    def _by_bytes(self, text: bytes) -> Self | None:
        place: Self | None = self
        cursor = self.cursor
        for byte in (bytes([each]) for each in text):
            if place is None or cursor is None:
                return None
            opens_escape = byte == _BACKSLASH and cursor.is_in_a_value and not cursor.is_escaped
            if place.escape or opens_escape:
                place = place._in_escape(place.escape + byte)
            else:
                place = place._fed_text(byte)
            cursor = cursor.after(byte)
        return place

    def _in_escape(self, escape: bytes) -> Self | None:
        if escape == _BACKSLASH:
            return replace(self, escape=escape) if self._fed_text(escape) else None
        takes_letters_alone = self._fed_text("ü".encode()) and not self._fed_text(rb"\u00fc")
        if not (escape.startswith(rb"\u") and takes_letters_alone):
            return self._fed_text(escape)
        if _WHOLE_ESCAPE.fullmatch(escape):
            letter = json.loads(b'"' + escape + b'"')
            return self._fed_text(json.dumps(letter, ensure_ascii=False)[1:-1].encode())
        completions = (escape + sample[len(escape) :] for sample in _SAMPLE_ESCAPES)
        return (
            replace(self, escape=escape) if any(map(_WHOLE_ESCAPE.fullmatch, completions)) else None
        )

    def _fed_text(self, text: bytes) -> Self | None:
        return self._fed(self.vocabulary.byte_tokens(text)) if text else self

    def _fed(self, tokens: list[int]) -> Self | None:
        matcher = self.matcher.deep_copy()
        if matcher.try_consume_tokens(tokens) < len(tokens) and not matcher.is_error():
            return None
        return replace(self, matcher=matcher, escape=b"")


def has_bit(mask: bytearray, token: int) -> bool:
    return token < 8 * len(mask) and bool(mask[token // 8] >> token % 8 & 1)


def set_bit(mask: bytearray, token: int, is_allowed: bool) -> None:
    if token < 8 * len(mask):
        bit = 1 << token % 8
        mask[token // 8] = mask[token // 8] | bit if is_allowed else mask[token // 8] & ~bit
