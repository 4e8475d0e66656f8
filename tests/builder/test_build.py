"""Options are honoured or refused, and a build that goes wrong loses nothing."""

import errno
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import redraft
from redraft import RedraftError, backends
from redraft.format.manifest import Manifest
from redraft.format.recipe import BACKENDS
from tests.support import engines, tiny


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "backend must be one of"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"dtype": "bf16", "backend": "onnxruntime"}, "no bf16"),
        ({"quantize": "fp4"}, "quantize must be one of"),
        ({"kv_cache": "ring"}, "kv_cache must be one of"),
        ({"kv_cache": "linear", "cache_memory": 1}, "--cache-memory is for --kv-cache paged"),
        ({"kv_cache": "paged", "cache_memory": 1e-5}, "a request of 256 tokens needs 0.000149"),
        ({"opt_level": 0}, "--opt-level is for --backend tensorrt"),
        ({"opt_level": 6}, "opt_level must be"),
        ({"workspace": 0}, "workspace must be"),
        ({"gpu_targets": "sm_89"}, "--gpu-targets is for"),
        ({"draft_quantize": "int8"}, "--draft-quantize is for a draft model"),
        ({"max_nodes": 1}, "Use --drafter none"),
        ({"skip": "1"}, "--skip is for --drafter self"),
        ({"max_batch_size": 0}, "max_batch_size must be"),
        ({"max_seq_len": 257}, "made for 256 positions"),
        ({"draft_len": 1.5}, "draft_len must be"),
        ({"beams": 2, "draft_len": 2, "max_nodes": 6}, "at most 5 nodes"),
        ({"drafter": "none", "beams": 2}, "--beams shapes the draft"),
        *(
            ({"drafter": "self", "skip": s}, "layers from 0 to 1")
            for s in ("2", "1-0", "0,", "ffn.1")
        ),
        ({"drafter": "/no/such/drafter"}, "no folder"),
        ({"backend": "torch", "keep_onnx": True}, "--keep-onnx"),
        ({"revision": "main"}, "--revision applies to a hub name"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_before_the_weights_are_fetched(
    checkpoint, tmp_path, options, message
):
    with (
        mock.patch("redraft.checkpoints.checkpoint.TensorFiles") as slow,
        pytest.raises(RedraftError, match=message),
    ):
        redraft.build(checkpoint, tmp_path / "engine", quiet=True, **options)
    assert not slow.called and not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"hidden_size": 32}, "hidden size of 32"), ({"vocab_size": 300}, "vocabulary of 300")],
)
def test_a_drafter_for_another_model_is_refused(checkpoint, tmp_path, change, message):
    drafter = tiny.save_bigram_drafter(tiny.random_model(**change), tmp_path / "drafter")
    with pytest.raises(RedraftError, match=f"{message}.*redraft train"):
        engines.build(checkpoint, tmp_path / "engine", drafter=drafter)


def test_auto_says_what_it_chose_and_records_it(checkpoint, tmp_path, capsys):
    folder = redraft.build(
        checkpoint, tmp_path / "a" / "engine", backend="torch", beams=2, draft_len=3
    )
    recipe, said = Manifest.read(folder).recipe, capsys.readouterr()
    assert (recipe.drafter, recipe.max_nodes, recipe.max_seq_len) == ("ngram", 7, 256)
    assert recipe.kv_cache == "linear" and "Context: 256 tokens, all that the model" in said.err
    assert "Drafter: ngram, since no ReDrafter is bundled" in said.err
    assert f"Wrote {folder} (" in said.err and not said.out


@pytest.mark.parametrize(
    ("gpu", "libraries", "wanted", "chosen"),
    [
        (None, {"tensorrt_rtx"}, "auto", ("onnxruntime", None)),
        ((9, 0), {"tensorrt", "tensorrt_rtx"}, "auto", ("tensorrt", "tensorrt")),
        ((8, 9), {"tensorrt_rtx"}, "auto", ("tensorrt", "tensorrt_rtx")),
        ((9, 0), {"tensorrt_rtx"}, "auto", ("torch", None)),
        (None, {"tensorrt", "tensorrt_rtx"}, "tensorrt", ("tensorrt", "tensorrt_rtx")),
        (None, {"tensorrt"}, "tensorrt", "compiles only on a GPU"),
        ((9, 0), set(), "tensorrt", "TensorRT is not installed.*pip install"),
    ],
)
def test_the_choice_of_back_end(monkeypatch, gpu, libraries, wanted, chosen):
    monkeypatch.setattr(backends, "gpu_capability", lambda: gpu)
    monkeypatch.setattr(backends, "installed", libraries.__contains__)
    if isinstance(chosen, str):
        with pytest.raises(RedraftError, match=chosen):
            backends.choose_backend(wanted)
    else:
        choice = backends.choose_backend(wanted)
        assert (choice.backend, choice.library) == chosen


