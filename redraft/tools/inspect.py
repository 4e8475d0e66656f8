"""An engine's recipe and tensors, from its manifest alone."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from string import digits
from typing import Any

from redraft.format.manifest import Manifest
from redraft.format.sizes import memory_needed
from redraft.format.tensors import TensorSpec
from redraft.progress import human_size

_UNSET = ("", "None", "False")

Rows = list[tuple[str, ...]]


def describe(folder: Path) -> dict[str, Rows]:
    """Tables by title. The first row of each is its header."""
    manifest = Manifest.read(folder)
    signature, profiles = manifest.signature, manifest.signature.profiles
    facts = {
        **asdict(manifest.recipe),
        "end_tokens": ", ".join(map(str, manifest.end_tokens)),
        "gpu_targets": ", ".join(manifest.gpu_targets),
        "proved_on": manifest.proved_on
        or ("no GPU: it is unproved" if manifest.gpu_targets else ""),
        **manifest.libraries,
    }
    axes = [
        (axis, *(f"{profile[axis].min} to {profile[axis].max}" for profile in profiles.values()))
        for axis in signature.largest
    ]
    return {
        "Recipe": [
            ("setting", "value"),
            *((k, str(v)) for k, v in facts.items() if str(v) not in _UNSET),
        ],
        "Files": [("file", "size"), *((k, human_size(v.size)) for k, v in manifest.files.items())],
        "Memory": _memory_rows(manifest),
        "Inputs": _tensor_rows(signature.inputs),
        "Outputs": _tensor_rows(signature.outputs),
        "Profiles": [("axis", *profiles), *axes],
    }


def described_as_json(folder: Path) -> dict[str, Any]:
    manifest = Manifest.read(folder)
    return asdict(manifest) | {"memory": memory_needed(manifest)}


def _memory_rows(manifest: Manifest) -> Rows:
    sizes = memory_needed(manifest)
    sizes["in all, less activations"] = sum(sizes.values())
    heading = f"on each of {manifest.ranks} ranks" if manifest.ranks > 1 else "size"
    return [("part", heading), *((part, human_size(size)) for part, size in sizes.items())]


def _tensor_rows(specs: tuple[TensorSpec, ...]) -> Rows:
    # A run of caches of one shape takes one row: past_key_value_{0..31}.
    named, ordered = [], sorted(specs, key=lambda s: s.name.rstrip(digits) * s.name[-1].isdigit())
    for _, run in groupby(ordered, lambda s: (s.name.rstrip(digits), s.axes)):
        first, *others = run
        stem = first.name.rstrip(digits)
        span = (spec.name.removeprefix(stem) for spec in (first, *others[-1:]))
        named.append((f"{stem}{{{'..'.join(span)}}}" if others else first.name, first))
    rows = [(name, s.dtype, f"[{', '.join(map(str, s.axes))}]", s.role) for name, s in named]
    return [("name", "dtype", "shape", "role"), *rows]
