"""What lies around the routes, in a single server and in front of replicas alike."""

import hmac

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from redraft.server.errors import ApiError, client_left, is_anthropic_route
from redraft.server.http.access_log import AccessLog
from redraft.server.options import ServeOptions

KEY_HEADER = "x-api-key"  # where Anthropic's clients send the key


def add_middleware(app: FastAPI, options: ServeOptions) -> None:
    """Answer every error in its API's shape. Add CORS and the access log if the options ask."""
    for error_type in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(error_type, _error_response)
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


def check_api_key(
    api_key: str | None, bearer: HTTPAuthorizationCredentials | None, key_header: str | None
) -> None:
    """Raise a 401 if the server has a key, and neither the bearer token nor x-api-key is it."""
    if api_key is None:
        return
    for sent in (bearer.credentials if bearer else "", key_header or ""):
        if hmac.compare_digest(sent.strip().encode("latin-1"), api_key.encode()):
            return
    raise ApiError(
        401,
        "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as "
        f"`{KEY_HEADER}: KEY`.",
        code="invalid_api_key",
    )


async def wait_for_disconnect(http: Request) -> None:
    """Return when the client has left. The request's body must have been read."""
    while True:
        message = await http.receive()
        if message["type"] == "http.disconnect":
            return


async def _error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. The API is at /v1/chat/completions.")
    elif isinstance(error, ClientDisconnect):
        error = client_left()
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server failed on this request. Its log has the cause.")
    body = error.anthropic_body() if is_anthropic_route(http.scope["path"]) else error.body
    return JSONResponse(body, status_code=error.status, headers=error.headers)
