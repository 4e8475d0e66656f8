"""Writing the reply of POST /v1/responses, whole or as the events that build it."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal

from redraft.runtime.outputs.stream import OutputStream
from redraft.server.errors import ApiError
from redraft.server.parsers.answer_parser import AnswerParser
from redraft.server.parsers.delta import Delta, DeltaKind
from redraft.server.parsers.tool_formats import new_call_id
from redraft.server.protocol.responses_reply import (
    ContentPart,
    ItemStatus,
    OutputFunctionCall,
    OutputItem,
    OutputMessage,
    OutputReasoning,
    ResponseEvent,
    ResponseObject,
    ResponseSettings,
    ResponseUsage,
    UnnumberedEvent,
)
from redraft.server.protocol.responses_tools import NameInNamespace
from redraft.server.routes.generation import Generation
from redraft.server.routes.replying import typed_event


class ResponseWriter:
    """A response's output is a list of items: a thought, a message, or a tool call."""

    def __init__(
        self,
        generation: Generation,
        settings: ResponseSettings,
        namespaced: Mapping[str, NameInNamespace],  # by the name that the model writes
        outputs: list[OutputStream],
    ) -> None:
        (self._output,) = outputs
        (self._prompt,) = generation.prompts
        self._model_name = generation.model.name
        self._settings = settings
        self._namespaced = namespaced
        self._parser = AnswerParser(generation.answer_spec)
        self._id = _new_id("resp")
        self._created_at = int(time.time())
        self._done_items: list[OutputItem] = []
        self._open_item: _ItemWriter | None = None
        self._chunks_taken = 0
        self._events_sent = 0
        self._has_begun = False

    def whole_reply(self) -> ResponseObject:
        """Return the response that a stream's last event would have."""
        events = [*self._progress_events(), *self._final_events()]
        return events[-1]["response"]

    def new_events(self) -> str:
        return self._serialise(self._progress_events())

    def closing_events(self) -> str:
        return self._serialise(self._final_events())

    def error_event(self, error: ApiError) -> str:
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": str(error)}
        return self._serialise([{"type": "response.failed", "response": response}])

    def _serialise(self, events: Iterable[UnnumberedEvent]) -> str:
        texts = []
        for event in events:
            numbered: ResponseEvent = {**event, "sequence_number": self._events_sent}
            self._events_sent += 1
            texts.append(typed_event(numbered))
        return "".join(texts)

    def _progress_events(self) -> Iterator[UnnumberedEvent]:
        """Yield the events for the chunks that have come since the last call."""
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "response.created", "response": self._response("in_progress")}
            yield {"type": "response.in_progress", "response": self._response("in_progress")}
        chunks = self._output.chunks(start=self._chunks_taken)
        self._chunks_taken += len(chunks)
        for delta in self._parser.read(chunks):
            if self._open_item is None or delta.kind != self._open_item.delta_kind:
                yield from self._close_item("completed")
                self._open_item = self._writer_for(delta)
                yield from self._open_item.opening_events()
            if delta.kind != "call":  # whose text is the tool's name, which the opening has
                yield self._open_item.add(delta.text)

    def _writer_for(self, first_delta: Delta) -> "_ItemWriter":
        output_index = len(self._done_items)
        if first_delta.kind == "call":
            namespace, name = self._namespaced.get(first_delta.text, (None, first_delta.text))
            return _CallWriter(output_index, namespace, name)
        if first_delta.kind == "reasoning":
            return _ReasoningWriter(output_index)
        return _MessageWriter(output_index)

    def _final_events(self) -> Iterator[UnnumberedEvent]:
        status: ItemStatus = "incomplete" if self._parser.finish_reason == "length" else "completed"
        if self._open_item is None:  # even an empty answer has a message
            self._open_item = _MessageWriter(output_index=0)
            yield from self._open_item.opening_events()
        yield from self._close_item(status)
        response = self._response(status)
        response["usage"] = self._usage()
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield {"type": f"response.{status}", "response": response}

    def _close_item(self, status: ItemStatus) -> Iterator[UnnumberedEvent]:
        if self._open_item is not None:
            yield from self._open_item.closing_events(status)
            self._done_items.append(self._open_item.item(status))

    def _response(self, status: Literal[ItemStatus, "failed"]) -> ResponseObject:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self._model_name,
            **self._settings,
            "status": status,
            "output": list(self._done_items),
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _usage(self) -> ResponseUsage:
        input_tokens = self._prompt.length
        output_tokens = self._chunks_taken  # a chunk holds one token
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {
                "cached_tokens": self._output.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._parser.reasoning_tokens},
            "total_tokens": input_tokens + output_tokens,
        }


