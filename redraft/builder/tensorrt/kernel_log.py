"""Reading a plan's kernels from the verbose log of its compilation.

The log lists each kernel's tensors, with -1 for a dynamic size, and the network's layers that it
was fused from. Earlier it gives every layer's shapes in terms of the named axes. A kernel's tensor
is taken to have the shape of the last such layer's whose fixed sizes match its own.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from redraft.format.kernel_list import OPERATIONS, Access, Kernel, KernelList, Size, evaluate
from redraft.format.tensors import Profile, Signature
from redraft.plugins.lowering.lower_tensorrt_attention import TILE
from redraft.plugins.stages import STAGES

_LAYER = re.compile(r"^([A-Z_]+) (\S+)\n((?: {4}.*\n)+)", re.MULTILINE)
_DIMENSION = re.compile(r"^ {8}\[?(?:-?\d+,)?(-?\d+)\]?\t(.*)$", re.MULTILINE)
_KERNEL = re.compile(r"^Name: (.*?), LayerType: (\w+), Inputs: (.*?) Outputs: (.*)$", re.MULTILINE)
_TENSOR = re.compile(r"\{ Name: ([^,]*),[^{}]*?Dimensions: \[(.*?)\],[^{}]*?Datatype: (\w+)")
_PROFILE_SUFFIX = re.compile(r" \[profile \d+\]")
_STARTS_A_PROFILE = "shape_call"
_NOT_KERNELS = (_STARTS_A_PROFILE, "ShapeHostToDevice", "signal", "wait")
_ITEM_BYTES = {"Int64": 8, "Int32": 4, "Float": 4, "BFloat16": 2, "Half": 2}  # and otherwise 1
_READ_A_PART = ("GATHER", "SLICE")
_UPDATES_INPUT = {"SCATTER": 2, "KVCACHE_UPDATE": 1}

Shape = list[Size]


class _Layer(NamedTuple):
    position: int
    kind: str
    inputs: list[Shape]
    outputs: list[Shape]


class _Tensor(NamedTuple):
    name: str
    sizes: list[int]
    item_bytes: int


def read_kernel_log(log: str, signature: Signature) -> KernelList:
    """Empty if the log does not list one set of kernels for each profile."""
    log = _PROFILE_SUFFIX.sub("", log)
    layers = {
        match[2]: _layer(position, match[1], match[3], signature)
        for position, match in enumerate(_LAYER.finditer(log))
    }
    by_profile: list[list[re.Match[str]]] = []
    for line in _KERNEL.finditer(log):
        if line[2] == _STARTS_A_PROFILE:
            by_profile.append([])
        if by_profile and line[2] not in _NOT_KERNELS:
            by_profile[-1].append(line)
    if len(by_profile) != len(signature.profiles):
        return {}
    return {
        name: list(_ProfileReader(signature, profile, layers).kernels(lines))
        for (name, profile), lines in zip(signature.profiles.items(), by_profile, strict=True)
    }


class _ProfileReader:
    def __init__(self, signature: Signature, profile: Profile, layers: dict[str, _Layer]) -> None:
        self._declared = signature.tensors
        self._layers = layers
        self._least = {axis: bounds.min for axis, bounds in profile.items()}
        self._most = {axis: bounds.max for axis, bounds in profile.items()}
        self._known: dict[str, Shape] = {name: [*s.axes] for name, s in self._declared.items()}

    def kernels(self, lines: list[re.Match[str]]) -> Iterator[Kernel]:
        stage = "tree"
        for line in lines:
            origins = re.findall(r"\[ONNX Layer: (.*?)\]", line[4])
            stages = (origin.partition("/")[0] for origin in origins)
            stage = _commonest(name for name in stages if name in STAGES) or stage
            index = _commonest(re.findall(r"decoder\.layers\.(\d+)\.", " ".join(origins)))
            layer = int(index) if index and stage in ("attention", "mlp") else None
            fused = sorted(self._layers[name] for name in {*origins} & self._layers.keys())
            name = re.sub(r"^__myl_|_myl\d+_\d+$", "", line[1])
            yield Kernel(name, stage, layer, *self._accesses(line, fused))

    def _accesses(
        self, line: re.Match[str], fused: list[_Layer]
    ) -> tuple[list[Access], list[Access]]:
        inputs, outputs = _tensors(line[3]), _tensors(line[4])
        is_attention = "mha" in line[1]
        reads, writes = [], []
        for tensor in outputs.values():
            if tensor.name in inputs or self._is_cache(tensor):
                elements = self._updated(tensor, fused)
            else:
                written = [self._known[name] for name in inputs if name in self._known]
                written += [shape for layer in fused for shape in layer.outputs]
                elements = _product(self._shape(tensor, written))
            writes.append(self._access(tensor, elements))
        for tensor in inputs.values():
            is_updated = tensor.name in outputs
            is_updated |= self._is_cache(tensor) and any(map(self._is_cache, outputs.values()))
            if is_attention:
                reads.append(self._access(tensor, self._live_tiles(tensor, fused)))
            elif not is_updated:
                reads.append(self._access(tensor, self._read(tensor, fused)))
        return reads, writes

    def _read(self, tensor: _Tensor, fused: list[_Layer]) -> Size:
        shape = self._shape(tensor, [shape for layer in fused for shape in layer.inputs])
        parts = [
            _product(layer.outputs[0])
            for layer in fused
            if layer.kind in _READ_A_PART and self._fixed(layer.inputs[0]) == self._fixed(shape)
        ]
        return ["MIN", _product(shape), ["+", *parts]] if parts else _product(shape)

    def _updated(self, tensor: _Tensor, fused: list[_Layer]) -> Size:
        shape = self._shape(tensor, [shape for layer in fused for shape in layer.outputs])
        for layer in fused:
            if layer.kind in _UPDATES_INPUT and self._fixed(layer.inputs[0]) == self._fixed(shape):
                return _product(layer.inputs[_UPDATES_INPUT[layer.kind]])
        return _product(shape)

    def _live_tiles(self, tensor: _Tensor, fused: list[_Layer]) -> Size:
        """Fused attention reads only the tiles of a cache, and of its mask, that are in use."""
        live: Size = ["*", "batch", ["CEIL_DIV", "context", TILE], TILE]
        capacities = [[spec.axes[2]] for spec in self._declared.values() if spec.role == "cache"]
        if self._is_cache(tensor):
            _, heads, _, head_size = self._known[tensor.name]
            return ["*", live, heads, head_size]
        if tensor.sizes[-1:] in capacities:
            return ["*", live, "nodes"]
        return self._read(tensor, fused)

    def _shape(self, tensor: _Tensor, candidates: list[Shape]) -> Shape:
        if -1 not in tensor.sizes and tensor.name not in self._declared:
            return [*tensor.sizes]
        if tensor.name not in self._known:
            fixed = math.prod(size for size in tensor.sizes if size >= 0)
            # A reshape may have merged a fixed size into a dynamic one.
            fitting = [
                shape
                for shape in reversed(candidates)
                if any(map(self._varies, shape)) and fixed and self._fixed(shape) % fixed == 0
            ]

            def misfit(shape: Shape) -> tuple[int, int]:
                dynamic = sum(map(self._varies, shape))
                return self._fixed(shape), abs(dynamic - tensor.sizes.count(-1))

            self._known[tensor.name] = min(fitting, key=misfit, default=["batch", fixed])
        return self._known[tensor.name]

    def _fixed(self, shape: Shape) -> int:
        return math.prod(evaluate(size, self._most) for size in shape if not self._varies(size))

    def _varies(self, size: Size) -> bool:
        return evaluate(size, self._least) != evaluate(size, self._most)

    def _is_cache(self, tensor: _Tensor) -> bool:
        return tensor.name in self._declared and self._declared[tensor.name].role == "cache"

    def _access(self, tensor: _Tensor, elements: Size) -> Access:
        name = tensor.name if tensor.name in self._declared else ""
        return Access(name, tensor.item_bytes, elements)


def _layer(position: int, kind: str, text: str, signature: Signature) -> _Layer:
    known = {*signature.largest, *OPERATIONS}
    shapes: dict[str, list[Shape]] = {"Input": [], "Output": []}
    for side, sizes in re.findall(r" {4}(Input|Output) \d+\n((?: {8}.*\n)*)", text):
        shapes[side].append([_size(each, known) for each in _DIMENSION.finditer(sizes)])
    return _Layer(position, kind, shapes["Input"], shapes["Output"])


def _size(dimension: re.Match[str], known: set[str]) -> Size:
    """From an expression such as (* batch nodes). One that has other terms is its upper bound."""
    stack: list[list[Size]] = [[]]
    for word in re.findall(r"[()]|[^\s()]+", dimension[2]):
        if word == "(":
            stack.append([])
        elif word == ")":
            operation = stack.pop()
            stack[-1].append(operation)
        elif word.lstrip("-").isdigit():
            stack[-1].append(int(word))
        elif word in known:
            stack[-1].append(word)
        else:
            return int(dimension[1])
    return stack[0][0]


def _tensors(text: str) -> dict[str, _Tensor]:
    return {
        name: _Tensor(name, [int(n) for n in sizes.split(",") if n], _ITEM_BYTES.get(dtype, 1))
        for name, sizes, dtype in _TENSOR.findall(text)
    }


def _product(shape: Shape) -> Size:
    fixed = math.prod(size for size in shape if isinstance(size, int))
    named = [size for size in shape if not isinstance(size, int)]
    return ["*", fixed, *named] if named else fixed


def _commonest(names: Iterable[str]) -> str | None:
    return next((name for name, _ in Counter(names).most_common(1)), None)
