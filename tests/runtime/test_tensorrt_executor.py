"""The TensorRT executor's use of the API, and the strictness of the double that it runs on."""

import inspect
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import redraft
from redraft import RedraftError, SamplingParams
from redraft.progress import Reporter
from redraft.runtime.outputs.text import Detokenizer
from redraft.runtime.worker.buffers import Arena
from redraft.runtime.worker.executors import graphs
from redraft.runtime.worker.executors.tensorrt import _error_log
from redraft.runtime.worker.sampling import settings
from tests.support import engines, reference
from tests.support import tensorrt_double as double

CLASSES = (
    *("ILogger", "Logger", "Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig"),
    *("ExecutionContextAllocationStrategy", "IProfiler", "EngineInspector"),
    *("LayerInformationFormat", "IRuntimeCache", "CudaGraphStrategy", "ProfilingVerbosity"),
    "DynamicShapesKernelSpecializationStrategy",
)
RTX_ONLY = re.compile("runtime_?cache|cuda_?graph_?strategy|specialization", re.IGNORECASE)
FULL_ONLY = re.compile("inspector|LayerInformation", re.IGNORECASE)
LONG = SamplingParams(max_tokens=50, ignore_eos=True, tree_size=engines.MAX_NODES)


@pytest.fixture(scope="module")
def folder(checkpoint, drafter, tmp_path_factory):
    return engines.build(
        checkpoint, tmp_path_factory.mktemp("plan") / "engine", engines.DOUBLE, drafter, chunk=16
    )


@pytest.mark.parametrize("library", ["tensorrt_rtx", "tensorrt_lean", "tensorrt"])
def test_every_name_that_the_double_offers_is_in_the_real_bindings(library):
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    defined = [
        name
        for name, c in inspect.getmembers(double, inspect.isclass)
        if c.__module__ == double.__name__
    ]
    assert {*defined} == {*CLASSES}
    names = [f"{c}.{name}" for c in CLASSES for name in vars(getattr(double, c)) if name[0] != "_"]
    names = [name for name in names if library == "tensorrt_rtx" or not RTX_ONLY.search(name)]
    names = [name for name in names if library != "tensorrt_lean" or not FULL_ONLY.search(name)]
    assert "IExecutionContext.execute_async_v3" in names
    # In a child, since two TensorRT libraries cannot share a process. The logger is the real thing.
    # The child is given the logger's source, because importing its module would load torch.
    lines = [
        "from functools import cache",
        "from typing import Any",
        f"import operator, {library} as trt",
        f"operator.attrgetter('__version__', *{names})(trt)",
        inspect.getsource(_error_log),
        "log = _error_log(trt)",
        "log.log(trt.ILogger.ERROR, 'a  b')",
        "log.log(trt.ILogger.WARNING, 'c')",
        "print(log.errors)",
    ]
    script = "\n".join(lines)
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['a b']"


def test_one_launch_one_read_back_and_one_synchronisation_a_step(folder, monkeypatch):
    engine, launches = engines.open_engine(folder, engines.DOUBLE), []
    executor = engines.executor_of(engine)
    launch, executor.device.synchronisations = executor.launch, 0
    monkeypatch.setattr(executor, "launch", lambda *call: (launches.append(call[0]), launch(*call)))
    params = replace(LONG, temperature=1.0, seed=0, logprobs=2, presence_penalty=0.1)
    counting = mock.patch.object(Arena, "download", autospec=True, side_effect=Arena.download)
    with counting as read, ReadsAndAllocations() as seen:
        (done,) = engine.generate([[1] * 20], params)
    assert launches == ["prompt"] + ["generation"] * (1 + done.stats.steps)  # 16 tokens, then 4
    assert executor.device.synchronisations == read.call_count == len(launches)
    assert seen.reads == 0 and executor.device.replays > 0

    launches.clear()
    executor.graphs.clear()  # or its first steps would borrow a tree's
    engine.generate([[1]], replace(LONG, tree_size=1))
    assert launches == ["plain"] * 50


def test_the_text_and_the_noise_are_made_while_the_device_works(folder, monkeypatch):
    engine, events = engines.open_engine(folder, engines.DOUBLE), []
    executor = engines.executor_of(engine)

    def note(owner, name):
        inner = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: events.append(name) or inner(*a))

    note(executor, "launch")
    note(executor.device, "synchronize")
    note(Detokenizer, "push")
    note(settings, "write_noise")
    engine.generate([[1]], replace(LONG, temperature=1.0, seed=0))
    between_steps = re.findall("synchronize(.*?)launch", " ".join(events))
    assert len(between_steps) > 10 and set(between_steps) == {" "}
    assert min(events.count("push"), events.count("write_noise")) > 10


