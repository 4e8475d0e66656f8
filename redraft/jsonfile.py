"""Reading the JSON files that users bring."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redraft.errors import RedraftError


def read_object(path: Path, error: type[RedraftError], remedy: str) -> dict[str, Any]:
    """Return the JSON object in `path`, or raise `error` with the cause and `remedy`."""
    try:
        # Given bytes, json detects the encoding and skips a byte-order mark.
        content = json.loads(path.read_bytes())
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}. {remedy}") from cause
    except (ValueError, RecursionError) as cause:
        raise error(f"{path} is not valid JSON ({cause}). {remedy}") from cause
    if not isinstance(content, dict):
        raise error(f"{path} does not hold a JSON object. {remedy}")
    return content


@contextmanager
def clean_view(folder: Path) -> Iterator[Path]:
    """Yield a temporary view of `folder` without byte-order marks, which transformers refuses."""
    with tempfile.TemporaryDirectory() as name:
        view = Path(name)
        for path in folder.iterdir():
            if path.suffix in (".json", ".jinja", ".txt") and _has_byte_order_mark(path):
                (view / path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                (view / path.name).symlink_to(path.absolute())
        yield view


def _has_byte_order_mark(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    except OSError:  # whatever needs the file will report this
        return False
