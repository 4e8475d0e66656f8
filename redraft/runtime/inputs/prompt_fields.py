"""Reading a prompt that is given as a dict, such as {"messages": [...], "tools": [...]}."""

import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, StrictStr

from redraft import checks
from redraft.checkpoints.tokenization.chat import PLAIN_CHAT, ChatOptions
from redraft.checks import Flag, Rule
from redraft.errors import OptionError, PromptError
from redraft.runtime.inputs.messages import read_tool

MAX_TOOLS = 512

_CONTENT_KEYS = ("prompt", "messages", "prompt_embeds")  # of which a prompt has exactly one
_CHAT_KEYS = ("tools", "chat_template_kwargs", "continue_final_message")
# The options that a record in a file may have. It may not have a prefix, which names a folder.
OPTION_KEYS = (*_CHAT_KEYS, "cache_salt")
_KEYS = (*_CONTENT_KEYS, *OPTION_KEYS, "prefix")

_Tool = Annotated[Any, Rule(dict[str, Any], "a dict that describes a function")]
Variables = Annotated[dict[str, Any], Rule(dict[StrictStr, Any], "a mapping from names to values")]


class _PromptOptions(BaseModel):
    """The rule and the default of each key but the content's."""

    tools: Annotated[Any, checks.lists(_Tool, "tools", MAX_TOOLS)] = ()
    chat_template_kwargs: Variables = {}
    continue_final_message: Flag = False
    cache_salt: Annotated[Any, Rule(StrictStr, "a string")] = None
    prefix: Annotated[Any, Rule(Path, "the path of a folder")] = None


class PromptFields(NamedTuple):
    """The parts of a prompt. Its content and its embeddings are yet to be checked."""

    content: Any  # a string, token ids or chat messages
    options: ChatOptions = PLAIN_CHAT
    salt: str | None = None
    prefix: Path | None = None  # the folder of a tuned prefix
    embeddings: Any = None


def is_chat(content: Any) -> bool:
    """Whether it is a list that begins with a message."""
    return isinstance(content, Sequence) and isinstance(next(iter(content), None), Mapping)


def read_fields(prompt: Any) -> PromptFields:
    """Take a prompt apart. One that is not a dict is all content."""
    if not isinstance(prompt, Mapping):
        return PromptFields(prompt)
    _check_keys(prompt)
    values = {key: value for key, value in prompt.items() if value is not None}
    if len(values.keys() & _CONTENT_KEYS) != 1:
        raise PromptError(
            "A prompt's dict needs either prompt or messages or prompt_embeds. Give one of them."
        )
    try:
        options = checks.validate(_PromptOptions, values, "The prompt")
    except OptionError as mistake:
        raise PromptError(str(mistake), param=mistake.param) from None

    if "messages" in values:
        content = values["messages"]
        chat_options = _chat_options(content, options)
    else:
        content = values.get("prompt", [])
        chat_options = PLAIN_CHAT
        _check_is_no_chat(content, options)
    return PromptFields(
        content=content,
        options=chat_options,
        salt=options.cache_salt,
        prefix=options.prefix,
        embeddings=values.get("prompt_embeds"),
    )


def _check_keys(prompt: Mapping[Any, Any]) -> None:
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


def _chat_options(messages: Any, options: _PromptOptions) -> ChatOptions:
    """Check that `messages` is a chat, and return what its template reads besides."""
    if not is_chat(messages):
        raise PromptError(
            f"messages must be a list of one or more chat messages, not {reprlib.repr(messages)}.",
            param="messages",
        )
    return ChatOptions(
        tools=[read_tool(tool) for tool in options.tools],
        variables=options.chat_template_kwargs,
        continues=options.continue_final_message,
    )


def _check_is_no_chat(content: Any, options: _PromptOptions) -> None:
    if is_chat(content):
        raise PromptError(
            "prompt takes a string or token ids. Give a chat as messages.", param="prompt"
        )
    for key in _CHAT_KEYS:
        if getattr(options, key):
            raise PromptError(
                f"{key} is for the chat template. Give messages, not prompt.", param=key
            )
