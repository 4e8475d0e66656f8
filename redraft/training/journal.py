"""How far a training run has come, kept beside its data so that a killed run can resume."""

import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from redraft.errors import BuildError
from redraft.format.paths import writing
from redraft.training.shards import shard_path

FORMAT_VERSION = 1


class Journal:
    """A dictionary on disk, and a clock that counts the time of all attempts at a run."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """Resume the journal in `folder` if it has the same `settings`, or else start a new one."""
        self._path = folder / "progress.pt"
        self._record: dict[str, Any] = {"format_version": FORMAT_VERSION, "settings": settings}
        if self._path.exists():
            earlier = _read(self._path)
            is_same_run = all(earlier.get(key) == value for key, value in self._record.items())
            # A shard may be gone, as when a damaged one was deleted.
            shards = (shard_path(folder, index) for index in range(earlier.get("shards", 0)))
            if is_same_run and all(path.exists() for path in shards):
                self._record = earlier
        self._started = time.monotonic() - self._record.get("seconds", 0.0)

    @property
    def seconds(self) -> float:
        """The time spent on the run, including the attempts that were killed."""
        return time.monotonic() - self._started

    def get(self, key: str, default: Any = None) -> Any:
        return self._record.get(key, default)

    def save(self, **entries: Any) -> None:
        """Add the entries and the time so far, and replace the file atomically."""
        self._record |= {**entries, "seconds": self.seconds}
        partial = self._path.with_suffix(".partial")
        with writing(self._path, "--data-dir"):
            try:
                with partial.open("wb") as file:
                    torch.save(self._record, file)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)

    def discard(self) -> None:
        with writing(self._path, "--data-dir"):
            self._path.unlink(missing_ok=True)


def _read(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but ignores them.
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as cause:  # A damaged archive may raise anything.
        raise BuildError(
            f"{path} is damaged, or cannot be read. Delete it; the data is kept."
        ) from cause
