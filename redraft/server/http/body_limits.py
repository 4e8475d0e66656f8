"""Receiving and parsing bodies, in bounded memory however many arrive at once."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from redraft.server.errors import ApiError

MAX_BODY_BYTES = 4_000_000
MAX_HELD_BYTES = 64_000_000  # of all the bodies that are arriving or waiting to be parsed
SMALL_BODY_BYTES = 64_000  # always taken, so that stalled uploads shut out no ordinary request

Parsed = TypeVar("Parsed")


class BodyReader:
    """All the routes of an app share one, so that it can count the bytes that they hold."""

    def __init__(self) -> None:
        self.held_bytes = 0
        # Large bodies are parsed one at a time, since parsed JSON can take 25 times its size.
        self._large_body_lock = asyncio.Lock()

    async def read(self, http: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
        """Receive a request's body, and return what `parse` makes of it on another thread."""
        _check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for received in http.stream():
                body += received
                self.held_bytes += len(received)
                _check_size(len(body))
                if self.held_bytes > MAX_HELD_BYTES and len(body) > SMALL_BODY_BYTES:
                    message = "Too many large bodies are arriving at once. Try again shortly."
                    raise ApiError(429, message, code="too_many_uploads")
            lock = self._large_body_lock if len(body) > SMALL_BODY_BYTES else nullcontext()
            async with lock:
                return await run_in_threadpool(lambda: parse(bytes(body)))
        finally:
            self.held_bytes -= len(body)
            body.clear()  # or a refusal's traceback would keep it until the next collection


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES:,} bytes. Shorten it.")
