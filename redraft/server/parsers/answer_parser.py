"""Splitting a chat's answer into reasoning, content and tool calls."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from redraft.checkpoints.tokenization.call_formats import ToolFormat
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.constraints.schema_parts import Schema
from redraft.runtime.outputs.results import Chunk, FinishReason
from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.delta import Delta, merge_deltas
from redraft.server.parsers.harmony_parser import HarmonyParser
from redraft.server.parsers.thought_parser import SplitText, ThoughtParser
from redraft.server.parsers.tool_parser import ToolParser


class AnswerSpec(NamedTuple):
    """What an answer may hold besides its content. By default it holds nothing else."""

    thinking: Thinking = Thinking()
    include_reasoning: bool = True
    tool_format: ToolFormat | None = None
    tools: Mapping[str, Schema] = {}  # the schema of each tool's arguments, by its name
    is_free_text: bool = True  # False for JSON, in whose strings an opener begins no call

    def marker_tokens(self, tokenizer: Tokenizer) -> set[int]:
        """Return the special tokens that the parsers must see in the text."""
        tags = self.tool_format.tags if self.tool_format else []
        return tokenizer.special_tokens_in([*tags, *self.thinking.markers])


class AnswerParser:
    """Reads the engine's chunks with the parser of the model's format."""

    def __init__(self, spec: AnswerSpec) -> None:
        self._parser: HarmonyParser | _ThoughtThenCalls
        if spec.thinking.has_headers:
            phase = spec.thinking.phase
            self._parser = HarmonyParser(phase, spec.tools, is_free_text=spec.is_free_text)
        else:
            self._parser = _ThoughtThenCalls(spec)
        self._include_reasoning = spec.include_reasoning
        self.reasoning_tokens = 0  # the thought's markers included
        self.finish_reason: FinishReason | Literal["tool_calls"] | None = None

    def read(self, chunks: Sequence[Chunk]) -> list[Delta]:
        """Return what the engine's next chunks, of one token each, add to the answer."""
        deltas = []
        for chunk in chunks:
            was_thinking = self._parser.is_thinking
            deltas += self._parser.read(chunk.text)
            if was_thinking or self._parser.is_thinking:
                self.reasoning_tokens += 1
            if chunk.finish_reason:
                deltas += self._parser.finish()
                has_called = chunk.finish_reason == "stop" and self._parser.has_whole_calls
                self.finish_reason = "tool_calls" if has_called else chunk.finish_reason
        if not self._include_reasoning:
            deltas = [delta for delta in deltas if delta.kind != "reasoning"]
        return merge_deltas(deltas)


class _ThoughtThenCalls:
    """Splits off the thought, and then looks for tool calls in the rest."""

    def __init__(self, spec: AnswerSpec) -> None:
        self._thought_parser = ThoughtParser(spec.thinking)
        self._tool_parser: ToolParser | None = None
        if spec.tool_format:
            self._tool_parser = ToolParser(
                spec.tool_format, spec.tools, calls_may_follow_text=spec.is_free_text
            )

    @property
    def is_thinking(self) -> bool:
        return self._thought_parser.phase is Phase.THINKING

    @property
    def has_whole_calls(self) -> bool:
        return self._tool_parser is not None and self._tool_parser.has_whole_calls

    def read(self, text: str) -> list[Delta]:
        return self._deltas_of(self._thought_parser.read(text))

    def finish(self) -> list[Delta]:
        """Return what the parsers still held back."""
        deltas = self._deltas_of(self._thought_parser.finish())
        return deltas + self._tool_parser.finish() if self._tool_parser else deltas

    def _deltas_of(self, text: SplitText) -> list[Delta]:
        reasoning = Delta("reasoning", text.reasoning)
        if self._tool_parser:
            return [reasoning, *self._tool_parser.read(text.answer)]
        return [reasoning, Delta("content", text.answer)]
