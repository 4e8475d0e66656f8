"""Compiling model.onnx to a TensorRT plan, in a process of its own.

Polygraphy picks its TensorRT once per process, and a compile is one native call that cannot be
interrupted. In a child, neither binds the caller, and TensorRT's memory is returned at the end.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from redraft import backends
from redraft.backends import RTX
from redraft.builder.tensorrt.kernel_log import read_kernel_log
from redraft.builder.tensorrt.targets import rtx_targets
from redraft.errors import PlanError
from redraft.format.kernel_list import write_kernels
from redraft.format.manifest import GRAPH, KERNELS, PLAN
from redraft.format.paths import cache_folder, system_error
from redraft.format.recipe import Recipe
from redraft.format.tensors import Signature

_TENSORRT_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT8": "int8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_PROGRESS_PREFIX = "redraft-progress:"  # marks such lines on the child's standard error


class CompiledPlan(NamedTuple):
    version: str  # TensorRT's
    fusion_failed: bool = False  # so attention was compiled as separate ops


def compile_plan(
    folder: Path,
    signature: Signature,
    library: str,
    recipe: Recipe,
    show_progress: Callable[[float], None] = lambda share: None,
) -> CompiledPlan:
    """Write the plan and its list of kernels beside the ONNX graph in `folder`.

    `show_progress` is called with the share of the work that is done, from 0 to 1.
    """
    profiles = [
        {spec.name: spec.bounds(profile) for spec in signature.inputs}
        for profile in signature.profiles.values()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        log_path = Path(scratch, "log.txt")
        job = {
            "graph": str(folder / GRAPH),
            "plan": str(folder / PLAN),
            "report": str(Path(scratch, "report.json")),
            "log": str(log_path),
            "profiles": profiles,
            "targets": rtx_targets(recipe),
            "opt_level": recipe.opt_level,
            "workspace": int(recipe.workspace * 1e9) if recipe.workspace else None,
            "timing_cache": str(timing_cache_path()),
            "progress_prefix": _PROGRESS_PREFIX,
        }
        report = _run_compiler(job, library, show_progress)
        if "errno" in report:
            raise OSError(report["errno"], os.strerror(report["errno"]), job["plan"])
        if "error" in report:
            remedy = "Raise --workspace, try" if recipe.workspace else "Try"
            raise PlanError(
                f"TensorRT could not compile the step: {report['error']}",
                f"{remedy} another --dtype, or --backend torch.",
            )
        log = log_path.read_text()
    check_network(report["tensors"], signature)
    if kernels := read_kernel_log(log, signature):
        write_kernels(kernels, folder / KERNELS)
    return CompiledPlan(report["version"], report["fusion_failed"])


def _run_compiler(
    job: dict[str, Any], library: str, show_progress: Callable[[float], None]
) -> dict[str, Any]:
    """Run plan_compiler.py on the job, and return its report. Raise if it leaves none."""
    with subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("plan_compiler.py"))],
        env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1" if library == RTX else "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as child:
        try:
            last_error = _follow(child, job, show_progress)
        except BaseException:
            child.kill()
            raise
    report_path = Path(job["report"])
    if report_path.exists():
        return json.loads(report_path.read_text())
    os_error = system_error(RuntimeError(last_error))
    if os_error:  # the report could not be written
        raise OSError(os_error.errno, os_error.strerror, str(report_path))
    raise PlanError(
        f"TensorRT stopped with status {child.returncode}. {last_error}",
        "If memory ran out, use --quantize, a 16-bit --dtype, or a lower --max-batch-size.",
    )


def _follow(
    child: subprocess.Popen[str], job: dict[str, Any], show_progress: Callable[[float], None]
) -> str:
    """Send the job, and show the child's progress until it ends. Return its last other line."""
    assert child.stdin is not None and child.stderr is not None
    with suppress(BrokenPipeError), child.stdin:  # if it has ended already, its last line says why
        json.dump(job, child.stdin)
    last_line = ""
    for line in child.stderr:
        if line.startswith(_PROGRESS_PREFIX):
            with suppress(ValueError):  # one of TensorRT's threads wrote into the line
                show_progress(float(line.removeprefix(_PROGRESS_PREFIX)))
        elif line.strip():
            last_line = line.strip()
    return last_line


def timing_cache_path() -> Path:
    """Standard TensorRT's measurements of its kernels, which every build on this GPU shares."""
    return cache_folder() / f"timing-{backends.gpu_target() or 'sm_'}.cache"


def check_network(network: dict[str, tuple[str, list[int]]], signature: Signature) -> None:
    """The network that TensorRT parsed must have the tensors that the manifest will declare.

    `network` gives the dtype and the shape of each input and output, with -1 for a dynamic size.
    """
    declared = signature.tensors
    unmatched = sorted(network.keys() ^ declared.keys())
    if unmatched:
        raise PlanError(f"TensorRT's network and the manifest do not both have {unmatched[0]}.")
    for name, (dtype, shape) in network.items():
        spec = declared[name]
        declared_shape = [-1 if isinstance(axis, str) else axis for axis in spec.axes]
        if _TENSORRT_DTYPES.get(dtype) != spec.dtype or shape != declared_shape:
            raise PlanError(
                f"TensorRT's network has {name} as {dtype} {shape}, but the manifest declares "
                f"{spec.dtype} {declared_shape}."
            )
