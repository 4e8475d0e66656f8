"""The paths that users give, and the ways in which using them fails."""

import errno
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from redraft.errors import BuildError, OptionError, RedraftError

_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your disk quota",
    errno.EFBIG: "Raise the limit on the size of a file (ulimit -f)",
    errno.EMFILE: "Raise the limit on open files (ulimit -n)",
    errno.EROFS: "Mount the file system for writing",
    errno.EIO: "Check the disk",
}
_QUOTED_ERROR = re.compile(r"(?:\(os error |\[Errno )(\d+)")
# What tempfile says when it can write in none of the usual places.
_NO_SCRATCH = "No usable temporary directory"
# Python shows the bytes of a file's name that are not UTF-8 as surrogates.
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_SHOWN = 200


def user_path(value: str | os.PathLike[str]) -> Path:
    """`value` with ~ expanded. It need not exist, but the system must be able to look it up."""
    try:
        path = Path(value).expanduser()
        absolute = path.absolute()  # fails if the working directory is gone
    except (OSError, RuntimeError, TypeError) as cause:
        reason = "the working directory is gone" if isinstance(cause, OSError) else cause
        raise _unusable(value, reason) from cause
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            absolute.stat()
    except (OSError, ValueError) as cause:
        raise _unusable(value, getattr(cause, "strerror", cause)) from cause
    return path


def for_rust(path: Path) -> Path:
    """Return `path`, or a link to it if its name is not UTF-8, which Rust libraries demand."""
    if not _SURROGATE.search(str(path)):
        return path
    link = Path(_link_folder().name, uuid.uuid4().hex)
    link.symlink_to(path.absolute())
    return link


@cache
def _link_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def system_error(error: BaseException | None) -> OSError | None:
    """The failed system call behind `error`, if there is one.

    torch raises its own error over it. safetensors, tokenizers and a child process only quote it.
    """
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error
        if quoted := _QUOTED_ERROR.search(str(error)):
            number = int(quoted[1])
            return OSError(number, os.strerror(number))
        error = error.__cause__ or error.__context__
    return None


def remedy_for(failure: OSError) -> str:
    if _NO_SCRATCH in str(failure):
        return "Free some space or set TMPDIR, or raise the limit on a file's size (ulimit -f)"
    return _REMEDIES.get(failure.errno or 0, "Check the path and its permissions")


@contextmanager
def writing(path: Path, flag: str, error: type[RedraftError] = BuildError) -> Iterator[None]:
    """Explain a failure to write `path`, which the user chose with `flag`."""
    try:
        yield
    except RedraftError:
        raise
    except Exception as cause:
        failure = system_error(cause)
        if failure is None:
            raise
        if not _concerns(failure, path):
            raise error(describe(failure)) from cause
        raise error(
            f"Cannot write {path}: {failure.strerror}. "
            f"{remedy_for(failure)}, or choose another {flag}."
        ) from cause


def describe(failure: OSError) -> str:
    """The cause and the remedy, where all that we know is what the system said."""
    subject = f"Cannot use {failure.filename}: " if failure.filename else ""
    return f"{subject}{failure.strerror or failure}. {remedy_for(failure)}."


def _concerns(failure: OSError, path: Path) -> bool:
    """Whether `failure` is about `path`, a folder above it, or something beside it or in it."""
    if not isinstance(failure.filename, str):
        return _NO_SCRATCH not in str(failure)
    failed = Path(failure.filename).absolute()
    path = path.absolute()
    return path.is_relative_to(failed) or failed.is_relative_to(path.parent)


def _unusable(value: object, reason: object) -> OptionError:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    return OptionError(
        f"Cannot use {repr(name)[:_LONGEST_SHOWN]} as a path: {str(reason).rstrip('.')}. "
        "Check the path and its permissions."
    )


def stamp(path: Path) -> tuple[int, ...] | None:
    """Return a value that changes whenever the file is written or replaced. None if it is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def cache_folder() -> Path:
    """Return the folder for files that are slow to make. It may be deleted at any time."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "redraft"


def engine_cache_folder() -> Path:
    """Return the folder of the engines that `run` and `serve` have built for themselves."""
    return cache_folder() / "engines"


def keep_in_cache(path: Path, content: bytes) -> bool:
    """Write the file atomically, and return whether that worked. A failure only costs time."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        return False
    return True
