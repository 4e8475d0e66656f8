"""Finding the calls of tools in an answer, as the text comes.

transformers' response parser reads JSON only once it is whole, so it cannot stream arguments.
This one reads a character at a time, and so gives the same however the text is cut.
"""

import json
import re
from collections.abc import Callable, Collection
from string import whitespace

from pydantic_core import from_json

from redraft.server.parsers.pieces import LONGEST_WAIT, Kind, Piece, UpTo
from redraft.server.parsers.tool_formats import ToolFormat

_JSON_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([\w.-]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')
_BARE_HEAD = re.compile(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
_BETWEEN_CALLS = ",;]"


class ToolParser:
    """What only looks like a call, or calls a tool that was not offered, stays content."""

    def __init__(self, form: ToolFormat, names: Collection[str], *, after_text: bool) -> None:
        """`after_text` is whether a call may follow text, and not only begin the answer."""
        self._form, self._names, self._after_text = form, names, after_text and bool(form.opener)
        self._state: Callable[[str], None] = self._between
        self._prose, self._json = UpTo(form.opener), _Nesting()
        self._held: list[str] = []  # content, unless it proves to be part of a call
        self._start = 0  # in that, of the part that is being read
        self._outside = 0  # the depth of JSON around a call's arguments
        self._pieces: list[Piece] = []
        self._has_called = self._is_open = False

    @property
    def has_whole_calls(self) -> bool:
        return self._has_called and not self._is_open

    def read(self, text: str) -> list[Piece]:
        for letter in text:
            self._state(letter)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        if self._has_called and self._state == self._between:
            return []
        return [Piece("content", self._prose.release() + "".join(self._held))]

    def _between(self, letter: str) -> None:
        """At the answer's start, or after a call."""
        self._held.append(letter)
        form, held = self._form, "".join(self._held)
        rest = held.lstrip(whitespace + _BETWEEN_CALLS * self._has_called)
        closer = form.closer if self._has_called else ""
        if not rest and len(held) < LONGEST_WAIT:
            return
        if closer and rest == closer:
            self._held = []
        elif form.opener and rest == form.opener:
            self._state, self._start = self._head, len(self._held)
        elif rest == "{" and (not form.opener or (self._has_called and form.end)):
            self._open_object()
        elif not (rest and (form.opener.startswith(rest) or closer.startswith(rest))):
            self._held, self._state = [], self._text
            for each in held.lstrip(_BETWEEN_CALLS * self._has_called):
                self._state(each)

    def _text(self, letter: str) -> None:
        text, rest = self._prose.read(letter) if self._after_text else (letter, None)
        self._add("content", text)
        if rest is not None:
            self._held = [self._prose.release()]
            self._state, self._start = self._head, 1

    def _head(self, letter: str) -> None:
        """From the opener to the first brace."""
        head = "".join(self._held[self._start :])
        self._held.append(letter)
        if letter == "{" and head.strip() in ("", "["):
            self._open_object()
        elif letter == "{" and (name := self._bare_name(head)):
            self._json = _Nesting(1)
            self._open_arguments(name)
        elif (head + letter).endswith(self._form.opener):  # so the first one opened nothing
            self._add("content", "".join(self._held).removesuffix(self._form.opener))
            self._held, self._start = [self._form.opener], 1
        elif letter == "{" or len(head) > LONGEST_WAIT:
            self._give_back()

    def _bare_name(self, head: str) -> str | None:
        bare = _BARE_HEAD.fullmatch(head) if self._form.markers else None
        return bare[1] if bare and bare[1] in self._names else None

    def _open_object(self) -> None:
        self._state, self._start, self._json = self._object, len(self._held) - 1, _Nesting(1)

    def _object(self, letter: str) -> None:
        """A call as a JSON object. If its name comes first, its arguments need not wait."""
        self._held.append(letter)
        if not self._json.read(letter):
            self._give_back()
        elif letter == "{" and len(self._held) - self._start < LONGEST_WAIT:
            head = _JSON_HEAD.fullmatch("".join(self._held[self._start :]))
            if head and head[1] in self._names:
                self._open_arguments(head[1])
        elif not self._json.depth:
            name, arguments = _whole_call("".join(self._held[self._start :]))
            if name not in self._names:
                return self._give_back()
            self._pieces += [Piece("call", name), Piece("arguments", arguments)]
            self._held, self._state, self._has_called = [], self._between, True

    def _open_arguments(self, name: str) -> None:
        self._pieces += [Piece("call", name), Piece("arguments", "{")]
        self._held, self._state, self._outside = [], self._arguments, self._json.depth - 1
        self._has_called = self._is_open = True

    def _arguments(self, letter: str) -> None:
        """And then the rest of the object that they are in, which is dropped."""
        if not self._json.read(letter):
            self._state = self._between
            return self._state(letter)
        if self._is_open:
            self._add("arguments", letter)
            self._is_open = self._json.depth > self._outside
        if not self._json.depth:
            self._state = self._between

    def _give_back(self) -> None:
        self._add("content", "".join(self._held))
        self._held, self._state = [], self._text

    def _add(self, kind: Kind, text: str) -> None:
        self._pieces.append(Piece(kind, text))


class _Nesting:
    """How many of a JSON text's objects are open."""

    def __init__(self, depth: int = 0) -> None:
        self.depth, self._in_string, self._escaped = depth, False, False

    def read(self, letter: str) -> bool:
        """False at a tag, which shows that the model has left the JSON unfinished."""
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._in_string, self._escaped = letter != '"', letter == "\\"
        else:
            self._in_string = letter == '"'
            self.depth += (letter == "{") - (letter == "}")
            return letter != "<"
        return True


def _whole_call(text: str) -> tuple[str, str]:
    """Its name and its arguments. The name is empty if it is no call."""
    try:
        call = from_json(text, allow_inf_nan=False)
    except ValueError:
        return "", ""
    name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
    if not (
        isinstance(name, str) and call.keys() <= {"name", "arguments", "parameters", "type", "id"}
    ):
        return "", ""
    return name, arguments if isinstance(arguments, str) else json.dumps(
        arguments, ensure_ascii=False
    )
