"""From the engine's chunks to a response, or to the events that build one."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from redraft.runtime.outputs.stream import OutputStream
from redraft.server.errors import ApiError
from redraft.server.parsers.answers import Answer, new_call_id
from redraft.server.parsers.pieces import Piece
from redraft.server.protocol.objects import Json
from redraft.server.routes.reading import Call
from redraft.server.routes.replies import event_text
from redraft.server.served import Served

# For each kind of piece: its item's type and the start of its id, and its events' name.
_ITEMS = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "content": ("message", "msg", "output_text"),
    "arguments": ("function_call", "fc", "function_call_arguments"),
}


class ResponsesReply:
    def __init__(
        self, call: Call, settings: Json, served: Served, outputs: list[OutputStream]
    ) -> None:
        (self._stream,) = outputs
        self.call, (self._request,) = call, call.requests
        self._answer = Answer(call.expected)
        self._head = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "max_output_tokens": self._request.params.max_tokens,
            "temperature": self._request.params.temperature,
            "top_p": self._request.params.top_p,
            **settings,
        }
        self._output: list[Json] = []  # the items that are done
        self._item: _Item | None = None
        self._sent, self._opened, self._numbers = 0, False, count()

    def whole(self) -> Json:
        *_, last = *self._progress(), *self._end()
        return last["response"]

    def news(self) -> str:
        return self._text(self._progress())

    def ending(self) -> str:
        return self._text(self._end())

    def failure(self, error: ApiError) -> str:
        failed = self._response("failed", error={"code": "server_error", "message": str(error)})
        return self._text(iter([{"type": "response.failed", "response": failed}]))

    def _text(self, events: Iterator[Json]) -> str:
        numbered = (event | {"sequence_number": next(self._numbers)} for event in events)
        return "".join(f"event: {event['type']}\n{event_text(event)}" for event in numbered)

    def _progress(self) -> Iterator[Json]:
        if not self._opened:
            self._opened = True
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": self._response("in_progress")}
        chunks = self._stream.chunks(start=self._sent)
        self._sent += len(chunks)
        for piece in self._answer.read(chunks):
            if self._item is None or piece.kind != self._item.kind:
                yield from self._begin(piece)
            if self._item is not None and piece.kind != "call":
                yield self._item.add(piece.text)

    def _begin(self, piece: Piece) -> Iterator[Json]:
        yield from self._close("completed")
        self._item = _Item(piece, len(self._output))
        yield from self._item.opening()

    def _close(self, status: str) -> Iterator[Json]:
        if self._item is not None:
            yield from self._item.closing(status)
            self._output.append(self._item.whole(status))

    def _end(self) -> Iterator[Json]:
        is_cut = self._answer.finish_reason == "length"
        status = "incomplete" if is_cut else "completed"
        if self._item is None:
            yield from self._begin(Piece("content", ""))
        yield from self._close(status)
        details = {"reason": "max_output_tokens"} if is_cut else None
        response = self._response(status, incomplete_details=details, usage=self._usage())
        yield {"type": f"response.{status}", "response": response}

    def _response(self, status: str, **more: object) -> Json:
        blank = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {**self._head, "status": status, "output": [*self._output], **blank, **more}

    def _usage(self) -> Json:
        read, cached = self._request.prompt_length, self._stream.cached_tokens
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": self._sent,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": read + self._sent,
        }


class _Item:
    """A thought, a message or a call, as it is being written."""

    def __init__(self, first: Piece, index: int) -> None:
        self._is_call = first.kind == "call"
        self.kind = "arguments" if self._is_call else first.kind
        kind, prefix, self._name = _ITEMS[self.kind]
        self._head: Json = {"type": kind, "id": f"{prefix}_{secrets.token_hex(12)}"}
        if self._is_call:
            self._head |= {"call_id": new_call_id(), "name": first.text}
        elif kind == "message":
            self._head["role"] = "assistant"
        else:
            self._head["summary"] = []
        self._index, self._texts = index, list[str]()
        self._more: Json = {"logprobs": []} if kind == "message" else {}

    def opening(self) -> Iterator[Json]:
        item = self.whole("in_progress")
        if not self._is_call:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": self._index, "item": item}
        if not self._is_call:
            yield self._event("content_part.added", part=self._part())

    def add(self, text: str) -> Json:
        self._texts.append(text)
        return self._event(f"{self._name}.delta", delta=text, **self._more)

    def closing(self, status: str) -> Iterator[Json]:
        done, text = f"{self._name}.done", "".join(self._texts)
        if self._is_call:
            yield self._event(done, arguments=text, name=self._head["name"])
        else:
            yield self._event(done, text=text, **self._more)
            yield self._event("content_part.done", part=self._part())
        item = self.whole(status)
        yield {"type": "response.output_item.done", "output_index": self._index, "item": item}

    def whole(self, status: str) -> Json:
        own = {"arguments": "".join(self._texts)} if self._is_call else {"content": [self._part()]}
        return {**self._head, "status": status, **own}

    def _part(self) -> Json:
        notes: Json = {"annotations": []} if self.kind == "content" else {}
        return {"type": self._name, "text": "".join(self._texts), **notes}

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"item_id": self._head["id"], "output_index": self._index}
        part = {} if self._is_call else {"content_index": 0}
        return {"type": f"response.{name}", **place, **part, **fields}
