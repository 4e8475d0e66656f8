"""Reading the JSON files that users bring."""

import json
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
