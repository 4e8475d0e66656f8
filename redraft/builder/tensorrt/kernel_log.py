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

# A layer of the network: its kind and name, and then indented lines with its inputs and outputs.
_LAYER = re.compile(r"^(?P<kind>[A-Z_]+) (?P<name>\S+)\n(?P<body>(?: {4}.*\n)+)", re.MULTILINE)
_LAYER_TENSOR = re.compile(r" {4}(?P<side>Input|Output) \d+\n(?P<dimensions>(?: {8}.*\n)*)")
# One dimension of a layer's tensor: its size or range of sizes, a tab, and its expression.
_DIMENSION = re.compile(
    r"^ {8}\[?(?:-?\d+,)?(?P<upper_bound>-?\d+)\]?\t(?P<expression>.*)$", re.MULTILINE
)
# A kernel. Its `outputs` run to the end of the line, and so also name the layers fused into it.
_KERNEL = re.compile(
    r"^Name: (?P<name>.*?), LayerType: (?P<kind>\w+), "
    r"Inputs: (?P<inputs>.*?) Outputs: (?P<outputs>.*)$",
    re.MULTILINE,
)
_KERNEL_TENSOR = re.compile(
    r"\{ Name: (?P<name>[^,]*),[^{}]*?Dimensions: \[(?P<sizes>.*?)\],"
    r"[^{}]*?Datatype: (?P<dtype>\w+)"
)
_FUSED_LAYER = re.compile(r"\[ONNX Layer: (.*?)\]")
_DECODER_LAYER_INDEX = re.compile(r"decoder\.layers\.(\d+)\.")
_COMPILER_AFFIXES = re.compile(r"^__myl_|_myl\d+_\d+$")  # around a kernel's name
_PROFILE_SUFFIX = re.compile(r" \[profile \d+\]")

_STARTS_A_PROFILE = "shape_call"
_NOT_KERNELS = (_STARTS_A_PROFILE, "ShapeHostToDevice", "signal", "wait")
_ITEM_BYTES = {"Int64": 8, "Int32": 4, "Float": 4, "BFloat16": 2, "Half": 2}  # and otherwise 1
_READ_A_PART = ("GATHER", "SLICE")  # the layers that read only as much as they output
# The layers that update their first input in place, and which of their inputs has the new values.
_NEW_VALUES_INPUT = {"SCATTER": 2, "KVCACHE_UPDATE": 1}

# A shape whose sizes may be expressions of the named axes, such as [["*", "batch", "nodes"], 64].
_SymbolicShape = list[Size]


class _NetworkLayer(NamedTuple):
    position: int  # in the log, and so in the network
    kind: str
    inputs: list[_SymbolicShape]
    outputs: list[_SymbolicShape]


class _KernelTensor(NamedTuple):
    name: str
    sizes: list[int]  # -1 for a dynamic one
    item_bytes: int


def read_kernel_log(log: str, signature: Signature) -> KernelList:
    """Each profile's kernels, or nothing if the log does not list one set for each profile."""
    log = _PROFILE_SUFFIX.sub("", log)
    layers = {
        match["name"]: _parse_layer(position, match["kind"], match["body"], signature)
        for position, match in enumerate(_LAYER.finditer(log))
    }
    lines_by_profile: list[list[re.Match[str]]] = []
    for line in _KERNEL.finditer(log):
        if line["kind"] == _STARTS_A_PROFILE:
            lines_by_profile.append([])
        if lines_by_profile and line["kind"] not in _NOT_KERNELS:
            lines_by_profile[-1].append(line)
    if len(lines_by_profile) != len(signature.profiles):
        return {}
    return {
        name: list(_ProfileReader(signature, profile, layers).kernels(lines))
        for (name, profile), lines in zip(signature.profiles.items(), lines_by_profile, strict=True)
    }


