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


class Intake:
    def __init__(self) -> None:
        self.held = 0
        # As Python's objects, JSON can take 25 times its size.
        self._parsing_large = asyncio.Lock()

    async def read(self, http: Request, parse: Callable[[bytes], Parsed]) -> Parsed:
        """`parse` runs on another thread. The body is let go before its request is queued."""
        _check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async for piece in http.stream():
                body += piece
                self.held += len(piece)
                _check_size(len(body))
                if self.held > MAX_HELD_BYTES and len(body) > SMALL_BODY_BYTES:
                    message = "Too many large bodies are arriving at once. Try again shortly."
                    raise ApiError(429, message, code="too_many_uploads")
            async with self._parsing_large if len(body) > SMALL_BODY_BYTES else nullcontext():
                return await run_in_threadpool(lambda: parse(bytes(body)))
        finally:
            self.held -= len(body)
            body.clear()  # a refusal's traceback would keep it until the next collection


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES:,} bytes. Shorten it.")
