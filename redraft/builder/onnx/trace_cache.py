"""Keeping traces between builds. A trace takes many seconds, and holds no weight."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import onnx
import onnx_ir as ir
from torch import nn

from redraft.builder.onnx import export
from redraft.format.paths import cache_folder, keep_in_cache
from redraft.format.tensors import TensorSpec

_OF_EVERY_MODULE = vars(nn.Module()).keys()
_TRACED_FOLDERS = ("builder", "format", "models", "plugins", "step")
_LIBRARIES = ("torch", "onnx", "onnx-ir", "onnxscript")
_DIGEST_BYTES = 32


def trace(
    module: nn.Module, run: export.Run, inputs: Sequence[TensorSpec], outputs: list[str]
) -> ir.Model:
    """As `export.trace`."""
    path = path_of(module, run, inputs, outputs)
    if (serialized := _read(path)) is None:
        serialized = _serialized(export.trace(module, run, inputs, outputs))
        keep_in_cache(path, hashlib.sha256(serialized).digest() + serialized)
    model = ir.from_proto(onnx.load_from_string(serialized))
    for weight in model.graph.initializers.values():
        if isinstance(weight.const_value, ir.ExternalTensor):
            weight.const_value = None
    return model


def path_of(
    module: nn.Module, run: export.Run, inputs: Sequence[TensorSpec], outputs: list[str]
) -> Path:
    """Named by all that a trace is given, so that nothing can change the graph and not this."""
    parts = [
        (name, type(part), {k: v for k, v in vars(part).items() if k not in _OF_EVERY_MODULE})
        for name, part in module.named_modules()
    ]
    weights = [(name, w.shape, w.dtype) for name, w in module.state_dict().items()]
    described = repr((_code(), parts, weights, run.__qualname__, inputs, outputs))
    return cache_folder() / "traces" / hashlib.sha256(described.encode()).hexdigest()


@cache
def _code() -> str:
    digest = hashlib.sha256(repr([*map(version, _LIBRARIES)]).encode())
    for folder in _TRACED_FOLDERS:
        for source in sorted((Path(__file__).parents[2] / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> bytes | None:
    """Unless it is absent or damaged."""
    with suppress(OSError):
        content = path.read_bytes()
        if content[:_DIGEST_BYTES] == hashlib.sha256(content[_DIGEST_BYTES:]).digest():
            return content[_DIGEST_BYTES:]
    return None


def _serialized(model: ir.Model) -> bytes:
    for weight in model.graph.initializers.values():
        if weight.const_value is None:  # which a saved graph cannot express
            assert weight.dtype is not None and weight.shape is not None
            weight.const_value = ir.ExternalTensor(
                "none", 0, 0, weight.dtype, shape=weight.shape, name=str(weight.name)
            )
    return ir.to_proto(model).SerializeToString()
