"""The ways in which models write a tool call, and which of them a chat template uses."""

import json
import secrets
import string
from typing import NamedTuple

from redraft.checkpoints.tokenization.chat import ChatOptions
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError

# These placeholders stand for what varies in a format's `call`.
NAME = "<name>"
ID = "<id>"
ARGUMENTS = "<arguments>"

ID_LENGTH = 9  # Mistral's templates take no other length
_ID_ALPHABET = string.ascii_letters + string.digits


class ToolFormat(NamedTuple):
    """A message's calls are written as: opener start call (separator call)* end."""

    opener: str  # if it is empty, the calls are the whole answer
    call: str
    separator: str | None  # None if a message holds only one call
    start: str = ""
    end: str = ""
    closer: str = ""  # the tag at the end of `call`
    markers: tuple[str, ...] = ()  # the tags inside `call`
    prelude: str = ""  # a special token that the model may write first

    @property
    def tags(self) -> list[str]:
        """The parts that may be tokens of their own."""
        return [tag for tag in (self.opener, self.closer, *self.markers) if tag]


_JSON_CALL = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_MISTRAL_OPENER = "[TOOL_CALLS]"
FORMATS = {
    "hermes": ToolFormat(
        opener="<tool_call>",
        call=f"\n{_JSON_CALL}\n</tool_call>",
        separator="\n<tool_call>",
        closer="</tool_call>",
    ),
    # Each version of Mistral's tokenizer has its own format.
    "mistral-v3": ToolFormat(
        opener=_MISTRAL_OPENER, call=_JSON_CALL, separator=", ", start=" [", end="]"
    ),
    "mistral-tekken": ToolFormat(
        opener=_MISTRAL_OPENER, call=_JSON_CALL, separator=", ", start="[", end="]"
    ),
    "mistral-v11": ToolFormat(
        opener=_MISTRAL_OPENER,
        call=f"{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}",
        separator=_MISTRAL_OPENER,
        markers=("[CALL_ID]", "[ARGS]"),
    ),
    "mistral-v13": ToolFormat(
        opener=_MISTRAL_OPENER,
        call=f"{NAME}[ARGS]{ARGUMENTS}",
        separator=_MISTRAL_OPENER,
        markers=("[ARGS]",),
    ),
    "llama3": ToolFormat(
        opener="",
        call=f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        separator=None,
        prelude="<|python_tag|>",
    ),
}

_SAMPLE_NAME = "look_up"
_SAMPLE_ID = "a" * ID_LENGTH
_SAMPLE_ARGUMENTS = {"word": "xylophone"}


def new_call_id() -> str:
    return "".join(secrets.choice(_ID_ALPHABET) for _ in range(ID_LENGTH))


def detect_tool_format(tokenizer: Tokenizer) -> ToolFormat:
    """Have the chat template write a call, since the model writes calls in the same way."""
    rendered = _render_sample_chat(tokenizer)
    # An exact match comes first, since two of Mistral's formats differ only by a space.
    for tool_format in FORMATS.values():
        if _sample_call(tool_format) in rendered:
            return tool_format
    for tool_format in FORMATS.values():
        if _without_spaces(_sample_call(tool_format)) in _without_spaces(rendered):
            return tool_format
    raise PromptError(
        "tools cannot be used: the model's chat template does not write calls as Hermes, Qwen, "
        "Llama 3 or Mistral do. Serve it with one that does (redraft serve --chat-template FILE).",
        param="tools",
    )


def _sample_call(tool_format: ToolFormat) -> str:
    """Return the sample call as this format writes it, up to the end of its arguments."""
    before_arguments = tool_format.call.partition(ARGUMENTS)[0]
    before_arguments = before_arguments.replace(NAME, _SAMPLE_NAME).replace(ID, _SAMPLE_ID)
    return tool_format.opener + tool_format.start + before_arguments + json.dumps(_SAMPLE_ARGUMENTS)


def _render_sample_chat(tokenizer: Tokenizer) -> str:
    """Return the text of a chat in which the assistant makes the sample call."""
    parameters = {
        "type": "object",
        "properties": {"word": {"type": "string", "description": "A word."}},
        "required": ["word"],
    }
    tool = {"name": _SAMPLE_NAME, "description": "Look a word up.", "parameters": parameters}
    function = {"name": _SAMPLE_NAME, "arguments": _SAMPLE_ARGUMENTS}
    call = {"id": _SAMPLE_ID, "type": "function", "function": function}
    messages: list[Message] = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "b", "tool_call_id": _SAMPLE_ID, "name": _SAMPLE_NAME},
    ]
    tools = [{"type": "function", "function": tool}]
    return tokenizer.render_chat(messages, ChatOptions(tools))


def _without_spaces(text: str) -> str:
    return "".join(text.split())
