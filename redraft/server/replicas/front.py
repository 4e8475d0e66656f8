"""The app that clients reach. It has Ray route each call to a replica, and relays the reply."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import ReplicaState

from redraft.server.errors import CLIENT_LEFT, ApiError, queue_full
from redraft.server.http.intake import Intake
from redraft.server.http.shell import app_without_routes, check_key, until_disconnect
from redraft.server.options import ServeOptions
from redraft.server.replicas.conversations import conversation_of
from redraft.server.replicas.replica import Call, Piece
from redraft.server.routes.replies import event_text

_POLL_SECONDS = 9  # for the replicas to report their metrics. Prometheus waits for 10
_OPEN_PATHS = ("docs", "openapi.json")  # which need no key
_LOST = "The replica that served this request has stopped. Send the request again."


def make_front(
    replicas: DeploymentHandle[Any], api_key: str | None, options: ServeOptions
) -> FastAPI:
    app, intake = app_without_routes(options, openapi_url=None), Intake()
    bearer = HTTPBearer(auto_error=False)

    @app.get("/health")
    async def health() -> Response:
        if not await asyncio.to_thread(_running, replicas):
            raise ApiError(503, "No replica is running. Try again shortly.")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(_labelled(await _reports(replicas)), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def relay(http: Request, path: str) -> Response:
        if path not in _OPEN_PATHS:
            check_key(api_key, await bearer(http))
        body, conversation = await intake.read(http, lambda body: (body, conversation_of(body)))
        routed: Any = replicas.options(stream=True, session_id=conversation or "")
        pieces = _pieces(http, routed.answer.remote(Call(http.method, f"/{path}", body)))
        status, headers, start = await anext(pieces)
        if headers.get("content-type", "").startswith("text/event-stream"):
            return StreamingResponse(_events(start, pieces, path), status, headers)
        return Response(start + b"".join([piece.body async for piece in pieces]), status, headers)

    return app


async def _pieces(http: Request, reply: Any) -> AsyncIterator[Piece]:
    def cancel(_: object) -> None:
        with suppress(RayError, RayServeException):  # which it raises again, if it has failed
            if not ended:
                reply.cancel()

    ended, watcher = False, asyncio.create_task(until_disconnect(http))
    watcher.add_done_callback(cancel)
    try:
        async for piece in reply:
            yield piece
        ended = True
    except BackPressureError:
        raise queue_full() from None
    except (RayError, RayServeException) as cause:
        raise ApiError(CLIENT_LEFT if watcher.done() else 503, _LOST) from cause
    finally:
        watcher.cancel()


async def _events(start: bytes, pieces: AsyncIterator[Piece], path: str) -> AsyncIterator[bytes]:
    yield start
    try:
        async for piece in pieces:
            yield piece.body
    except ApiError as error:
        if path.endswith("responses"):  # whose events have types
            event = {**error.body["error"], **error.body, "type": "error"}
            yield f"event: error\n{event_text(event)}".encode()
        else:
            yield event_text(error.body).encode()


def _running(replicas: DeploymentHandle[Any]) -> int:
    """By Ray's own checks, which a replica answers however busy it is."""
    with suppress(KeyError, RayError, RayServeException):
        own = serve.status().applications[replicas.app_name].deployments[replicas.deployment_name]
        return own.replica_states.get(ReplicaState.RUNNING, 0)
    return 0


async def _reports(replicas: DeploymentHandle[Any]) -> list[tuple[str, list[Metric]]]:
    """This skips Ray's queue, but a replica that is full answers only once a call ends."""
    try:
        async with asyncio.timeout(_POLL_SECONDS):
            answers = await replicas.broadcast("metrics").results_async(return_exceptions=True)
    except (TimeoutError, RayError, RayServeException):
        raise ApiError(503, "A replica did not report in time. Try again shortly.") from None
    return [answer for answer in answers if not isinstance(answer, BaseException)]


def _labelled(reports: list[tuple[str, list[Metric]]]) -> bytes:
    """Each replica keeps its own series, since one that is replaced counts from zero."""
    merged: dict[str, Metric] = {}
    for replica, families in reports:
        for family in families:
            own = [s._replace(labels={**s.labels, "replica": replica}) for s in family.samples]
            family.samples = []
            merged.setdefault(family.name, family).samples += own
    return generate_latest(SimpleNamespace(collect=merged.values))
