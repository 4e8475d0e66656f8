"""What a JSON text must keep to, and a grammar cannot say.

No key comes twice in an object. A key has no escape unless the schema spells it so, since
"\\u0061" would pass for another key than "a". A large integer is written exactly.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

_QUOTE, _BACKSLASH = b'"\\'
_IN_A_NUMBER = b"-+.0123456789eE"
_SHORTEST_PREFIX = 4  # of a large integer, after which one token could leave it


# By the digits that a large constant begins with, and by its key or None: the values allowed.
Constants = dict[bytes, dict[bytes | None, frozenset[bytes]]]


@dataclass(frozen=True)
class JsonRules:
    escaped_keys: frozenset[bytes] = frozenset()
    has_key_patterns: bool = False  # so a key that has begun may have only one way to end
    numbers: Constants = field(default_factory=dict)
    # In an answer that may have prose first: the text after which JSON begins. If that is empty,
    # an answer that begins with a brace is JSON, and no other.
    opener: bytes | None = None


def spelling_of(key: str) -> bytes:
    spelt = json.dumps(key, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f")
    return spelt.encode(errors="replace")


class TokenIndex:
    """The few tokens that could break a rule, so that a mask need not try all the others."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.ending_in: defaultdict[bytes, list[int]] = defaultdict(list)  # after any last quote
        self.in_an_escape: list[int] = []
        self.before_a_quote: defaultdict[bytes, list[int]] = defaultdict(list)
        self.with_backslash: list[int] = []
        self.quote_then_backslash: list[int] = []
        self.with_digit_first: list[int] = []
        for token, text in enumerate(spellings):
            for part in text.split(b'"')[:-1]:
                self.before_a_quote[part].append(token)
            if b"\\" in text:
                self.with_backslash.append(token)
            if b"\\" in text.partition(b'"')[2]:
                self.quote_then_backslash.append(token)
            self.ending_in[text.rpartition(b'"')[2]].append(token)
            if re.fullmatch(rb"[0-9a-fA-F]{1,4}|\\u?|u", text):
                self.in_an_escape.append(token)
            if text[:1].isdigit():
                self.with_digit_first.append(token)


@dataclass(frozen=True)
class JsonCursor:
    """A place in a text that the grammar has already found to be JSON so far."""

    rules: JsonRules
    prose: bytes | None  # its last few bytes, until JSON begins
    open: tuple[frozenset[bytes] | None, ...] = ()  # each object's keys, or None for an array
    last_keys: tuple[bytes, ...] = ()  # for each of those, the key that is or was last written
    expects_key: bool = False
    string: bytes | None = None  # the key that is being written, or empty within a value
    is_escaped: bool = False
    number: bytes = b""

    @classmethod
    def start(cls, rules: JsonRules) -> Self:
        return cls(rules, prose=None if rules.opener is None else b"")

    def after(self, text: bytes) -> Self | None:
        """None if the text breaks a rule."""
        cursor: Self | None = self
        for byte in text:
            if cursor is not None:
                cursor = cursor._after(byte)
        return cursor

    def suspects(self, index: TokenIndex) -> set[int]:
        """The tokens that might break a rule from here."""
        if self.prose is not None:
            return set()
        is_in_key = self.expects_key and self.string is not None
        found = {*(index.with_backslash if is_in_key else index.quote_then_backslash)}
        for key in (key for keys in self.open[-2:] for key in keys or ()):
            found.update(index.before_a_quote.get(key, ()))
            if is_in_key and key.startswith(self.string or b""):
                found.update(index.before_a_quote.get(key.removeprefix(self.string or b""), ()))
            if self.rules.has_key_patterns and self.expects_key:
                found.update(self._towards(key, index))
        if len(self.number) >= _SHORTEST_PREFIX and any(
            prefix[: len(self.number)] == self.number[: len(prefix)]
            for prefix in self.rules.numbers
        ):
            found.update(index.with_digit_first)
        return found

    def only_tokens(self, index: TokenIndex) -> set[int] | None:
        """In a key that has an escape, the few tokens that might go on with it."""
        if not (self.expects_key and self.string and b"\\" in self.string):
            return None
        keys = [key for key in self.rules.escaped_keys if key.startswith(self.string)]
        found = {token for key in keys for token in self._towards(key, index)}
        for key in keys:
            found.update(index.before_a_quote.get(key[len(self.string) :].partition(b'"')[0], ()))
        return found

    @property
    def is_in_a_value(self) -> bool:
        """In a string that is no key."""
        return self.string is not None and not self.expects_key

    def _towards(self, key: bytes, index: TokenIndex) -> Iterator[int]:
        begun = self.string or b""
        for end in range(len(begun) + 1, len(key) + 1) if key.startswith(begun) else ():
            yield from index.ending_in.get(key[len(begun) : end], ())

    def _after(self, byte: int) -> Self | None:
        if self.prose is not None:
            return self._in_prose(self.prose + bytes([byte]))
        if self.string is not None:
            return self._in_key(self.string, byte) if self.expects_key else self._in_value(byte)
        if byte in _IN_A_NUMBER:
            return self._in_number(self.number + bytes([byte]))
        cursor = replace(self, number=b"") if self.number else self
        match bytes([byte]):
            case b'"':
                return replace(cursor, string=b"")
            case b"{":
                return replace(
                    cursor,
                    open=(*self.open, frozenset()),
                    last_keys=(*self.last_keys, b""),
                    expects_key=True,
                )
            case b"[" if self.open:  # outside all objects, a bracket may be part of a tag
                return replace(
                    cursor, open=(*self.open, None), last_keys=(*self.last_keys, self.last_keys[-1])
                )
            case b"}" | b"]":
                return replace(
                    cursor, open=self.open[:-1], last_keys=self.last_keys[:-1], expects_key=False
                )
            case b"," if self.open:
                return replace(cursor, expects_key=self.open[-1] is not None)
        return cursor

    def _in_prose(self, prose: bytes) -> Self | None:
        opener = self.rules.opener
        if opener:
            return replace(self, prose=None if prose.endswith(opener) else prose[-len(opener) :])
        first = prose.lstrip()[:1]
        return (
            replace(self, prose=None).after(first) if first == b"{" else replace(self, prose=first)
        )

    def _in_value(self, byte: int) -> Self:
        if self.is_escaped or byte == _BACKSLASH:
            return replace(self, is_escaped=not self.is_escaped)
        return replace(self, string=None) if byte == _QUOTE else self

    def _in_key(self, key: bytes, byte: int) -> Self | None:
        if byte == _QUOTE and not self.is_escaped:
            keys = self.open[-1] or frozenset()
            if key in keys:
                return None
            objects = (*self.open[:-1], keys | {key})
            return replace(
                self,
                open=objects,
                last_keys=(*self.last_keys[:-1], key),
                string=None,
                expects_key=False,
            )
        key += bytes([byte])
        if b"\\" in key and not any(known.startswith(key) for known in self.rules.escaped_keys):
            return None
        return replace(self, string=key, is_escaped=byte == _BACKSLASH and not self.is_escaped)

    def _in_number(self, number: bytes) -> Self | None:
        if not self.rules.numbers:
            return self
        begun = [self.rules.numbers.get(number[:end], {}) for end in range(len(number) + 1)]
        keys = (None, *self.last_keys[-1:])
        allowed = [value for by_key in begun for key in keys for value in by_key.get(key, ())]
        if allowed and not any(value.startswith(number) for value in allowed):
            return None
        return replace(self, number=number)
