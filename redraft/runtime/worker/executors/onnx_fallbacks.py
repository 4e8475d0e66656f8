"""Widening a graph's packed weights as it loads, for a machine that lacks our CPU kernels.

ONNX Runtime's constant folding would do it, but it keeps every intermediate tensor until it ends,
which takes over 30 times the weights' size. A session frees each one as it goes.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx.inliner import inline_local_functions

from redraft.plugins.cpu.graph_edits import values_read_by

_MOST_INLINE_BYTES = 1024  # a smaller tensor may be a shape, which must be in the graph itself


class Widened(NamedTuple):
    model: bytes
    weights: dict[str, ort.OrtValue]  # for `SessionOptions.add_external_initializers`


def widen_weights(serialized: bytes, stored: Mapping[str, ort.OrtValue], threads: int) -> Widened:
    """Inline the kernels' fallbacks, and compute what they derive from the weights alone."""
    model = onnx.ModelProto.FromString(serialized)
    outer_values = {name for node in model.graph.node for name in node.output}
    model = inline_local_functions(model)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    constant_nodes = []
    other_nodes = []
    for node in graph.node:
        is_inlined = outer_values.isdisjoint(node.output)
        if is_inlined and constants.issuperset(filter(None, values_read_by(node))):
            constants.update(node.output)
            constant_nodes.append(node)
        else:
            other_nodes.append(node)
    still_read = {name for node in other_nodes for name in values_read_by(node)}
    names = [name for node in constant_nodes for name in node.output if name in still_read]
    arrays = _evaluate(model, constant_nodes, names, stored, threads) if names else []

    initializers = [tensor for tensor in graph.initializer if tensor.name in still_read]
    weights = {}
    for name, array in zip(names, arrays, strict=True):
        if array.nbytes <= _MOST_INLINE_BYTES:
            initializers.append(onnx.numpy_helper.from_array(array, name))
        else:
            initializers.append(_placeholder(name, array))
            weights[name] = ort.OrtValue.ortvalue_from_numpy(array)
    del graph.node[:], graph.initializer[:]
    graph.node.extend(other_nodes)
    graph.initializer.extend(initializers)
    return Widened(model.SerializeToString(), weights)


def _evaluate(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    names: list[str],
    stored: Mapping[str, ort.OrtValue],
    threads: int,
) -> list[np.ndarray]:
    """Run some of the model's nodes, which read only its initializers, for the values `names`."""
    reads = {name for node in nodes for name in node.input}
    initializers = [tensor for tensor in model.graph.initializer if tensor.name in reads]
    # The stored weights are fed as inputs, so that nothing copies them or opens their file.
    inputs = [
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        for tensor in initializers
        if tensor.name in stored
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    inline = [tensor for tensor in initializers if tensor.name not in stored]
    part = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, "weights", inputs, outputs, inline),
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
    )
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    options.enable_mem_reuse = False  # which would hold a tensor until a later one of its size
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(part.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(names, {value.name: stored[value.name] for value in inputs})


def _placeholder(name: str, array: np.ndarray) -> onnx.TensorProto:
    """An initializer whose data the session is given apart."""
    return onnx.TensorProto(
        name=name,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
        dims=array.shape,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
    )
