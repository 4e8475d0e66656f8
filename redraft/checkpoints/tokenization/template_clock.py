"""A limit on the time that a chat template runs, which Jinja's sandbox does not have."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_TEMPLATE_FILE = "<template>"  # as Jinja names the code that it makes of a string
_LINES_PER_CHECK = 256


class OutOfTime(BaseException):
    """Not an Exception, which the libraries between here and the template would swallow."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Counts this thread's processor time from a template's first line, and so not imports."""
    deadline: float | None = None
    lines = 0

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal deadline, lines
        if lines % _LINES_PER_CHECK == 0:
            deadline = deadline or time.thread_time() + seconds
            if time.thread_time() > deadline:
                raise OutOfTime
        lines += 1
        return on_line

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        return on_line if frame.f_code.co_filename == _TEMPLATE_FILE else None

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
