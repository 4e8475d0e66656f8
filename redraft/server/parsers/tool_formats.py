"""What the server needs of a format of calls, beyond its row in tokenization/call_formats.py."""

import secrets
import string
from collections.abc import Callable
from typing import NamedTuple

from redraft.checkpoints.tokenization.call_formats import ID_LENGTH, Syntax, ToolFormat
from redraft.checkpoints.tokenization.chat import ChatOptions
from redraft.checkpoints.tokenization.quirks import SAMPLE_TOOL
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from redraft.runtime.constraints.branches import BranchFinder
from redraft.runtime.constraints.schema_parts import Schema
from redraft.server.parsers.gemma_arguments import GemmaReader, gemma_rule
from redraft.server.parsers.json_arguments import ArgumentsReader, JsonReader, json_rule
from redraft.server.parsers.lark import Rules
from redraft.server.parsers.xml_arguments import XmlReader, xml_rule

_ID_ALPHABET = string.ascii_letters + string.digits


class ArgumentSyntax(NamedTuple):
    opening: str  # the character that ends a call's header
    reader: Callable[[Schema], ArgumentsReader]  # from the tool's schema
    rule: Callable[[BranchFinder, Rules], str]  # adds a tool's rules, and returns the first's name


SYNTAXES: dict[Syntax, ArgumentSyntax] = {
    "json": ArgumentSyntax("{", lambda _: JsonReader(), json_rule),
    "xml": ArgumentSyntax(">", XmlReader, xml_rule),
    "gemma": ArgumentSyntax("{", lambda _: GemmaReader(), gemma_rule),
}


def new_call_id() -> str:
    return "".join(secrets.choice(_ID_ALPHABET) for _ in range(ID_LENGTH))


def detect_tool_format(tokenizer: Tokenizer) -> ToolFormat:
    """Return the model's format, or say why tools cannot be used with its template."""
    if tokenizer.has_chat_template and tokenizer.tool_format:
        return tokenizer.tool_format
    # A template that does not even show the tools has its own refusal.
    tokenizer.render_chat([{"role": "user", "content": "a"}], ChatOptions([SAMPLE_TOOL]))
    raise PromptError(
        "tools cannot be used: the model's chat template does not write calls in a format that "
        "redraft knows. Name the format (redraft serve --tool-call-parser NAME), or use another "
        "template (--chat-template FILE).",
        param="tools",
    )
