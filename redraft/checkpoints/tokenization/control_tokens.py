"""Keeping a message from forging a turn, by spelling a control token such as <|im_end|>."""

import re
import secrets
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import tokenizers

from redraft.errors import PromptError

Message = Mapping[str, Any]


class _AliasTokenizer(NamedTuple):
    """A tokenizer that knows each control token only by a secret alias."""

    tokenizer: tokenizers.Tokenizer
    original_ids: dict[int, int]  # for each of its added tokens, the id in the model's tokenizer


class ControlTokens:
    """Encodes a chat so that only the template's control tokens become tokens.

    `hide` swaps those in a message for placeholders before the template runs, so any that are in
    the rendered text came from the template. `encode` makes tokens of these alone. It puts the
    hidden ones back, and encodes them as plain text.
    """

    def __init__(self, tokenizer: Any, markers: Collection[int], tags: Collection[int]) -> None:
        """The control tokens are the special tokens, and two kinds of other added token.

        `markers` open or close a turn. `tags` mark a part of one, as <tool_response> does.
        """
        self._tokenizer = tokenizer
        self._added = tokenizer.added_tokens_decoder
        special = [id_ for id_, token in self._added.items() if token.special]
        self._ids = {self._added[id_].content: id_ for id_ in (*special, *markers, *tags)}
        self._special_pattern = self._pattern_for(special)
        self._turn_pattern = self._pattern_for([*special, *markers])
        self._control_pattern = self._pattern_for(self._ids.values())
        # A placeholder is this secret, and then the token's id in nine digits. Digits pass
        # unchanged through a template's filters, such as trim, upper and tojson.
        self._secret = str(10**24 + secrets.randbelow(10**24))

    def find(self, text: str) -> list[str]:
        """Return the control tokens that `text` spells, in order."""
        return self._control_pattern.findall(text)

    def hide(self, message: Message) -> Message:
        """Return the message with placeholders for the control tokens that its role may not use."""
        if message["role"] == "assistant":
            pattern = self._special_pattern  # the model itself wrote the other added tokens
        elif message["role"] in ("system", "developer"):
            pattern = self._turn_pattern  # a system message that explains a tag means the token
        else:
            pattern = self._control_pattern
        hidden = self._hide(message, pattern)
        if "tool_calls" in message:
            hidden["tool_calls"] = self.hide_in_data(message["tool_calls"])
        return hidden

    def hide_in_data(self, value: Any) -> Any:
        """Hide every control token, in data such as tools, which may come from a third party."""
        return self._hide(value, self._control_pattern)

    def encode(self, text: str) -> list[int]:
        """Encode what the template made of the hidden messages."""
        aliased = self._alias_tokenizer
        text = self._control_pattern.sub(lambda match: self._alias(match[0]), text)
        placeholder = rf"{self._secret}(\d{{9}})"
        text = re.sub(placeholder, lambda match: self._added[int(match[1])].content, text)
        tokens = []
        for token in aliased.tokenizer.encode(text, add_special_tokens=False).ids:
            if token in aliased.original_ids:
                tokens.append(aliased.original_ids[token])
            else:
                tokens += self._as_plain_text(token)
        return tokens

    def _pattern_for(self, ids: Collection[int]) -> re.Pattern[str]:
        return re.compile(_trie_pattern({self._added[id_].content for id_ in ids}))

    def _hide(self, value: Any, pattern: re.Pattern[str]) -> Any:
        """Copy `value`, with a placeholder for each match of `pattern` in any of its strings."""
        if isinstance(value, str):
            return pattern.sub(lambda match: f"{self._secret}{self._ids[match[0]]:09}", value)
        if isinstance(value, Mapping):
            return {
                self._hide(key, pattern): self._hide(item, pattern) for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._hide(item, pattern) for item in value]
        return value

    def _alias(self, spelling: str) -> str:
        return f"<{self._secret}:{self._ids[spelling]}>"

    @cached_property
    def _alias_tokenizer(self) -> _AliasTokenizer:
        """With it, the whole text is encoded at once, so spaces and merges fall as usual."""
        if not self._tokenizer.is_fast:
            raise _cannot_be_text("a special token")
        original = self._tokenizer.backend_tokenizer
        tokenizer = tokenizers.Tokenizer(original.model)  # shared, not copied
        tokenizer.normalizer = original.normalizer
        tokenizer.pre_tokenizer = original.pre_tokenizer

        added = dict(self._added)
        for spelling, id_ in self._ids.items():
            added[id_] = tokenizers.AddedToken(
                self._alias(spelling),
                normalized=False,
                lstrip=added[id_].lstrip,
                rstrip=added[id_].rstrip,
            )
        tokenizer.add_tokens(list(added.values()))

        ids_by_content = {token.content: id_ for id_, token in added.items()}
        original_ids = {
            id_: ids_by_content[token.content]
            for id_, token in tokenizer.get_added_tokens_decoder().items()
        }
        return _AliasTokenizer(tokenizer, original_ids)

    def _as_plain_text(self, token: int) -> list[int]:
        """Some vocabularies merge plain text into a control token. Split it into its letters."""
        if token not in self._added or token == self._tokenizer.unk_token_id:
            return [token]
        spelling = self._added[token].content
        if len(spelling) == 1:
            raise _cannot_be_text(f"the special token {spelling!r}")
        model = self._alias_tokenizer.tokenizer.model
        return [piece.id for letter in spelling for piece in model.tokenize(letter)]


def _cannot_be_text(what: str) -> PromptError:
    return PromptError(
        f"A message holds {what}, which this model's tokenizer cannot read as text. Remove it."
    )


def _trie_pattern(words: Collection[str]) -> str:
    """Return a regular expression for the longest of `words`.

    Words share their common prefixes, so it is as fast for a thousand words as for one.
    """
    if not words:
        return "(?!)"  # matches nothing
    branches = []
    # In reverse order the empty word comes last, and so any longer match is preferred.
    for first_letter, group in groupby(sorted(words, reverse=True), lambda word: word[:1]):
        if first_letter:
            branches.append(re.escape(first_letter) + _trie_pattern([word[1:] for word in group]))
        else:
            branches.append("")
    return f"(?:{'|'.join(branches)})"