class ReadsAndAllocations(TorchDispatchMode):
    """Counts the ops that would wait for a GPU, and those that would take memory on it."""

    reads = allocations = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.reads += op.overloadpacket.__name__ in ("item", "_local_scalar_dense", "nonzero")
        self.allocations += any(result.alias_info is None for result in op._schema.returns)
        return op(*arguments, **keywords or {})


@pytest.mark.parametrize("cache", ["linear", "paged"])
def test_a_greedy_step_allocates_nothing(checkpoint, drafter, tmp_path, cache):
    options = {"kv_cache": cache, "chunk": 16}
    folder = engines.build(checkpoint, tmp_path / "e", engines.DOUBLE, drafter, **options)
    stream = engines.open_engine(folder, engines.DOUBLE).stream([1] * 5, LONG)
    next(stream)
    with ReadsAndAllocations() as seen:
        assert sum(chunk.drafted for chunk in stream) > 10
        assert (seen.reads, seen.allocations) == (0, 0)
        (torch.ones(1) + 1).item()
    assert seen.reads and seen.allocations


def test_steps_are_replayed_from_a_bounded_number_of_graphs(folder, model, monkeypatch):
    engine = engines.open_engine(folder, engines.DOUBLE)
    executor, expected = engines.executor_of(engine), reference.greedy(model, [3], 50)
    for _ in range(4):
        replays, (done,) = executor.device.replays, engine.generate([[3]], LONG)
        assert done.token_ids == expected
    assert executor.device.replays - replays == 1 + done.stats.steps
    assert 3 <= len(executor.graphs) <= 5  # the prompt's, and two contexts with a chain or not

    monkeypatch.setattr(graphs, "MOST_GRAPHS", 1)
    engine = engines.open_engine(folder, engines.DOUBLE)
    assert [engine.generate([[3]], LONG)[0].token_ids for _ in range(3)] == [expected] * 3
    assert len(engines.executor_of(engine).graphs) == 1


@pytest.mark.steps_fail
def test_the_double_refuses_a_replay_after_a_shape_or_an_address_has_changed(folder):
    engine = engines.open_engine(folder, engines.DOUBLE)
    executor = engines.executor_of(engine)
    executor.new_context = lambda profile, rtx_captures: executor.contexts[profile]
    with pytest.raises(RuntimeError, match="changed since the capture"):
        engine.generate([[3], [4]], [LONG, replace(LONG, max_tokens=2)])
        engine.generate([[3]], LONG)


@pytest.mark.parametrize("error", [None, "Error Code 2: OutOfMemory", "Error Code 1: Myelin"])
def test_a_capture_that_fails_ends_no_request(folder, model, monkeypatch, error):
    def no_context(self, config):
        self._logger.log(double.ILogger.ERROR, error)

    engine = engines.open_engine(folder, engines.DOUBLE)
    if error:
        monkeypatch.setattr(double.ICudaEngine, "create_execution_context", no_context)
    else:
        monkeypatch.setattr("tests.support.stand_in_gpu.faults", {"refuse captures"})
    with pytest.warns(UserWarning, match=f"without CUDA graphs.*{error or 'capturing'}") as said:
        (done,) = engine.generate([[3]], LONG)
    assert done.token_ids == reference.greedy(model, [3], 50) and len(said) == 1


