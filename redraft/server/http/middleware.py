"""What lies around the routes, in a single server and in front of replicas alike."""

import hmac

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from redraft.server.errors import ApiError, client_left
from redraft.server.http.access_log import AccessLog
from redraft.server.options import ServeOptions


def add_middleware(app: FastAPI, options: ServeOptions) -> None:
    """Answer every error in OpenAI's shape. Add CORS and the access log if the options ask."""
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


def check_api_key(api_key: str | None, bearer: HTTPAuthorizationCredentials | None) -> None:
    """Raise a 401 if the server has a key, and the client's bearer token is not that key."""
    if api_key is None:
        return
    token = bearer.credentials.strip().encode("latin-1") if bearer else b""
    if not hmac.compare_digest(token, api_key.encode()):
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, message, code="invalid_api_key")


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
    return JSONResponse(error.body, status_code=error.status, headers=error.headers)
