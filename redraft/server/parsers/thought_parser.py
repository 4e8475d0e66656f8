"""Splitting a model's thinking from its answer, as the text comes."""

from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.pieces import LONGEST_WAIT, Piece, UpTo


class ThoughtParser:
    """Only a thought at the very start counts. The line breaks around its markers are dropped.

    A model may leave a thought for a call without closing it, so `call_opener` ends one too.
    """

    def __init__(self, phase: Phase, opener: str, closer: str, call_opener: str = "") -> None:
        self.phase = phase
        self._opener = opener
        self._closer = closer
        self._thought = UpTo(closer, *Thinking(call_opener=call_opener).call_starts)
        self._held = ""
        self._after_marker = False

    def read(self, text: str) -> tuple[Piece, str]:
        """The thinking in `text`, and the part of the answer."""
        thought = ""
        if self.phase is Phase.UNDECIDED:
            text = self._decide(text)
        if self.phase is Phase.THINKING:
            thought, rest = self._thought.read(self._trimmed(text))
            text = rest or ""
            if rest is not None:
                self.phase, self._after_marker = Phase.ANSWERING, True
                if not (marker := self._thought.release()).endswith(self._closer):
                    text = marker.lstrip() + text
        return Piece("reasoning", thought), self._trimmed(text) if text else ""

    def finish(self) -> tuple[Piece, str]:
        thought = self._thought.release() if self.phase is Phase.THINKING else ""
        return Piece("reasoning", thought), self._held

    def _decide(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if (start := text.lstrip()).startswith(self._opener):
            self.phase, self._after_marker = Phase.THINKING, True
            return start.removeprefix(self._opener)
        if self._opener.startswith(start) and len(text) < LONGEST_WAIT:
            self._held = text
            return ""
        self.phase = Phase.ANSWERING
        return text

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip("\n")
            self._after_marker = not text
        return text
