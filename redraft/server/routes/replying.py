"""Running a parsed request on the engine, and sending its reply whole or as a stream."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Mapping
from typing import NamedTuple, Protocol

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

from redraft.runtime.outputs.stream import OutputStream
from redraft.server.engine_loop import EngineLoop, Job
from redraft.server.errors import ApiError
from redraft.server.http.middleware import wait_for_disconnect
from redraft.server.routes.generation import Generation


class ReplyWriter(Protocol):
    """Turns the engine's outputs into one route's reply. Events are returned as their text."""

    def whole_reply(self) -> Mapping[str, object]:
        """Return the reply to a request that does not stream, once its outputs have ended."""

    def new_events(self) -> str:
        """Return the events for the chunks that have come since the last call."""

    def closing_events(self) -> str:
        """Return the events that end a stream."""

    def error_event(self, error: ApiError) -> str:
        """Return the event that ends a stream that has failed."""


class ParsedRequest(NamedTuple):
    generation: Generation
    make_writer: Callable[[list[OutputStream]], ReplyWriter]  # from an output for each choice


def sse_data(content: Mapping[str, object]) -> str:
    """Return the line of a server-sent event that carries `content`, and the blank line after."""
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def typed_event(content: Mapping[str, object]) -> str:
    """Return a server-sent event that is named after the `type` of its content."""
    return f"event: {content['type']}\n{sse_data(content)}"


async def generate_reply(http: Request, parsed: ParsedRequest, engine_loop: EngineLoop) -> Response:
    generation = parsed.generation
    requests = await run_in_threadpool(generation.engine_requests)
    job = engine_loop.submit(requests, streaming=generation.stream)
    # The job is aborted when the client leaves, or when the watcher is cancelled below.
    watcher = asyncio.create_task(wait_for_disconnect(http))
    watcher.add_done_callback(lambda _: engine_loop.abort(job))
    writer = parsed.make_writer(job.outputs)

    if generation.stream:
        return StreamingResponse(
            _events(job, writer, watcher),
            headers={"Cache-Control": "no-cache"},
            media_type="text/event-stream",
        )
    try:
        await job.wait()
    finally:
        watcher.cancel()
    if job.error:
        raise job.error
    return await run_in_threadpool(lambda: JSONResponse(writer.whole_reply()))


async def _events(job: Job, writer: ReplyWriter, watcher: asyncio.Task[None]) -> AsyncIterator[str]:
    try:
        ended = False
        while not ended:
            await job.wait()
            ended = job.ended  # read before the chunks, or the last of them could be missed
            yield writer.new_events()
    finally:
        watcher.cancel()
    yield writer.error_event(job.error) if job.error else writer.closing_events()