def test_every_back_end_has_its_traits():
    assert ("auto", *backends.TRAITS) == BACKENDS


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize(
    ("failure", "raised", "message"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, None),
        (
            OSError(errno.ENOSPC, "No space left on device"),
            RedraftError,
            "engine: No space.*Free some space",
        ),
    ],
)
def test_a_failed_build_leaves_things_as_they_were(
    checkpoint, engine_folder, tmp_path, earlier, failure, raised, message
):
    if earlier:
        shutil.copytree(engine_folder, tmp_path / "engine")
    before = snapshot(tmp_path)
    with (
        mock.patch.object(Manifest, "write", side_effect=failure),
        pytest.raises(raised, match=message),
    ):
        engines.build(checkpoint, tmp_path / "engine", "torch")
    assert snapshot(tmp_path) == before


def test_an_interrupt_between_the_renames_restores_the_earlier_engine(
    checkpoint, engine_folder, tmp_path
):
    before = snapshot(shutil.copytree(engine_folder, tmp_path / "engine").parent)

    def rename(path, target, rename=Path.rename):
        if path.suffix == ".new":
            raise KeyboardInterrupt
        return rename(path, target)

    with mock.patch.object(Path, "rename", rename), pytest.raises(KeyboardInterrupt):
        engines.build(checkpoint, tmp_path / "engine", "torch")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("killer", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_killed_build_leaves_the_earlier_engine_whole(
    checkpoint, engine_folder, tmp_path, killer
):
    out = shutil.copytree(engine_folder, tmp_path / "engine")
    before = snapshot(out)
    command = [
        sys.executable,
        "-m",
        "redraft",
        "build",
        checkpoint,
        "--out",
        out,
        "--backend",
        "onnxruntime",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Tracing"))
        with pytest.raises(RedraftError, match="Another run is writing"):
            engines.build(checkpoint, out, "torch")
        process.send_signal(killer)
        assert "Traceback" not in process.stderr.read()
    assert snapshot(out) == before
    if killer == signal.SIGKILL:  # which gives no time to clean up, so the next build does
        engines.build(checkpoint, out, "torch")
    assert [path.name for path in tmp_path.iterdir()] == ["engine"]


def test_a_disk_that_is_too_small_is_refused_at_once(checkpoint, tmp_path):
    with (
        mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1e6)),
        pytest.raises(RedraftError, match=r"needs .* and 1\.0 MB is free"),
    ):
        engines.build(checkpoint, tmp_path / "engine")


def test_only_an_engine_is_ever_replaced(checkpoint, engine_folder, tmp_path):
    out = shutil.copytree(engine_folder, tmp_path / "engine")
    (out / "notes.txt").write_text("mine")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "manifest.json").write_text('{"files": []}')
    before = snapshot(tmp_path)
    for target, message in (
        ("engine", "notes.txt is not part"),
        ("site", "not an engine"),
        ("engine/notes.txt", "is a file"),
    ):
        with pytest.raises(RedraftError, match=message):
            engines.build(checkpoint, tmp_path / target, "torch")
    assert snapshot(tmp_path) == before

    (out / "notes.txt").unlink()
    engines.build(checkpoint, out, "torch")
    assert Manifest.read(out).recipe.backend == "torch" and not (out / "model.onnx").exists()


def test_weights_too_large_for_fp16_are_refused(tmp_path):
    model = tiny.random_model()
    model.model.norm.weight.data[0] = 1e6
    with pytest.raises(RedraftError, match="norm.weight has values too large for fp16"):
        engines.engine_for(model, tmp_path, "torch", "none", dtype="fp16")
