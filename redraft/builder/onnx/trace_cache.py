"""Keeping traces between builds. A trace takes many seconds, and holds no weight."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import onnx
import onnx_ir as ir
from torch import nn

from redraft.builder.onnx import export
from redraft.format.paths import cache_folder, keep_in_cache
from redraft.format.tensors import TensorSpec

_BUILT_IN_ATTRIBUTES = vars(nn.Module()).keys()
_TRACED_FOLDERS = ("builder", "format", "models", "plugins", "step")
_LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxscript")
_DIGEST_BYTES = 32  # a file is the SHA-256 of a serialized graph, and then the graph


def trace(
    module: nn.Module, run: export.Run, inputs: Sequence[TensorSpec], outputs: list[str]
) -> ir.Model:
    """The graph of `run(module, inputs by name)`, from the cache if it has been traced before."""
    path = path_of(module, run, inputs, outputs)
    serialized = _read(path)
    if serialized is None:
        serialized = _serialize(export.trace(module, run, inputs, outputs))
        keep_in_cache(path, hashlib.sha256(serialized).digest() + serialized)
    model = ir.from_proto(onnx.load_from_string(serialized))
    for weight in model.graph.initializers.values():
        if isinstance(weight.const_value, ir.ExternalTensor):  # the mark that `_serialize` left
            weight.const_value = None
    return model


def path_of(
    module: nn.Module, run: export.Run, inputs: Sequence[TensorSpec], outputs: list[str]
) -> Path:
    """The cache's file for this trace. Its name is a hash of everything that shapes the graph."""
    submodules = [(name, type(part), _settings(part)) for name, part in module.named_modules()]
    weights = [(name, weight.shape, weight.dtype) for name, weight in module.state_dict().items()]
    description = repr((_code_digest(), submodules, weights, run.__qualname__, inputs, outputs))
    return cache_folder() / "traces" / hashlib.sha256(description.encode()).hexdigest()


def _settings(module: nn.Module) -> dict[str, object]:
    """The attributes that a module's class has set, other than its weights and submodules."""
    return {name: value for name, value in vars(module).items() if name not in _BUILT_IN_ATTRIBUTES}


@cache
def _code_digest() -> str:
    """A hash of the libraries' versions, and of all of redraft's source that a trace can run."""
    versions = [version(library) for library in _LIBRARIES]
    digest = hashlib.sha256(repr(versions).encode())
    for folder in _TRACED_FOLDERS:
        for source in sorted((Path(__file__).parents[2] / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> bytes | None:
    """The serialized graph in a file of the cache, or None if the file is absent or damaged."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest = content[:_DIGEST_BYTES]
    serialized = content[_DIGEST_BYTES:]
    return serialized if digest == hashlib.sha256(serialized).digest() else None


def _serialize(model: ir.Model) -> bytes:
    """ONNX cannot save an initializer that has no data, so each is marked as an external one."""
    for weight in model.graph.initializers.values():
        if weight.const_value is None:
            assert weight.dtype is not None and weight.shape is not None
            weight.const_value = ir.ExternalTensor(
                "none", 0, 0, weight.dtype, shape=weight.shape, name=str(weight.name)
            )
    return ir.to_proto(model).SerializeToString()
