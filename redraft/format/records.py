"""The records of a user's UTF-8 file, one at a time: JSONL, JSON, a table, or lines of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from redraft.errors import PromptError

LONGEST_RECORD = 1_000_000  # characters
_TOO_LONG = f"over {LONGEST_RECORD:,} characters"

_TABLE_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
# A table of one column has no separator. A NUL stands for that, since no line may hold one.
_NO_SEPARATOR = "\0"
_LINES_ABOVE_A_HEADER = 10
_COLUMN_NAME = re.compile(r"[\w#:.()-]*( [\w#:.()-]+)?")  # at most two words

# The first line of an array of objects or of strings, or of an object that spans several lines.
_OPENS_JSON = re.compile(r'\[\s*(\{|$|"[^"]*"\s*(,|\]$))|\{$')
# The parser is given this many characters at a time, and a record's length is checked in between.
_JSON_CHUNK = 16_384
_DEEPEST_JSON = 500  # half of Python's recursion limit
# Text up to the first escape that is unfinished, or is a first half of a surrogate pair alone.
_WHOLE_ESCAPES = re.compile(
    r"(?:[^\\]+|\\[^u]|\\u(?!d[89ab])....|\\ud[89ab]..\\ud[c-f]..)*+", re.IGNORECASE | re.DOTALL
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")

# What ijson reports as it reads, such as ("start_map", None) or ("string", "Hi").
_JsonEvent = tuple[str, Any]


class PromptRecord(NamedTuple):
    """One line of text, one row of a table, or one JSON value.

    The content of a line of text is {"text": line}, and that of a row is keyed by the header. If a
    record is faulty but the next one can still be read, its content is a PromptError.
    """

    content: Any
    place: str  # as in "prompts.csv, line 3"


class _Line(NamedTuple):
    """A line with its line break. One that is too long comes in parts, which share a number."""

    number: int
    text: str


def read_records(
    path: Path, columns: Collection[str], show: Callable[[float], None]
) -> Iterator[PromptRecord]:
    """Yield the file's records. Its form is told by its name, or else by its first line.

    A table's header must name one of `columns`. `show` is called with the share that has been read.
    """
    lines = _read_lines(path, show)
    first_line = next((line for line in lines if line.text.strip()), None)
    if first_line is None:
        return

    suffix = path.suffix.lower()
    named_as_table = suffix in _TABLE_SUFFIXES
    possible_headers = [first_line]
    if named_as_table:
        possible_headers += islice(lines, _LINES_ABOVE_A_HEADER)
    for index, line in enumerate(possible_headers):
        separator = _header_separator(line.text, columns, named_as_table)
        if separator is not None:
            table = chain(possible_headers[index:], lines)
            yield from _table_records(path, table, separator, columns)
            return
    if named_as_table:
        raise PromptError(
            f"{path} has no header with a column {' or '.join(map(repr, columns))}. Give the "
            "prompts' column that name; or, if each line is a prompt, end the file's name in .txt."
        )

    lines = chain([first_line], lines)
    start = first_line.text.strip()
    if _OPENS_JSON.match(start) or (suffix == ".json" and start.startswith("[")):
        yield from _JsonReader(path, lines).records(is_array=start.startswith("["))
    else:
        is_jsonl = suffix in (".jsonl", ".json") or start.startswith("{")
        yield from _line_records(path, lines, is_jsonl=is_jsonl)


def mistake(place: str, reason: object) -> PromptError:
    return PromptError(f"{place}: {reason}. Correct or remove it.")


def _line_too_long(place: str) -> PromptError:
    return PromptError(f"{place}: {_TOO_LONG}. Shorten it.")


def _read_lines(path: Path, show: Callable[[float], None]) -> Iterator[_Line]:
    number = 1
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, encoding="utf-8-sig") as file:
            size = path.stat().st_size if path.is_file() else None  # a pipe has none
            while text := file.readline(LONGEST_RECORD + 1):
                if "\0" in text:
                    raise PromptError(
                        f"{path}, line {number}: a NUL character, so this is not text, or is "
                        "UTF-16 with no byte-order mark. Save it as UTF-8 text."
                    )
                # Files that were joined end to end have a byte-order mark where each one starts.
                yield _Line(number, text.lstrip("\ufeff"))
                if text.endswith("\n"):
                    number += 1
                if size:
                    show(raw.tell() / size)
    except OSError as cause:
        raise PromptError(f"Cannot read {path}: {cause.strerror}. Check the path.") from cause
    except UnicodeDecodeError as cause:
        # Python decodes a block at a time, so the faulty byte may be some lines ahead.
        number += cause.object.count(b"\n", 0, cause.start)
        raise PromptError(
            f"{path}, line {number}: not valid UTF-8, so the file is in another encoding, such as "
            "UTF-16 or Windows-1252. Save it as UTF-8."
        ) from cause


def _line_records(path: Path, lines: Iterator[_Line], *, is_jsonl: bool) -> Iterator[PromptRecord]:
    """Yield a record for each line that is not blank."""
    for number, parts in groupby(lines, lambda line: line.number):
        place = f"{path}, line {number}"
        text = next(parts).text
        if len(text) > LONGEST_RECORD:
            yield PromptRecord(_line_too_long(place), place)
        elif text.strip() and is_jsonl:
            yield PromptRecord(_parse_json_line(text.strip(), place), place)
        elif text.strip():
            yield PromptRecord({"text": text.strip()}, place)


def _parse_json_line(text: str, place: str) -> Any:
    """Return the line's value, or a PromptError if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        return mistake(place, f"not valid JSON ({getattr(cause, 'msg', cause)})")


