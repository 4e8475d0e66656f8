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

# Nearly all of a compile's time goes to this phase, which has a few steps for each profile.
_LONGEST_PHASE = "Computing profile costs"


def compile_job(job: dict[str, Any], log: list[str], *, decompose: bool) -> dict[str, Any]:
    """Write the plan and the log, and return the report. `log` fills as TensorRT works.

    With `decompose`, attention that has no fused kernel is compiled as separate ops.
    """
    trt = importlib.import_module("tensorrt_rtx" if settings.USE_TENSORRT_RTX else "tensorrt")
    builder, network, parser = backend.network_from_onnx_path(job["graph"], strongly_typed=True)
    if decompose:
        backend.set_decomposable_attentions((builder, network, parser))
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    outputs = [network.get_output(index) for index in range(network.num_outputs)]
    tensors = {tensor.name: (tensor.dtype.name, list(tensor.shape)) for tensor in inputs + outputs}

    options = {
        "profiles": [_profile(bounds) for bounds in job["profiles"]],
        "builder_optimization_level": job["opt_level"],
    }
    if job["workspace"]:
        options["memory_pool_limits"] = {trt.MemoryPoolType.WORKSPACE: job["workspace"]}
    if settings.USE_TENSORRT_RTX:
        from polygraphy.backend.tensorrt_rtx import CreateConfigRTX

        config = CreateConfigRTX(**options, **_rtx_target_options(job["targets"]))(builder, network)
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # without it, no CUDA graphs
        timings = None  # touching its timing cache would make it look for a GPU
    else:
        config = backend.CreateConfig(**options)(builder, network)
        timings = load_timings(config, Path(job["timing_cache"]))
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    config.progress_monitor = _progress_monitor(trt, job["progress_prefix"])

    log.clear()
    with backend.engine_bytes_from_network((builder, network, parser), config) as plan:
        Path(job["plan"]).write_bytes(plan)
    if timings is not None:
        save_timings(config, Path(job["timing_cache"]))
    Path(job["log"]).write_text("\n".join(log))
    return {"tensors": tensors, "fusion_failed": decompose, "version": trt.__version__}


def _progress_monitor(trt: Any, prefix: str) -> Any:
    """A monitor that prints the share of the work that is done, as lines on standard error."""

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        steps = 1

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            if phase_name == _LONGEST_PHASE:
                self.steps = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name == _LONGEST_PHASE:
                print(f"{prefix}{(step + 1) / self.steps}", file=sys.stderr, flush=True)
            return True  # False would cancel the build

        def phase_finish(self, phase_name: str) -> None:
            pass

    return Monitor()


def _profile(bounds: dict[str, list[list[int]]]) -> Any:
    """An optimisation profile, from each input's smallest, most usual and largest shape."""
    profile = backend.Profile()
    for name, (smallest, usual, largest) in bounds.items():
        profile.add(name, min=tuple(smallest), opt=tuple(usual), max=tuple(largest))
    return profile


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
    """Replace the file in one step, since another build may be reading it."""
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):  # the next build will only be slower
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(config.get_timing_cache().serialize())
        partial.replace(path)


def _rtx_target_options(targets: list[str]) -> dict[str, Any]:
    if targets == ["current"]:
        return {"use_gpu": True}
    capabilities = [divmod(int(target.removeprefix("sm_")), 10) for target in targets]
    return {"compute_capabilities": capabilities}


def _compile_fused_or_decomposed(
    job: dict[str, Any], log: list[str], errors: list[str]
) -> dict[str, Any]:
    """Which attention kernels exist varies with the library and the GPU, so try for them first."""
    try:
        return compile_job(job, log, decompose=False)
    except PolygraphyException:
        if not any("attention" in error.lower() for error in errors):
            raise
        errors.clear()
        return compile_job(job, log, decompose=True)


def _cause(errors: list[str], failure: Exception) -> str:
    """The one of TensorRT's errors that explains the failure, on one line."""
    # The parser gives its reason after a dump of the node. Otherwise the first error is the
    # cause, and without a GPU a line about the driver often follows it.
    parser_reasons = [error for error in errors if error.startswith("In node")]
    best_first = [*parser_reasons, *errors, str(failure)]
    return " ".join(best_first[0].split())


def main() -> None:
    job = json.load(sys.stdin)
    errors: list[str] = []
    log: list[str] = []  # TensorRT's verbose messages, which list the plan's kernels
    G_LOGGER.extra_verbose = lambda message, *args, **kwargs: log.append(str(message))
    G_LOGGER.error = lambda message, *args, **kwargs: errors.append(str(message))
    try:
        report = _compile_fused_or_decomposed(job, log, errors)
    except PolygraphyException as failure:
        report = {"error": _cause(errors, failure)}
    except OSError as failure:
        if failure.errno is None:
            raise
        report = {"errno": failure.errno}
    partial = Path(job["report"]).with_suffix(".partial")  # so that a report is whole or absent
    partial.write_text(json.dumps(report))
    partial.replace(job["report"])


if __name__ == "__main__":
    main()
