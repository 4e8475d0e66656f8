"""Listening, and draining at a signal."""

import ipaddress
import signal
import socket
from contextlib import ExitStack, closing, suppress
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
from redraft.server.options import API_KEY_VARIABLE, ServeOptions, api_key_from_environment
from redraft.server.served import Served, load, name_of


def serve_engine(
    folder: Path,
    host: str,
    port: int,
    replicas: int | None,
    options: ServeOptions,
    reporter: Reporter,
) -> None:
    api_key = api_key_from_environment()
    follow_if_launched(folder)  # only the first rank listens
    with ExitStack() as stack:
        listener = stack.enter_context(listen(host, port))  # first, to refuse a port in use at once
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            reporter.say(f"Warning: anyone who can connect may use it. Set {API_KEY_VARIABLE}.")
        if replicas is None:
            served = load(folder, options, reporter)
            stack.enter_context(closing(served.core)).warm_up(reporter)
            server = make_server(served, api_key, options)
        else:
            from redraft.server.replicas.local import running_replicas

            app = stack.enter_context(
                running_replicas(folder, replicas, api_key, options, reporter)
            )
            places = replicas * (Manifest.read(folder).max_batch_size + options.max_queue)
            server = _server_for(app, places)
        _allow_more_sockets()
        # uvicorn raises the signal again once it has drained, and that is no failure.
        signal.signal(signal.SIGTERM, server.handle_exit)
        shown = f"[{address}]" if ":" in address else address
        reporter.say(
            f"Serving {name_of(Manifest.read(folder), options)} at http://{shown}:{port}/v1"
        )
        server.run([listener])


def make_server(served: Served, api_key: str | None, options: ServeOptions) -> uvicorn.Server:
    places = served.manifest.max_batch_size + options.max_queue
    return _server_for(make_app(served, api_key, options), places)


def _server_for(app: FastAPI, places: int) -> uvicorn.Server:
    protocol: Any = partial(connections.Connection, most=places + connections.SPARE_CONNECTIONS)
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
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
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

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
