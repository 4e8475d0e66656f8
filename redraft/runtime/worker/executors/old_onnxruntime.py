"""Ways round the faults that ONNX Runtime had with empty tensors before 1.32.

Every stage that is off runs over zero rows, so every step would meet them. The graph is mended as
it is loaded, and not as it is built, so that an engine from an earlier release runs too.
"""

from typing import Any

import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper


def mend(serialized: bytes) -> bytes:
    """Return an ONNX model that computes the same as this one, and that avoids the faults."""
    model = onnx.load_from_string(serialized)
    _make_axes_positive(model)
    _drop_accuracy_level(model.graph)
    _pad_top_k_inputs(model.graph)
    return model.SerializeToString()


def _make_axes_positive(model: onnx.ModelProto) -> None:
    """A reduction ignores a negative axis if its input is empty: [0, 3, 5] sums to [0, 3, 5]."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = (*inferred.input, *inferred.value_info, *inferred.output)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in values}
    constants = {
        node.output[0]: node.attribute[0] for node in model.graph.node if node.op_type == "Constant"
    }
    for node in model.graph.node:
        rank = ranks.get(node.input[0]) if node.input else None
        if not rank:
            continue
        if node.op_type in ("ArgMax", "ArgMin"):
            for attribute in node.attribute:
                if attribute.name == "axis":
                    attribute.i %= rank
        elif node.op_type.startswith("Reduce") and node.input[-1] in constants:
            constant = constants[node.input[-1]]
            axes = [axis % rank for axis in constant.ints or numpy_helper.to_array(constant.t).flat]
            # Other nodes may share the constant, so this node gets a new one.
            name = f"{node.output[0]}.axes"
            tensor = helper.make_tensor(name, TensorProto.INT64, [len(axes)], axes)
            model.graph.initializer.append(tensor)
            node.input[1] = name


def _drop_accuracy_level(graph: GraphProto) -> None:
    """An older ONNX Runtime does not know this attribute of quantized experts."""
    for node in graph.node:
        if node.op_type == "QMoE":
            kept = [attribute for attribute in node.attribute if attribute.name != "accuracy_level"]
            del node.attribute[:]
            node.attribute.extend(kept)


def _pad_top_k_inputs(graph: GraphProto) -> None:
    """A TopK over no rows kills the process, so give each one at least a row."""
    nodes = []
    for node in graph.node:
        if node.op_type == "TopK":
            nodes += _padded_top_k(node)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _padded_top_k(top_k: NodeProto) -> list[NodeProto]:
    """Return nodes that pad each empty axis to 1, run `top_k`, and cut its results back."""
    source = top_k.input[0]
    values, indices = top_k.output
    nodes = []

    def add(op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        # A profile reads the stage from the start of a node's name.
        name = f"{top_k.name}.{output}"
        nodes.append(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    shape = add("Shape", [source], f"{values}.shape")
    zeros = add("Sub", [shape, shape], f"{values}.zeros")
    is_empty = add("Equal", [shape, zeros], f"{values}.empty")
    end_pads = add("Cast", [is_empty], f"{values}.ends", to=TensorProto.INT64)
    pads = add("Concat", [zeros, end_pads], f"{values}.pads", axis=0)
    top_k.input[0] = add("Pad", [source, pads], f"{values}.padded")
    top_k.output[:] = [f"{values}.values", f"{values}.indices"]
    nodes.append(top_k)
    add("Slice", [top_k.output[0], zeros, shape], values)
    add("Slice", [top_k.output[1], zeros, shape], indices)
    return nodes
