"""Logging each call as a line of JSON, with no body, header or query, so no prompt or key."""

import json
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LONGEST_PATH = 100


class AccessLog:
    """ASGI middleware that writes to standard error."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started = time.monotonic()
        client = scope.get("client")  # its address and its port
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "client": client[0] if client else None,
            "method": scope["method"],
            "path": scope["path"][:_LONGEST_PATH],
            "status": 500,  # unless a reply begins
        }

        async def send_and_note_status(message: Message) -> None:
            if "status" in message:
                line["status"] = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note_status)
        finally:
            line["seconds"] = round(time.monotonic() - started, 3)
            with suppress(OSError):  # a full disk should not fail the calls
                print(json.dumps(line), file=sys.stderr, flush=True)
