"""What lies around the routes, in a single server and in front of replicas alike."""

import hmac
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from redraft.server.errors import CLIENT_LEFT, ApiError
from redraft.server.http.access_log import AccessLog
from redraft.server.options import ServeOptions


def app_without_routes(options: ServeOptions, **settings: Any) -> FastAPI:
    app = FastAPI(**settings)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    if options.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    if options.access_log:
        app.add_middleware(AccessLog)
    return app


def check_key(api_key: str | None, sent: HTTPAuthorizationCredentials | None) -> None:
    given = sent.credentials.strip().encode("latin-1") if sent else b""
    if api_key is not None and not hmac.compare_digest(given, api_key.encode()):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, message, code="invalid_api_key")


async def until_disconnect(http: Request) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. The API is at /v1/chat/completions.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(CLIENT_LEFT, "The client has left.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    return JSONResponse(error.body, error.status, error.headers)
