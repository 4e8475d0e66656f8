"""Profiling a plan with NVIDIA's own program: its input files, its command, and what it writes."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from redraft import backends
from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.tools.profiling.samples import SampleStep

# trtexec splits a list of inputs at these characters, and has no way to escape them.
UNQUOTABLE = ",:'"
SCRIPT = "profile.sh"
_REPORT_FILES = {
    "--exportProfile": "profile.json",
    "--exportTimes": "times.json",
    "--exportLayerInfo": "layers.json",
}


class LayerTime(NamedTuple):
    name: str  # It mentions the stage of each node that the layer was made from, as in "mlp/".
    ms: float


class StepTiming(NamedTuple):
    step_ms: float  # with no profiler attached
    layers: list[LayerTime]


def program(manifest: Manifest) -> str:
    """The name of the program that can load this plan. TensorRT-RTX has its own trtexec."""
    return "tensorrt_rtx" if backends.RTX in manifest.libraries else "trtexec"


def write_inputs(manifest: Manifest, sample: SampleStep, out: Path) -> dict[str, Path]:
    """Write each input as raw bytes, and return its file by the input's name.

    Caches of one size have the same values, so they share a file.
    """
    folder = out / sample.name
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, Path] = {}
    for spec in manifest.signature.inputs:
        tensor = sample.tensors[spec.name]
        stem = f"{spec.role}-{tensor.numel()}" if spec.role in ("cache", "state") else spec.name
        path = folder / f"{stem}.bin"
        if path not in files.values():
            path.write_bytes(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        files[spec.name] = path
    return files


def command(
    manifest: Manifest, plan: Path, sample: SampleStep, files: dict[str, Path]
) -> list[str]:
    """The command that times a step on the input `files`, and writes its reports beside them."""
    signature = manifest.signature
    report_folder = next(iter(files.values())).parent
    shapes = []
    for spec in signature.inputs:
        is_dynamic = any(isinstance(axis, str) for axis in spec.axes)
        if is_dynamic:
            sizes = "x".join(str(size) for size in sample.tensors[spec.name].shape)
            shapes.append(f"{spec.name}:{sizes}")
    # trtexec refuses an empty file, and an empty input needs none.
    inputs = [f"{name}:{path}" for name, path in files.items() if sample.tensors[name].numel()]
    return [
        program(manifest),
        f"--loadEngine={plan}",
        f"--useProfile={list(signature.profiles).index(sample.profile)}",
        f"--shapes={','.join(shapes)}",
        f"--loadInputs={','.join(inputs)}",
        "--allocationStrategy=profile",  # A TensorRT-RTX plan wants its memory from the caller.
        "--dumpProfile",
        "--profilingVerbosity=detailed",
        *(f"{flag}={report_folder / name}" for flag, name in _REPORT_FILES.items()),
    ]


def portable_command(
    manifest: Manifest, plan: Path, sample: SampleStep, files: dict[str, Path], out: Path
) -> list[str]:
    """The same as `command`, with paths that are relative to `out`."""
    relative_files = {name: path.relative_to(out) for name, path in files.items()}
    return command(manifest, Path(os.path.relpath(plan, out)), sample, relative_files)


def write_script(commands: list[list[str]], out: Path) -> None:
    """Write a shell script in `out` that runs the commands from that folder."""
    lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
    script = out / SCRIPT
    script.write_text("\n".join(lines) + "\n")
    script.chmod(0o755)


def run(argv: list[str], report_folder: Path) -> StepTiming:
    """Run a `command`, and read the reports that it writes."""
    reports = [report_folder / name for name in _REPORT_FILES.values()]
    for path in reports:
        path.unlink(missing_ok=True)
    log = report_folder / "log.txt"
    with log.open("wb") as file:
        status = subprocess.run(argv, stdout=file, stderr=subprocess.STDOUT).returncode
    if status:
        log_lines = log.read_text(errors="replace").splitlines()
        first_error = next((line for line in log_lines if "[E]" in line), "")
        raise EngineError(f"{argv[0]} stopped with status {status}. {first_error} See {log}")

    try:
        profile, times, layer_info = (
            json.loads(path.read_bytes(), strict=False) for path in reports
        )
        times_ms = sorted(entry["computeMs"] for entry in times)
        median_ms = times_ms[len(times_ms) // 2]
        layers = [LayerTime(row["name"], row["averageMs"]) for row in profile if "name" in row]
        return StepTiming(median_ms, with_origins(layers, layer_info))
    except (OSError, ValueError, LookupError, TypeError) as cause:
        raise EngineError(f"Cannot read what {argv[0]} wrote ({cause!r}). See {log}") from cause


def with_origins(layers: list[LayerTime], layer_info: Any) -> list[LayerTime]:
    """Add to each layer's name the ONNX nodes that it was made from, which tell its stage.

    `layer_info` is the engine inspector's JSON.
    """
    described = [layer for layer in layer_info["Layers"] if isinstance(layer, dict)]
    origins = {layer["Name"]: layer.get("Metadata", "") for layer in described}
    return [LayerTime(f"{name} {origins.get(name, '')}", ms) for name, ms in layers]
