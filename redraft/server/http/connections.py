"""Limits on what a client may hold by stalling. uvicorn times only the pause between requests."""

import asyncio
import json
import time
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from redraft.server.errors import ApiError

# A client has this long to send a request's headers and body. The largest needs 1.1 Mbit/s.
SEND_SECONDS = 30
# A client may read nothing of its reply for this long, as nginx allows.
READ_SECONDS = 60
# Once the server is told to stop, a request has this long to finish arriving.
STOPPING_SEND_SECONDS = 2
# Once the server is told to stop, the requests that have arrived have this long to be answered.
DRAIN_SECONDS = 300
# These are allowed beyond one connection for each place in the batch and the queue.
SPARE_CONNECTIONS = 1024
_CHECK_SECONDS = 0.5


class LimitedConnection(H11Protocol):
    """One client's connection. uvicorn calls the public methods, and a timer checks the limits."""

    def __init__(self, *, max_connections: int, **options: Any) -> None:
        super().__init__(**options)
        self._max_connections = max_connections
        self._unsent_bytes = 0  # of the reply, at the last check
        self._request_awaited_since = time.monotonic()
        self._client_last_read_at = time.monotonic()
        self._stopping_since: float | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check_limits)
        if len(self.connections) > self._max_connections:
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._request_awaited_since = time.monotonic()
        self.cycle.body = bytearray()  # free what had arrived of a body that was refused unread
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._client_last_read_at = time.monotonic()
        super().resume_writing()

    def shutdown(self) -> None:
        self._stopping_since = time.monotonic()
        super().shutdown()

    def send_400_response(self, msg: str) -> None:
        self._drop(ApiError(400, "The request is not valid HTTP, or its head is too long."))

    @property
    def _awaits_request(self) -> bool:
        """Whether the server has nothing left to send, and waits for all or part of a request."""
        is_clients_turn = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        return is_clients_turn and not self.transport.get_write_buffer_size()

    def _check_limits(self) -> None:
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check_limits)
        now = time.monotonic()
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes == 0 or unsent_bytes < self._unsent_bytes:
            self._client_last_read_at = now
        self._unsent_bytes = unsent_bytes

        grace_seconds = STOPPING_SEND_SECONDS if self._awaits_request else DRAIN_SECONDS
        if self._stopping_since is not None and now - self._stopping_since > grace_seconds:
            self._drop(ApiError(503, "The server is stopping. Send the request again."))
        elif self._awaits_request and now - self._request_awaited_since > SEND_SECONDS:
            self._drop(ApiError(408, f"The request took over {SEND_SECONDS} s to arrive."))
        elif now - self._client_last_read_at > READ_SECONDS:
            self.transport.abort()

    def _make_room(self) -> None:
        """Drop the connection that has awaited a request longest, so idle ones shut nobody out."""
        connections: set[Any] = self.connections
        live = [connection for connection in connections if not connection.transport.is_closing()]
        if len(live) <= self._max_connections:
            return
        # There is at least one, since this new connection awaits its first request.
        idle = [connection for connection in live if connection._awaits_request]
        oldest = min(idle, key=lambda connection: connection._request_awaited_since)
        oldest._drop(ApiError(503, "The server has too many connections. Try again shortly."))

    def _drop(self, error: ApiError) -> None:
        """Close, and say why unless a reply has begun. The route sees a client that has left."""
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps(error.body)
            reply = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                "content-type: application/json\r\n"
                f"content-length: {len(body)}\r\n"
                "connection: close\r\n"
                f"\r\n{body}"
            )
            self.transport.write(reply.encode())
        self.transport.abort()
