"""A line of JSON for each call. It has no body, header or query, so no prompt and no key."""

import json
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LONGEST_PATH = 100


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "client": (scope.get("client") or [None])[0],
            "method": scope["method"],
            "path": scope["path"][:_LONGEST_PATH],
            "status": 500,
        }

        async def noting_status(message: Message) -> None:
            line["status"] = message.get("status", line["status"])
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            line["seconds"] = round(time.monotonic() - started, 3)
            with suppress(OSError):  # a full disk should not fail the calls
                print(json.dumps(line), file=sys.stderr, flush=True)
