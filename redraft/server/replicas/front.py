"""The app that clients reach. It has Ray route each request to a replica, and relays the reply."""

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

from redraft.server.errors import CLIENT_LEFT, ApiError, is_anthropic_route, queue_full
from redraft.server.http.body_limits import BodyReader
from redraft.server.http.middleware import (
    KEY_HEADER,
    add_middleware,
    check_api_key,
    wait_for_disconnect,
)
from redraft.server.options import ServeOptions
from redraft.server.replicas.conversations import conversation_key
from redraft.server.replicas.replica import RelayedRequest, ReplicaMetrics, ReplyPart
from redraft.server.routes.replying import sse_data, typed_event

_METRICS_TIMEOUT_SECONDS = 9  # Prometheus itself waits for 10
_PATHS_WITHOUT_KEY = ("docs", "openapi.json")
_REPLICA_LOST = "The replica that served this request has stopped. Send the request again."


def make_front(
    replicas: DeploymentHandle[Any], api_key: str | None, options: ServeOptions
) -> FastAPI:
    app = FastAPI(openapi_url=None)  # the document comes from a replica
    add_middleware(app, options)
    body_reader = BodyReader()
    bearer = HTTPBearer(auto_error=False)

    @app.get("/health")
    async def health() -> Response:
        if await asyncio.to_thread(_count_running, replicas) == 0:
            raise ApiError(503, "No replica is running. Try again shortly.")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        reports = await _collect_metrics(replicas)
        return Response(_merge_metrics(reports), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    async def relay(http: Request, path: str) -> Response:
        if path not in _PATHS_WITHOUT_KEY:
            check_api_key(api_key, await bearer(http), http.headers.get(KEY_HEADER))
        body, session_id = await body_reader.read(http, lambda data: (data, conversation_key(data)))
        handle: Any = replicas.options(stream=True, session_id=session_id or "")
        remote_reply = handle.answer.remote(RelayedRequest(http.method, f"/{path}", body))

        parts = _receive_parts(http, remote_reply)
        first = await anext(parts)
        assert first.status is not None
        if first.headers.get("content-type", "").startswith("text/event-stream"):
            events = _relay_events(first.body, parts, path)
            return StreamingResponse(events, status_code=first.status, headers=first.headers)
        rest = b"".join([part.body async for part in parts])
        return Response(first.body + rest, status_code=first.status, headers=first.headers)

    return app


async def _receive_parts(http: Request, remote_reply: Any) -> AsyncIterator[ReplyPart]:
    """Yield a replica's reply. It is cancelled if the client leaves, or if nobody reads on."""
    ended = False

    def cancel_unless_ended(watcher: asyncio.Task[None]) -> None:
        if not ended:
            with suppress(RayError, RayServeException):  # a reply that has failed raises again
                remote_reply.cancel()

    watcher = asyncio.create_task(wait_for_disconnect(http))
    watcher.add_done_callback(cancel_unless_ended)
    try:
        async for part in remote_reply:
            yield part
        ended = True
    except BackPressureError:
        raise queue_full() from None
    except (RayError, RayServeException) as cause:
        raise ApiError(CLIENT_LEFT if watcher.done() else 503, _REPLICA_LOST) from cause
    finally:
        watcher.cancel()


async def _relay_events(
    first_events: bytes, parts: AsyncIterator[ReplyPart], path: str
) -> AsyncIterator[bytes]:
    """Yield a streamed reply. If its replica is lost, end it with an error event."""
    yield first_events
    try:
        async for part in parts:
            yield part.body
    except ApiError as error:
        if is_anthropic_route(f"/{path}"):
            yield typed_event(error.anthropic_body()).encode()
        elif path.endswith("responses"):
            # That route's events have types. Clients read the error at the top, or nested.
            event = {**error.body["error"], **error.body, "type": "error"}
            yield typed_event(event).encode()
        else:
            yield sse_data(error.body).encode()


def _count_running(replicas: DeploymentHandle[Any]) -> int:
    """Count by Ray's own health checks, which a replica answers however busy it is."""
    try:
        application = serve.status().applications[replicas.app_name]
        deployment = application.deployments[replicas.deployment_name]
    except (KeyError, RayError, RayServeException):
        return 0
    return deployment.replica_states.get(ReplicaState.RUNNING, 0)


async def _collect_metrics(replicas: DeploymentHandle[Any]) -> list[ReplicaMetrics]:
    """Ask every replica. This skips Ray's queue, but a full one answers only once a call ends."""
    try:
        async with asyncio.timeout(_METRICS_TIMEOUT_SECONDS):
            reports = await replicas.broadcast("metrics").results_async(return_exceptions=True)
    except (TimeoutError, RayError, RayServeException):
        raise ApiError(503, "A replica did not report in time. Try again shortly.") from None
    return [report for report in reports if not isinstance(report, BaseException)]


def _merge_metrics(reports: list[ReplicaMetrics]) -> bytes:
    """Return Prometheus's text, with a `replica` label on each sample.

    The replicas' counts are not summed, since one that is replaced counts from zero again.
    """
    merged: dict[str, Metric] = {}
    for report in reports:
        for family in report.families:
            labelled = [
                sample._replace(labels={**sample.labels, "replica": report.replica_id})
                for sample in family.samples
            ]
            if family.name in merged:
                merged[family.name].samples += labelled
            else:
                family.samples = labelled
                merged[family.name] = family
    return generate_latest(SimpleNamespace(collect=merged.values))
