"""Lowering a traced step for one back end, and streaming its weights to disk beside it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx_ir as ir
import onnx_ir.passes.common as passes
import torch
from torch import Tensor

from redraft.builder.onnx.export import STAGE_KEY
from redraft.builder.onnx.pack_weights import WeightPacker
from redraft.builder.onnx.separate_caches import separate_caches
from redraft.builder.onnx.simplify import simplify
from redraft.format.manifest import GRAPH, GRAPH_DATA
from redraft.format.tensors import Profile, Signature, TensorSpec
from redraft.models.weights import Weights
from redraft.plugins.lowering.emitter import Emitter, Lowering, attributes_of, put_in_place
from redraft.plugins.lowering.lower_tensorrt_attention import query_axes

_ALIGNMENT = 4096  # so that a weight can be mapped rather than read

# By a weight's name, the function that rearranges it as its lowering needs.
Layouts = dict[str, Callable[[Tensor], Tensor]]


class WrittenGraph(NamedTuple):
    signature: Signature  # with any outputs that the lowerings added
    narrowed_bytes: int = 0  # the bytes of reading that packed matrices spare each step


def write_onnx(
    model: ir.Model,
    signature: Signature,
    lowerings: Mapping[str, Lowering],
    weights: Weights,
    folder: Path,
    *,
    narrow: bool = False,
) -> WrittenGraph:
    """Write the graph and its external data. At most two weights are in memory at a time.

    With `narrow`, a matrix is stored in 12 or 16 bits wherever that changes none of its values.
    """
    separate_caches(model.graph, signature)
    _declare(model.graph.inputs, signature.inputs)  # a lowering may ask for a cache's size
    layouts = _lower(model, lowerings)
    signature = _with_query_outputs(signature, model.graph)
    _tidy(model, signature)
    packer = WeightPacker(model)
    with (folder / GRAPH_DATA).open("wb") as file:
        for name, weight in weights:
            value = model.graph.initializers[name]
            if name in layouts:
                weight = layouts[name](weight)
            if narrow:
                for initializer in packer.pack(value, weight):
                    _append(file, initializer.value, initializer.data)
            else:
                _append(file, value, weight)
    (folder / GRAPH).write_bytes(ir.to_proto(model).SerializeToString())
    return WrittenGraph(signature, packer.saved_bytes)


def _append(file: BinaryIO, value: ir.Value, tensor: Tensor) -> None:
    """Write `tensor` at the file's next aligned offset, and point the initializer `value` at it."""
    assert value.dtype is not None and value.shape is not None
    padding = -file.tell() % _ALIGNMENT
    offset = file.seek(padding, os.SEEK_CUR)
    length = file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    value.const_value = ir.ExternalTensor(
        GRAPH_DATA, offset, length, value.dtype, shape=value.shape, name=str(value.name)
    )


def _lower(model: ir.Model, lowerings: Mapping[str, Lowering]) -> Layouts:
    """Replace each plugin op with the back end's ops, and begin each node's name with its stage."""
    layouts: Layouts = {}
    as_traced = {
        weight: (weight.type, weight.shape) for weight in model.graph.initializers.values()
    }
    for node in list(model.graph):
        node.name = f"{node.metadata_props.pop(STAGE_KEY)}/{node.name}"
        if node.domain == "redraft":
            # Each depth of a draft reads the same weights, which an earlier one may have laid out.
            for value in node.inputs:
                if value in as_traced:
                    value.type, value.shape = as_traced[value]
            op = Emitter()
            attributes = attributes_of(node)
            outputs = lowerings[node.op_type](op, *node.inputs, **attributes)
            put_in_place(model, node, op, outputs)
            layouts |= op.layouts
            model.graph.outputs.extend(op.outputs)
    del model.opset_imports["redraft"]
    return layouts


def _with_query_outputs(signature: Signature, graph: ir.Graph) -> Signature:
    """Declare the outputs that TensorRT's attention lowering added to the graph, if any."""
    dtype = signature.tensors["hidden_states"].dtype
    added = []
    for index, value in enumerate(graph.outputs[len(signature.outputs) :]):
        axes = (size if isinstance(size, int) else str(size) for size in value.shape or ())
        added.append(TensorSpec(f"queries_{index}", dtype, tuple(axes), "scratch"))
    if not added:
        return signature
    profiles: dict[str, Profile] = {
        name: {**axes, **query_axes(axes)} for name, axes in signature.profiles.items()
    }
    return replace(signature, outputs=(*signature.outputs, *added), profiles=profiles)


def _tidy(model: ir.Model, signature: Signature) -> None:
    """Keep the shapes that were declared, and nothing else that the trace left behind."""
    graph = model.graph
    simplify(model)
    passes.NameFixPass()(model)
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph:
        for value in node.outputs:
            value.metadata_props.clear()
            value.shape = None
    _declare(graph.outputs, signature.outputs)


def _declare(values: Sequence[ir.Value], specs: Sequence[TensorSpec]) -> None:
    """Give a graph's inputs or outputs the names and the shapes of their specs."""
    for value, spec in zip(values, specs, strict=True):
        value.name = spec.name
        value.shape = ir.Shape(spec.axes)
