"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from redraft.errors import ConstraintError
from redraft.runtime.outputs.stream import OutputStream
from redraft.server import openapi
from redraft.server.errors import CLIENT_LEFT, ApiError
from redraft.server.http.intake import Intake
from redraft.server.http.shell import app_without_routes, check_key, until_disconnect
from redraft.server.options import ServeOptions
from redraft.server.responses.reading import read_response
from redraft.server.responses.reply import ResponsesReply
from redraft.server.routes.reading import Call, PendingCall, read_chat, read_completion
from redraft.server.routes.replies import Reply
from redraft.server.routes.tokenizing import detokenize, tokenize
from redraft.server.served import Served
from redraft.server.stepper import Job, Stepper
from redraft.version import __version__


def make_app(served: Served, api_key: str | None, options: ServeOptions) -> FastAPI:
    stepper, intake, model_name = Stepper(served.core, options.max_queue), Intake(), served.name
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "redraft"}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        stepper.start()
        yield
        stepper.stop()

    async def authorise(key: Annotated[Any, Depends(HTTPBearer(auto_error=False))]) -> None:
        check_key(api_key, key)

    async def answer(
        http: Request,
        read: Callable[[bytes, Served], tuple[PendingCall, Any]],
        make_reply: Callable[[Call, Any, Served, list[OutputStream]], Reply | ResponsesReply],
    ) -> Response:
        def parse(body: bytes) -> tuple[PendingCall, Any]:
            stepper.check_room(1)  # before the work of reading it, and again after
            return read(body, served)

        pending, shown = await intake.read(http, parse)
        call = await run_in_threadpool(pending)
        return await _respond(http, call, partial(make_reply, call, shown, served), stepper)

    about = {"title": "redraft", "version": __version__, "redoc_url": None}
    app = app_without_routes(options, lifespan=lifespan, **about)
    app.state.stepper = stepper
    api = APIRouter(dependencies=[Depends(authorise)], responses=openapi.FAILURES)

    @api.post("/v1/chat/completions", **openapi.CHAT)
    async def chat(http: Request) -> Response:
        return await answer(http, read_chat, Reply)

    @api.post("/v1/completions", **openapi.COMPLETION)
    async def complete(http: Request) -> Response:
        return await answer(http, read_completion, Reply)

    @api.post("/v1/responses", **openapi.RESPONSES)
    async def respond(http: Request) -> Response:
        return await answer(http, read_response, ResponsesReply)

    @api.post("/tokenize", **openapi.TOKENIZE)
    async def to_tokens(http: Request) -> Response:
        return await intake.read(http, lambda body: JSONResponse(tokenize(body, served)))

    @api.post("/detokenize", **openapi.DETOKENIZE)
    async def to_text(http: Request) -> Response:
        return await intake.read(http, lambda body: JSONResponse(detokenize(body, served)))

    @api.get("/v1/models", response_model=openapi.Models)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @api.get("/v1/models/{name:path}", response_model=openapi.Model)
    async def model(name: str) -> Response:
        if name != model_name:
            raise ApiError(404, f"This server has {model_name!r} alone.", code="model_not_found")
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        if stepper.failure:
            raise ApiError(503, stepper.failure)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(stepper.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    app.include_router(api)
    app.openapi()["components"]["schemas"] |= openapi.schemas(served.defaults)
    return app


async def _respond(
    http: Request,
    call: Call,
    make_reply: Callable[[list[OutputStream]], Reply | ResponsesReply],
    stepper: Stepper,
) -> Response:
    news = asyncio.Event()
    wake = partial(asyncio.get_running_loop().call_soon_threadsafe, news.set)
    job = stepper.submit(call.requests, wake, streams=call.stream)
    watcher = asyncio.create_task(_abort_on_disconnect(http, stepper, job))
    reply = await run_in_threadpool(make_reply, job.outputs)

    async def updates() -> AsyncIterator[None]:
        try:
            ended = False
            while not ended:
                await news.wait()
                news.clear()
                ended = job.ended  # read first, so that the last update follows the last token
                yield
        finally:
            watcher.cancel()
        if job.failure:
            raise ApiError(503, job.failure)
        for output in job.outputs:
            if isinstance(output.error, ConstraintError):
                raise ApiError(400, str(output.error))
            if output.error:
                raise ApiError(503 if stepper.failure else 500, str(output.error))
        if any(output.aborted for output in job.outputs):
            raise ApiError(CLIENT_LEFT, "The client has left.")

    async def events() -> AsyncIterator[str]:
        try:
            async for _ in updates():
                yield reply.news()
        except ApiError as error:
            yield reply.failure(error)
            return
        yield reply.ending()

    if call.stream:
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(events(), headers=headers, media_type="text/event-stream")
    async for _ in updates():
        pass
    return await run_in_threadpool(lambda: JSONResponse(reply.whole()))


async def _abort_on_disconnect(http: Request, stepper: Stepper, job: Job) -> None:
    """Or when this task is itself cancelled, as it is once nobody reads the job's updates."""
    try:
        await until_disconnect(http)
    finally:
        if not job.ended:
            stepper.abort(job)
