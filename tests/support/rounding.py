"""A 16-bit graph in a form that ONNX Runtime's CPU provider runs: in fp32, with the result of
every op that was 16-bit rounded as it would have been."""

import numpy as np
import onnx
import onnx_ir as ir

_NARROW = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
_WIDE = ir.DataType.FLOAT
_ONLY_MOVE_VALUES = {
    *("Concat", "Constant", "Expand", "Gather", "GatherND", "Reshape", "ScatterND", "Slice"),
    *("Split", "Squeeze", "TensorScatter", "Transpose", "Unsqueeze", "Where"),
}


def widened(proto):
    if not any(value.type.tensor_type.elem_type in _NARROW for value in proto.graph.output):
        return proto
    model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    graph = model.graph
    for node in list(graph):
        _widen_attributes(node)
        for value in node.outputs:
            assert value.dtype is not None, f"The type of {value.name} is unknown."
            if value.dtype in _NARROW and node.op_type not in _ONLY_MOVE_VALUES:
                _round(graph, node, value)
            _widen(value)
    for value in (*graph.inputs, *graph.initializers.values()):
        _widen(value)
    return ir.to_proto(model)


def _widen(value):
    if value.dtype in _NARROW:
        value.type = ir.TensorType(_WIDE)
        if value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32))


def _widen_attributes(node):
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "output_dtype") and attribute.value in _NARROW:
            node.attributes[name] = ir.AttrInt64(name, _WIDE)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _NARROW:
            wide = ir.tensor(attribute.value.numpy().astype(np.float32))
            node.attributes[name] = ir.AttrTensor(name, wide)


def _round(graph, node, value):
    down = ir.node("Cast", [None], {"to": value.dtype}, name=f"{value.name} narrowed")
    up = ir.node("Cast", down.outputs, {"to": _WIDE}, name=f"{value.name} rounded")
    value.replace_all_uses_with(up.outputs[0], replace_graph_outputs=True)
    down.replace_input_with(0, value)
    down.outputs[0].name = down.name
    up.outputs[0].type = ir.TensorType(_WIDE)
    name = value.name
    value.name = f"{name} exact"
    up.outputs[0].name = name
    graph.insert_after(node, [down, up])
