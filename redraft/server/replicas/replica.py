"""One engine in a Ray actor. It runs the single server's own app, on requests that are relayed."""

import asyncio
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from prometheus_client import Metric
from ray import serve
from starlette.types import Message

from redraft.errors import EngineError
from redraft.progress import Reporter
from redraft.server.app import make_app
from redraft.server.engine_loop import EngineLoop
from redraft.server.model import load_model
from redraft.server.options import ServeOptions

_EXIT_DELAY_SECONDS = 1  # for a failed replica to send its last replies


class RelayedRequest(NamedTuple):
    method: str
    path: str
    body: bytes


class ReplyPart(NamedTuple):
    """A part of an HTTP reply. Only the first has the status and the headers."""

    status: int | None
    headers: dict[str, str]
    body: bytes


class ReplicaMetrics(NamedTuple):
    replica_id: str
    families: list[Metric]


def bind_grpc_to_node_address() -> None:
    """Keep Ray Serve from opening this actor's gRPC port on every interface.

    It has no setting for that. Its callers use only the node's address, which for a local server
    is the loopback one.
    """
    serve_internals: Any = serve._private.replica
    add_port = serve_internals.add_port_to_grpc_server
    node_ip = ray.util.get_node_ip_address()
    node_address = f"[{node_ip}]:0" if ":" in node_ip else f"{node_ip}:0"

    def add_port_on_node(server: Any, address: str) -> Any:
        return add_port(server, node_address if address == "[::]:0" else address)

    serve_internals.add_port_to_grpc_server = add_port_on_node


class Replica:
    def __init__(self, folder: Path, options: ServeOptions) -> None:
        bind_grpc_to_node_address()
        reporter = Reporter(quiet=True)
        model = load_model(folder, options, reporter)
        model.core.warm_up(reporter)
        # The front checks the key, answers browsers and keeps the log.
        options = replace(options, origins=(), access_log=False)
        self._app = make_app(model, api_key=None, options=options)
        self._engine_loop: EngineLoop = self._app.state.engine_loop
        self._engine_loop.start()
        self._tasks: set[asyncio.Task[None]] = set()  # asyncio holds a task only weakly

    async def answer(self, request: RelayedRequest) -> AsyncIterator[ReplyPart]:
        """Run the app on a request, as an ASGI server would, and yield its reply.

        If Ray cancels this, the app sees a client that has left.
        """
        incoming = [{"type": "http.request", "body": request.body}]
        client_has_left = asyncio.Event()
        outgoing = asyncio.Queue[Message | None]()  # None once the app has returned

        async def receive() -> Message:
            if incoming:
                return incoming.pop()
            await client_has_left.wait()
            return {"type": "http.disconnect"}

        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": b"",
            "headers": [],
        }
        task = asyncio.create_task(self._app(scope, receive, outgoing.put))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            ended = False
            while not ended:
                # All that is ready goes as one part, since each part costs a message through Ray.
                ready = [await outgoing.get()]
                while not outgoing.empty():
                    ready.append(outgoing.get_nowait())
                ended = ready[-1] is None
                part = _join_messages([message for message in ready if message is not None])
                if part.headers or part.body:
                    yield part
        finally:
            client_has_left.set()

    async def metrics(self) -> ReplicaMetrics:
        replica_id = serve.get_replica_context().replica_id.unique_id
        return ReplicaMetrics(replica_id, list(self._engine_loop.metrics.registry.collect()))

    async def check_health(self) -> None:
        """Ray calls this, and replaces a replica that raises."""
        if self._engine_loop.failure:
            # Exit, or Ray would go on sending requests here until two more checks had failed.
            asyncio.get_running_loop().call_later(_EXIT_DELAY_SECONDS, os._exit, 1)
            raise EngineError(self._engine_loop.failure)


def _join_messages(messages: list[Message]) -> ReplyPart:
    """Join consecutive ASGI messages of one reply."""
    status = None
    headers = {}
    for message in messages:
        if message["type"] == "http.response.start":
            status = message["status"]
            headers = {name.decode(): value.decode() for name, value in message["headers"]}
    body = b"".join(message.get("body", b"") for message in messages)
    return ReplyPart(status, headers, body)
