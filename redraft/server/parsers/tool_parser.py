"""Finding the tool calls in an answer, as the text comes.

transformers' response parser reads JSON only once it is whole, so it cannot stream arguments.
This one reads a character at a time, so its result does not depend on how the text is cut.
"""

import json
import re
from collections.abc import Callable, Mapping
from string import whitespace
from typing import NamedTuple

from pydantic_core import from_json

from redraft.checkpoints.tokenization.call_formats import ToolFormat
from redraft.runtime.constraints.schema_parts import Schema
from redraft.server.parsers.delta import MAX_HELD_CHARS, Delta, MarkerScanner
from redraft.server.parsers.json_arguments import ArgumentsReader, JsonNesting, JsonReader
from redraft.server.parsers.tool_formats import SYNTAXES

# A call in JSON, up to the brace that opens its arguments: {"name": "f", "arguments": {
_JSON_HEADER = re.compile(
    r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_PUNCTUATION_AFTER_CALL = ",;]"
_KEYS_OF_A_CALL = {"name", "arguments", "parameters", "type", "id"}


class ToolParser:
    """A state machine, in which each state is an `_in_...` method that reads one character.

    Text that may be part of a call is held back. If it only looked like a call, or calls a tool
    that was not offered, it is given out as content.
    """

    def __init__(
        self, tool_format: ToolFormat, tools: Mapping[str, Schema], *, calls_may_follow_text: bool
    ) -> None:
        self._format = tool_format
        self._syntax = SYNTAXES[tool_format.syntax]
        self._tools = tools
        self._openers = [
            opener for opener in (tool_format.opener, tool_format.bare_opener) if opener
        ]
        # A format with no opener has its calls at the start of the answer, or not at all.
        self._calls_may_follow_text = calls_may_follow_text and bool(tool_format.opener)

        self._state: Callable[[str], None] = self._in_gap
        self._deltas: list[Delta] = []  # made since the last `read` returned
        self._held: list[str] = []
        self._part_start = 0  # the index in `_held` of the header or object that is being read
        self._opener_scanner = MarkerScanner(*self._openers)
        self._nesting = JsonNesting(depth=0)
        self._arguments: ArgumentsReader | None = None  # of the last call, if that was streamed
        self._has_called = False

    @property
    def has_whole_calls(self) -> bool:
        """Whether there has been a call, and the last one's arguments are complete."""
        return self._arguments.is_whole if self._arguments else self._has_called

    def read(self, text: str) -> list[Delta]:
        for char in text:
            self._state(char)
        deltas = self._deltas
        self._deltas = []
        return deltas

    def finish(self) -> list[Delta]:
        """Return what is still held back when the text ends, unless it only trails a call."""
        if self._arguments and self._state == self._in_arguments:
            return [Delta("arguments", self._arguments.finish())]
        if self._has_called and self._state == self._in_gap:
            return []
        return [Delta("content", self._opener_scanner.release() + "".join(self._held))]

    def _in_gap(self, char: str) -> None:
        """At the answer's start or after a call, where either a call or text may begin."""
        self._held.append(char)
        held = "".join(self._held)
        openers = self._openers
        closers: tuple[str, ...] = ()
        punctuation = ""
        if self._has_called:
            openers = [*openers, (self._format.separator or "").strip()]
            closers = self._format.closers
            punctuation = _PUNCTUATION_AFTER_CALL
        prelude = self._format.prelude  # which is in the text only if special tokens are kept
        text = held.lstrip(whitespace + punctuation).removeprefix(prelude).lstrip(whitespace)

        if not text:
            if len(held) >= MAX_HELD_CHARS:
                self._reread_as_text(held.lstrip(punctuation))
        elif text in closers:
            self._held = []
        elif text in openers:
            self._begin_header()
        elif text == "{" and self._call_needs_no_opener():
            self._begin_object()
        elif not any(tag.startswith(text) for tag in (prelude, *openers, *closers)):
            self._reread_as_text(held.lstrip(punctuation))

    def _in_text(self, char: str) -> None:
        """In content, which an opener may interrupt."""
        if not self._calls_may_follow_text:
            self._deltas.append(Delta("content", char))
            return
        content, after_opener = self._opener_scanner.read(char)
        self._deltas.append(Delta("content", content))
        if after_opener is not None:
            self._held = [self._opener_scanner.release()]
            self._begin_header()

    def _in_header(self, char: str) -> None:
        """Between the opener and a call's object, or a named tool's arguments."""
        header = self._held_part()
        self._held.append(char)
        opener = self._format.opener
        if (header + char).endswith(opener):  # so the opener before this one began no call
            self._deltas.append(Delta("content", "".join(self._held).removesuffix(opener)))
            self._held = [opener]
            self._begin_header()
        elif char == "{" and header.strip() in ("", "["):
            self._begin_object()
        elif char == self._syntax.opening:
            self._end_header(header)
        elif len(header) > MAX_HELD_CHARS:
            self._release_as_content()

    def _in_object(self, char: str) -> None:
        """In a call that is a JSON object. If its name comes first, its arguments can stream."""
        self._held.append(char)
        if not self._nesting.read(char):
            self._release_as_content()
        elif char == "{" and len(self._held) - self._part_start < MAX_HELD_CHARS:
            header = _JSON_HEADER.fullmatch(self._held_part())
            if header and header[1] in self._tools:
                self._begin_arguments(header[1], JsonReader(depth_around=self._nesting.depth - 1))
        elif self._nesting.depth == 0:
            self._end_object()

    def _in_arguments(self, char: str) -> None:
        assert self._arguments is not None
        self._deltas.append(Delta("arguments", self._arguments.read(char)))
        if self._arguments.unread is not None:
            self._state = self._in_gap
            for unread in self._arguments.unread:
                self._state(unread)

    def _call_needs_no_opener(self) -> bool:
        """That is so if the format has none, or if it lists all its calls after a single one."""
        is_in_list = self._has_called and self._format.end == "]"
        return not self._format.opener or is_in_list

    def _begin_header(self) -> None:
        """The opener has just been held."""
        self._state = self._in_header
        self._part_start = len(self._held)

    def _end_header(self, header: str) -> None:
        named = re.fullmatch(self._format.header, header) if self._format.header else None
        if named and named[1] in self._tools:
            self._begin_arguments(named[1], self._syntax.reader(self._tools[named[1]]))
        else:
            self._release_as_content()

    def _begin_object(self) -> None:
        """The object's opening brace has just been held."""
        self._state = self._in_object
        self._part_start = len(self._held) - 1
        self._nesting = JsonNesting(depth=1)

    def _end_object(self) -> None:
        """The object has closed, and none of it has been streamed."""
        call = _parse_call(self._held_part())
        if call is None or call.name not in self._tools:
            self._release_as_content()
            return
        self._deltas += [Delta("call", call.name), Delta("arguments", call.arguments)]
        self._held = []
        self._state = self._in_gap
        self._arguments = None
        self._has_called = True

    def _begin_arguments(self, tool_name: str, reader: ArgumentsReader) -> None:
        self._deltas += [Delta("call", tool_name), Delta("arguments", "{")]
        self._held = []
        self._state = self._in_arguments
        self._arguments = reader
        self._has_called = True

    def _release_as_content(self) -> None:
        self._deltas.append(Delta("content", "".join(self._held)))
        self._held = []
        self._state = self._in_text

    def _reread_as_text(self, text: str) -> None:
        """What was held begins no call, but an opener may still start inside it."""
        self._held = []
        self._state = self._in_text
        for char in text:
            self._state(char)

    def _held_part(self) -> str:
        return "".join(self._held[self._part_start :])


class _ParsedCall(NamedTuple):
    name: str
    arguments: str  # as JSON


def _parse_call(text: str) -> _ParsedCall | None:
    """Return None unless `text`, which is in braces, is the JSON of a call."""
    try:
        call = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    name = call.get("name")
    if not isinstance(name, str) or call.keys() - _KEYS_OF_A_CALL:
        return None
    arguments = call.get("arguments", call.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return _ParsedCall(name, arguments)
