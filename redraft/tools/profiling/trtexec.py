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
from redraft.tools.profiling.samples import Sample

# It splits a list of inputs at these, and has no way to escape them.
UNQUOTABLE = ",:'"
SCRIPT = "profile.sh"
_RESULTS = {"--exportProfile": "profile", "--exportTimes": "times", "--exportLayerInfo": "layers"}


class Timed(NamedTuple):
    step_ms: float  # with no profiler attached
    layers: list[tuple[str, float]]  # each one's names and its milliseconds


def program(manifest: Manifest) -> str:
    return "tensorrt_rtx" if backends.RTX in manifest.libraries else "trtexec"


def write_inputs(manifest: Manifest, sample: Sample, out: Path) -> dict[str, Path]:
    """Raw bytes. Caches of one shape have the same values, so they share a file."""
    (out / sample.name).mkdir(parents=True, exist_ok=True)
    files: dict[str, Path] = {}
    for spec in manifest.signature.inputs:
        size = sample.tensors[spec.name].numel()
        name = f"{spec.role}-{size}" if spec.role in ("cache", "state") else spec.name
        path = out / sample.name / f"{name}.bin"
        if path not in files.values():
            path.write_bytes(
                sample.tensors[spec.name].cpu().flatten().view(torch.uint8).numpy().data
            )
        files[spec.name] = path
    return files


def command(manifest: Manifest, plan: Path, sample: Sample, files: dict[str, Path]) -> list[str]:
    signature, results = manifest.signature, next(iter(files.values())).parent
    dynamic = [s.name for s in signature.inputs if any(isinstance(axis, str) for axis in s.axes)]
    shapes = (f"{name}:{'x'.join(map(str, sample.tensors[name].shape))}" for name in dynamic)
    # It wants at least a byte from each file, and an empty input needs none.
    loaded = (f"{name}:{path}" for name, path in files.items() if sample.tensors[name].numel())
    return [
        program(manifest),
        f"--loadEngine={plan}",
        f"--useProfile={list(signature.profiles).index(sample.profile)}",
        f"--shapes={','.join(shapes)}",
        f"--loadInputs={','.join(loaded)}",
        "--allocationStrategy=profile",  # a TensorRT-RTX plan wants its memory from the caller
        *("--dumpProfile", "--profilingVerbosity=detailed"),
        *(f"{flag}={results / name}.json" for flag, name in _RESULTS.items()),
    ]


def portable_command(
    manifest: Manifest, plan: Path, sample: Sample, files: dict[str, Path], out: Path
) -> list[str]:
    """With paths that are relative to `out`."""
    relative = {name: path.relative_to(out) for name, path in files.items()}
    return command(manifest, Path(os.path.relpath(plan, out)), sample, relative)


def write_script(commands: list[list[str]], out: Path) -> None:
    lines = ["#!/bin/sh", "set -e", 'cd "$(dirname "$0")"', *map(shlex.join, commands)]
    (out / SCRIPT).write_text("\n".join(lines) + "\n")
    (out / SCRIPT).chmod(0o755)


def run(words: list[str], results: Path) -> Timed:
    paths, log = [results / f"{name}.json" for name in _RESULTS.values()], results / "log.txt"
    for path in paths:
        path.unlink(missing_ok=True)
    with log.open("wb") as file:
        status = subprocess.run(words, stdout=file, stderr=subprocess.STDOUT).returncode
    if status:
        errors = [line for line in log.read_text(errors="replace").splitlines() if "[E]" in line]
        raise EngineError(
            f"{words[0]} stopped with status {status}. {''.join(errors[:1])} See {log}"
        )
    try:
        profile, times, layers = (json.loads(path.read_bytes(), strict=False) for path in paths)
        steps = sorted(entry["computeMs"] for entry in times)
        named = [(entry["name"], entry["averageMs"]) for entry in profile if "name" in entry]
        return Timed(steps[len(steps) // 2], with_origins(named, layers))
    except (OSError, ValueError, LookupError, TypeError) as cause:
        raise EngineError(f"Cannot read what {words[0]} wrote ({cause!r}). See {log}") from cause


def with_origins(layers: list[tuple[str, float]], information: Any) -> list[tuple[str, float]]:
    """A fused layer's name tells nothing, so add the ONNX nodes that it was made from."""
    described = [layer for layer in information["Layers"] if isinstance(layer, dict)]
    origins = {layer["Name"]: layer.get("Metadata", "") for layer in described}
    return [(f"{name} {origins.get(name, '')}", ms) for name, ms in layers]
