"""Timing one step, layer by layer, with each back end's own profiler."""

import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.profiler import profile

from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.plugins.cpu.empty_stages import SWITCH_PREFIX
from redraft.plugins.stages import STAGES
from redraft.runtime.worker.executors import Executor
from redraft.tools.profiling.samples import SampleStep
from redraft.tools.profiling.trtexec import LayerTime, StepTiming, with_origins

_WARM_UPS = 4  # A CUDA graph is captured within the first few launches.
_RUNS = 8


def time_step(
    manifest: Manifest, folder: Path, executor: Executor, sample: SampleStep
) -> StepTiming:
    """Time the whole step with no profiler attached, and then each layer with one."""
    times_ms = []
    for _ in range(_WARM_UPS + _RUNS):
        started = time.perf_counter()
        executor.launch(sample.profile, sample.tensors)
        executor.device.synchronize()
        times_ms.append(1000 * (time.perf_counter() - started))
    layers = _PROFILERS[manifest.recipe.backend](manifest, folder, executor, sample)
    return StepTiming(statistics.median(times_ms[_WARM_UPS:]), layers)


def _profile_onnxruntime(
    manifest: Manifest, folder: Path, executor: Any, sample: SampleStep
) -> list[LayerTime]:
    """Time each node, in a second session that writes a trace. Its first run is a warm-up."""
    with tempfile.TemporaryDirectory() as scratch:
        traced = type(executor)(manifest, folder, executor.device, Path(scratch, "trace"))
        for _ in range(1 + _RUNS):
            traced.launch(sample.profile, sample.tensors)
        try:
            events = json.loads(Path(traced.session.end_profiling()).read_bytes())
        except ValueError as cause:  # ONNX Runtime reports nothing when a write fails.
            raise EngineError(
                f"ONNX Runtime could not write its whole profile in {Path(scratch).parent}. Free "
                "some space or set TMPDIR, or raise the limit on the size of a file (ulimit -f)."
            ) from cause
    run_starts = [event["ts"] for event in events if event["name"] == "model_run"]
    nodes = [event for event in events if event["cat"] == "Node" and event["ts"] >= run_starts[1]]
    nodes = [node for node in nodes if not node["name"].startswith(SWITCH_PREFIX)]
    # The profiler adds as much to each node as most of them take. A Reshape does no work, and so
    # shows how much that is.
    reshapes = [node for node in nodes if node["args"]["op_name"] == "Reshape"]
    overhead_us = statistics.median(node["dur"] for node in reshapes)
    return [
        LayerTime(node["name"], max(node["dur"] - overhead_us, 0) / 1000 / _RUNS) for node in nodes
    ]


def _profile_torch(
    manifest: Manifest, folder: Path, executor: Any, sample: SampleStep
) -> list[LayerTime]:
    """Time the ranges that the step marks with its stages' names."""
    with profile() as trace:
        for _ in range(_RUNS):
            executor.run(sample.tensors)  # `launch` may replay a CUDA graph, which has no ranges.
        executor.device.synchronize()
    on_gpu = executor.device.torch_device.type == "cuda"
    layers = []
    for event in trace.events() or ():
        if event.name in STAGES and event.device_type.name == "CPU":
            microseconds = event.device_time_total if on_gpu else event.cpu_time_total
            layers.append(LayerTime(f"{event.name}/", microseconds / 1000 / _RUNS))
    return layers


def _profile_tensorrt(
    manifest: Manifest, folder: Path, executor: Any, sample: SampleStep
) -> list[LayerTime]:
    """Time each of the plan's layers, in a new execution context with an IProfiler attached."""
    trt = executor.trt
    ms_by_layer: dict[str, float] = defaultdict(float)

    class Profiler(trt.IProfiler):  # type: ignore[misc, name-defined]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            ms_by_layer[layer_name] += ms / _RUNS

    context = executor.new_context(sample.profile)
    profiler = Profiler()
    context.inner.nvtx_verbosity = trt.ProfilingVerbosity.DETAILED
    context.launch(sample.tensors)  # This is a warm-up, so the profiler is attached after it.
    context.inner.profiler = profiler
    for _ in range(_RUNS):
        context.launch(sample.tensors)
        executor.device.synchronize()

    inspector = executor.engine.create_engine_inspector()
    inspector.execution_context = context.inner
    layer_info = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    layers = [LayerTime(name, ms) for name, ms in ms_by_layer.items()]
    return with_origins(layers, json.loads(layer_info, strict=False))


_PROFILERS: dict[str, Callable[[Manifest, Path, Any, SampleStep], list[LayerTime]]] = {
    "onnxruntime": _profile_onnxruntime,
    "torch": _profile_torch,
    "tensorrt": _profile_tensorrt,
}
