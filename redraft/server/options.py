"""How an engine is served, by one server or by each replica."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from redraft.checkpoints.tokenization.call_formats import TOOL_PARSERS
from redraft.checkpoints.tokenization.thought_formats import THOUGHT_FORMATS
from redraft.errors import OptionError

API_KEY_VARIABLE = "REDRAFT_API_KEY"
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")  # as a browser writes it


@dataclass(frozen=True)
class ServeOptions:
    name: str | None = None  # the model's name in the API
    max_queue: int = 128
    # Whether the checkpoint's sampling defaults replace OpenAI's. None: if the engine stores them.
    use_model_defaults: bool | None = None
    chat_template: str | None = None  # the text of a template that replaces the model's
    origins: Sequence[str] = ()  # the web pages that may call the server (CORS)
    access_log: bool = False
    # The formats of the model's calls and thoughts, where its template does not tell them.
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def __post_init__(self) -> None:
        _check_name("--tool-call-parser", self.tool_call_parser, list(TOOL_PARSERS))
        _check_name("--reasoning-parser", self.reasoning_parser, [*THOUGHT_FORMATS, "none"])
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError(
                    f"--allowed-origins has {origin!r}, which no browser would send. Give * or "
                    "origins in lower case with no path, as in "
                    "https://example.com,http://localhost:3000."
                )


def _check_name(flag: str, name: str | None, known: list[str]) -> None:
    if name is not None and name not in known:
        raise OptionError(f"{flag} is {name!r}. Give one of {', '.join(sorted(known))}.")


def api_key_from_environment() -> str | None:
    """Return the key that clients must send, or None if the server needs none."""
    if API_KEY_VARIABLE not in os.environ:
        return None
    key = os.environ[API_KEY_VARIABLE].strip()
    if not key or not key.isascii():
        raise OptionError(f"{API_KEY_VARIABLE} is empty or not ASCII. Set a key, or unset it.")
    return key
