"""Telling FastAPI the types of the POST routes, so that it can write /openapi.json."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, create_model

from redraft.server.errors import ErrorReply
from redraft.server.protocol.bodies import GenerationBody

Handler = Callable[[Request], Awaitable[Response]]


class DocumentedRoutes:
    """Adds routes whose handlers read their own bodies.

    When a handler declares its body, FastAPI reads all of it, whatever its size, and parses it on
    the event loop. So each path is added twice. The first route serves every request, and is left
    out of the document. The second is never reached, and declares the types.
    """

    def __init__(self, router: APIRouter, sampling_defaults: Mapping[str, Any]) -> None:
        self._router = router
        self._sampling_defaults = sampling_defaults

    def post(
        self,
        path: str,
        body: type[BaseModel],
        reply: type,
        event: type | None = None,
        error: type = ErrorReply,
    ) -> Callable[[Handler], Handler]:
        """Return a decorator. `event` is the type of a server-sent event, if the route streams."""
        if issubclass(body, GenerationBody) and self._sampling_defaults:
            body = _with_defaults(body, self._sampling_defaults)

        def add_route(handler: Handler) -> Handler:
            self._router.add_api_route(path, handler, methods=["POST"], include_in_schema=False)
            self._describe(path, handler.__name__, body, reply, event, error)
            return handler

        return add_route

    def _describe(
        self, path: str, name: str, body_type: Any, reply: type, event: type | None, error: type
    ) -> None:
        def never_called(body: body_type) -> None:
            raise NotImplementedError

        success: dict[str, Any] = {"model": reply}
        if event is not None:
            reference = {"$ref": f"#/components/schemas/{event.__name__}"}
            success["content"] = {"text/event-stream": {"schema": reference}}
        self._router.add_api_route(
            path,
            never_called,
            methods=["POST"],
            name=name,
            # This puts the event among the document's schemas. For JSON, `success` overrides it.
            response_model=event,
            responses={200: success, "default": {"model": error, "description": "A failure"}},
        )


def _with_defaults(body: type[BaseModel], defaults: Mapping[str, Any]) -> type[BaseModel]:
    """Return a subclass of `body` that shows the checkpoint's defaults in the place of OpenAI's."""
    fields: dict[str, Any] = {}
    for setting, value in defaults.items():
        # /v1/responses has its own name for max_tokens.
        name = setting if setting in body.model_fields else "max_output_tokens"
        field = body.model_fields[name]
        fields[name] = (field.rebuild_annotation(), Field(value, description=field.description))
    return create_model(body.__name__, __base__=body, **fields)
