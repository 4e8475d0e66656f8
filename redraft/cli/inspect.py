"""`redraft inspect`: an engine's recipe, files and tensors, from its manifest alone."""

from dataclasses import asdict
from itertools import groupby
from string import digits

from redraft.cli.common import AsJson, EngineFolder, print_json, print_table
from redraft.format.manifest import Manifest
from redraft.format.sizes import memory_needed
from redraft.format.tensors import TensorSpec
from redraft.progress import human_size

_UNSET_VALUES = ("", "None", "False")

# The cells of a table. The first row is its header.
Rows = list[tuple[str, ...]]


def inspect(folder: EngineFolder, as_json: AsJson = False) -> None:
    """Show an engine's recipe, files and tensors."""
    manifest = Manifest.read(folder)
    if as_json:
        print_json(asdict(manifest) | {"memory": memory_needed(manifest)})
        return
    tables = {
        "Recipe": _recipe_rows(manifest),
        "Files": _file_rows(manifest),
        "Memory": _memory_rows(manifest),
        "Inputs": _tensor_rows(manifest.signature.inputs),
        "Outputs": _tensor_rows(manifest.signature.outputs),
        "Profiles": _profile_rows(manifest),
    }
    for title, rows in tables.items():
        print_table(title, rows)


def _recipe_rows(manifest: Manifest) -> Rows:
    """The build's options that are set, the GPUs that it is for, and its libraries' versions."""
    proved_on = manifest.proved_on
    if manifest.gpu_targets and not proved_on:
        proved_on = "no GPU: it is unproved"
    settings = {
        **asdict(manifest.recipe),
        "end_tokens": ", ".join(str(token) for token in manifest.end_tokens),
        "gpu_targets": ", ".join(manifest.gpu_targets),
        "proved_on": proved_on or "",
        **manifest.libraries,
    }
    rows: Rows = [("setting", "value")]
    for name, value in settings.items():
        if str(value) not in _UNSET_VALUES:
            rows.append((name, str(value)))
    return rows


def _file_rows(manifest: Manifest) -> Rows:
    rows = [(name, human_size(record.size)) for name, record in manifest.files.items()]
    return [("file", "size"), *rows]


def _memory_rows(manifest: Manifest) -> Rows:
    sizes = memory_needed(manifest)
    sizes["in all, less activations"] = sum(sizes.values())
    heading = f"on each of {manifest.ranks} ranks" if manifest.ranks > 1 else "size"
    rows = [(part, human_size(size)) for part, size in sizes.items()]
    return [("part", heading), *rows]


def _tensor_rows(specs: tuple[TensorSpec, ...]) -> Rows:
    """A row for each tensor. Numbered tensors of one shape share one: past_key_value_{0..31}."""
    unnumbered = [spec for spec in specs if _stem(spec) == spec.name]
    numbered = sorted((spec for spec in specs if _stem(spec) != spec.name), key=_stem)
    rows: Rows = [("name", "dtype", "shape", "role")]
    groups = groupby(unnumbered + numbered, key=lambda spec: (_stem(spec), spec.axes))
    for (stem, axes), group in groups:
        first, *others = group
        name = first.name
        if others:
            first_number = first.name.removeprefix(stem)
            last_number = others[-1].name.removeprefix(stem)
            name = f"{stem}{{{first_number}..{last_number}}}"
        shape = ", ".join(str(axis) for axis in axes)
        rows.append((name, first.dtype, f"[{shape}]", first.role))
    return rows


def _stem(spec: TensorSpec) -> str:
    """A tensor's name without the layer's number at its end."""
    return spec.name.rstrip(digits)


def _profile_rows(manifest: Manifest) -> Rows:
    """The range of each dynamic axis, with a column for each optimization profile."""
    profiles = manifest.signature.profiles
    rows: Rows = [("axis", *profiles)]
    for axis in manifest.signature.largest:
        ranges = [f"{profile[axis].min} to {profile[axis].max}" for profile in profiles.values()]
        rows.append((axis, *ranges))
    return rows
