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
    """A decorator that gives a command a flag for each field of the dataclass `record`.

    Each field is `Annotated[type, rule, help]`. One that holds a collection becomes a repeatable
    flag, whose list of strings the command must parse.
    """

    def flag(field: Field[Any]) -> Any:
        value_type, *rules, help_text = get_args(field.type)
        name = f"--{field.name.replace('_', '-')}"
        if field.default is True:
            name += f"/--no-{name.removeprefix('--')}"
        metavar = rules[0].metavar if rules else None
        is_collection = any(get_origin(member) for member in get_args(value_type))
        if is_collection:
            value_type = list[str] | None
        return Annotated[value_type, Option(name, metavar=metavar, help=help_text)]

    return keywords_of(record, flag, without)


def entries(values: list[str] | None) -> list[str]:
    """Split a repeatable flag's values at commas: ["1,2", "3"] gives ["1", "2", "3"]."""
    return [entry for value in values or () for entry in value.split(",")]


def text_file(flag: str, path: Path) -> str:
    """Read the text file that `flag` names."""
    try:
        return user_path(path).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as cause:
        raise OptionError(f"Cannot read {path}: {cause}. Give {flag} a file in UTF-8.") from cause


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose header is the first of `rows`."""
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
    """Pause the garbage collector while the heavy libraries are imported.

    Imports make many objects and little garbage, and collecting takes a fifth of their time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Otherwise Triton reports its frozen objects as leaks.
