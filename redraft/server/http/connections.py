"""Limits on what a client may hold by stalling. uvicorn times only the pause between requests."""

import asyncio
import json
import time
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from redraft.server.errors import ApiError

SEND_SECONDS = 30  # for a request's head and body together: the largest needs 1.1 Mbit/s
READ_SECONDS = 60  # in which a client takes nothing of its reply, as nginx allows
STOPPING_SEND_SECONDS = 2  # for a request that is still arriving when the server is told to stop
DRAIN_SECONDS = 300  # for the requests that had arrived by then
SPARE_CONNECTIONS = 1024  # beyond one for each place in the batch and the queue
_CHECK_SECONDS = 0.5
_STOPPING = ApiError(503, "The server is stopping. Send the request again.")


class Connection(H11Protocol):
    def __init__(self, *, most: int, **options: Any) -> None:
        super().__init__(**options)
        self._most, self._unsent = most, 0
        self._awaited_since = self._read_at = time.monotonic()
        self._stopping_since: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
        if len(self.connections) > self._most:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._awaited_since = time.monotonic()
        self.cycle.body = bytearray()  # what had come of a body that was refused unread
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._read_at = time.monotonic()
        super().resume_writing()

    def shutdown(self) -> None:
        self._stopping_since = time.monotonic()
        super().shutdown()

    def send_400_response(self, msg: str) -> None:
        self._drop(ApiError(400, "The request is not valid HTTP, or its head is too long."))

    @property
    def _owes_request(self) -> bool:
        is_sending = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_sending and not self.transport.get_write_buffer_size()

    def _check(self) -> None:
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent or unsent < self._unsent:
            self._read_at = now
        self._unsent = unsent
        patience = STOPPING_SEND_SECONDS if self._owes_request else DRAIN_SECONDS
        if self._stopping_since is not None and now - self._stopping_since > patience:
            self._drop(_STOPPING)
        elif self._owes_request and now - self._awaited_since > SEND_SECONDS:
            self._drop(ApiError(408, f"The request took over {SEND_SECONDS} s to arrive."))
        elif now - self._read_at > READ_SECONDS:
            self.transport.abort()

    def _make_room(self) -> None:
        """Drop the connection that has owed a request longest, so idle ones shut nobody out."""
        connections: set[Any] = self.connections
        live = [each for each in connections if not each.transport.is_closing()]
        if len(live) > self._most:
            oldest = min((c for c in live if c._owes_request), key=lambda c: c._awaited_since)
            oldest._drop(ApiError(503, "The server has too many connections. Try again shortly."))

    def _drop(self, error: ApiError) -> None:
        """Close, and say why unless a reply has begun. The route sees a client that has left."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps(error.body)
            self.transport.write(
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
                f"connection: close\r\n\r\n{body}".encode()
            )
        self.transport.abort()
