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
    """Return the most elements that the tensor has in any profile."""
    largest_shapes = [spec.bounds(profile)[-1] for profile in signature.profiles.values()]
    return max(math.prod(shape) for shape in largest_shapes)


def largest_bytes(spec: TensorSpec, signature: Signature) -> int:
    return largest_size(spec, signature) * _ITEM_BYTES[spec.dtype]


def memory_needed(manifest: Manifest) -> dict[str, int]:
    """Return the bytes on the first rank, which also has any draft model, less the activations."""
    graphs = _graphs(manifest)
    if manifest.narrowed_bytes:
        # Some matrices are stored in 12 or 16 bits, and so take less than `weight_bytes` says.
        weights = sum(manifest.files[graph.prefix + GRAPH_DATA].size for graph in graphs)
    else:
        weights = sum(graph.weight_bytes for graph in graphs)
    return {
        "weights": weights,
        "cache": sum(cache_bytes(graph) for graph in graphs),
        "buffers": buffer_bytes(manifest),
    }


def cache_bytes(manifest: Manifest) -> int:
    return _bytes_with_role(manifest, "cache")


def buffer_bytes(manifest: Manifest) -> int:
    """Return the bytes of the large buffers: the logits, any recurrent states, and the settings."""
    results = sum(_bytes_with_role(graph, "result") for graph in _graphs(manifest))
    roles: tuple[Role, ...] = ("setting", "table", "state", "fresh", "scratch")
    snapshots = manifest.snapshots * _bytes_with_role(manifest, "state") // manifest.max_batch_size
    return results + snapshots + sum(_bytes_with_role(manifest, role) for role in roles)


def _graphs(manifest: Manifest) -> list[Manifest]:
    """Return the model's manifest, and then any draft model's."""
    draft_model = manifest.draft_model
    return [manifest] if draft_model is None else [manifest, draft_model]


def _bytes_with_role(manifest: Manifest, role: Role) -> int:
    total = 0
    for spec in manifest.signature.tensors.values():
        # An output that feeds an input shares that input's buffer, unless it is a fresh one.
        has_buffer = not spec.feeds or spec.role == "fresh"
        if spec.role == role and has_buffer:
            total += largest_bytes(spec, manifest.signature)
    return total
