"""An engine's files may be overwritten or rebuilt at any time."""

import shutil
from pathlib import Path

import pytest

import redraft
from redraft import RedraftError, SamplingParams
from redraft.format.manifest import Manifest
from redraft.runtime.worker.executors import onnx_files
from redraft.runtime.worker.executors import onnxruntime as executor
from tests.support import engines, tiny
from tests.support.frozen import RELEASES, expected_of, open_copy

RELEASE = RELEASES[0]
NAMES = sorted(path.name for path in (RELEASE / "engines").iterdir())


def assert_outlives_its_files(name, tmp_path):
    expected = expected_of(RELEASE)
    params = SamplingParams(**expected["params"]["greedy"])
    with open_copy(RELEASE / "engines" / name, tmp_path) as engine:
        # First, since a mapped file that shrinks would kill the tests.
        assert f"{tmp_path}/" not in Path("/proc/self/maps").read_text()
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            path.write_bytes(bytes(path.stat().st_size // 2))  # in place, as cp does
        done = engine.generate(expected["prompts"], params)
    assert [each.token_ids for each in done] == expected["engines"][name]["greedy"]


@pytest.mark.parametrize("name", [name for name in NAMES if name.count("-") > 1])
def test_a_loaded_engine_keeps_its_text_when_its_files_are_overwritten(name, tmp_path):
    assert_outlives_its_files(name, tmp_path)


def test_so_it_does_where_onnxruntime_prepacks_less_than_expected(tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_files._PREPACKED, "Mul", onnx_files.FLOAT)
    assert_outlives_its_files("onnxruntime-none", tmp_path)


@pytest.mark.parametrize("name", ["onnxruntime-none", "onnxruntime-ngram-int4"])
def test_the_matrices_that_onnxruntime_copies_are_not_held_twice(name, tmp_path, monkeypatch):
    read = []

    def read_weights(*arguments, **options):
        weights = onnx_files.read_weights(*arguments, **options)
        read.extend(weights)
        return weights

    monkeypatch.setattr(executor, "read_weights", read_weights)
    open_copy(RELEASE / "engines" / name, tmp_path).close()
    matrices = [name for name in read if name.endswith(("qkv.weight", "down.weight", ".codes"))]
    assert "decoder.embedding.weight" in read and not matrices


@pytest.mark.parametrize("moment", ["before the check", "after the check"])
@pytest.mark.parametrize("change", ["rebuilt", "copied over", "moved away"])
def test_an_engine_that_changes_as_it_opens_is_refused(
    checkpoint, tmp_path, monkeypatch, moment, change
):
    folder = engines.build(checkpoint, tmp_path / "engine", "torch")
    other = tiny.save(tiny.random_model(seed=1), tmp_path / "other")
    check_files = Manifest.check_files

    def check_and_change(manifest, folder):
        if moment == "after the check":
            check_files(manifest, folder)
        if change == "rebuilt":
            engines.build(other, folder, "torch")
        elif change == "copied over":
            (weights,) = engines.build(other, tmp_path / "new", "torch").glob("weights*")
            shutil.copy(weights, folder)
        else:
            folder.rename(tmp_path / "moved")
        if moment == "before the check":
            check_files(manifest, folder)

    monkeypatch.setattr(Manifest, "check_files", check_and_change)
    with pytest.raises(RedraftError, match="engine changed while it was being opened. Wait"):
        redraft.Engine(folder)


def test_an_engine_that_is_not_built_yet_is_not_called_a_wrong_path(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(Manifest, "write", lambda *_: redraft.Engine(tmp_path / "engine"))
    with pytest.raises(RedraftError, match="engine is still being built"):
        engines.build(checkpoint, tmp_path / "engine", "torch")
