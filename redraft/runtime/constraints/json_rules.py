"""The rules that a JSON answer must keep and a grammar cannot state, so the host enforces them.

1. No key comes twice in an object.
2. A key has no escape unless the schema spells it so, since "\\u0061" would pass for another key
   than "a".
3. A large integer constant is written exactly.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

_QUOTE = ord('"')
_BACKSLASH = ord("\\")
_NUMBER_BYTES = b"-+.0123456789eE"
_ESCAPE_PART = re.compile(rb"[0-9a-fA-F]{1,4}|\\u?|u")
_SAFE_DIGITS = 4  # from a number shorter than this, one token cannot lead to a wrong large constant

# The large integer constants of a schema, as text. They are grouped by the digits that they begin
# with, and then by the key that they are written under. The key None stands for any key.
Constants = dict[bytes, dict[bytes | None, frozenset[bytes]]]


@dataclass(frozen=True)
class JsonRules:
    escaped_keys: frozenset[bytes] = frozenset()  # the schema's keys that have an escape
    has_key_patterns: bool = False  # so a key that has begun may have only one way to end
    numbers: Constants = field(default_factory=dict)
    # None if the whole answer is JSON. Otherwise prose may come first, and JSON begins after this
    # text. If it is empty, then an answer that begins with a brace is JSON, and no other is.
    opener: bytes | None = None


def spelling_of(key: str) -> bytes:
    """The bytes between a key's quotes, as llguidance writes them."""
    escaped = json.dumps(key, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")
    return escaped.encode(errors="replace")


class TokenIndex:
    """The few tokens that could break a rule, so that a mask need not try all the others."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        # By each stretch of a token that a quote ends. That stretch could be the end of a key.
        self.by_text_before_quote: defaultdict[bytes, list[int]] = defaultdict(list)
        # By what follows a token's last quote, or by all of it if it has none.
        self.by_text_after_quotes: defaultdict[bytes, list[int]] = defaultdict(list)
        self.with_backslash: list[int] = []
        self.with_backslash_after_quote: list[int] = []
        self.escape_parts: list[int] = []  # which could lie within an escape such as \u00fc
        self.starting_with_digit: list[int] = []

        for token, text in enumerate(spellings):
            *before_quotes, after_quotes = text.split(b'"')
            for stretch in before_quotes:
                self.by_text_before_quote[stretch].append(token)
            self.by_text_after_quotes[after_quotes].append(token)
            if b"\\" in text:
                self.with_backslash.append(token)
            if b"\\" in text.partition(b'"')[2]:
                self.with_backslash_after_quote.append(token)
            if _ESCAPE_PART.fullmatch(text):
                self.escape_parts.append(token)
            if text[:1].isdigit():
                self.starting_with_digit.append(token)

    def ending_a_key_with(self, text: bytes) -> Sequence[int]:
        """The tokens in which a quote follows `text`."""
        return self.by_text_before_quote.get(text, ())

    def leading_towards(self, key: bytes, written: bytes) -> Iterator[int]:
        """The tokens that would write more of `key`, if `written` is a start of it."""
        if not key.startswith(written):
            return
        for end in range(len(written) + 1, len(key) + 1):
            yield from self.by_text_after_quotes.get(key[len(written) : end], ())


@dataclass(frozen=True)
class JsonCursor:
    """A position in a JSON text. It checks only the rules, since the grammar checks the syntax."""

    rules: JsonRules
    prose: bytes | None  # the last few bytes of the prose before the JSON. None once that begins
    # For each open object, outermost first, the keys that it has so far. None stands for an array.
    containers: tuple[frozenset[bytes] | None, ...] = ()
    # For each of those, the key that was written last. An array has the key that it lies under.
    last_keys: tuple[bytes, ...] = ()
    expects_key: bool = False  # whether the current string, or else the next, is a key
    string: bytes | None = None  # the key so far, or empty within a value. None outside strings
    is_escaped: bool = False  # whether the last byte was a backslash that begins an escape
    number: bytes = b""  # the number so far. It is kept only if the rules have constants

    @classmethod
    def start(cls, rules: JsonRules) -> Self:
        return cls(rules, prose=None if rules.opener is None else b"")

    @property
    def is_in_a_value(self) -> bool:
        """Whether it is within a string that is not a key."""
        return self.string is not None and not self.expects_key

    def after(self, text: bytes) -> Self | None:
        """The position after `text`, or None if the text breaks a rule."""
        cursor = self
        for byte in text:
            next_cursor = cursor._after_byte(byte)
            if next_cursor is None:
                return None
            cursor = next_cursor
        return cursor

    def risky_tokens(self, index: TokenIndex) -> set[int]:
        """The tokens that might break a rule from here. No other needs to be checked."""
        if self.prose is not None:
            return set()
        is_in_key = self.expects_key and self.string is not None
        written = self.string or b""

        # Those that might put an escape in a key.
        tokens = set(index.with_backslash if is_in_key else index.with_backslash_after_quote)

        # Those that might repeat a key. One token may also close an object and go on in its parent.
        for used_keys in self.containers[-2:]:
            for key in used_keys or ():
                tokens.update(index.ending_a_key_with(key))
                if is_in_key and key.startswith(written):
                    tokens.update(index.ending_a_key_with(key.removeprefix(written)))
                if self.rules.has_key_patterns and self.expects_key:
                    tokens.update(index.leading_towards(key, written))

        if self._may_be_writing_a_constant():
            tokens.update(index.starting_with_digit)
        return tokens

    def tokens_for_escaped_key(self, index: TokenIndex) -> set[int] | None:
        """Within a key that has an escape, the only tokens that might go on. Elsewhere None."""
        written = self.string
        if not (self.expects_key and written and b"\\" in written):
            return None
        tokens: set[int] = set()
        for key in self.rules.escaped_keys:
            if key.startswith(written):
                tokens.update(index.leading_towards(key, written))
                up_to_next_quote = key.removeprefix(written).partition(b'"')[0]
                tokens.update(index.ending_a_key_with(up_to_next_quote))
        return tokens

    def _may_be_writing_a_constant(self) -> bool:
        number = self.number
        if len(number) < _SAFE_DIGITS:
            return False
        prefixes = self.rules.numbers
        return any(prefix.startswith(number) or number.startswith(prefix) for prefix in prefixes)

    def _after_byte(self, byte: int) -> Self | None:
        if self.prose is not None:
            return self._after_prose(self.prose + bytes([byte]))
        if self.string is not None:
            if self.expects_key:
                return self._after_key_byte(self.string, byte)
            return self._after_value_byte(byte)
        if byte in _NUMBER_BYTES:
            return self._after_number(self.number + bytes([byte]))
        cursor = replace(self, number=b"") if self.number else self
        return cursor._after_punctuation(bytes([byte]))

    def _after_punctuation(self, character: bytes) -> Self:
        match character:
            case b'"':
                return replace(self, string=b"")
            case b"{":
                containers = (*self.containers, frozenset[bytes]())
                last_keys = (*self.last_keys, b"")
                return replace(self, containers=containers, last_keys=last_keys, expects_key=True)
            case b"[" if self.containers:  # Outside all objects, a bracket may be part of a tag.
                last_keys = (*self.last_keys, self.last_keys[-1])
                return replace(self, containers=(*self.containers, None), last_keys=last_keys)
            case b"}" | b"]":
                return replace(
                    self,
                    containers=self.containers[:-1],
                    last_keys=self.last_keys[:-1],
                    expects_key=False,
                )
            case b"," if self.containers:
                is_in_object = self.containers[-1] is not None
                return replace(self, expects_key=is_in_object)
        return self

    def _after_prose(self, prose: bytes) -> Self | None:
        """`prose` is the end of the prose, with the new byte."""
        opener = self.rules.opener
        if opener:
            return replace(self, prose=None if prose.endswith(opener) else prose[-len(opener) :])
        # With no opener, the first character decides, so that is all that is kept.
        first = prose.lstrip()[:1]
        if first == b"{":
            return replace(self, prose=None).after(first)
        return replace(self, prose=first)

    def _after_value_byte(self, byte: int) -> Self:
        if self.is_escaped:
            return replace(self, is_escaped=False)
        if byte == _BACKSLASH:
            return replace(self, is_escaped=True)
        return replace(self, string=None) if byte == _QUOTE else self

    def _after_key_byte(self, written: bytes, byte: int) -> Self | None:
        if byte == _QUOTE and not self.is_escaped:
            return self._after_whole_key(written)
        written += bytes([byte])
        if b"\\" in written and not any(key.startswith(written) for key in self.rules.escaped_keys):
            return None
        return replace(self, string=written, is_escaped=byte == _BACKSLASH and not self.is_escaped)

    def _after_whole_key(self, key: bytes) -> Self | None:
        used_keys = self.containers[-1] or frozenset()
        if key in used_keys:
            return None
        return replace(
            self,
            containers=(*self.containers[:-1], used_keys | {key}),
            last_keys=(*self.last_keys[:-1], key),
            string=None,
            expects_key=False,
        )

    def _after_number(self, number: bytes) -> Self | None:
        """A number that has begun as some constants do must go on as one of them."""
        if not self.rules.numbers:
            return self
        constants: list[bytes] = []
        for length in range(len(number) + 1):
            by_key = self.rules.numbers.get(number[:length], {})
            constants += by_key.get(None, ())
            if self.last_keys:
                constants += by_key.get(self.last_keys[-1], ())
        if constants and not any(constant.startswith(number) for constant in constants):
            return None
        return replace(self, number=number)
