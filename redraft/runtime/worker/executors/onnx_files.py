"""Reading an engine's ONNX graph and its weights, so that a session holds on to neither file.

ONNX Runtime maps its external data, so a file that is overwritten would change the text, and one
that shrinks would kill the process. It copies only the matrices that it prepacks. We read the rest
for it: to read those matrices too would double the memory.

This module does not import onnx, which takes half as long to import as torch does.
"""

import math
import mmap
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from redraft.plugins.cpu.graph_edits import FLOAT

UINT8 = 2  # among ONNX's types of tensors
# The ops that prepack their second input, if it has this type.
_PREPACKED = {"MatMul": FLOAT, "Gemm": FLOAT, "MatMulNBits": UINT8}
_MAPPINGS = Path("/proc/self/maps")
_ALIGNMENT = 4096
_READER_THREADS = 4


def read_model(path: Path) -> Any:
    """Return a ModelProto, without its external data."""
    return _onnx_messages().ModelProto.FromString(path.read_bytes())


def read_weights(graph: Any, folder: Path, *, prepacked_too: bool) -> dict[str, ort.OrtValue]:
    """Read a GraphProto's external weights into memory, for `SessionOptions.add_initializer`.

    Unless `prepacked_too`, leave out those that ONNX Runtime only prepacks.
    """
    external = {tensor.name: tensor for tensor in graph.initializer if tensor.external_data}
    wanted = {}
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in external:
                tensor = external[name]
                is_prepacked = index == 1 and _PREPACKED.get(node.op_type) == tensor.data_type
                if prepacked_too or not is_prepacked:
                    wanted[name] = tensor
    buffers = _allocate([int(_location_of(tensor)["length"]) for tensor in wanted.values()])
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        weights = pool.map(partial(_read_weight, folder), wanted.values(), buffers)
        return dict(zip(wanted, weights, strict=True))


def is_mapped(path: Path) -> bool:
    """Whether this process maps the file, as far as the system tells."""
    return _MAPPINGS.exists() and b" %b\n" % bytes(path.resolve()) in _MAPPINGS.read_bytes()


@cache
def _onnx_messages() -> Any:
    """Load the one module of the onnx package that protoc generated. It needs no other."""
    package: Any = find_spec("onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _location_of(tensor: Any) -> dict[str, str]:
    """Return where a TensorProto's data is: its file's `location`, its `offset` and `length`."""
    return {entry.key: entry.value for entry in tensor.external_data}


def _read_weight(folder: Path, tensor: Any, buffer: memoryview) -> ort.OrtValue:
    """Read a TensorProto's data into `buffer`, and return a value that borrows it."""
    location = _location_of(tensor)
    with (folder / location["location"]).open("rb") as file:
        file.seek(int(location.get("offset", 0)))
        if file.readinto(buffer) < len(buffer):
            raise EOFError(f"{tensor.name} is cut short")
    # numpy lacks some of ONNX's types, so the data is passed as unsigned integers of their size.
    item_size = len(buffer) // math.prod(tensor.dims)
    bits = np.frombuffer(buffer, f"u{item_size}").reshape(tensor.dims)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, tensor.data_type)


def _allocate(sizes: list[int]) -> list[memoryview]:
    """Return an aligned buffer of each size, all in one run of huge pages.

    Huge pages are quicker both to fill and to read at every step.
    """
    starts = []
    total = 0
    for size in sizes:
        starts.append(total)
        total += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
    try:
        pages = mmap.mmap(-1, max(total, 1), access=mmap.ACCESS_COPY)
    except OSError as cause:
        raise MemoryError from cause
    with suppress(AttributeError, OSError):  # on a system that has no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = memoryview(pages)
    return [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
