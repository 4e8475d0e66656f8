"""Files, paths and streams that fail: each gets its cause and its remedy, and no traceback."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

import redraft
from redraft import backends
from redraft.builder.tensorrt.plan import compile_plan
from redraft.cli import main
from redraft.format.manifest import Manifest
from redraft.format.recipe import Recipe
from redraft.training.journal import Journal
from tests.support import engines
from tests.support.cli import redraft_command

TOO_LARGE = "File too large. Raise the limit on the size of a file (ulimit -f), or choose another "


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return engines.build(checkpoint, tmp_path_factory.mktemp("plain") / "engine", "torch")


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def broken(kind):
    """A descriptor to which every write fails."""
    if kind == "full":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, descriptor = os.pipe()
        os.close(reader)
    with os.fdopen(descriptor, "w") as stream:
        yield stream


@pytest.mark.parametrize("size", [10, 2000, 100_000])  # the template, the tokenizer, the weights
def test_a_build_under_a_limit_on_file_size(checkpoint, tmp_path, size):
    with file_size_limit(size):
        ran = redraft_command("build", checkpoint, "--out", tmp_path / "e", "--backend", "torch")
    assert ran.status == 2 and f"{tmp_path}/e: {TOO_LARGE}--out" in ran.err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(("size", "flag"), [(2000, "--data-dir"), (40_000, "--out")])
def test_training_under_a_limit_on_file_size(checkpoint, tmp_path, size, flag):
    with file_size_limit(size):
        ran = redraft_command("train", checkpoint, "--out", tmp_path / "d", "--tokens", 64)
    assert ran.status == 2 and TOO_LARGE + flag in ran.err
    assert not [*tmp_path.rglob("*partial")]


def test_a_journal_under_a_limit_on_file_size(tmp_path):
    with file_size_limit(500), pytest.raises(redraft.RedraftError, match="progress.pt.*ulimit -f"):
        Journal(tmp_path, {}).save(state="x" * 100_000)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("size", "message"), [(100, f"{TOO_LARGE}--out"), (500_000, "could not write its whole")]
)
def test_a_profile_under_a_limit_on_file_size(engine_folder, tmp_path, size, message):
    with file_size_limit(size):
        ran = redraft_command("profile", engine_folder, "--out", tmp_path)
    assert ran.status == 2 and message in ran.err


def test_a_plot_on_a_full_disk(folder, tmp_path):
    (plot := tmp_path / "plot.svg").symlink_to("/dev/full")
    ran = redraft_command("bench", folder, "--max-tokens", 2, "--every", 4, "--plot", plot)
    assert ran.status == 2 and "plot.svg: No space left on device. Free some space" in ran.err


@pytest.mark.parametrize("kind", ["full", "pipe"])
@pytest.mark.parametrize(
    "words", ["--help", "inspect {}", "inspect {} --json", "run {} --prompt a --max-tokens 2"]
)
def test_output_that_cannot_be_written(folder, capsys, words, kind):
    argv = ["redraft", *words.format(folder).split()]
    with (
        broken(kind) as stdout,
        mock.patch.multiple(sys, argv=argv, stdout=stdout),
        mock.patch("signal.signal"),
        pytest.raises(SystemExit) as end,
    ):
        main()
    said = "Error: Cannot write the output: No space left on device. Free some space, or send it"
    wanted = (2, f"{said} somewhere else.\n") if kind == "full" else (1, "")
    assert (end.value.code, capsys.readouterr().err) == wanted


@pytest.mark.parametrize(
    ("words", "status"),
    [("--version >/dev/full", 2), ("inspect absent 2>/dev/full", 2), ("--version >&- 2>&-", 0)],
)
def test_python_adds_nothing_as_it_exits(words, status):
    command = f"{sys.executable} -m redraft {words}"
    ran = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert ran.returncode == status and len(ran.stderr.splitlines()) <= 1


def test_what_a_run_imports_is_freed_as_it_exits():
    """Triton prints 30 lines about leaks otherwise."""
    program = (
        "from redraft.cli.common import starting_up\n"
        "class Cycle:\n"
        "    def __del__(self): print('freed')\n"
        "with starting_up():\n"
        "    kept = Cycle()\n"
        "    kept.itself = kept\n"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("freed\n", "")


@pytest.mark.parametrize("kind", ["full", "pipe"])
def test_a_build_goes_on_when_its_progress_cannot_be_written(checkpoint, tmp_path, kind):
    with broken(kind) as stderr, mock.patch.object(sys, "stderr", stderr):
        redraft.build(checkpoint, tmp_path / "engine", backend="torch")
        os.dup2(os.open(os.devnull, os.O_WRONLY), stderr.fileno())  # so that it can be closed
    assert (tmp_path / "engine/manifest.json").exists()


@pytest.mark.parametrize("bad", ["~nobody-at-all/x", "x" * 300, "loop/x", "a\0b"], ids=len)
def test_a_path_that_cannot_be_looked_up(checkpoint, folder, tmp_path, monkeypatch, bad):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    for call in (
        lambda: redraft.Engine(bad),
        lambda: redraft.build(bad, "engine", quiet=True),
        lambda: redraft.build(Path(bad), "engine", quiet=True),
        lambda: redraft.build(checkpoint, bad, quiet=True),
        lambda: redraft.build(checkpoint, "engine", drafter=bad, quiet=True),
    ):
        with pytest.raises(redraft.RedraftError, match="Cannot use .* as a path: "):
            call()
    train = ("train", checkpoint, "--tokens", 64, "--out")
    for words in (
        *((command, bad) for command in ("inspect", "verify", "profile", "bench", "serve")),
        ("profile", folder, "--out", bad),
        ("verify", folder, "--prompts", bad),
        ("bench", folder, "--plot", bad),
        ("bench", folder, "--against", bad),
        (*train, bad),
        (*train, "drafter", "--data", bad),
        (*train, "drafter", "--data-dir", bad),
    ) * ("\0" not in bad):  # which no command line can hold
        ran = redraft_command(*words)
        assert ran.status == 2 and " as a path: " in ran.err, words


def test_a_working_directory_that_is_gone(checkpoint, tmp_path, monkeypatch):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with pytest.raises(redraft.RedraftError, match="the working directory is gone"):
        redraft.build(checkpoint, "engine")


def test_a_failure_elsewhere_is_not_blamed_on_the_output(checkpoint, tmp_path):
    denied = PermissionError(13, "Permission denied", "/elsewhere/tmp")
    with mock.patch("tempfile.mkdtemp", side_effect=denied):
        ran = redraft_command("build", checkpoint, "--out", tmp_path / "engine")
    assert "Error: Cannot use /elsewhere/tmp: Permission denied. Check the path" in ran.err


def test_no_place_for_temporary_files(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", None)
    with file_size_limit(0):
        ran = redraft_command("build", checkpoint, "--out", tmp_path / "engine")
    assert "Error: No usable temporary directory" in ran.err and "set TMPDIR" in ran.err


@pytest.mark.skipif(not backends.installed(backends.RTX), reason="needs TensorRT-RTX")
def test_a_compiler_that_cannot_write_its_report(folder, tmp_path):
    signature = Manifest.read(folder).signature
    with file_size_limit(10), pytest.raises(OSError, match="File too large.*report.json"):
        compile_plan(tmp_path, signature, backends.RTX, Recipe("model"))
