"""Writing a folder atomically, and noticing when one is replaced while it is being read."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from redraft.errors import BuildError, EngineError
from redraft.format.paths import engine_cache_folder, stamp, user_path, writing
from redraft.progress import human_size


@contextmanager
def staged(out: Path, check_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """Yield an empty folder that becomes `out` if the block succeeds.

    `check_replaceable` raises unless the files in a folder may be lost.
    """
    out = user_path(out).resolve()
    with writing(out, _setting_behind(out)):
        _check_target(out, check_replaceable)
        partial = _hidden_sibling(out, "new")
        old = _hidden_sibling(out, "old")
        lock = _hidden_sibling(out, "lock")
        out.parent.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(lock, blocking=False).acquire()
        except Timeout as cause:
            raise BuildError(
                f"Another run is writing {out}. Wait, or choose another --out."
            ) from cause
        with held:
            _clean_up(out, partial, old)  # after a run that was killed
            try:
                partial.mkdir()
                yield partial
                _check_target(out, check_replaceable)
                if out.exists():
                    out.rename(old)
                partial.rename(out)
            finally:
                _clean_up(out, partial, old)
                lock.unlink(missing_ok=True)


@contextmanager
def unchanged(folder: Path, names: Iterable[str]) -> Iterator[None]:
    """Raise an EngineError if any of these files of an engine changes while the block runs.

    That error replaces any that the block raises, since the change is its likely cause.
    """
    stamps = {name: stamp(folder / name) for name in names}

    def check() -> None:
        if any(stamp(folder / name) != before for name, before in stamps.items()):
            raise EngineError(
                f"{folder} changed while it was being opened. "
                "Wait for the build or the copy to end, and open it again."
            )

    refuse_unfinished(folder)
    try:
        yield
    except Exception:
        check()
        raise
    check()


def refuse_unfinished(folder: Path) -> None:
    if not folder.exists() and _hidden_sibling(folder.resolve(), "new").exists():
        raise EngineError(
            f"{folder} is still being built, or its build was killed. Wait, or build it again."
        )


def check_space(folder: Path, needed: float) -> None:
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise BuildError(
            f"This needs {human_size(needed)} in {folder.parent}, and {human_size(free)} is free. "
            f"Free some space, or choose another {_setting_behind(folder)}."
        )


def _setting_behind(out: Path) -> str:
    """What the user must change for `out` to be somewhere else."""
    return "XDG_CACHE_HOME" if out.is_relative_to(engine_cache_folder().resolve()) else "--out"


def _hidden_sibling(out: Path, suffix: str) -> Path:
    return out.with_name(f".{out.name}.{suffix}")


def _check_target(out: Path, check_replaceable: Callable[[Path], None]) -> None:
    if not out.exists():
        return
    if not out.is_dir():
        raise BuildError(f"{out} is a file. Choose a folder for --out.")
    if Path.cwd().is_relative_to(out):
        raise BuildError(f"{out} holds the working directory. Choose a new folder for --out.")
    if any(out.iterdir()):
        check_replaceable(out)


def _clean_up(out: Path, partial: Path, old: Path) -> None:
    """Put the old folder back if no new one took its place, and delete what is left over."""
    if old.exists() and not out.exists():
        old.rename(out)
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
