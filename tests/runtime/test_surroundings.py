"""What an engine takes from the process and the machine around it, and what it leaves alone."""

import os
import random
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import onnxruntime
import pytest
import torch

import redraft
from redraft.format import checksums
from redraft.plugins.cpu import library
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.request_state import RequestState
from tests.support import engines, reference


@pytest.mark.slow
def test_a_half_written_kernel_library_is_compiled_again(tmp_path, monkeypatch):
    whole = library.library()
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[:9000])
    assert library.library().stat().st_size == whole.stat().st_size


def test_a_step_limits_the_threads_of_its_own_thread_alone(engine_folder):
    torch.set_num_threads(3)
    try:
        with redraft.Engine(engine_folder) as engine, engines.executor_of(engine).device.scope():
            assert torch.get_num_threads() == 1
            assert ThreadPoolExecutor(1).submit(torch.get_num_threads).result() == 3
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)


def test_telemetry_is_turned_off_whoever_imported_the_library(engine_folder):
    with mock.patch.object(onnxruntime, "disable_telemetry_events") as disable:
        redraft.Engine(engine_folder).close()
    assert disable.called


def test_requests_share_their_stop_tokens(reciter):
    core, params = engines.core_of(reciter), redraft.SamplingParams(stop_token_ids=range(99))
    first, second = (make_request(text, params, core.manifest, core.tokenizer) for text in "ab")
    states = [RequestState(request, core.manifest, core.tokenizer) for request in (first, second)]
    assert states[0].output_processor._stop_tokens is states[1].output_processor._stop_tokens


@pytest.mark.parametrize("backend", ["torch", "onnxruntime"])
def test_a_checkpoints_folder_need_not_have_a_name_in_utf8(model, checkpoint, backend, tmp_path):
    odd = shutil.copytree(checkpoint, tmp_path / os.fsdecode(b"caf\xe9"))
    with redraft.Engine(engines.build(odd, tmp_path / "e", backend)) as engine:
        (done,) = engine.generate([[1]], redraft.SamplingParams(max_tokens=3, ignore_eos=True))
    assert done.token_ids == reference.greedy(model, [1], 3)


@pytest.mark.parametrize("size", [0, 1, 1000, 4099])
def test_a_checksum_made_in_parts_is_the_whole_files(size, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_PART_BYTES", 1000)
    monkeypatch.setattr(checksums, "_BLOCK_BYTES", 300)
    (tmp_path / "file").write_bytes(content := random.Random(0).randbytes(size))
    assert checksums.size_and_crc32(tmp_path / "file") == (size, zlib.crc32(content))
