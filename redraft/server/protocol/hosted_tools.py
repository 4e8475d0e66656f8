"""Hosted tools, such as web search, which OpenAI's and Anthropic's own servers run.

redraft cannot run them. Some clients offer one in every request, so they are left out instead of
being refused, unless the request forces a call of one.
"""

import logging
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import BaseModel

from redraft.errors import OptionError
from redraft.server.protocol.objects import OptionalText

_log = logging.getLogger("redraft.server")
# The tag of all of them in a union of tools. A client may send a tag, so it is one of their types.
HOSTED = "web_search"
# A tool's type is its kind, and sometimes a version: web_search_20250305.
_HOSTED_TYPE = re.compile(
    "(web_search|web_fetch|file_search|code_interpreter|code_execution|image_generation|mcp)"
    "(_preview)?[0-9_]*"
)


class HostedTool(BaseModel):
    """Its other fields are dropped unread. They may hold a secret, such as an MCP server's key."""

    type: str
    name: OptionalText = None


def hosted_kind(tool_type: Any) -> str | None:
    """Return the kind of a hosted tool, such as "web_search". None for any other type."""
    match = _HOSTED_TYPE.fullmatch(tool_type) if isinstance(tool_type, str) else None
    return match[1] if match else None


def tag_of(tool_type: str) -> str:
    return HOSTED if hosted_kind(tool_type) else tool_type


def leave_out(tools: Iterable[HostedTool]) -> None:
    for tool in tools:
        _log_once(hosted_kind(tool.type))


def forced_call_refusal(tool_type: str) -> OptionError:
    return OptionError(
        f"tool_choice forces a call of {hosted_kind(tool_type)}, a hosted tool that redraft cannot "
        "run. Offer a function in its place, or set tool_choice to auto.",
        param="tool_choice",
    )


@cache
def _log_once(kind: str) -> None:
    """An agent offers the same tools at every turn, so each kind gets one line in all."""
    _log.warning(f"The hosted tool {kind} cannot run here, so it is left out of every request.")
