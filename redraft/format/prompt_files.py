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
    messages: list[dict[str, str]]  # up to the user's last turn
    category: str
    place: str  # as in "prompts.csv, line 3"


class _Turn(NamedTuple):
    role: str
    text: str


def read_prompts(
    path: Path, show: Callable[[float], None] = lambda share: None
) -> Iterator[FilePrompt]:
    """Yield the prompts one at a time, so that the file may be of any size.

    `show` is called with the share of the file that has been read.
    """
    is_empty = True
    for record, place in read_records(user_path(path), COLUMNS, show):
        is_empty = False
        yield FilePrompt(messages_of(record, place), _category(record), place)
    if is_empty:
        raise PromptError(f"{path} holds no prompt. Put one on each line.")


def messages_of(record: Any, place: str) -> list[dict[str, str]]:
    """Return a record's chat, up to the user's last turn. An error names the record's `place`."""
    if isinstance(record, PromptError):
        raise record
    try:
        return _messages(record)
    except ValueError as cause:
        raise mistake(place, cause) from cause


def system_of(record: dict[str, Any]) -> str:
    """Return the system message that a record has beside its turns, or "" if it has none."""
    text = record.get("system") or record.get("system_prompt") or ""
    if not isinstance(text, str):
        raise ValueError('"system" must be a string')
    match record:
        case {"messages": [{"content": first}, *_]} | {"conversations": [{"value": first}, *_]}:
            if first == text:  # some data sets repeat it as the first turn
                return ""
    return text if text.strip() else ""


def _category(record: dict[str, Any]) -> str:
    category = record.get("category")
    if category is None:
        return "all"
    return str(category).strip() or "all"


def _messages(record: Any) -> list[dict[str, str]]:
    turns = _turns(record)
    if system := system_of(record):
        turns.insert(0, _Turn("system", system))
    messages = [{"role": _ROLES.get(role, role), "content": text} for role, text in turns]
    while messages and messages[-1]["role"] != "user":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise ValueError('no turn with the role "user" or "human" has any text')
    _check_characters("".join(role + text for role, text in turns))
    return messages


def _turns(record: Any) -> list[_Turn]:
    match record:
        case {"messages": [*turns]}:
            return [_read_turn(turn, role_key="role", text_key="content") for turn in turns]
        case {"conversations": [*turns]}:
            return [_read_turn(turn, role_key="from", text_key="value") for turn in turns]
        case {"turns": [str(text), *_]} | {"prompt": str(text)} | {"text": str(text)}:
            if not text.strip():
                raise ValueError("the prompt is empty")
            return [_Turn("user", text)]
    raise ValueError(f"expected {_SHAPES}")


def _read_turn(turn: Any, *, role_key: str, text_key: str) -> _Turn:
    if not isinstance(turn, dict) or not isinstance(turn.get(role_key), str):
        raise ValueError(f'each turn needs "{role_key}" as a string')
    role = turn[role_key].strip().lower()
    match turn.get(text_key):
        case str(text):
            return _Turn(role, text)
        case None if role == "assistant":  # as when it calls a tool
            return _Turn(role, "")
        case [*parts] if all(_is_text_part(part) for part in parts):
            return _Turn(role, "\n".join(part["text"] for part in parts))
    raise ValueError(f'each turn needs "{text_key}" as a string, or as a list of text parts')


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _check_characters(text: str) -> None:
    """JSON's escapes can write a NUL or half of a surrogate pair, even in a file that has none."""
    if "\0" in text:
        raise ValueError("its text has a NUL character")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it is not valid UTF-8") from None
