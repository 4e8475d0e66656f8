import io
import signal
import sys
from typing import NamedTuple
from unittest import mock

from redraft.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


class Stream(io.TextIOWrapper):
    def __init__(self, content=b"", terminal=False, encoding="utf-8"):
        super().__init__(io.BytesIO(content), encoding, write_through=True)
        self.isatty = lambda: terminal


def redraft_command(*arguments, stdin=b"", terminal=False, encoding="utf-8"):
    """Run the command line in this process."""
    streams = {
        "stdin": Stream(stdin, terminal),
        "stdout": Stream(terminal=terminal, encoding=encoding),
        "stderr": Stream(),
    }
    argv = ["redraft", *map(str, arguments)]
    with mock.patch.multiple(sys, argv=argv, **streams), mock.patch.object(signal, "signal"):
        try:
            main()
        except SystemExit as end:
            status = end.code
    return Outcome(
        status, *(streams[name].buffer.getvalue().decode() for name in ("stdout", "stderr"))
    )
