"""Gemma 4's arguments: JSON with bare keys, whose strings lie unescaped between two <|"|>."""

import re
from collections.abc import Sequence
from typing import Any

from redraft.checkpoints.tokenization.call_formats import GEMMA_QUOTE, as_gemma, as_json
from redraft.runtime.constraints.branches import Branch, BranchFinder
from redraft.runtime.constraints.raw_strings import (
    ANY_TEXT,
    literal,
    regex,
    string_terminals,
    without,
)
from redraft.server.parsers.delta import MarkerScanner
from redraft.server.parsers.json_arguments import escaped, nested_json_rule, read_literal
from redraft.server.parsers.lark import Rules

_CALL_END = "<tool_call|>"
_WORD = r"[^\s:,<{}\[\]]+"
_BARE_KEY = f"{_WORD}( {_WORD})*"
_UNENFORCEABLE = {
    "array": ("prefixItems",),
    "object": ("patternProperties", "minProperties", "maxProperties"),
}
# Beside a constant, these would have to be checked against it.
_SHAPES = ("items", "minItems", "maxItems", "properties", "required", "additionalProperties")


class GemmaReader:
    def __init__(self) -> None:
        self.is_whole = False
        self.unread: str | None = None
        self._brackets = ["{"]  # those that are open
        self._expects_key = True
        self._word = ""  # a bare key, a number or a literal, so far
        self._string: MarkerScanner | None = None  # None outside strings

    def read(self, char: str) -> str:
        if self._string is not None:
            return self._in_string(self._string, char)
        if char in "{[":
            self._brackets.append(char)
            self._expects_key = char == "{"
            return self._take_word() + char
        if char in "}]":
            self._brackets.pop()
            if not self._brackets:
                self.is_whole = True
                self.unread = ""
            return self._take_word() + char
        if char == ",":
            word = self._take_word()
            self._expects_key = self._brackets[-1] == "{"
            return word + ", "
        if char == ":" and self._expects_key:
            key = self._word.strip()
            self._word = ""
            self._expects_key = False
            return f"{as_json(key)}: " if key else ": "  # a quoted key has been given already
        return self._in_word(char)

    def finish(self) -> str:
        return escaped(self._string.release()) if self._string else self._word

    def _in_word(self, char: str) -> str:
        self._word += char
        if self._word.endswith(_CALL_END):
            self.unread = _CALL_END
            return self._word.removesuffix(_CALL_END)
        if self._word.endswith(GEMMA_QUOTE):
            self._word = self._word.removesuffix(GEMMA_QUOTE)
            self._string = MarkerScanner(GEMMA_QUOTE)
            return self._take_word() + '"'
        return ""

    def _in_string(self, scanner: MarkerScanner, char: str) -> str:
        text, after_quote = scanner.read(char)
        if after_quote is None:
            return escaped(text)
        self._string = None
        return escaped(text + scanner.release().removesuffix(GEMMA_QUOTE)) + '"'

    def _take_word(self) -> str:
        """Return the JSON of the bare value that has just ended, if there is one."""
        word = self._word.strip()
        self._word = ""
        if not word:
            return ""
        value = read_literal(word)
        return value[0] if value else as_json(word)


def gemma_rule(finder: BranchFinder, rules: Rules) -> str:
    rule = _GemmaGrammar(finder, rules).value([finder.root])
    if rule is None:
        raise finder.refusal("a schema that no arguments fit")
    return rule


class _GemmaGrammar:
    def __init__(self, finder: BranchFinder, rules: Rules) -> None:
        self._finder = finder
        self._rules = rules
        self._names: dict[frozenset[int], str] = {}  # of values' rules, by the ids of their schemas

    def value(self, schemas: Sequence[Any]) -> str | None:
        """Return the rule for a value that fits all of `schemas`, or None if none does."""
        identity = frozenset(id(schema) for schema in schemas if schema is not True)
        if identity not in self._names:
            branches = self._finder.branches(schemas)
            if not branches:
                return None
            self._names[identity] = self._rules.new_name()
            self._rules.define(self._names[identity], " | ".join(map(self._branch, branches)))
        return self._names[identity]

    def _branch(self, branch: Branch) -> str:
        self._finder.refuse_keywords(branch, _UNENFORCEABLE.get(branch.type, ()))
        if branch.type in ("array", "object") and branch.constants:
            self._finder.refuse_keywords(branch, _SHAPES)
            return " | ".join(self._rules.text(as_gemma(value)) for value in branch.constants)
        if branch.type == "object":
            return self._object(branch)
        if branch.type == "array":
            return self._array(branch)
        if branch.type == "string":
            return self._quoted(string_terminals(branch))
        schema = {"type": branch.type, "allOf": [True, *branch.parts]}
        return nested_json_rule(schema, self._finder, self._rules)

    def _quoted(self, terminals: list[str]) -> str:
        quote = self._rules.text(GEMMA_QUOTE)
        text = " & ".join([ANY_TEXT, *terminals, without(literal(GEMMA_QUOTE))])
        if GEMMA_QUOTE in self._rules.tokens:
            return f"{quote} {self._rules.terminal(text)} {quote}"
        return self._rules.terminal(f"{quote} ({text}) {quote}")

    def _array(self, branch: Branch) -> str:
        if any(isinstance(items, list) for items in branch.values_of("items")):
            raise self._finder.refusal("a list under the keyword 'items'")
        least = max(self._counts(branch, "minItems"), default=0)
        most = min(self._counts(branch, "maxItems"), default=None)
        item = self.value(branch.values_of("items"))
        if item is None or most == 0:
            if least > 0:
                raise self._finder.refusal("an array that no value fits")
            return '"[" "]"'
        more = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = item if most == 1 else f'{item} ("," {item}){more}'
        return f'"[" {items} "]"' if least > 0 else f'"[" ({items})? "]"'

    def _counts(self, branch: Branch, keyword: str) -> list[int]:
        counts = branch.values_of(keyword)
        if not all(isinstance(count, int) for count in counts):
            raise self._finder.refusal(f"the keyword {keyword!r} with no integer")
        return counts

    def _object(self, branch: Branch) -> str:
        """Its keys are sorted, as the model has seen them in its template.

        The rules are built from the last key back. `members` is all that may come from a key on,
        and `more` is the same with a comma before each member.
        """
        rules = self._rules
        self._finder.count_reading(len(as_json(branch.keys)))
        required_keys = set(branch.required_keys)
        members = more = '""'
        other_value = self.value(branch.schemas_under(None))
        if other_value is not None:
            other_key = " & ".join([regex(_BARE_KEY), *(f"~{literal(key)}" for key in branch.keys)])
            other = rules.terminal(f'({other_key}) ":"') + f" {other_value}"
            more = rules.rule(f'("," {other})*')
            members = rules.rule(f"({other} {more})?")

        for key in sorted(branch.keys, key=str.lower, reverse=True):
            value = self.value(branch.schemas_under(key))
            if value is None:
                if key in required_keys:
                    raise self._finder.refusal(
                        f"the required key {key[:100]!r} with no valid value"
                    )
                continue
            member = f"{self._key(key)} {value}"
            if key in required_keys:
                members = rules.rule(f"{member} {more}")
                more = rules.rule(f'"," {member} {more}')
            else:
                members = rules.rule(f"{member} {more} | {members}")
                more = rules.rule(f'("," {member})? {more}')
        return f'"{{" {members} "}}"'

    def _key(self, key: str) -> str:
        if re.fullmatch(_BARE_KEY, key):
            return literal(f"{key}:")
        return f'{self._quoted([literal(key)])} ":"'
