"""Writing the reply of POST /v1/messages, whole or as the events that build it."""

import json
import secrets
from collections.abc import Iterator

from pydantic_core import from_json

from redraft.runtime.outputs.stream import OutputStream
from redraft.server.errors import ApiError
from redraft.server.parsers.answer_parser import AnswerParser
from redraft.server.parsers.delta import Delta, DeltaKind
from redraft.server.parsers.tool_formats import new_call_id
from redraft.server.protocol.anthropic_reply import (
    BlockDelta,
    MessageEvent,
    MessageReply,
    MessageStop,
    MessageUsage,
    ReplyBlock,
    StopReason,
)
from redraft.server.protocol.objects import Json
from redraft.server.routes.generation import Generation
from redraft.server.routes.replying import typed_event

_SIGNATURE = "unsigned"  # never checked, but a client may drop a thought that has none


class MessageWriter:
    """A message's content is a list of blocks: a thought, a text, or a tool call.

    A call's input must be a JSON object, and clients fail on a stream in which it is not. So a call
    is held back until it has ended. If its arguments are then no object, it is given as text.
    """

    def __init__(self, generation: Generation, outputs: list[OutputStream]) -> None:
        (self._output,) = outputs
        (self._prompt,) = generation.prompts
        self._model_name = generation.model.name
        self._max_tokens = generation.params.max_tokens
        self._parser = AnswerParser(generation.answer_spec)
        self._id = f"msg_{secrets.token_hex(12)}"
        self._done_blocks: list[ReplyBlock] = []
        # The block that is being written: the deltas that continue it, and their texts so far.
        self._open_kind: DeltaKind | None = None
        self._texts: list[str] = []
        self._tool_name = ""
        self._chunks_taken = 0
        self._has_begun = False

    def whole_reply(self) -> MessageReply:
        """Return the message that a stream's events would build."""
        self.new_events()
        self.closing_events()
        return self._message(self._stop())

    def new_events(self) -> str:
        events = list(self._progress_events())
        if not events:  # so that a long call, or a thought that is not shown, is no timeout
            events.append({"type": "ping"})
        return "".join(map(typed_event, events))

    def closing_events(self) -> str:
        events = list(self._close_block())
        events.append({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        events.append({"type": "message_stop"})
        return "".join(map(typed_event, events))

    def error_event(self, error: ApiError) -> str:
        return typed_event(error.anthropic_body())

    def _progress_events(self) -> Iterator[MessageEvent]:
        """Yield the events for the chunks that have come since the last call."""
        if not self._has_begun:
            self._has_begun = True
            message = self._message({"stop_reason": None, "stop_sequence": None})
            yield {"type": "message_start", "message": message}
        chunks = self._output.chunks(start=self._chunks_taken)
        self._chunks_taken += len(chunks)
        for delta in self._parser.read(chunks):
            yield from self._add(delta)

    def _add(self, delta: Delta) -> Iterator[MessageEvent]:
        if delta.kind != self._open_kind:
            yield from self._close_block()
            yield from self._open_block(delta)
        if delta.kind != "call":  # whose text is the tool's name
            self._texts.append(delta.text)
        if delta.kind == "content":
            yield self._delta_event({"type": "text_delta", "text": delta.text})
        elif delta.kind == "reasoning":
            yield self._delta_event({"type": "thinking_delta", "thinking": delta.text})

    def _open_block(self, first_delta: Delta) -> Iterator[MessageEvent]:
        self._open_kind = first_delta.kind
        self._texts = []
        if first_delta.kind == "call":
            self._open_kind = "arguments"
            self._tool_name = first_delta.text
        elif first_delta.kind == "reasoning":
            yield self._start_event({"type": "thinking", "thinking": "", "signature": ""})
        else:
            yield self._start_event({"type": "text", "text": ""})

    def _close_block(self) -> Iterator[MessageEvent]:
        if self._open_kind is None:
            return
        text = "".join(self._texts)
        block: ReplyBlock
        if self._open_kind == "content":
            block = {"type": "text", "text": text}
        elif self._open_kind == "reasoning":
            block = {"type": "thinking", "thinking": text, "signature": _SIGNATURE}
            yield self._delta_event({"type": "signature_delta", "signature": _SIGNATURE})
        else:
            block = _call_block(self._tool_name, arguments=text)
            yield from self._whole_block_events(block)
        yield {"type": "content_block_stop", "index": len(self._done_blocks)}
        self._done_blocks.append(block)
        self._open_kind = None

    def _whole_block_events(self, block: ReplyBlock) -> Iterator[MessageEvent]:
        """Start the block of a call that was held back, and give all its content in one delta."""
        if block["type"] == "tool_use":
            yield self._start_event({**block, "input": {}})
            arguments = json.dumps(block["input"], ensure_ascii=False)
            yield self._delta_event({"type": "input_json_delta", "partial_json": arguments})
        elif block["type"] == "text":
            yield self._start_event({"type": "text", "text": ""})
            yield self._delta_event({"type": "text_delta", "text": block["text"]})

    def _start_event(self, empty_block: ReplyBlock) -> MessageEvent:
        index = len(self._done_blocks)
        return {"type": "content_block_start", "index": index, "content_block": empty_block}

    def _delta_event(self, delta: BlockDelta) -> MessageEvent:
        return {"type": "content_block_delta", "index": len(self._done_blocks), "delta": delta}

    def _message(self, stop: MessageStop) -> MessageReply:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": list(self._done_blocks),
            **stop,
            "usage": self._usage(),
        }

    def _stop(self) -> MessageStop:
        reason = self._stop_reason()
        stop_sequence = self._output.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self) -> StopReason:
        if self._parser.finish_reason == "length":
            reached_limit = self._chunks_taken == self._max_tokens
            return "max_tokens" if reached_limit else "model_context_window_exceeded"
        if any(block["type"] == "tool_use" for block in self._done_blocks):
            return "tool_use"
        return "end_turn" if self._output.stop_string is None else "stop_sequence"

    def _usage(self) -> MessageUsage:
        cached_tokens = self._output.cached_tokens
        return {
            "input_tokens": self._prompt.length - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._chunks_taken,  # a chunk holds one token
            "output_tokens_details": {"thinking_tokens": self._parser.reasoning_tokens},
        }


def _call_block(tool_name: str, arguments: str) -> ReplyBlock:
    tool_input = _parse_object(arguments)
    if tool_input is None:
        return {"type": "text", "text": f"{tool_name}({arguments})"}
    return {"type": "tool_use", "id": new_call_id(), "name": tool_name, "input": tool_input}


def _parse_object(text: str) -> Json | None:
    try:
        value = from_json(text, allow_inf_nan=False)
        json.dumps(value, allow_nan=False)  # a number such as 1e999 has been read as infinity
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