class _ProfileReader:
    """Works out how many elements each of one profile's kernels reads and writes."""

    def __init__(
        self, signature: Signature, profile: Profile, layers: dict[str, _NetworkLayer]
    ) -> None:
        self._declared = signature.tensors  # the plan's inputs and outputs
        self._layers = layers
        self._smallest_axes = {axis: bounds.min for axis, bounds in profile.items()}
        self._largest_axes = {axis: bounds.max for axis, bounds in profile.items()}
        # By the tensor's name. It grows as the shapes of the tensors between kernels are inferred.
        self._shapes: dict[str, _SymbolicShape] = {
            name: list(spec.axes) for name, spec in self._declared.items()
        }

    def kernels(self, lines: list[re.Match[str]]) -> Iterator[Kernel]:
        """A kernel belongs to the stage of most of its layers, or else to the previous kernel's."""
        stage = "tree"
        for line in lines:
            layer_names = _FUSED_LAYER.findall(line["outputs"])  # each is "stage/node"
            prefixes = (name.partition("/")[0] for name in layer_names)
            stage = _most_common(prefix for prefix in prefixes if prefix in STAGES) or stage
            index = _most_common(_DECODER_LAYER_INDEX.findall(" ".join(layer_names)))
            decoder_layer = int(index) if index and stage in ("attention", "mlp") else None

            fused = sorted(self._layers[name] for name in set(layer_names) if name in self._layers)
            inputs = _parse_tensors(line["inputs"])
            outputs = _parse_tensors(line["outputs"])
            # The writes come first, since they may settle the shape of a tensor that is also read.
            writes = self._writes(inputs, outputs, fused)
            if "mha" in line["name"]:  # TensorRT's fused multi-head attention
                reads = self._attention_reads(inputs, fused)
            else:
                reads = self._reads(inputs, outputs, fused)
            name = _COMPILER_AFFIXES.sub("", line["name"])
            yield Kernel(name, stage, decoder_layer, reads, writes)

    def _writes(
        self,
        inputs: dict[str, _KernelTensor],
        outputs: dict[str, _KernelTensor],
        fused: list[_NetworkLayer],
    ) -> list[Access]:
        writes = []
        for tensor in outputs.values():
            if tensor.name in inputs or self._is_cache(tensor):
                elements = self._elements_updated(tensor, fused)
            else:
                candidates = [self._shapes[name] for name in inputs if name in self._shapes]
                candidates += [shape for layer in fused for shape in layer.outputs]
                elements = _element_count(self._infer_shape(tensor, candidates))
            writes.append(self._access(tensor, elements))
        return writes

    def _reads(
        self,
        inputs: dict[str, _KernelTensor],
        outputs: dict[str, _KernelTensor],
        fused: list[_NetworkLayer],
    ) -> list[Access]:
        """An input that the kernel only updates in place is not read."""
        writes_a_cache = any(self._is_cache(tensor) for tensor in outputs.values())
        reads = []
        for tensor in inputs.values():
            is_updated = tensor.name in outputs or (writes_a_cache and self._is_cache(tensor))
            if not is_updated:
                reads.append(self._access(tensor, self._elements_read(tensor, fused)))
        return reads

    def _attention_reads(
        self, inputs: dict[str, _KernelTensor], fused: list[_NetworkLayer]
    ) -> list[Access]:
        """Fused attention reads only the tiles of a cache, and of its mask, that are in use."""
        live_slots: Size = ["*", "batch", ["CEIL_DIV", "context", TILE], TILE]
        capacities = [spec.axes[2] for spec in self._declared.values() if spec.role == "cache"]
        reads = []
        for tensor in inputs.values():
            elements: Size
            if self._is_cache(tensor):
                _, heads, _, head_size = self._shapes[tensor.name]
                elements = ["*", live_slots, heads, head_size]
            elif tensor.sizes and tensor.sizes[-1] in capacities:  # the mask
                elements = ["*", live_slots, "width"]
            else:
                elements = self._elements_read(tensor, fused)
            reads.append(self._access(tensor, elements))
        return reads

    def _elements_read(self, tensor: _KernelTensor, fused: list[_NetworkLayer]) -> Size:
        """The whole tensor, or only what the kernel's gathers and slices take from it."""
        shape = self._infer_shape(tensor, [shape for layer in fused for shape in layer.inputs])
        parts = [
            _element_count(layer.outputs[0])
            for layer in fused
            if layer.kind in _READ_A_PART and self._is_first_input(shape, layer)
        ]
        if parts:
            return ["MIN", _element_count(shape), ["+", *parts]]
        return _element_count(shape)

    def _elements_updated(self, tensor: _KernelTensor, fused: list[_NetworkLayer]) -> Size:
        """As many as the new values that are scattered into the tensor, or else all of it."""
        shape = self._infer_shape(tensor, [shape for layer in fused for shape in layer.outputs])
        for layer in fused:
            if layer.kind in _NEW_VALUES_INPUT and self._is_first_input(shape, layer):
                return _element_count(layer.inputs[_NEW_VALUES_INPUT[layer.kind]])
        return _element_count(shape)

    def _is_first_input(self, shape: _SymbolicShape, layer: _NetworkLayer) -> bool:
        """A guess from the fixed sizes, since the log does not name a layer's tensors."""
        return self._fixed_elements(layer.inputs[0]) == self._fixed_elements(shape)

    def _infer_shape(
        self, tensor: _KernelTensor, candidates: list[_SymbolicShape]
    ) -> _SymbolicShape:
        """The tensor's shape in terms of the named axes. The first answer for a tensor is kept."""
        if -1 not in tensor.sizes and tensor.name not in self._declared:
            return list(tensor.sizes)
        if tensor.name not in self._shapes:
            self._shapes[tensor.name] = self._best_match(tensor, candidates)
        return self._shapes[tensor.name]

    def _best_match(
        self, tensor: _KernelTensor, candidates: list[_SymbolicShape]
    ) -> _SymbolicShape:
        """The dynamic candidate that is most like the tensor, and of equals the last."""
        fixed_elements = math.prod(size for size in tensor.sizes if size >= 0)
        dynamic_sizes = tensor.sizes.count(-1)

        def fits(shape: _SymbolicShape) -> bool:
            if fixed_elements == 0 or self._count_dynamic(shape) == 0:
                return False
            # A multiple will do, since a reshape may have merged a fixed size into a dynamic one.
            return self._fixed_elements(shape) % fixed_elements == 0

        def distance(shape: _SymbolicShape) -> tuple[int, int]:
            return self._fixed_elements(shape), abs(self._count_dynamic(shape) - dynamic_sizes)

        fitting = [shape for shape in reversed(candidates) if fits(shape)]
        return min(fitting, key=distance, default=["batch", fixed_elements])

    def _fixed_elements(self, shape: _SymbolicShape) -> int:
        """The product of the sizes that do not vary in this profile."""
        fixed = (size for size in shape if not self._is_dynamic(size))
        return math.prod(evaluate(size, self._largest_axes) for size in fixed)

    def _count_dynamic(self, shape: _SymbolicShape) -> int:
        return len([size for size in shape if self._is_dynamic(size)])

    def _is_dynamic(self, size: Size) -> bool:
        return evaluate(size, self._smallest_axes) != evaluate(size, self._largest_axes)

    def _is_cache(self, tensor: _KernelTensor) -> bool:
        return tensor.name in self._declared and self._declared[tensor.name].role == "cache"

    def _access(self, tensor: _KernelTensor, elements: Size) -> Access:
        """Only the plan's inputs and outputs keep their names."""
        name = tensor.name if tensor.name in self._declared else ""
        return Access(name, tensor.item_bytes, elements)


