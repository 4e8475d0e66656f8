"""The ways in which models write a call of a tool. A format is one row of `FORMATS`.

The row is all that is needed to write a call into a history, to parse one, and to constrain one.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from redraft.checkpoints.tokenization.thought_formats import HARMONY

# These placeholders stand for what varies in a format's `call`.
NAME = "<name>"
ID = "<id>"
ARGUMENTS = "<arguments>"
_PLACEHOLDER = re.compile(f"{NAME}|{ID}|{ARGUMENTS}")

ID_LENGTH = 9  # Mistral's templates take no other length
HARMONY_RECIPIENT = "to=functions."  # in a message's header, before the name of the tool
GEMMA_QUOTE = '<|"|>'

Syntax = Literal["json", "xml", "gemma"]


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any] | str  # a string is written as it is
    id: str = "0" * ID_LENGTH


class ToolFormat(NamedTuple):
    """A message's calls are written as: opener start call (separator call)* end."""

    opener: str  # if it is empty, the calls are the whole answer
    call: str
    separator: str | None  # None if a message holds only one call
    start: str = ""
    end: str = ""
    syntax: Syntax = "json"  # of the arguments
    # A pattern for the text between the opener and the arguments. Its group is the tool's name.
    # It is empty if a call is one JSON object.
    header: str = ""
    closers: tuple[str, ...] = ()  # the tags that follow the arguments
    markers: tuple[str, ...] = ()  # any other tags that may be tokens of their own
    after_opener: str = ""  # the text that shows that a thought did not merely mention the opener
    cues: tuple[str, ...] = ()  # a template that spells all of these asks for this format

    # What models write besides.
    prelude: str = ""  # a special token that may come first
    bare_opener: str = ""  # how a call begins if the model leaves the opener out
    other_call: str = ""  # a second spelling of `call`
    answer_header: str = ""  # what begins an answer that is no call

    @property
    def tags(self) -> list[str]:
        """The parts that may be tokens of their own."""
        return [tag for tag in (self.opener, *self.closers, *self.markers) if tag]

    def write(self, calls: Iterable[Call]) -> str:
        """Return the calls of one message, as the model would write them."""
        texts = [self._fill(self.call, call) for call in calls]
        return self.opener + self.start + (self.separator or "\n").join(texts) + self.end

    def write_start(self, call: Call) -> str:
        """Return a message's text up to the end of its first call's arguments."""
        before_arguments = self.call.partition(ARGUMENTS)[0]
        return self.opener + self.start + self._fill(before_arguments + ARGUMENTS, call)

    def _fill(self, text: str, call: Call) -> str:
        arguments = call.arguments
        if not isinstance(arguments, str):
            arguments = _WRITERS[self.syntax](arguments)
        values = {NAME: call.name, ID: call.id, ARGUMENTS: arguments}
        return _PLACEHOLDER.sub(lambda placeholder: values[placeholder[0]], text)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_xml(arguments: Mapping[str, Any]) -> str:
    parameters = []
    for key, value in arguments.items():
        text = value if isinstance(value, str) else as_json(value)
        parameters.append(f"<parameter={key}>\n{text}\n</parameter>\n")
    return "".join(parameters)


def as_gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        members = [f"{key}:{as_gemma(value[key])}" for key in sorted(value, key=str.lower)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(as_gemma, value)) + "]"
    return as_json(value)


_WRITERS: dict[Syntax, Callable[[Any], str]] = {"json": as_json, "xml": _as_xml, "gemma": as_gemma}

_TOOL = r"([\w.-]+)"
_JSON_CALL = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
_MISTRAL_OPENER = "[TOOL_CALLS]"
_MISTRAL_LIST = ToolFormat(
    opener=_MISTRAL_OPENER,
    call=_JSON_CALL,
    separator=", ",
    start="[",
    end="]",
    after_opener="[",
    other_call=f'{{"name": "{NAME}", "arguments": {ARGUMENTS}, "id": "{ID}"}}',
)
_MISTRAL_HEADER = rf"\s*{_TOOL}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*"


def _deepseek_tag(words: str) -> str:
    """DeepSeek's tags have full-width bars, and SentencePiece's mark for a space."""
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return f"<{bar}{words.replace(' ', '▁')}{bar}>"


_CALLS_BEGIN = _deepseek_tag("tool calls begin")
_CALLS_END = _deepseek_tag("tool calls end")
_CALL_BEGIN = _deepseek_tag("tool call begin")
_CALL_END = _deepseek_tag("tool call end")
_SEP = _deepseek_tag("tool sep")

