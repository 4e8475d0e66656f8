"""A prompt that is given as a dict."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import StrictStr, create_model

from redraft import checks
from redraft.checkpoints.tokenization.chat import PLAIN_CHAT, ChatOptions
from redraft.checks import Flag, Rule
from redraft.errors import OptionError, PromptError
from redraft.runtime.inputs.messages import read_tool

MAX_TOOLS = 512
_Tool = Annotated[Any, Rule(dict[str, Any], "a dict that describes a function")]
Variables = Annotated[dict[str, Any], Rule(dict[StrictStr, Any], "a mapping from names to values")]
_OF_A_CHAT: dict[str, Any] = {
    "tools": (Annotated[Any, checks.lists(_Tool, "tools", MAX_TOOLS)], ()),
    "chat_template_kwargs": (Variables, {}),
    "continue_final_message": (Flag, False),
}
_SALT: dict[str, Any] = {"cache_salt": (Annotated[Any, Rule(StrictStr, "a string")], None)}
_PREFIX: dict[str, Any] = {"prefix": (Annotated[Any, Rule(Path, "the path of a folder")], None)}
_Options = create_model("Options", **_OF_A_CHAT, **_SALT, **_PREFIX)
OPTION_KEYS = (*_OF_A_CHAT, *_SALT)  # that a file's record may have. It must not name a folder
_CONTENTS = ("prompt", "messages", "prompt_embeds")
_KEYS = (*_CONTENTS, *OPTION_KEYS, *_PREFIX)


class PromptFields(NamedTuple):
    content: Any  # text, ids or messages, which are yet to be checked
    options: ChatOptions = PLAIN_CHAT
    salt: str | None = None
    prefix: Path | None = None
    embeddings: Any = None  # which are yet to be checked too


def is_chat(content: Any) -> bool:
    return isinstance(content, Sequence) and isinstance(next(iter(content), None), Mapping)


def read_fields(prompt: Any) -> PromptFields:
    if not isinstance(prompt, Mapping):
        return PromptFields(prompt)
    if "role" in prompt:
        raise PromptError(
            "A prompt is a whole list of chat messages, not one message. generate takes a list of "
            "them: [ids] or [messages]."
        )
    for key in prompt:
        if key not in _KEYS:
            raise PromptError(
                f"The prompt has the key {reprlib.repr(key)}, which redraft does not support. "
                f"The keys are {', '.join(_KEYS)}."
            )
    given = {key: value for key, value in prompt.items() if value is not None}
    if sum(key in given for key in _CONTENTS) != 1:
        raise PromptError(
            "A prompt's dict needs either prompt or messages or prompt_embeds. Give one of them."
        )
    try:
        fields = checks.validate(_Options, given, "The prompt")
    except OptionError as mistake:
        raise PromptError(str(mistake)) from None
    own = (fields.cache_salt, fields.prefix, given.get("prompt_embeds"))
    if "messages" not in given:
        if is_chat(given.get("prompt")):
            raise PromptError("prompt takes a string or token ids. Give a chat as messages.")
        if name := next((name for name in _OF_A_CHAT if getattr(fields, name)), None):
            raise PromptError(f"{name} is for the chat template. Give messages, not prompt.")
        return PromptFields(given.get("prompt", []), PLAIN_CHAT, *own)
    if not is_chat(given["messages"]):
        shown = reprlib.repr(given["messages"])
        raise PromptError(f"messages must be a list of one or more chat messages, not {shown}.")
    tools = [*map(read_tool, fields.tools)]
    options = ChatOptions(tools, fields.chat_template_kwargs, fields.continue_final_message)
    return PromptFields(given["messages"], options, *own)
