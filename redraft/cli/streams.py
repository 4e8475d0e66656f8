"""The standard streams, which may be closed, full, or a pipe that nobody reads any more."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TextIO

from redraft.errors import RedraftError
from redraft.format.paths import remedy_for

EXIT_BROKEN_PIPE = 1  # It comes with no message, as after `redraft ... | head`.


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Turn a failure to print into a RedraftError, and flush standard output at the end."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    output = _GuardedStdout(sys.stdout)
    with redirect_stdout(output):
        try:
            yield
        finally:
            output.flush()


def flush_or_discard(stream: TextIO) -> None:
    """Flush a stream, and if that fails, point it at /dev/null.

    Otherwise Python would try again as it exits, and that failure would change the exit status.
    """
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _GuardedStdout:
    """Standard output, where a failed write ends the command with a cause and a remedy."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._reporting_errors():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._reporting_errors():
            self._stream.flush()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as cause:
            flush_or_discard(self._stream)
            if isinstance(cause, BrokenPipeError):
                sys.exit(EXIT_BROKEN_PIPE)
            raise RedraftError(
                f"Cannot write the output: {cause.strerror}. "
                f"{remedy_for(cause)}, or send it somewhere else."
            ) from cause
