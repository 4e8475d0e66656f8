"""Files of prompts: records in the OpenAI, ShareGPT or MT-Bench shape, a table, or plain lines."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from redraft.errors import PromptError
from redraft.format.paths import user_path
from redraft.format.records import mistake, read_records

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_SHAPES = 'an object with "messages", "conversations", "turns", "prompt" or "text"'
COLUMNS = ("prompt", "text")


class FilePrompt(NamedTuple):
    messages: list[dict[str, str]]  # up to the last turn of the user's
    category: str
    place: str  # as in "prompts.csv, line 3"


def read_prompts(
    path: Path, show: Callable[[float], None] = lambda share: None
) -> Iterator[FilePrompt]:
    """One at a time, so a file of any size will do. `show` is told the share that has been read."""
    found = False
    for record, place in read_records(user_path(path), COLUMNS, show):
        messages = messages_of(record, place)
        found = True
        yield FilePrompt(messages, _category(record), place)
    if not found:
        raise PromptError(f"{path} holds no prompt. Put one on each line.")


def messages_of(record: Any, place: str) -> list[dict[str, str]]:
    if isinstance(record, PromptError):
        raise record
    try:
        return _messages(record)
    except ValueError as cause:
        raise mistake(place, cause) from cause


def system_of(record: dict[str, Any]) -> str:
    text = record.get("system") or record.get("system_prompt") or ""
    if not isinstance(text, str):
        raise ValueError('"system" must be a string')
    match record:
        case {"messages": [{"content": first}, *_]} | {"conversations": [{"value": first}, *_]}:
            text = "" if first == text else text  # some data sets give it in both places
    return text.strip() and text


def _category(record: dict[str, Any]) -> str:
    category = record.get("category")
    return "all" if category is None else str(category).strip() or "all"


def _messages(record: Any) -> list[dict[str, str]]:
    match record:
        case {"messages": [*turns]}:
            pairs = [_pair(turn, "role", "content") for turn in turns]
        case {"conversations": [*turns]}:
            pairs = [_pair(turn, "from", "value") for turn in turns]
        case {"turns": [str(text), *_]} | {"prompt": str(text)} | {"text": str(text)}:
            if not text.strip():
                raise ValueError("the prompt is empty")
            pairs = [("user", text)]
        case _:
            raise ValueError(f"expected {_SHAPES}")
    pairs = [("system", text) for text in filter(None, [system_of(record)])] + pairs
    messages = [{"role": _ROLES.get(role, role), "content": text} for role, text in pairs]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise ValueError('no turn with the role "user" or "human" has any text')
    whole = "".join(role + text for role, text in pairs)
    if "\0" in whole:
        raise ValueError("its text has a NUL character")
    try:
        whole.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8") from None
    return messages


def _pair(turn: Any, role: str, content: str) -> tuple[str, str]:
    if not isinstance(turn, dict) or not isinstance(turn.get(role), str):
        raise ValueError(f'each turn needs "{role}" as a string')
    speaker = turn[role].strip().lower()
    match turn.get(content):
        case str(text):
            return speaker, text
        case None if speaker == "assistant":  # as when it calls a tool
            return speaker, ""
        case [*parts] if all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in parts):
            return speaker, "\n".join(part["text"] for part in parts)
    raise ValueError(f'each turn needs "{content}" as a string, or as a list of text parts')