class _JsonReader:
    """Streams a JSON array, or a run of objects that span lines, with ijson.

    It works from ijson's events, and not from `ijson.items`, in order to know each record's line,
    and to refuse a record that is too long or too deep before it fills the memory.
    """

    def __init__(self, path: Path, lines: Iterator[_Line]) -> None:
        self._path = path
        self._line_number = 1
        self._record_number = 1
        self._record_length = 0  # the characters read since the last record ended
        self._events = self._parse(lines)

    def records(self, *, is_array: bool) -> Iterator[PromptRecord]:
        if is_array:
            next(self._events)  # the opening bracket
        for kind, value in self._events:
            if kind == "end_array":
                place = f"{self._path}, line {self._line_number}"
                if next(self._events, None) is not None:
                    raise mistake(place, "the array ends, and more follows")
                return
            place = self._place()
            if kind == "string":
                yield PromptRecord({"text": value}, place)
            else:
                yield PromptRecord(self._build_value((kind, value)), place)
            self._record_number += 1
            self._record_length = 0

    def _build_value(self, first_event: _JsonEvent) -> Any:
        """Take the events of one value, up to its closing bracket, and return the value."""
        import ijson  # type: ignore[import-untyped]

        builder = ijson.ObjectBuilder()
        depth = 0
        for kind, value in chain([first_event], self._events):
            builder.event(kind, float(value) if isinstance(value, Decimal) else value)
            if kind in ("start_map", "start_array"):
                depth += 1
            elif kind in ("end_map", "end_array"):
                depth -= 1
            if depth == 0:
                break
            if depth > _DEEPEST_JSON:
                raise self._not_json("it is nested too deeply")
        return builder.value

    def _parse(self, lines: Iterator[_Line]) -> Iterator[_JsonEvent]:
        import ijson

        events = ijson.sendable_list()
        parser = ijson.basic_parse_coro(events, multiple_values=True)
        try:
            for chunk in self._chunks(lines):
                parser.send(chunk)
                yield from events
                events.clear()
            parser.close()
            yield from events
        except PromptError:
            raise
        except ijson.JSONError as cause:
            yield from events  # of the records before the fault
            raise self._not_json(_first_line_of(cause)) from cause
        except (ArithmeticError, SystemError, ValueError) as cause:
            # ijson could not make a Python value. It leaves that event unfinished, so the last
            # events must not be used, and the record's number is not known.
            reason = "not valid JSON (a huge number, or half of a surrogate pair)"
            raise mistake(f"{self._path}, line {self._line_number}", reason) from cause

    def _chunks(self, lines: Iterator[_Line]) -> Iterator[bytes]:
        """Cut the lines up for the parser, while counting the current record's characters."""
        unsent = ""  # an escape that the last chunk's end has cut in two
        for line in lines:
            self._line_number = line.number
            for start in range(0, len(line.text), _JSON_CHUNK):
                # The count includes the space before the record, so it is allowed some slack.
                if self._record_length > LONGEST_RECORD + _JSON_CHUNK:
                    raise mistake(self._place(), _TOO_LONG)
                chunk = line.text[start : start + _JSON_CHUNK]
                self._record_length += len(chunk)
                text = unsent + chunk
                unsent = _WHOLE_ESCAPES.sub("", text, count=1)
                if sendable := text[: len(text) - len(unsent)]:  # no bytes would end the parser
                    yield sendable.encode()
                # ijson would silently read such a half as a question mark.
                if len(unsent) >= _LONGEST_ESCAPE:
                    raise self._not_json("half of a surrogate pair")
        if unsent:
            raise self._not_json("half of a surrogate pair, or an unfinished escape")

    def _place(self) -> str:
        return f"{self._path}, line {self._line_number}, record {self._record_number}"

    def _not_json(self, reason: str) -> PromptError:
        return mistake(self._place(), f"not valid JSON ({reason})")


