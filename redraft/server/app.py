"""The FastAPI app of one engine, with all its routes."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from redraft.server.engine_loop import EngineLoop
from redraft.server.errors import AnthropicErrorReply, ApiError, ErrorReply
from redraft.server.http.body_limits import BodyReader
from redraft.server.http.middleware import KEY_HEADER, add_middleware, check_api_key
from redraft.server.model import ServedModel
from redraft.server.openapi import DocumentedRoutes
from redraft.server.options import ServeOptions
from redraft.server.protocol.anthropic_body import MessagesBody
from redraft.server.protocol.anthropic_reply import MessageEvent, MessageReply, TokenCount
from redraft.server.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from redraft.server.protocol.replies import (
    ChatCompletion,
    ChatCompletionChunk,
    DetokenizeReply,
    ModelCard,
    ModelList,
    TextCompletion,
    TokenizeReply,
)
from redraft.server.protocol.responses_body import ResponsesBody
from redraft.server.protocol.responses_reply import ResponseEvent, ResponseObject
from redraft.server.routes.anthropic_messages import count_tokens, parse_messages_request
from redraft.server.routes.chat_completions import parse_chat_request
from redraft.server.routes.completions import parse_completion_request
from redraft.server.routes.replying import ParsedRequest, generate_reply
from redraft.server.routes.responses import parse_responses_request
from redraft.server.routes.tokenizing import detokenize, tokenize
from redraft.version import __version__


def make_app(model: ServedModel, api_key: str | None, options: ServeOptions) -> FastAPI:
    """The engine runs for the app's lifespan. Its loop is `app.state.engine_loop`."""
    engine_loop = EngineLoop(model.core, options.max_queue)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        engine_loop.start()
        yield
        engine_loop.stop()

    bearer = HTTPBearer(auto_error=False)
    key_header = APIKeyHeader(name=KEY_HEADER, auto_error=False)

    async def authorise(
        credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(bearer)],
        sent_key: Annotated[str | None, Depends(key_header)],
    ) -> None:
        check_api_key(api_key, credentials, sent_key)

    app = FastAPI(title="redraft", version=__version__, redoc_url=None, lifespan=lifespan)
    app.state.engine_loop = engine_loop
    add_middleware(app, options)
    _add_monitoring_routes(app, engine_loop)

    # Only the routes of this router need the key.
    api = APIRouter(
        dependencies=[Depends(authorise)],
        responses={"default": {"model": ErrorReply, "description": "A failure"}},
    )
    _add_post_routes(api, model, engine_loop)
    _add_model_routes(api, model.name, model.manifest.max_seq_len)
    app.include_router(api)
    return app


def _add_post_routes(api: APIRouter, model: ServedModel, engine_loop: EngineLoop) -> None:
    body_reader = BodyReader()
    routes = DocumentedRoutes(api, model.sampling_defaults)

    async def generate(
        http: Request, parse_request: Callable[[bytes, ServedModel], ParsedRequest]
    ) -> Response:
        def parse(data: bytes) -> ParsedRequest:
            engine_loop.check_room(1)  # so that a full queue costs no parsing
            return parse_request(data, model)

        parsed = await body_reader.read(http, parse)
        return await generate_reply(http, parsed, engine_loop)

    @routes.post("/v1/chat/completions", ChatBody, ChatCompletion, event=ChatCompletionChunk)
    async def chat(http: Request) -> Response:
        return await generate(http, parse_chat_request)

    @routes.post("/v1/completions", CompletionBody, TextCompletion, event=TextCompletion)
    async def complete(http: Request) -> Response:
        return await generate(http, parse_completion_request)

    @routes.post("/v1/responses", ResponsesBody, ResponseObject, event=ResponseEvent)
    async def respond(http: Request) -> Response:
        return await generate(http, parse_responses_request)

    @routes.post(
        "/v1/messages", MessagesBody, MessageReply, event=MessageEvent, error=AnthropicErrorReply
    )
    async def message(http: Request) -> Response:
        return await generate(http, parse_messages_request)

    @routes.post("/v1/messages/count_tokens", MessagesBody, TokenCount, error=AnthropicErrorReply)
    async def count(http: Request) -> Response:
        return await body_reader.read(http, lambda data: JSONResponse(count_tokens(data, model)))

    @routes.post("/tokenize", TokenizeBody, TokenizeReply)
    async def to_tokens(http: Request) -> Response:
        return await body_reader.read(http, lambda data: JSONResponse(tokenize(data, model)))

    @routes.post("/detokenize", DetokenizeBody, DetokenizeReply)
    async def to_text(http: Request) -> Response:
        return await body_reader.read(http, lambda data: JSONResponse(detokenize(data, model)))


def _add_model_routes(api: APIRouter, model_name: str, max_seq_len: int) -> None:
    card = ModelCard(
        id=model_name,
        object="model",
        created=int(time.time()),
        owned_by="redraft",
        max_model_len=max_seq_len,
    )

    @api.get("/v1/models")
    async def models() -> ModelList:
        return ModelList(object="list", data=[card])

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> ModelCard:
        if name != model_name:
            raise ApiError(404, f"This server has {model_name!r} alone.", code="model_not_found")
        return card


def _add_monitoring_routes(app: FastAPI, engine_loop: EngineLoop) -> None:
    @app.get("/health")
    async def health() -> Response:
        if engine_loop.failure:
            raise ApiError(503, engine_loop.failure)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        text = generate_latest(engine_loop.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)
