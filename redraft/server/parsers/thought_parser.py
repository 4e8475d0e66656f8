"""Splitting a model's thinking from its answer, as the text comes."""

from typing import NamedTuple

from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.delta import MAX_HELD_CHARS, MarkerScanner


class SplitText(NamedTuple):
    reasoning: str
    answer: str


class ThoughtParser:
    """Finds a thought between its markers, such as <think> and </think>.

    Only a thought at the very start counts, and the line breaks around its markers are dropped. A
    model may go on to a tool call without closing its thought, so the start of one ends it too.
    """

    def __init__(self, thinking: Thinking) -> None:
        self.phase = thinking.phase
        self._opener = thinking.opener
        self._closer = thinking.closer
        self._answer_tags = thinking.answer_tags
        self._unwrapper: _Unwrapper | None = None  # once a thought has ended
        self._thought_scanner = MarkerScanner(thinking.closer, *thinking.call_starts)
        self._undecided_text = ""  # the start of the text, while it may yet become the opener
        self._follows_marker = False

    def read(self, text: str) -> SplitText:
        """Return what has become certain, now that `text` has come."""
        reasoning = ""
        if self.phase is Phase.UNDECIDED:
            text = self._look_for_opener(text)
        if self.phase is Phase.THINKING:
            reasoning, after_thought = self._thought_scanner.read(self._strip_after_marker(text))
            if after_thought is None:
                return SplitText(reasoning, "")
            text = self._end_thought() + after_thought
        answer = self._strip_after_marker(text)
        return SplitText(reasoning, self._unwrapper.read(answer) if self._unwrapper else answer)

    def finish(self) -> SplitText:
        """Return what is still held back when the text ends."""
        reasoning = self._thought_scanner.release() if self.phase is Phase.THINKING else ""
        answer = self._unwrapper.finish() if self._unwrapper else self._undecided_text
        return SplitText(reasoning, answer)

    def _look_for_opener(self, text: str) -> str:
        """Choose the phase if the text so far tells it, and return the text for that phase."""
        text = self._undecided_text + text
        self._undecided_text = ""
        start = text.lstrip()
        if start.startswith(self._opener):
            self.phase = Phase.THINKING
            self._follows_marker = True
            return start.removeprefix(self._opener)
        if self._opener.startswith(start) and len(text) < MAX_HELD_CHARS:
            self._undecided_text = text
            return ""
        self.phase = Phase.ANSWERING
        return text

    def _end_thought(self) -> str:
        """Return the marker that ended the thought if it opens a call, and so is in the answer."""
        self.phase = Phase.ANSWERING
        self._follows_marker = True
        if self._answer_tags:
            self._unwrapper = _Unwrapper(*self._answer_tags)
        marker = self._thought_scanner.release()
        return "" if marker.endswith(self._closer) else marker.lstrip()

    def _strip_after_marker(self, text: str) -> str:
        """Drop the line breaks that directly follow a marker, however many reads they take."""
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        return text


class _Unwrapper:
    """Drops the tags around an answer, such as Granite's <response>, if it begins with one."""

    def __init__(self, opener: str, closer: str) -> None:
        self._opener = opener
        self._closer = closer
        self._is_wrapped: bool | None = None  # None until the start of the answer tells
        self._held = ""

    def read(self, text: str) -> str:
        text = self._held + text
        self._held = ""
        if self._is_wrapped is None:
            if text.startswith(self._opener):
                self._is_wrapped = True
                text = text.removeprefix(self._opener)
            elif self._opener.startswith(text):
                self._held = text
                return ""
            else:
                self._is_wrapped = False
        if not self._is_wrapped:
            return text
        # The closer counts only at the very end, so it is held until more text comes.
        lengths = range(len(self._closer), -1, -1)
        self._held = next(self._closer[:n] for n in lengths if text.endswith(self._closer[:n]))
        return text.removesuffix(self._held)

    def finish(self) -> str:
        return self._held.removesuffix(self._closer)
