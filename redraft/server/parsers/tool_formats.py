"""The ways in which models write a call of a tool, and which of them a chat template uses."""

import json
from typing import NamedTuple

from redraft.checkpoints.tokenization.chat import ChatOptions
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError

NAME, ID, ARGUMENTS = "<name>", "<id>", "<arguments>"  # what varies in a format's `call`
ID_LENGTH = 9  # letters and digits. Mistral's templates take no other length


class ToolFormat(NamedTuple):
    """Calls are written as opener, start, call, then (separator, call) for each other, and end."""

    opener: str  # with none, the calls are the whole answer
    call: str
    separator: str | None  # None if a message holds one call
    start: str = ""
    end: str = ""
    closer: str = ""  # the tag at the end of `call`
    markers: tuple[str, ...] = ()  # its other parts that may be tokens of their own
    prelude: str = ""  # a special token that the model may write first

    @property
    def tags(self) -> list[str]:
        return [tag for tag in (self.opener, self.closer, *self.markers) if tag]


_OBJECT = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_MISTRAL = "[TOOL_CALLS]"
FORMATS = {
    "hermes": ToolFormat(
        "<tool_call>", f"\n{_OBJECT}\n</tool_call>", "\n<tool_call>", closer="</tool_call>"
    ),
    # The versions of Mistral's tokenizer
    "mistral-v3": ToolFormat(_MISTRAL, _OBJECT, ", ", start=" [", end="]"),
    "mistral-tekken": ToolFormat(_MISTRAL, _OBJECT, ", ", start="[", end="]"),
    "mistral-v11": ToolFormat(
        _MISTRAL, f"{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}", _MISTRAL, markers=("[CALL_ID]", "[ARGS]")
    ),
    "mistral-v13": ToolFormat(_MISTRAL, f"{NAME}[ARGS]{ARGUMENTS}", _MISTRAL, markers=("[ARGS]",)),
    "llama3": ToolFormat(
        "", _OBJECT.replace('"arguments"', '"parameters"'), None, prelude="<|python_tag|>"
    ),
}


_SAMPLE_NAME, _SAMPLE_ID, _SAMPLE_WORD = "look_up", "a" * ID_LENGTH, "xylophone"


def tool_format_of(tokenizer: Tokenizer) -> ToolFormat:
    """Have the template write a call, since a model writes its own in the same way."""
    text, arguments = _sample(tokenizer), json.dumps({"word": _SAMPLE_WORD})
    for tidied in (str, _without_spaces):
        for form in FORMATS.values():
            head = form.call.partition(ARGUMENTS)[0]
            head = head.replace(NAME, _SAMPLE_NAME).replace(ID, _SAMPLE_ID)
            if tidied(form.opener + form.start + head + arguments) in tidied(text):
                return form
    raise PromptError(
        "tools cannot be used: the model's chat template does not write calls as Hermes, Qwen, "
        "Llama 3 or Mistral do. Serve it with one that does (redraft serve --chat-template FILE)."
    )


def _sample(tokenizer: Tokenizer) -> str:
    word = {"word": {"type": "string", "description": "A word."}}
    parameters = {"type": "object", "properties": word, "required": ["word"]}
    tool = {"name": _SAMPLE_NAME, "description": "Look a word up.", "parameters": parameters}
    function = {"name": _SAMPLE_NAME, "arguments": {"word": _SAMPLE_WORD}}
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
