"""`make lint` holds the order of imports. This shows that it can fail."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("importlinter")
ROOT = Path(__file__).parents[1]
LINT = (
    "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
)


@pytest.mark.parametrize(
    ("module", "imported"),
    [
        ("models/layers.py", "redraft.step.tree"),
        ("runtime/core.py", "redraft.builder.tensorrt.limits"),
        ("runtime/scheduler.py", "redraft.step.tree"),
        ("plugins/triton/attention.py", "redraft.plugins.ops.attention"),
        ("runtime/core.py", None),
    ],
)
def test_a_planted_import_inside_a_function_is_found(tmp_path, module, imported):
    ignored = shutil.ignore_patterns("bundled", "__pycache__")
    shutil.copytree(ROOT / "redraft", tmp_path / "redraft", ignore=ignored)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "redraft" / module).open("a") as file:
        file.write(f"\n\ndef planted():\n    import {imported or 'math'}\n")
    linted = subprocess.run([sys.executable, "-c", LINT], cwd=tmp_path, capture_output=True)
    assert (linted.returncode, b"BROKEN" in linted.stdout) == (
        (1, True) if imported else (0, False)
    )


def test_onnx_runtimes_telemetry_is_off_before_it_is_imported():
    program = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY'); import redraft; "
        "assert os.environ['ORT_DISABLE_TELEMETRY'] == '1' and 'onnxruntime' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
