"""Timing one step, layer by layer, with each back end's own profiler."""

import json
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.profiler import profile

from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.plugins.stages import STAGES
from redraft.runtime.worker.executors import Executor
from redraft.tools.profiling.samples import Sample
from redraft.tools.profiling.trtexec import Timed, with_origins

_WARM_UPS, _RUNS = 4, 8  # a CUDA graph is captured within the first few

Layers = list[tuple[str, float]]


def time_step(manifest: Manifest, folder: Path, executor: Executor, sample: Sample) -> Timed:
    times = []
    for _ in range(_WARM_UPS + _RUNS):
        started = time.perf_counter()
        executor.launch(sample.profile, sample.tensors)
        executor.device.synchronize()
        times.append(1000 * (time.perf_counter() - started))
    layers = _PROFILERS[manifest.recipe.backend](manifest, folder, executor, sample)
    return Timed(statistics.median(times[_WARM_UPS:]), layers)


def _onnxruntime(manifest: Manifest, folder: Path, executor: Any, sample: Sample) -> Layers:
    with tempfile.TemporaryDirectory() as scratch:
        traced = type(executor)(manifest, folder, executor.device, Path(scratch, "trace"))
        for _ in range(1 + _RUNS):
            traced.launch(sample.profile, sample.tensors)
        try:
            events = json.loads(Path(traced.session.end_profiling()).read_bytes())
        except ValueError as cause:  # it says nothing when a write fails
            raise EngineError(
                f"ONNX Runtime could not write its whole profile in {Path(scratch).parent}. Free "
                "some space or set TMPDIR, or raise the limit on the size of a file (ulimit -f)."
            ) from cause
    warm = [event["ts"] for event in events if event["name"] == "model_run"][1]
    nodes = [event for event in events if event["cat"] == "Node" and event["ts"] >= warm]
    # The profiler adds as much to each node as most of them take. A Reshape does no work, and so
    # shows how much that is.
    added = statistics.median(e["dur"] for e in nodes if e["args"]["op_name"] == "Reshape")
    return [(event["name"], max(event["dur"] - added, 0) / 1000 / _RUNS) for event in nodes]


def _torch(manifest: Manifest, folder: Path, executor: Any, sample: Sample) -> Layers:
    with profile() as trace:
        for _ in range(_RUNS):
            executor.run(sample.tensors)  # not as a CUDA graph, inside which there are no ranges
        executor.device.synchronize()
    on_gpu = executor.device.torch_device.type == "cuda"
    return [
        (f"{e.name}/", (e.device_time_total if on_gpu else e.cpu_time_total) / 1000 / _RUNS)
        for e in trace.events() or ()
        if e.name in STAGES and e.device_type.name == "CPU"
    ]


def _tensorrt(manifest: Manifest, folder: Path, executor: Any, sample: Sample) -> Layers:
    trt, totals = executor.trt, Counter[str]()

    class Profiler(trt.IProfiler):  # type: ignore[misc, name-defined]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            totals[layer_name] += ms / _RUNS  # type: ignore[assignment]

    context, profiler = executor.new_context(sample.profile), Profiler()
    context.inner.nvtx_verbosity = trt.ProfilingVerbosity.DETAILED
    context.launch(sample.tensors)
    context.inner.profiler = profiler
    for _ in range(_RUNS):
        context.launch(sample.tensors)
        executor.device.synchronize()
    inspector = executor.engine.create_engine_inspector()
    inspector.execution_context = context.inner
    information = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    return with_origins(list(totals.items()), json.loads(information, strict=False))


_PROFILERS: dict[str, Callable[[Manifest, Path, Any, Sample], Layers]] = {
    "onnxruntime": _onnxruntime,
    "torch": _torch,
    "tensorrt": _tensorrt,
}
