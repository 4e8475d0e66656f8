"""Arguments that a model writes as JSON, and what the other syntaxes share with them."""

import ast
import json
from typing import Protocol

from pydantic_core import from_json

from redraft.checkpoints.tokenization.call_formats import as_json
from redraft.runtime.constraints.branches import BranchFinder, type_of
from redraft.runtime.constraints.schema_parts import Schema
from redraft.server.parsers.lark import Rules

# Templates write these with Jinja's str(), so models have learned Python's spellings too.
PYTHON_LITERALS = {"None": "null", "True": "true", "False": "false"}


class ArgumentsReader(Protocol):
    """Turns one call's arguments into JSON, from just after the opening brace of that."""

    is_whole: bool  # the JSON has been closed
    unread: str | None  # None until the call has ended. Then, what was read beyond its end

    def read(self, char: str) -> str:
        """Return the JSON that has become certain."""

    def finish(self) -> str:
        """Return the JSON of what is still held back when the text ends."""


class JsonNesting:
    """Counts the open objects of a JSON text, and passes over the braces in its strings."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._in_string = False
        self._after_backslash = False

    def read(self, char: str) -> bool:
        """Return False at the start of a tag, which shows that the JSON was left unfinished."""
        if self._after_backslash:
            self._after_backslash = False
        elif self._in_string:
            self._in_string = char != '"'
            self._after_backslash = char == "\\"
        elif char == '"':
            self._in_string = True
        elif char == "{":
            self.depth += 1
        elif char == "}":
            self.depth -= 1
        elif char == "<":
            return False
        return True


class JsonReader:
    """Passes the arguments through. The rest of any object around them is dropped."""

    def __init__(self, depth_around: int = 0) -> None:
        self.is_whole = False
        self.unread: str | None = None
        self._depth_around = depth_around
        self._nesting = JsonNesting(depth_around + 1)

    def read(self, char: str) -> str:
        if not self._nesting.read(char):
            self.unread = char
            return ""
        if self._nesting.depth == 0:
            self.unread = ""
        if self.is_whole:
            return ""
        self.is_whole = self._nesting.depth == self._depth_around
        return char

    def finish(self) -> str:
        return ""


def json_rule(finder: BranchFinder, rules: Rules) -> str:
    return rules.json(finder.root)


def nested_json_rule(schema: Schema, finder: BranchFinder, rules: Rules) -> str:
    """Return the rule for a value in JSON among arguments in another syntax."""
    # There the host does not check keys, so an escape must not be able to disguise one.
    settings = finder.root["x-guidance"] | {"json_allow_general_unicode_escapes": False}
    return rules.json(finder.standalone(schema) | {"x-guidance": settings})


def escaped(text: str) -> str:
    """Return `text` as it is written within a string of JSON."""
    return as_json(text)[1:-1]


def read_literal(text: str) -> tuple[str, str] | None:
    """Return the JSON and the type of a value that is no string, or None if `text` is not one."""
    spelling = PYTHON_LITERALS.get(text, text)
    try:
        type_name = type_of(from_json(spelling, allow_inf_nan=False))
    except ValueError:
        return None
    return None if type_name == "string" else (spelling, type_name)


def python_as_json(text: str) -> str | None:
    """Return the JSON of a list or a dict in Python's spelling, or None if `text` is not one."""
    if not text.startswith(("[", "{")):
        return None
    try:
        json_text = json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
        json_text.encode()  # Python's escapes can spell a surrogate, which no reply could hold
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return json_text
