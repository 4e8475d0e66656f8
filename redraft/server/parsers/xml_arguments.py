"""Qwen's XML: <parameter=days>, a line break, the value, a line break and </parameter>.

A string is written as it is, with no quotes, so only the tool's schema tells 3 from "3".
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from redraft.checkpoints.tokenization.call_formats import as_json
from redraft.errors import OptionError
from redraft.runtime.constraints.branches import TYPES, Branch, BranchFinder
from redraft.runtime.constraints.raw_strings import (
    ANY_TEXT,
    literal,
    regex,
    string_terminals,
    without,
)
from redraft.runtime.constraints.schema_parts import Schema
from redraft.server.parsers.delta import MAX_HELD_CHARS
from redraft.server.parsers.json_arguments import (
    PYTHON_LITERALS,
    escaped,
    nested_json_rule,
    python_as_json,
    read_literal,
)
from redraft.server.parsers.lark import Rules

_PARAMETER = "<parameter="
_PARAMETER_END = "</parameter>"
_FUNCTION_END = "</function>"
_CALL_END = "</tool_call>"
# A value may hold markup, so </parameter> ends it only if one of these follows, spaces aside.
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END + _CALL_END, _CALL_END)

_KEY = "[^>\n]+"
_UNTYPED = frozenset(TYPES)
_UNENFORCEABLE = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
# How a text begins that would be read as a value of each type, or that a lexer could take for one.
_STARTS = {
    "null": r"(null|None)\n",
    "boolean": r"(true|True|false|False)\n",
    "number": r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?\n",
    "array": r"\[",
    "object": r"\{",
}


class _Typing(NamedTuple):
    """How the text of one parameter is read."""

    types: frozenset[str] = _UNTYPED  # a text that spells a value of one of these is that value
    strings: frozenset[str] = frozenset()  # unless it is one of these constants

    @classmethod
    def of(cls, branches: Sequence[Branch]) -> "_Typing":
        types = {branch.type for branch in branches}
        strings = [branch for branch in branches if branch.type == "string"]
        if types != _UNTYPED and not all(map(string_terminals, strings)):
            types.discard("number")  # any string is valid, and "1.10" is safer as one
        constants = [constant for branch in strings for constant in branch.constants or ()]
        return cls(frozenset(types) or _UNTYPED, frozenset(constants))

    def to_json(self, text: str) -> str:
        """A text that fits none of the types is given as a string, for the client to judge."""
        spelling = text.strip()
        is_string = text in self.strings or ("string" in self.types and spelling != text)
        value = None if is_string else read_literal(spelling)
        if value is not None and value[1] in self.types:
            return value[0]
        if value is None and "string" not in self.types:
            return python_as_json(spelling) or as_json(text)
        return as_json(text)


def _typing_of(key: str | None, finder: BranchFinder) -> _Typing:
    branches = []
    for arguments in finder.branches([finder.root], ["object"]):
        branches += finder.branches(arguments.schemas_under(key))
    return _Typing.of(branches)


class XmlReader:
    """A state machine. A value that can only be a string is streamed, and another is held whole."""

    def __init__(self, schema: Schema) -> None:
        self.is_whole = False
        self.unread: str | None = None
        self._finder = BranchFinder(schema, "parameters")
        self._state: Callable[[str], str] = self._before_parameters
        self._held = ""  # what may be a part of a tag
        self._separator = ""
        self._typing = _Typing()
        self._value: list[str] = []

    def read(self, char: str) -> str:
        return self._state(char)

    def finish(self) -> str:
        if self._state != self._in_value:
            return ""
        if _squeezed(self._held).startswith(_PARAMETER_END + _FUNCTION_END):
            return self._end_value() + self._close()
        return self._add_to_value(self._held) + "".join(self._value)

    def _before_parameters(self, char: str) -> str:
        self._held += char
        tag = self._held.lstrip()
        if tag == _PARAMETER:
            self._begin_key()
        elif tag in (_FUNCTION_END, _CALL_END):
            return self._close()
        elif not _begins_one(tag, (_PARAMETER, _FUNCTION_END, _CALL_END), self._held):
            self.unread = self._held
        return ""

    def _in_key(self, char: str) -> str:
        if char != ">":
            self._held += char
            return ""
        key = self._held
        try:
            self._typing = _typing_of(key, self._finder)
        except OptionError:  # a schema that cannot be followed, as when it refers to another file
            self._typing = _Typing()
        self._held = ""
        self._state = self._at_value
        member = f"{self._separator}{as_json(key)}: "
        self._separator = ", "
        return member + '"' if self._is_streaming else member

    def _at_value(self, char: str) -> str:
        """One line break at each end of a value belongs to its tags. Any more are its own."""
        self._state = self._in_value
        return "" if char == "\n" else self._in_value(char)

    def _in_value(self, char: str) -> str:
        text = self._held + char
        end = next(index for index in range(len(text) + 1) if _may_end_value(text[index:]))
        self._held = text[end:]
        json_text = self._add_to_value(text[:end])

        follower = _squeezed(self._held).removeprefix(_PARAMETER_END)
        if follower not in _AFTER_VALUE:
            return json_text
        json_text += self._end_value()
        if follower == _PARAMETER:
            self._begin_key()
            return json_text
        return json_text + self._close()

    @property
    def _is_streaming(self) -> bool:
        return self._typing.types == {"string"}

    def _begin_key(self) -> None:
        self._held = ""
        self._state = self._in_key

    def _add_to_value(self, text: str) -> str:
        if self._is_streaming:
            return escaped(text)
        self._value.append(text)
        return ""

    def _end_value(self) -> str:
        text = "".join(self._value)
        self._value = []
        return '"' if self._is_streaming else self._typing.to_json(text)

    def _close(self) -> str:
        self.is_whole = True
        self.unread = ""
        return "}"


def _may_end_value(text: str) -> bool:
    """Whether `text` is a start of what ends a value."""
    tags = text.removeprefix("\n")
    if not tags.startswith(_PARAMETER_END):
        return _PARAMETER_END.startswith(tags)
    follower = tags.removeprefix(_PARAMETER_END).lstrip()
    if follower.startswith(_FUNCTION_END):
        follower = _FUNCTION_END + follower.removeprefix(_FUNCTION_END).lstrip()
    return _begins_one(follower, _AFTER_VALUE, text)


def _begins_one(text: str, tags: Sequence[str], held: str) -> bool:
    return len(held) < MAX_HELD_CHARS and any(tag.startswith(text) for tag in tags)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def xml_rule(finder: BranchFinder, rules: Rules) -> str:
    """Return the rule for the parameters of one tool, in its schema's order."""
    alternatives = [
        _parameters(arguments, finder, rules)
        for arguments in finder.branches([finder.root], ["object"])
    ]
    if not alternatives:
        raise finder.refusal("a schema that no arguments fit")
    return rules.rule(" | ".join(alternatives))