def _first_line_of(error: Exception) -> str:
    """ijson's message goes on to quote the text, and is in bytes if the quote cuts a character."""
    message = error.args[0]
    text = message.decode(errors="replace") if isinstance(message, bytes) else str(message)
    return text.partition("\n")[0].rstrip(".")


def _header_separator(text: str, columns: Collection[str], named_as_table: bool) -> str | None:
    """Return the separator with which `text` is a header that names one of `columns`, if any.

    Unless the file's name says that it is a table, every cell must look like a column's name.
    """
    if len(text) > csv.field_size_limit():
        return None
    # One column is tried first, because the commas in such a table need no quotes.
    for separator in (_NO_SEPARATOR, *_SEPARATORS):
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        names = _column_names(cells)
        if not any(name in columns for name in names):
            continue
        if named_as_table or all(_COLUMN_NAME.fullmatch(name) for name in names):
            return separator
    return None


def _table_records(
    path: Path, lines: Iterator[_Line], separator: str, columns: Collection[str]
) -> Iterator[PromptRecord]:
    """Yield a record for each row that is not blank. The first of `lines` is the header."""
    header = next(lines)
    texts = chain([header.text], _texts_within_limit(path, lines))
    reader = csv.reader(texts, delimiter=separator, skipinitialspace=True, strict=True)

    def place_of_next_row() -> str:
        return f"{path}, line {header.number + reader.line_num}"

    place = place_of_next_row()
    try:
        names = _column_names(next(reader))
        if any(names.count(column) > 1 for column in columns):
            raise mistake(place, "two columns have the same name")
        place = place_of_next_row()
        for row in reader:
            cells = [cell.strip() for cell in row]
            is_header = _column_names(cells) == names  # files joined end to end repeat it
            if any(cells[len(names) :]):
                reason = f"more cells than the header has. A {separator!r} needs quotes"
                yield PromptRecord(mistake(place, reason), place)
            elif any(cells) and not is_header:
                yield PromptRecord(
                    dict(zip_longest(names, cells[: len(names)], fillvalue="")), place
                )
            place = place_of_next_row()
    except csv.Error as cause:
        reason = str(cause).replace(f"'{_NO_SEPARATOR}'", "the line's end")
        raise mistake(place, f"not valid CSV ({reason})") from cause


def _texts_within_limit(path: Path, lines: Iterator[_Line]) -> Iterator[str]:
    for line in lines:
        if len(line.text) > LONGEST_RECORD:
            raise _line_too_long(f"{path}, line {line.number}")
        yield line.text


def _column_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]
