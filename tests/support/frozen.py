"""The folders that each release wrote, under tests/frozen."""

import json
import shutil
from pathlib import Path

from tests.support import engines

RELEASES = [Path(__file__).parents[1] / "frozen" / commit for commit in ("5a870df", "86fea2c")]


def expected_of(release):
    return json.loads((release / "expected.json").read_text())


def open_copy(folder, scratch):
    """A copy, since loading a plan writes beside it."""
    backend = engines.DOUBLE if folder.name.startswith(engines.DOUBLE) else None
    return engines.open_engine(shutil.copytree(folder, scratch / folder.name), backend)
