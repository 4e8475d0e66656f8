"""Running the server: listening on a port, and draining at a signal."""

import ipaddress
import signal
import socket
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI

from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.distributed.follower import follow_if_launched
from redraft.server.app import make_app
from redraft.server.http import connections
from redraft.server.model import ServedModel, load_model, served_name
from redraft.server.options import API_KEY_VARIABLE, ServeOptions, api_key_from_environment


def serve_engine(
    folder: Path,
    options: ServeOptions,
    reporter: Reporter,
    *,
    host: str,
    port: int,
    replicas: int | None,
) -> None:
    """Serve until a signal comes. Without `replicas`, the engine runs in this process."""
    api_key = api_key_from_environment()
    follow_if_launched(folder)  # only the first rank goes past this line
    with ExitStack() as stack:
        # Listen before loading, so that a port in use is refused at once.
        listener = stack.enter_context(listen(host, port))
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            reporter.say(f"Warning: anyone who can connect may use it. Set {API_KEY_VARIABLE}.")

        if replicas is None:
            model = load_model(folder, options, reporter)
            stack.callback(model.core.close)
            model.core.warm_up(reporter)
            manifest = model.manifest
            server = make_server(model, api_key, options)
        else:
            from redraft.server.replicas.local import running_replicas

            front = stack.enter_context(
                running_replicas(folder, replicas, api_key, options, reporter)
            )
            manifest = Manifest.read(folder)
            max_requests = replicas * (manifest.max_batch_size + options.max_queue)
            server = _uvicorn_server(front, max_requests)

        _allow_more_sockets()
        # uvicorn raises the signal again once it has drained, and that is no failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        url_host = f"[{address}]" if ":" in address else address
        reporter.say(f"Serving {served_name(manifest, options)} at http://{url_host}:{port}/v1")
        server.run([listener])


def make_server(model: ServedModel, api_key: str | None, options: ServeOptions) -> uvicorn.Server:
    max_requests = model.manifest.max_batch_size + options.max_queue
    return _uvicorn_server(make_app(model, api_key, options), max_requests)


def _uvicorn_server(app: FastAPI, max_requests: int) -> uvicorn.Server:
    """`max_requests` is how many may be running or queued. Each may have its own connection."""
    max_connections = max_requests + connections.SPARE_CONNECTIONS
    protocol: Any = partial(connections.LimitedConnection, max_connections=max_connections)
    config = uvicorn.Config(
        app,
        http=protocol,
        loop="asyncio",  # whether or not Ray has installed uvloop
        ws="none",
        log_level="warning",
        # Connections end themselves before this. It is for a step that never returns.
        timeout_graceful_shutdown=connections.DRAIN_SECONDS + 30,
    )
    return uvicorn.Server(config)


def listen(host: str, port: int) -> socket.socket:
    if not host:  # which the socket library would take for every interface
        raise OptionError("--host is empty. Give an address, such as 127.0.0.1.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError, UnicodeError) as cause:
        reason = getattr(cause, "strerror", None) or cause
        raise OptionError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port."
        ) from cause
    # Connections inherit this. Without it a small reply can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_more_sockets() -> None:
    """A process may often open only 1,024 files, unless it asks for more."""
    with suppress(ImportError, ValueError, OSError):
        import resource  # not on Windows

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
