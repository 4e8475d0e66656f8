"""The child process of plan.py: reads a job on standard input, writes a plan and a report."""

import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from polygraphy import config as settings
from polygraphy.backend import trt as backend
from polygraphy.exception import PolygraphyException
from polygraphy.logger import G_LOGGER


def compile_job(job: dict[str, Any], log: list[str], *, decompose: bool) -> dict[str, Any]:
    trt = importlib.import_module(_library())
    builder, network, parser = backend.network_from_onnx_path(job["graph"], strongly_typed=True)
    if decompose:
        backend.set_decomposable_attentions((builder, network, parser))
    tensors = [network.get_input(i) for i in range(network.num_inputs)]
    tensors += [network.get_output(i) for i in range(network.num_outputs)]
    found = {tensor.name: (tensor.dtype.name, list(tensor.shape)) for tensor in tensors}

    profiles = [backend.Profile() for _ in job["profiles"]]
    for profile, shapes in zip(profiles, job["profiles"], strict=True):
        for name, bounds in shapes.items():
            profile.add(name, *map(tuple, bounds))
    options = {"profiles": profiles, "builder_optimization_level": job["opt_level"]}
    if job["workspace"]:
        options["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: job["workspace"]}
    if settings.USE_TENSORRT_RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        config = CreateConfigRTX(**options, **_rtx_targets(job["targets"]))(builder, network)
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # without it, no CUDA graphs
        timings = None  # touching its timing cache would make it look for a GPU
    else:
        config = backend.CreateConfig(**options)(builder, network)
        timings = load_timings(config, Path(job["timing_cache"]))
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    log.clear()
    with backend.engine_bytes_from_network((builder, network, parser), config) as plan:
        Path(job["plan"]).write_bytes(plan)
    if timings is not None:
        save_timings(config, Path(job["timing_cache"]))
    Path(job["log"]).write_text("\n".join(log))
    return {"tensors": found, "fusion_failed": decompose, "version": trt.__version__}


def load_timings(config: Any, path: Path) -> Any:
    """Give `config` the stored timings, unless they are damaged or of another GPU or version."""
    with suppress(OSError, RuntimeError):
        stored = config.create_timing_cache(path.read_bytes())
        if stored is not None and config.set_timing_cache(stored, ignore_mismatch=False):
            return stored
    empty = config.create_timing_cache(b"")
    config.set_timing_cache(empty, ignore_mismatch=False)
    return empty


def save_timings(config: Any, path: Path) -> None:
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):  # the next build will only be slower
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(config.get_timing_cache().serialize())
        partial.replace(path)


def _rtx_targets(targets: list[str]) -> dict[str, Any]:
    if targets == ["current"]:
        return {"use_gpu": True}
    numbers = [divmod(int(target.removeprefix("sm_")), 10) for target in targets]
    return {"compute_capabilities": numbers}


def _library() -> str:
    return "tensorrt_rtx" if settings.USE_TENSORRT_RTX else "tensorrt"


def main() -> None:
    job = json.load(sys.stdin)
    errors: list[str] = []
    log: list[str] = []  # TensorRT's verbose messages, which list the plan's kernels
    G_LOGGER.extra_verbose = lambda message, *args, **kwargs: log.append(str(message))
    G_LOGGER.error = lambda message, *args, **kwargs: errors.append(str(message))
    try:
        try:
            report = compile_job(job, log, decompose=False)
        except PolygraphyException:
            # Which attention kernels exist varies with the library and the GPU.
            if not any("attention" in error.lower() for error in errors):
                raise
            errors.clear()
            report = compile_job(job, log, decompose=True)
    except PolygraphyException as failure:
        # The parser gives its reason after a dump of the node. Otherwise the first error is the
        # cause, and without a GPU a line about the driver often follows it.
        reasons = [error for error in errors if error.startswith("In node")]
        report = {"error": " ".join([*reasons, *errors, str(failure)][0].split())}
    except OSError as failure:
        if failure.errno is None:
            raise
        report = {"errno": failure.errno}
    partial = Path(job["report"]).with_suffix(".partial")  # so that a report is whole or absent
    partial.write_text(json.dumps(report))
    partial.replace(job["report"])


if __name__ == "__main__":
    main()