def _parse_layer(position: int, kind: str, body: str, signature: Signature) -> _NetworkLayer:
    known_words = {*signature.largest, *OPERATIONS}  # the axes' names, and the operators
    shapes: dict[str, list[_SymbolicShape]] = {"Input": [], "Output": []}
    for tensor in _LAYER_TENSOR.finditer(body):
        dimensions = _DIMENSION.finditer(tensor["dimensions"])
        shape = [_parse_size(dimension, known_words) for dimension in dimensions]
        shapes[tensor["side"]].append(shape)
    return _NetworkLayer(position, kind, inputs=shapes["Input"], outputs=shapes["Output"])


def _parse_size(dimension: re.Match[str], known_words: set[str]) -> Size:
    """Turn an expression such as (* batch nodes) into ["*", "batch", "nodes"].

    If the expression has an unknown word, the dimension's upper bound stands in for it.
    """
    stack: list[list[Size]] = [[]]
    for word in re.findall(r"[()]|[^\s()]+", dimension["expression"]):
        if word == "(":
            stack.append([])
        elif word == ")":
            operation = stack.pop()
            stack[-1].append(operation)
        elif word.lstrip("-").isdigit():
            stack[-1].append(int(word))
        elif word in known_words:
            stack[-1].append(word)
        else:
            return int(dimension["upper_bound"])
    return stack[0][0]


def _parse_tensors(text: str) -> dict[str, _KernelTensor]:
    """A kernel's inputs or its outputs, by name."""
    tensors = {}
    for match in _KERNEL_TENSOR.finditer(text):
        sizes = [int(size) for size in match["sizes"].split(",") if size]
        item_bytes = _ITEM_BYTES.get(match["dtype"], 1)
        tensors[match["name"]] = _KernelTensor(match["name"], sizes, item_bytes)
    return tensors


def _element_count(shape: _SymbolicShape) -> Size:
    """The product of the sizes: a number, or an expression if some of them are."""
    constant = math.prod(size for size in shape if isinstance(size, int))
    symbolic = [size for size in shape if not isinstance(size, int)]
    return ["*", constant, *symbolic] if symbolic else constant


def _most_common(names: Iterable[str]) -> str | None:
    counts = Counter(names)
    return max(counts, key=lambda name: counts[name], default=None)
