"""The memory that an engine's tensors take on one rank, from its manifest alone."""

import math

from redraft.format.manifest import GRAPH_DATA, Manifest
from redraft.format.tensors import Role, Signature, TensorSpec

_ITEM_BYTES = {
    "int64": 8,
    "int32": 4,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1,
    "bool": 1,
}


def largest_size(spec: TensorSpec, signature: Signature) -> int:
    return max(math.prod(spec.bounds(profile)[2]) for profile in signature.profiles.values())


def largest_bytes(spec: TensorSpec, signature: Signature) -> int:
    return largest_size(spec, signature) * _ITEM_BYTES[spec.dtype]


def memory_needed(manifest: Manifest) -> dict[str, int]:
    """Bytes on the first rank, which also has any draft model. Activations come on top."""
    graphs = [graph for graph in (manifest, manifest.draft_model) if graph]
    weights = [graph.weight_bytes for graph in graphs]
    if manifest.narrowed_bytes:  # so the files are not what the step's own tensors would take
        weights = [manifest.files[graph.prefix + GRAPH_DATA].size for graph in graphs]
    return {
        "weights": sum(weights),
        "cache": sum(map(cache_bytes, graphs)),
        "buffers": buffer_bytes(manifest),
    }


def cache_bytes(manifest: Manifest) -> int:
    return _bytes_with_role(manifest, "cache")


def buffer_bytes(manifest: Manifest) -> int:
    """Of the large ones: the logits, any recurrent states, and the settings."""
    results = sum(_bytes_with_role(g, "result") for g in (manifest, manifest.draft_model) if g)
    roles: tuple[Role, ...] = ("setting", "table", "state", "fresh", "scratch")
    return results + sum(_bytes_with_role(manifest, role) for role in roles)


def _bytes_with_role(manifest: Manifest, role: Role) -> int:
    signature = manifest.signature
    specs = [spec for spec in signature.tensors.values() if spec.role == role]
    specs = [spec for spec in specs if role == "fresh" or not spec.feeds]  # or it is an input too
    return sum(largest_bytes(spec, signature) for spec in specs)
