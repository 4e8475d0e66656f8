"""Telling the user what long work is doing, on standard error."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that it cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class Reporter:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False
        )

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    @contextmanager
    def task(self, title: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
        """Yield a function that adds to the work done. A terminal shows a bar, a log some lines."""
        if self._console.is_terminal and not self._console.quiet:
            columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False))
            figures = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
            with Progress(*columns, *figures, console=self._console, transient=True) as bar:
                task = bar.add_task(printable(title), total=total)
                yield lambda amount: bar.advance(task, amount)
            return

        self.say(f"{title} ...")
        done = 0.0

        def advance(amount: float) -> None:
            nonlocal done
            before, done = done, done + amount
            if total and done < total and int(5 * done / total) > int(5 * before / total):
                self.say(f"  {done / total:.0%}")

        yield advance


def human_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