def test_rtx_captures_for_itself_and_keeps_its_runtime_cache(checkpoint, drafter, tmp_path):
    def build():
        return engines.build(
            checkpoint, tmp_path / "e", engines.DOUBLE, drafter, "tensorrt_rtx", chunk=16
        )

    def strategies(contexts):
        return {context._keep_alive[0].cuda_graph_strategy.name for context in contexts}

    def specialisations(engine):
        captured = engines.executor_of(engine).graphs._graphs.values()
        configs = [graph.keep_alive._keep_alive[0] for graph in captured]
        return {config.dynamic_shapes_kernel_specialization_strategy.name for config in configs}

    def kernels_after_a_run():
        with engines.open_engine(folder, engines.DOUBLE) as engine:
            executor = engines.executor_of(engine)
            engine.generate([[3]], LONG)
            own = {shape: graph.keep_alive for shape, graph in executor.graphs._graphs.items()}
            assert strategies(executor.contexts.values()) == {"DISABLED"}
            assert strategies(own.values()) == {"WHOLE_GRAPH_CAPTURE"}
            assert all(c.inner._shapes["context_slots"] == (s.context,) for s, c in own.items())
            assert executor.device.replays == 0
        return int(cache.read_text().split()[1])

    folder = build()
    cache = folder / "model.runtime-cache"
    with_the_check, once_more = kernels_after_a_run(), kernels_after_a_run()
    cache.write_text("another-version 9")
    assert kernels_after_a_run() == once_more - with_the_check > 0
    with engines.open_engine(folder, engines.DOUBLE) as engine:
        engine.generate([[3]], replace(LONG, max_tokens=3))
        assert specialisations(engine) == {"LAZY"}
        engines.core_of(engine).warm_up(Reporter(quiet=True))
        assert "EAGER" in specialisations(engine)
    assert build() and not cache.exists() and not (folder / "model.self-check.json").exists()


def test_tensorrt_running_out_of_memory_names_the_setting(folder, monkeypatch):
    def fail(self, plan):
        self._logger.log(double.ILogger.ERROR, "Error Code 2: OutOfMemory (Requested size)")

    monkeypatch.setattr(double.Runtime, "deserialize_cuda_engine", fail)
    with pytest.raises(RedraftError, match="does not fit in memory.*--max-batch-size from 4 to 2"):
        engines.open_engine(folder, engines.DOUBLE)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop("logits"), "address of logits is not set"),
        (
            lambda t: t.update(slots=t["slots"].as_strided([engines.BATCH + 1], [1])),
            "slots has shape .* outside the profile",
        ),
        (
            lambda t: t.update(present_key_0=t["past_key_1"]),
            "present_key_0 is not bound to its input",
        ),
        (lambda t: t.update(next_flat_tokens=t["flat_tokens"]), "would overwrite an input"),
        (lambda t: t.update(slots=t["node_range"][1:2]), "misaligned"),
    ],
)
def test_the_double_refuses_a_wrong_binding(folder, monkeypatch, spoil, message):
    engine = engines.open_engine(folder, engines.DOUBLE)
    executor = engines.executor_of(engine)

    def launch(profile, tensors, launch=executor.launch):
        spoil(tensors)
        launch(profile, tensors)

    monkeypatch.setattr(executor, "launch", launch)
    with pytest.raises(RedraftError, match=message):
        engine.generate([[1, 2]])


def test_a_plan_that_will_not_load_gives_the_cause_and_the_command(
    checkpoint, drafter, tmp_path, monkeypatch
):
    def foreign_plan(folder, *_):
        (folder / "model.plan").write_bytes(b"\xff from another TensorRT")
        return double.CompiledPlan("9.9")

    monkeypatch.setattr(double, "compile_plan", foreign_plan)
    folder = engines.build(checkpoint, tmp_path / "engine", engines.DOUBLE, drafter, chunk=16)
    with pytest.raises(RedraftError, match="made by 9.9 for sm_89.*not compatible") as caught:
        engines.open_engine(folder, engines.DOUBLE)
    assert "driver" not in str(caught.value)
    assert (
        str(caught.value).splitlines()[-1].startswith(f"redraft build {checkpoint} --out {folder}")
    )


def test_a_missing_library_is_named(folder):
    with (
        engines.running_on(engines.DOUBLE),
        mock.patch.dict(sys.modules, tensorrt=None),
        pytest.raises(RedraftError, match="which is not installed.*pip install"),
    ):
        redraft.Engine(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("tensorrt_lean", "cannot start.*driver"),
        pytest.param("tensorrt_rtx", "cannot", marks=pytest.mark.slow),
    ],
)
def test_a_real_library_with_no_driver_gives_an_error_and_no_crash(folder, library, message):
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    script = (
        f"import sys, redraft, {library}; from redraft.cli import main; "
        "from redraft.runtime.worker.executors import tensorrt as t; "
        "from redraft.runtime.worker.device import Cpu; Cpu.name = 'CPU'; "
        f"t._import_tensorrt = lambda *_: {library}; "
        "t.TensorRTExecutor.open_device = lambda _: Cpu(); main()"
    )
    command = [sys.executable, "-c", script, "run", folder, "--prompt", "a"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 2 and re.search(message, child.stderr)
