"""Harmony, gpt-oss's format: an answer is a run of messages, and each one's header says what it is.

    <|channel|>analysis<|message|>Clouds.<|end|><|start|>assistant<|channel|>final<|message|>Yes.

The openai-harmony package downloads its own vocabulary and reads only that one's tokens, so it
cannot serve an engine that works offline from its own tokenizer.
"""

import re
from collections.abc import Callable, Collection

from redraft.runtime.thinking import Phase
from redraft.server.parsers.delta import MAX_HELD_CHARS, Delta, DeltaKind, MarkerScanner
from redraft.server.parsers.json_arguments import JsonReader

_MESSAGE = "<|message|>"
_END = "<|end|>"
_START = "<|start|>"
_NEXT_MESSAGE = _END + _START  # a text may mention <|end|>, so that alone does not end it
_HEADER_STARTS = ("<|channel|>", "to=", _START, _END, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")


class HarmonyParser:
    """A state machine, in which each state is an `_in_...` method that reads one character."""

    def __init__(self, phase: Phase, tool_names: Collection[str], *, is_free_text: bool) -> None:
        self._tool_names = tool_names
        self._is_free_text = is_free_text
        self._state: Callable[[str], None] = self._in_header
        self._deltas: list[Delta] = []  # made since the last `read` returned
        self._header = ""
        self._kind: DeltaKind = "content"  # of the text that is being read
        self._kinds_begun: set[DeltaKind] = set()
        self._end_scanner = MarkerScanner(_NEXT_MESSAGE)
        self._arguments: JsonReader | None = None  # of the last call
        if phase is not Phase.UNDECIDED:  # the prompt ends inside a message
            self._begin_text("reasoning" if phase is Phase.THINKING else "content")

    @property
    def is_thinking(self) -> bool:
        return self._state == self._in_text and self._kind == "reasoning"

    @property
    def has_whole_calls(self) -> bool:
        return self._arguments is not None and self._arguments.is_whole

    def read(self, text: str) -> list[Delta]:
        for char in text:
            self._state(char)
        deltas = self._deltas
        self._deltas = []
        return deltas

    def finish(self) -> list[Delta]:
        """Return what is still held back when the text ends. A part of a header is dropped."""
        if self._state == self._in_text:
            return [Delta(self._kind, self._end_scanner.release().removesuffix(_END))]
        if self._state == self._in_header and not self._header.lstrip().startswith(_HEADER_STARTS):
            return [] if self._arguments else [Delta("content", self._header)]
        return []

    def _in_header(self, char: str) -> None:
        self._header += char
        header = self._header
        start = header.lstrip()
        is_header = any(tag.startswith(start) or start.startswith(tag) for tag in _HEADER_STARTS)
        if not is_header or len(header) > MAX_HELD_CHARS:  # the model has answered with no header
            self._begin_text("content")
            for held in header:
                self._state(held)
        elif header.endswith(_MESSAGE):
            self._begin_message(header)

    def _in_text(self, char: str) -> None:
        if self._kind == "content" and not self._is_free_text:
            self._deltas.append(Delta("content", char))
            return
        text, after_end = self._end_scanner.read(char)
        if after_end is not None:
            text += self._end_scanner.release().removesuffix(_NEXT_MESSAGE)
            self._begin_header(_START)
        self._deltas.append(Delta(self._kind, text))

    def _in_call(self, char: str) -> None:
        """Before the brace that opens the arguments. Any other text is passed on as it is."""
        if char == "{":
            self._state = self._in_arguments
            self._deltas.append(Delta("arguments", char))
        elif not char.isspace():
            self._begin_text("arguments")
            self._state(char)

    def _in_arguments(self, char: str) -> None:
        assert self._arguments is not None
        self._deltas.append(Delta("arguments", self._arguments.read(char)))
        if self._arguments.unread is not None:
            self._begin_header(self._arguments.unread)

    def _begin_header(self, text: str) -> None:
        self._header = text
        self._state = self._in_header

    def _begin_message(self, header: str) -> None:
        recipient = _RECIPIENT.search(header)
        if recipient and recipient[1] in self._tool_names:
            self._deltas.append(Delta("call", recipient[1]))
            self._arguments = JsonReader()
            self._state = self._in_call
        elif "<|channel|>analysis" in header:
            self._begin_text("reasoning")
        else:  # the final answer, or what the model tells the user before a call
            self._begin_text("content")

    def _begin_text(self, kind: DeltaKind) -> None:
        if kind in self._kinds_begun and kind != "arguments":
            self._deltas.append(Delta(kind, "\n"))
        self._kinds_begun.add(kind)
        self._kind = kind
        self._end_scanner = MarkerScanner(_NEXT_MESSAGE)
        self._state = self._in_text
