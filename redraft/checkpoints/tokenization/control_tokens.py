"""Keeping the tokens that frame a chat's turns apart from a message's text that spells them."""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from redraft.errors import PromptError

Message = Mapping[str, Any]


class ControlTokens:
    """The special tokens, the `markers`: other added tokens that open or close a turn, and the
    `tags`: those that mark a part of one, as <tool_response> does.

    `hide` swaps them for stand-ins before the template runs, so those in the rendered text are the
    template's own. `encode` makes tokens of these alone, and reads the stand-ins as text.
    """

    def __init__(self, tokenizer: Any, markers: Collection[int], tags: Collection[int]) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.added_tokens_decoder
        special = {id_ for id_, token in self._added.items() if token.special}
        self._ids = {self._added[id_].content: id_ for id_ in (*special, *markers, *tags)}
        self._special, self._framing, self._any = (
            re.compile(_any_of({self._added[id_].content for id_ in ids}))
            for ids in (special, (*special, *markers), self._ids.values())
        )
        # Digits pass through a template's filters, such as trim, upper and tojson, unchanged.
        self._key = str(10**24 + secrets.randbelow(10**24))

    def find(self, text: str) -> list[str]:
        return self._any.findall(text)

    def hide(self, message: Message) -> Message:
        # A reply's text keeps the added tokens that are not special, as the model wrote them.
        # A system message that explains a tag means the token.
        patterns = {"assistant": self._special, "system": self._framing, "developer": self._framing}
        hidden = self._hide(message, patterns.get(message["role"], self._any))
        if "tool_calls" in message:
            hidden["tool_calls"] = self.hide_in_data(message["tool_calls"])
        return hidden

    def hide_in_data(self, value: Any) -> Any:
        """For what may come from a third party, and so has no business with tags either."""
        return self._hide(value, self._any)

    def encode(self, text: str) -> list[int]:
        twin, originals = self._twin
        text = self._any.sub(lambda found: self._alias(found[0]), text)
        text = re.sub(rf"{self._key}(\d{{9}})", lambda id_: self._added[int(id_[1])].content, text)
        tokens = []
        for token in twin.encode(text, add_special_tokens=False).ids:
            tokens += [originals[token]] if token in originals else self._as_text(token, twin)
        return tokens

    def _hide(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: f"{self._key}{self._ids[found[0]]:09}", value)
        if isinstance(value, Mapping):
            return {self._hide(k, pattern): self._hide(v, pattern) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item, pattern) for item in value]
        return value

    def _alias(self, spelling: str) -> str:
        return f"<{self._key}:{self._ids[spelling]}>"

    @cached_property
    def _twin(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows the control tokens by aliases alone, and its added tokens' ids in
        the original. It reads the whole text at once, so spaces and merges fall as usual."""
        if not self._tokenizer.is_fast:
            raise _cannot_be_text("a special token")
        original = self._tokenizer.backend_tokenizer
        twin = tokenizers.Tokenizer(original.model)  # shared, not copied
        twin.normalizer, twin.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = dict(self._added)
        for spelling, id_ in self._ids.items():
            strips = {"lstrip": added[id_].lstrip, "rstrip": added[id_].rstrip}
            added[id_] = tokenizers.AddedToken(self._alias(spelling), normalized=False, **strips)
        twin.add_tokens(list(added.values()))
        originals = {token.content: id_ for id_, token in added.items()}
        own = twin.get_added_tokens_decoder()
        return twin, {id_: originals[token.content] for id_, token in own.items()}

    def _as_text(self, token: int, twin: tokenizers.Tokenizer) -> list[int]:
        """Some vocabularies make a control token of plain text too. It is then spelled out."""
        if token not in self._added or token == self._tokenizer.unk_token_id:
            return [token]
        spelling = self._added[token].content
        if len(spelling) == 1:
            raise _cannot_be_text(f"the special token {spelling!r}")
        return [piece.id for letter in spelling for piece in twin.model.tokenize(letter)]


def _cannot_be_text(what: str) -> PromptError:
    return PromptError(
        f"A message holds {what}, which this model's tokenizer cannot read as text. Remove it."
    )


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of `words`. As a trie, it is as fast for a thousand as for one."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group]) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
