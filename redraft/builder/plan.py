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

from redraft.backends import RTX, RTX_TARGETS
from redraft.errors import BuildError
from redraft.manifest import GRAPH, PLAN
from redraft.tensors import Signature

_TENSORRT_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "BF16": "bfloat16",
    "INT64": "int64",
    "BOOL": "bool",
}


class Compiled(NamedTuple):
    version: str
    gpu_targets: list[str]
    fusion_failed: bool = False


def compile_plan(
    folder: Path, signature: Signature, library: str, gpu: tuple[int, int] | None
) -> Compiled:
    profiles = [
        {spec.name: spec.bounds(profile) for spec in signature.inputs}
        for profile in signature.profiles.values()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        report_path = Path(scratch, "report.json")
        job = {
            "graph": str(folder / GRAPH),
            "plan": str(folder / PLAN),
            "report": str(report_path),
            "profiles": profiles,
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
            raise BuildError(
                f"TensorRT stopped with status {child.returncode}. {last_words} If memory ran out, "
                "use --quantize, a 16-bit --dtype, or a lower --max-batch-size."
            )
        report = json.loads(report_path.read_text())
    if "errno" in report:
        raise OSError(report["errno"], os.strerror(report["errno"]), job["plan"])
    if "error" in report:
        raise BuildError(
            f"TensorRT could not compile the step: {report['error']} "
            "Try another --dtype, or --backend torch."
        )
    check_network(report["tensors"], signature)
    targets = RTX_TARGETS if library == RTX or gpu is None else [f"sm_{gpu[0]}{gpu[1]}"]
    return Compiled(report["version"], targets, report["fusion_failed"])


def check_network(found: dict[str, tuple[str, list[int]]], signature: Signature) -> None:
    """The network that TensorRT parsed must have the tensors that the manifest will declare."""
    declared = signature.tensors
    if odd := sorted(found.keys() ^ declared.keys()):
        raise BuildError(f"TensorRT's network and the manifest do not both have {odd[0]}.")
    for name, (dtype, shape) in found.items():
        spec = declared[name]
        wanted = [-1 if isinstance(axis, str) else axis for axis in spec.axes]
        if (_TENSORRT_DTYPES.get(dtype), shape) != (spec.dtype, wanted):
            raise BuildError(
                f"TensorRT's network has {name} as {dtype} {shape}, but the manifest declares "
                f"{spec.dtype} {wanted}."
            )
