"""Refusals and failures, in the shape of OpenAI's error bodies or of Anthropic's."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic cannot describe typing's before Python 3.12

CLIENT_LEFT = 499  # nginx's status for a request whose client has closed the connection
_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None  # the request's field that is at fault
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str
    details: NotRequired[dict[str, str]]


class AnthropicErrorReply(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


class ApiError(Exception):
    """Raised in a route, it becomes the HTTP reply."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = _HEADERS.get(status)
        error_type = _ERROR_TYPES.get(status, "invalid_request_error")
        detail = ErrorDetail(message=message, type=error_type, param=param, code=code)
        self.body = ErrorReply(error=detail)

    def anthropic_body(self) -> AnthropicErrorReply:
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        detail = AnthropicErrorDetail(type=error_type, message=str(self))
        code = self.body["error"]["code"]
        if code:
            detail["details"] = {"error_code": code}
        if code == "context_length_exceeded":
            detail["message"] = f"prompt is too long: {self}"  # the words by which clients know it
        return {"type": "error", "error": detail}


def is_anthropic_route(path: str) -> bool:
    return path.startswith("/v1/messages")


def queue_full() -> ApiError:
    return ApiError(429, "The queue is full. Try again shortly.", code="queue_full")


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "The client has left.")