class _ItemWriter(ABC):
    """Writes one item of a response's output, as its text comes."""

    delta_kind: DeltaKind  # the deltas that continue it
    id_prefix: str

    def __init__(self, output_index: int) -> None:
        self._output_index = output_index
        self._id = _new_id(self.id_prefix)
        self._texts: list[str] = []

    @abstractmethod
    def item(self, status: ItemStatus) -> OutputItem:
        """Return the item, with all its text so far."""

    @abstractmethod
    def _delta_event(self, text: str) -> UnnumberedEvent:
        """Return the event that adds `text` to the item."""

    @abstractmethod
    def _text_done_events(self) -> Iterator[UnnumberedEvent]:
        """Yield the events that repeat the item's whole text, before the item itself is done."""

    def opening_events(self) -> Iterator[UnnumberedEvent]:
        yield self._item_event("response.output_item.added", "in_progress")

    def add(self, text: str) -> UnnumberedEvent:
        self._texts.append(text)
        return self._delta_event(text)

    def closing_events(self, status: ItemStatus) -> Iterator[UnnumberedEvent]:
        yield from self._text_done_events()
        yield self._item_event("response.output_item.done", status)

    def _text(self) -> str:
        return "".join(self._texts)

    def _item_event(self, event_type: str, status: ItemStatus) -> UnnumberedEvent:
        return {"type": event_type, "output_index": self._output_index, "item": self.item(status)}

    def _text_event(self, event_type: str) -> UnnumberedEvent:
        """Return the fields that begin every event about this item's text."""
        return {"type": event_type, "item_id": self._id, "output_index": self._output_index}


class _ContentWriter(_ItemWriter):
    """A thought or a message. Its text is in one content part, which has events of its own."""

    @abstractmethod
    def _part(self) -> ContentPart:
        """Return the part, with all its text so far."""

    def opening_events(self) -> Iterator[UnnumberedEvent]:
        yield from super().opening_events()
        yield {**self._text_event("response.content_part.added"), "part": self._part()}

    def _content(self, status: ItemStatus) -> list[ContentPart]:
        """An item is announced without its part, which the next event adds."""
        return [] if status == "in_progress" else [self._part()]

    def _part_done_event(self) -> UnnumberedEvent:
        return {**self._text_event("response.content_part.done"), "part": self._part()}

    def _text_event(self, event_type: str) -> UnnumberedEvent:
        event = super()._text_event(event_type)
        event["content_index"] = 0
        return event


class _ReasoningWriter(_ContentWriter):
    delta_kind = "reasoning"
    id_prefix = "rs"

    def item(self, status: ItemStatus) -> OutputReasoning:
        content = self._content(status)
        return OutputReasoning(
            type="reasoning", id=self._id, summary=[], status=status, content=content
        )

    def _part(self) -> ContentPart:
        return {"type": "reasoning_text", "text": self._text()}

    def _delta_event(self, text: str) -> UnnumberedEvent:
        return {**self._text_event("response.reasoning_text.delta"), "delta": text}

    def _text_done_events(self) -> Iterator[UnnumberedEvent]:
        yield {**self._text_event("response.reasoning_text.done"), "text": self._text()}
        yield self._part_done_event()


class _MessageWriter(_ContentWriter):
    delta_kind = "content"
    id_prefix = "msg"

    def item(self, status: ItemStatus) -> OutputMessage:
        content = self._content(status)
        return OutputMessage(
            type="message", id=self._id, role="assistant", status=status, content=content
        )

    def _part(self) -> ContentPart:
        return {"type": "output_text", "text": self._text(), "annotations": []}

    def _delta_event(self, text: str) -> UnnumberedEvent:
        return {**self._text_event("response.output_text.delta"), "delta": text, "logprobs": []}

    def _text_done_events(self) -> Iterator[UnnumberedEvent]:
        event = self._text_event("response.output_text.done")
        yield {**event, "text": self._text(), "logprobs": []}
        yield self._part_done_event()


class _CallWriter(_ItemWriter):
    """A tool call, whose text is its arguments."""

    delta_kind = "arguments"
    id_prefix = "fc"

    def __init__(self, output_index: int, namespace: str | None, tool_name: str) -> None:
        super().__init__(output_index)
        self._namespace = namespace
        self._tool_name = tool_name
        self._call_id = new_call_id()

    def item(self, status: ItemStatus) -> OutputFunctionCall:
        call = OutputFunctionCall(
            type="function_call",
            id=self._id,
            call_id=self._call_id,
            name=self._tool_name,
            status=status,
            arguments=self._text(),
        )
        if self._namespace:
            call["namespace"] = self._namespace
        return call

    def _delta_event(self, text: str) -> UnnumberedEvent:
        return {**self._text_event("response.function_call_arguments.delta"), "delta": text}

    def _text_done_events(self) -> Iterator[UnnumberedEvent]:
        event = self._text_event("response.function_call_arguments.done")
        yield {**event, "arguments": self._text(), "name": self._tool_name}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