FORMATS = {
    "qwen3_xml": ToolFormat(
        opener="<tool_call>",
        call=f"\n<function={NAME}>\n{ARGUMENTS}</function>\n</tool_call>",
        separator="\n<tool_call>",
        syntax="xml",
        header=rf"\s*(?:<function=)?{_TOOL}",
        closers=("</tool_call>",),
        after_opener="<function=",
        cues=("<tool_call>", "<function=", "<parameter="),
        bare_opener="<function=",
    ),
    "hermes": ToolFormat(
        opener="<tool_call>",
        call=f"\n{_JSON_CALL}\n</tool_call>",
        separator="\n<tool_call>",
        closers=("</tool_call>",),
        after_opener="{",
        cues=("<tool_call>", "arguments"),
    ),
    "granite": ToolFormat(
        opener="<|tool_call|>",
        call=_JSON_CALL,
        separator=", ",
        start="[",
        end="]",
        after_opener="[",
        cues=("<|tool_call|>",),
        bare_opener="<tool_call>",  # as Granite 3.1 and 3.2 write it
    ),
    # Each version of Mistral's tokenizer has its own format.
    "mistral_v3": _MISTRAL_LIST._replace(start=" ["),
    "mistral_tekken": _MISTRAL_LIST,
    "mistral_v11": ToolFormat(
        opener=_MISTRAL_OPENER,
        call=f"{NAME}[CALL_ID]{ID}[ARGS]{ARGUMENTS}",
        separator=_MISTRAL_OPENER,
        header=_MISTRAL_HEADER,
        markers=("[CALL_ID]", "[ARGS]"),
    ),
    "mistral_v13": ToolFormat(
        opener=_MISTRAL_OPENER,
        call=f"{NAME}[ARGS]{ARGUMENTS}",
        separator=_MISTRAL_OPENER,
        header=_MISTRAL_HEADER,
        markers=("[ARGS]",),
    ),
    "deepseek_v3": ToolFormat(
        opener=_CALLS_BEGIN,
        call=f"function{_SEP}{NAME}\n```json\n{ARGUMENTS}\n```{_CALL_END}",
        separator=f"\n{_CALL_BEGIN}",
        start=_CALL_BEGIN,
        end=_CALLS_END,
        header=rf"\s*(?:{_CALL_BEGIN})?\s*function{_SEP}{_TOOL}\s*(?:```(?:json)?\s*)?",
        closers=("```", _CALL_END, _CALLS_END),
        markers=(_CALL_BEGIN, _SEP),
        after_opener=_CALL_BEGIN,
    ),
    "deepseek_v31": ToolFormat(
        opener=_CALLS_BEGIN,
        call=f"{NAME}{_SEP}{ARGUMENTS}{_CALL_END}",
        separator=_CALL_BEGIN,
        start=_CALL_BEGIN,
        end=_CALLS_END,
        header=rf"\s*(?:{_CALL_BEGIN})?\s*{_TOOL}{_SEP}\s*",
        closers=(_CALL_END, _CALLS_END),
        markers=(_CALL_BEGIN, _SEP),
        after_opener=_CALL_BEGIN,
    ),
    "gemma4": ToolFormat(
        opener="<|tool_call>",
        call=f"call:{NAME}{ARGUMENTS}<tool_call|>",
        separator="<|tool_call>",
        syntax="gemma",
        header=rf"\s*call:{_TOOL}\s*",
        closers=("<tool_call|>",),
        markers=(GEMMA_QUOTE,),
        after_opener="call:",
    ),
    # Harmony. A call is a message of its own, which the end token <|call|> closes.
    "openai": ToolFormat(
        opener="",
        call=f" {HARMONY_RECIPIENT}{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}",
        separator=None,
        markers=("<|channel|>", "<|constrain|>", "<|message|>"),
        other_call=(
            f"<|channel|>commentary {HARMONY_RECIPIENT}{NAME} "
            f"<|constrain|>json<|message|>{ARGUMENTS}"
        ),
        answer_header=HARMONY.answer_header,
    ),
    "llama3_json": ToolFormat(
        opener="",
        call=f'{{"name": "{NAME}", "parameters": {ARGUMENTS}}}',
        separator=None,
        prelude="<|python_tag|>",
    ),
}

# The formats that each value of --tool-call-parser stands for. The names are vLLM's. Among several
# the template chooses, and the first is taken if it shows none of them.
TOOL_PARSERS = {
    **{name: [tool_format] for name, tool_format in FORMATS.items()},
    "qwen3_coder": [FORMATS["qwen3_xml"]],
    "mistral": [FORMATS[f"mistral_{version}"] for version in ("v13", "v11", "tekken", "v3")],
}


def format_asked_for(template: str) -> ToolFormat | None:
    """Return the format that a template's source describes to the model, if there is one."""
    for tool_format in FORMATS.values():
        if tool_format.cues and all(cue in template for cue in tool_format.cues):
            return tool_format
    return None


def format_of(call: Call, text: str, candidates: Iterable[ToolFormat]) -> ToolFormat | None:
    """Return the format in which `text` holds `call`."""
    spellings = {tool_format: tool_format.write_start(call) for tool_format in candidates}
    # An exact match comes first, since two of Mistral's formats differ only by a space.
    for tool_format, spelling in spellings.items():
        if spelling in text:
            return tool_format
    for tool_format, spelling in spellings.items():
        if _without_spaces(spelling) in _without_spaces(text):
            return tool_format
    return None


def _without_spaces(text: str) -> str:
    return "".join(text.split())