def _parameters(arguments: Branch, finder: BranchFinder, rules: Rules) -> str:
    finder.refuse_keywords(arguments, _UNENFORCEABLE)
    required_keys = set(arguments.required_keys)
    parameters = []
    for key in arguments.keys:
        if not re.fullmatch(_KEY, key):
            raise finder.refusal(f"the key {key[:100]!r}")
        value = _value(arguments, key, finder, rules)
        if value is None and key in required_keys:
            raise finder.refusal(f"the required key {key[:100]!r} with no valid value")
        if value is not None:
            tag = literal(f"{_PARAMETER}{key}>\n")
            parameters.append(f"{tag} {value}" if key in required_keys else f"({tag} {value})?")

    other_value = _value(arguments, None, finder, rules)
    if other_value is not None:
        other_key = " & ".join([regex(_KEY), *(f"~{literal(key)}" for key in arguments.keys)])
        tag = rules.terminal(f'"{_PARAMETER}" ({other_key}) ">\\n"')
        parameters.append(f"({tag} {other_value})*")
    return " ".join(parameters) or '""'


def _value(arguments: Branch, key: str | None, finder: BranchFinder, rules: Rules) -> str | None:
    """Return the rule for a key's value and its closing tag, or None if no value is valid."""
    schemas = arguments.schemas_under(key)
    branches = finder.branches(schemas)
    types = {branch.type for branch in branches}
    typing = _typing_of(key, finder)
    if not any(isinstance(schema, dict) and schema for schema in schemas):  # so any value is valid
        return _string(Branch("string"), _Typing(frozenset()), rules) if branches else None
    if types - {"string"} - typing.types == {"number"}:  # its text would be read as a string
        branches = [branch for branch in branches if branch.type != "number"]

    strings = []
    others = []
    json_types = []
    for branch in branches:
        if branch.type == "string":
            finder.refuse_keywords(branch)
            strings.append(_string(branch, typing, rules))
        elif branch.type in ("null", "boolean"):
            finder.refuse_keywords(branch)
            others += _literals(branch)
        elif branch.type not in json_types:
            json_types.append(branch.type)
    if json_types:
        others.append(nested_json_rule({"type": json_types, "allOf": schemas}, finder, rules))
    end = literal(f"\n{_PARAMETER_END}\n")
    alternatives = [*strings, *(f"{other} {end}" for other in others)]
    return rules.rule(" | ".join(alternatives)) if alternatives else None


def _literals(branch: Branch) -> list[str]:
    values = branch.constants or ([None] if branch.type == "null" else [True, False])
    python_spellings = [str(value) for value in values]
    json_spellings = [PYTHON_LITERALS[spelling] for spelling in python_spellings]
    return [literal(spelling) for spelling in (*json_spellings, *python_spellings)]


def _string(branch: Branch, typing: _Typing, rules: Rules) -> str:
    """Return a terminal for a string and its closing tag, which the reader reads as that string."""
    any_follower = "|".join((_PARAMETER, _FUNCTION_END, _CALL_END))
    early_end = regex(rf"\n{_PARAMETER_END}|{_PARAMETER_END}\s*({any_follower})")
    text = " & ".join([ANY_TEXT, *string_terminals(branch), without(early_end)])
    terminal = f"({text}) " + literal(f"\n{_PARAMETER_END}\n")

    other_starts = [start for type_name, start in _STARTS.items() if type_name in typing.types]
    if other_starts and branch.constants is None:
        terminal = f"({terminal}) & ~({regex('|'.join(other_starts))} {ANY_TEXT})"
    return rules.terminal(terminal)
