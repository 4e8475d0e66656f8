"""A chat's answer as reasoning, content and calls of tools."""

import secrets
import string
from collections.abc import Collection, Sequence
from typing import NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.outputs.results import Chunk
from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.pieces import Piece, joined
from redraft.server.parsers.thought_parser import ThoughtParser
from redraft.server.parsers.tool_formats import ID_LENGTH, ToolFormat
from redraft.server.parsers.tool_parser import ToolParser


class Expected(NamedTuple):
    """What an answer may hold besides its content."""

    thinking: Thinking = Thinking()
    shows_reasoning: bool = True
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    is_free_text: bool = True  # or JSON, in whose strings an opener begins no call

    def markers(self, tokenizer: Tokenizer) -> set[int]:
        """The tokens that the parsers must see, even if they are special."""
        tags = [*self.tool_format.tags] if self.tool_format else []
        if self.thinking.phase is not Phase.ANSWERING:
            tags += [self.thinking.opener, self.thinking.closer]
        return {tokenizer.added_ids[tag] for tag in tags if tag in tokenizer.added_ids}


class Answer:
    def __init__(self, expected: Expected) -> None:
        self._thoughts = ThoughtParser(*expected.thinking)
        self._shows_reasoning = expected.shows_reasoning
        self._tools = expected.tool_format and ToolParser(
            expected.tool_format, expected.tool_names, after_text=expected.is_free_text
        )
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None

    def read(self, chunks: Sequence[Chunk]) -> list[Piece]:
        pieces = []
        for chunk in chunks:
            before = self._thoughts.phase
            pieces += self._sorted(*self._thoughts.read(chunk.text))
            self.reasoning_tokens += Phase.THINKING in (before, self._thoughts.phase)
            if chunk.finish_reason:
                pieces += self._finish(chunk.finish_reason)
        return joined(pieces)

    def _finish(self, reason: str) -> list[Piece]:
        pieces = self._sorted(*self._thoughts.finish())
        has_called = self._tools is not None and self._tools.has_whole_calls
        self.finish_reason = "tool_calls" if has_called and reason == "stop" else reason
        return pieces + (self._tools.finish() if self._tools else [])

    def _sorted(self, thought: Piece, text: str) -> list[Piece]:
        rest = self._tools.read(text) if self._tools else [Piece("content", text)]
        return [thought, *rest] if self._shows_reasoning else rest


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
