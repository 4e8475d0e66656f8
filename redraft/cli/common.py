"""The arguments and the kinds of output that several commands share."""

import atexit
import gc
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import Field
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from redraft.errors import OptionError
from redraft.format.paths import user_path
from redraft.options import Function, keywords_of
from redraft.progress import printable

EngineFolder = Annotated[
    Path, Argument(metavar="DIR", help="An engine folder.", callback=user_path)
]
Model = Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder or a hub name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
PromptFile = Annotated[
    Path | None,
    Option(help="Prompts: JSONL, JSON, CSV, or text with one a line. Default: four of ours."),
]
MovedModel = Annotated[str | None, Option(help="The engine's checkpoint, if it has moved.")]


def flags_of(record: Any, without: Collection[str] = ()) -> Callable[[Function], Function]:
    """Give a command a flag for each field of `record`. A collection comes as a list of strings."""

    def flag(field: Field[Any]) -> Any:
        kind, *rules, text = get_args(field.type)
        name, metavar = f"--{field.name.replace('_', '-')}", rules[0].metavar if rules else None
        kind = list[str] | None if any(map(get_origin, get_args(kind))) else kind
        return Annotated[kind, Option(name, metavar=metavar, help=text)]

    return keywords_of(record, flag, without)


def entries(values: list[str] | None) -> list[str]:
    """Of a flag that may be repeated, and may hold a list with commas."""
    return [entry for value in values or () for entry in value.split(",")]


def text_file(flag: str, path: Path) -> str:
    try:
        return user_path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        raise OptionError(f"Cannot read {path}: {cause}. Give {flag} a file in UTF-8.") from cause


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """The first row is the header."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD)
    for heading in rows[0]:
        table.add_column(printable(heading), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


@contextmanager
def starting_up() -> Iterator[None]:
    """Imports make many objects and little garbage, so collecting takes a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
