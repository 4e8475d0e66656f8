"""Compiling model.onnx to a TensorRT plan, in a process of its own.

Polygraphy picks its TensorRT once per process, and a compile is one native call that cannot be
interrupted. In a child, neither binds the caller, and TensorRT's memory is returned at the end.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from redraft import backends
from redraft.backends import RTX
from redraft.builder.tensorrt.kernel_log import read_kernel_log
from redraft.builder.tensorrt.targets import asked_of_rtx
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


class Compiled(NamedTuple):
    version: str
    fusion_failed: bool = False


def compile_plan(folder: Path, signature: Signature, library: str, recipe: Recipe) -> Compiled:
    profiles = [
        {spec.name: spec.bounds(profile) for spec in signature.inputs}
        for profile in signature.profiles.values()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        report_path = Path(scratch, "report.json")
        log_path = Path(scratch, "log.txt")
        job = {
            "graph": str(folder / GRAPH),
            "plan": str(folder / PLAN),
            "report": str(report_path),
            "log": str(log_path),
            "profiles": profiles,
            "targets": asked_of_rtx(recipe),
            "opt_level": recipe.opt_level,
            "workspace": recipe.workspace and int(recipe.workspace * 1e9),
            "timing_cache": str(_timing_cache()),
        }
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("plan_compiler.py"))],
            input=json.dumps(job),
            env=os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(library == RTX))},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not report_path.exists():
            last_words = " ".join(child.stderr.strip().splitlines()[-1:])
            if failure := system_error(RuntimeError(last_words)):  # the report could not be written
                raise OSError(failure.errno, failure.strerror, str(report_path))
            raise PlanError(
                f"TensorRT stopped with status {child.returncode}. {last_words}",
                "If memory ran out, use --quantize, a 16-bit --dtype, or a lower --max-batch-size.",
            )
        report = json.loads(report_path.read_text())
        log = log_path.read_text() if "tensors" in report else ""
    if "errno" in report:
        raise OSError(report["errno"], os.strerror(report["errno"]), job["plan"])
    if "error" in report:
        remedy = "Raise --workspace, try" if recipe.workspace else "Try"
        raise PlanError(
            f"TensorRT could not compile the step: {report['error']}",
            f"{remedy} another --dtype, or --backend torch.",
        )
    check_network(report["tensors"], signature)
    if kernels := read_kernel_log(log, signature):
        write_kernels(kernels, folder / KERNELS)
    return Compiled(report["version"], report["fusion_failed"])


def _timing_cache() -> Path:
    """Standard TensorRT's measurements of its kernels, which every build on this GPU shares."""
    return cache_folder() / f"timing-{backends.gpu_target() or 'sm_'}.cache"


def check_network(found: dict[str, tuple[str, list[int]]], signature: Signature) -> None:
    """The network that TensorRT parsed must have the tensors that the manifest will declare."""
    declared = signature.tensors
    if odd := sorted(found.keys() ^ declared.keys()):
        raise PlanError(f"TensorRT's network and the manifest do not both have {odd[0]}.")
    for name, (dtype, shape) in found.items():
        spec = declared[name]
        wanted = [-1 if isinstance(axis, str) else axis for axis in spec.axes]
        if (_TENSORRT_DTYPES.get(dtype), shape) != (spec.dtype, wanted):
            raise PlanError(
                f"TensorRT's network has {name} as {dtype} {shape}, but the manifest declares "
                f"{spec.dtype} {wanted}."
            )
