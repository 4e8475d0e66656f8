"""`make demo` on a GPU machine, with the strict double in the place of TensorRT and the GPU."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import redraft
from redraft.checkpoints.hub import locate
from tests.support import engines, tensorrt_double
from tests.support.cli import redraft_command

ROOT = Path(__file__).parents[1]
# The double copies the whole cache at each step, so the cache is kept small.
FOR_THE_DOUBLE = ("--max-seq-len", 80)


def demo_commands():
    """The arguments that the Makefile gives to `redraft`, and then to `python`."""
    make = ["make", "--dry-run", "--always-make", "demo"]
    script = subprocess.check_output(make, cwd=ROOT, text=True)
    found = re.findall(r"^\.venv/bin/(?:redraft|python) (.*)", script, re.MULTILINE)
    return map(shlex.split, found)


@pytest.mark.slow
def test_the_demo_builds_a_plan_that_speculates_and_writes_plain_decodings_text(
    tmp_path, monkeypatch, capsys
):
    build, run = demo_commands()
    try:
        locate(build[1])
    except redraft.RedraftError:
        pytest.skip(f"{build[1]} cannot be downloaded")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("redraft.builder.graph_files.compile_plan", tensorrt_double.compile_plan)
    with engines.running_on(engines.DOUBLE):
        built = redraft_command(*build, *FOR_THE_DOUBLE)
        assert built.status == 0, built.err
        assert "Back end: tensorrt" in built.err and Path(run[1], "model.plan").exists()
        monkeypatch.setattr(sys, "argv", run)
        runpy.run_path(str(ROOT / run[0]))

    out = capsys.readouterr().out
    assert "light" in out and "The same text: True" in out
    per_step = dict(re.findall(r"(\w+): .* tokens/s, ([\d.]+) tokens per step", out))
    assert float(per_step["plain"]) == 1 < float(per_step["speculative"])


def test_the_demo_installs_no_development_tools():
    make = ["make", "--dry-run", "--always-make", "demo"]
    (install,) = re.findall(r"make-venv (.*)", subprocess.check_output(make, cwd=ROOT, text=True))
    assert install == ".venv --editable ."
