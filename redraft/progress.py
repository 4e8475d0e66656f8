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

_LOG_STEPS = 5  # a log gets a line for each fifth of the work
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape the control characters in `text`, so that it cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True  # by default, rich would end the program


class Reporter:
    def __init__(self, quiet: bool = False, *, bars_only: bool = False) -> None:
        """With `bars_only`, it is quiet unless standard error is a terminal."""
        self._console = _Console(
            stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False
        )
        if bars_only and not self._console.is_terminal:
            self._console.quiet = True

    def say(self, text: str) -> None:
        """Print a line. If standard error cannot be written, the work goes on in silence."""
        try:
            self._console.print(printable(text), soft_wrap=True)
        except OSError:
            self._console.quiet = True

    @contextmanager
    def task(self, title: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
        """Yield a function that adds to the work done. A terminal shows a bar, a log some lines."""
        done = 0.0
        with self.share(title, known=bool(total)) as show:

            def advance(amount: float) -> None:
                nonlocal done
                done += amount
                show(done / total if total else 0.0)

            yield advance

    @contextmanager
    def share(self, title: str, *, known: bool = True) -> Iterator[Callable[[float], None]]:
        """Like `task`, but the function takes the share of the work that is done, from 0 to 1."""
        if self._console.is_terminal and not self._console.quiet:
            with self._progress_bar() as bar:
                task = bar.add_task(printable(title), total=1 if known else None)
                yield lambda share: bar.update(task, completed=share)
            return

        self.say(f"{title} ...")
        logged_step = 0

        def log(share: float) -> None:
            nonlocal logged_step
            step = int(share * _LOG_STEPS)
            if logged_step < step < _LOG_STEPS:
                logged_step = step
                self.say(f"  {share:.0%}")

        yield log

    def _progress_bar(self) -> Progress:
        return Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
        )


def human_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
