"""Input far past a limit is refused under a cap on memory and time, in the docs' own numbers.

tests/server/test_stalling.py tries the limits on slow clients.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import engines

ROOT = Path(__file__).parents[1]
LIMITS = {
    **dict.fromkeys(("tokens", "words", "messages"), "max_seq_len"),
    **dict.fromkeys(("characters", "long messages"), "characters"),
    **{"piped": "16,000,000", "stop strings": "64", "stop length": "1024", "logprobs": "20"},
    **{"line": "1,000,000", "record": "1,000,000", "cell": "131,072"},
    **{"max_batch_size": "256", "max_nodes": "256", "beams": "64", "draft_len": "16"},
    **{"body": "4,000,000", "depth": "JSON", "choices": "64", "served messages": "4096"},
    "ids": "16,384",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_each_is_refused_within_the_caps(checkpoint, tmp_path):
    pytest.importorskip("fastapi")
    folder = engines.build(checkpoint, tmp_path / "e", "torch")
    command = [sys.executable, "-m", "tests.support.past_limits", folder, tmp_path]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    refusals = dict(map(json.loads, child.stdout.splitlines()))
    documented = re.findall(r"\w+", (ROOT / "docs" / "limits.md").read_text().replace(",", ""))
    for name, limit in LIMITS.items():
        assert limit.replace(",", "") in refusals.pop(name).replace(",", ""), name
        assert limit.replace(",", "") in documented
    assert not refusals
