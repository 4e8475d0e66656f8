"""Splitting a model's thinking from its answer, as the text comes."""

from typing import NamedTuple

from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.delta import MAX_HELD_CHARS, MarkerScanner


class SplitText(NamedTuple):
    reasoning: str
    answer: str


class ThoughtParser:
    """Finds a thought between `opener` and `closer`, such as <think> and </think>.

    Only a thought at the very start counts, and the line breaks around its markers are dropped. A
    model may go on to a tool call without closing its thought, so `call_opener` ends one too.
    """

    def __init__(self, phase: Phase, opener: str, closer: str, call_opener: str = "") -> None:
        self.phase = phase
        self._opener = opener
        self._closer = closer
        call_starts = Thinking(call_opener=call_opener).call_starts
        self._thought_scanner = MarkerScanner(closer, *call_starts)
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
        return SplitText(reasoning, self._strip_after_marker(text))

    def finish(self) -> SplitText:
        """Return what is still held back when the text ends."""
        reasoning = self._thought_scanner.release() if self.phase is Phase.THINKING else ""
        return SplitText(reasoning, self._undecided_text)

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
        marker = self._thought_scanner.release()
        return "" if marker.endswith(self._closer) else marker.lstrip()

    def _strip_after_marker(self, text: str) -> str:
        """Drop the line breaks that directly follow a marker, however many reads they take."""
        if self._follows_marker:
            text = text.lstrip("\n")
            self._follows_marker = not text
        return text
