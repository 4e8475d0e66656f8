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
    """This is no Exception, since the libraries that run a template would swallow one."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise OutOfTime from within a template that runs for longer than `seconds`.

    The clock is this thread's processor time. It starts at a template's first line, so that the
    time taken by imports does not count.
    """
    deadline: float | None = None
    lines = 0

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal deadline, lines
        if lines % _LINES_PER_CHECK == 0:
            if deadline is None:
                deadline = time.thread_time() + seconds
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
