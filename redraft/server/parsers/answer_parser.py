"""Splitting a chat's answer into reasoning, content and tool calls."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.outputs.results import Chunk, FinishReason
from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.delta import Delta, merge_deltas
from redraft.server.parsers.thought_parser import SplitText, ThoughtParser
from redraft.server.parsers.tool_formats import ToolFormat
from redraft.server.parsers.tool_parser import ToolParser


class AnswerSpec(NamedTuple):
    """What an answer may hold besides its content. By default it holds nothing else."""

    thinking: Thinking = Thinking()
    include_reasoning: bool = True
    tool_format: ToolFormat | None = None
    tool_names: Collection[str] = ()
    is_free_text: bool = True  # False for JSON, in whose strings an opener begins no call

    def marker_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """Return the tokens that the parsers must see in the text, even if they are special."""
        tags = list(self.tool_format.tags) if self.tool_format else []
        if self.thinking.phase is not Phase.ANSWERING:
            tags += [self.thinking.opener, self.thinking.closer]
        return {tokenizer.added_ids[tag] for tag in tags if tag in tokenizer.added_ids}


class AnswerParser:
    """Splits off the thought, and then looks for tool calls in the rest."""

    def __init__(self, spec: AnswerSpec) -> None:
        thinking = spec.thinking
        self._thought_parser = ThoughtParser(
            thinking.phase, thinking.opener, thinking.closer, thinking.call_opener
        )
        self._include_reasoning = spec.include_reasoning
        self._tool_parser: ToolParser | None = None
        if spec.tool_format:
            self._tool_parser = ToolParser(
                spec.tool_format, spec.tool_names, calls_may_follow_text=spec.is_free_text
            )
        self.reasoning_tokens = 0  # the thought's markers included
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None

    def read(self, chunks: Sequence[Chunk]) -> list[Delta]:
        """Return what the engine's next chunks, of one token each, add to the answer."""
        deltas = []
        for chunk in chunks:
            was_thinking = self._thought_parser.phase is Phase.THINKING
            deltas += self._deltas_of(self._thought_parser.read(chunk.text))
            if was_thinking or self._thought_parser.phase is Phase.THINKING:
                self.reasoning_tokens += 1
            if chunk.finish_reason:
                deltas += self._finish(chunk.finish_reason)
        return merge_deltas(deltas)

    def _finish(self, reason: FinishReason) -> list[Delta]:
        """Set the finish reason, and return what the parsers still held back."""
        deltas = self._deltas_of(self._thought_parser.finish())
        self.finish_reason = reason
        if self._tool_parser:
            if reason == "stop" and self._tool_parser.has_whole_calls:
                self.finish_reason = "tool_calls"
            deltas += self._tool_parser.finish()
        return deltas

    def _deltas_of(self, text: SplitText) -> list[Delta]:
        deltas = []
        if text.reasoning and self._include_reasoning:
            deltas.append(Delta("reasoning", text.reasoning))
        if self._tool_parser:
            deltas += self._tool_parser.read(text.answer)
        else:
            deltas.append(Delta("content", text.answer))
        return deltas
