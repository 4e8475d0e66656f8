"""Taking out of a traced graph the nodes that do nothing, which torch's indexing leaves behind."""

import onnx_ir as ir
import onnx_ir.passes.common as passes

_TO_THE_END = 2**62  # torch writes an open slice with the largest int64
_LARGEST_SHARED_CONSTANT = 1024  # elements


def simplify(model: ir.Model) -> None:
    for node in list(model.graph):
        if parts := _parts_before_joining(node):
            ir.convenience.replace_all_uses_with(node.outputs, parts, replace_graph_outputs=True)
        same = _same_value(node)
        if same is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(same)
    # This also leaves one copy of the index arithmetic that every layer's attention repeats.
    passes.CommonSubexpressionEliminationPass(size_limit=_LARGEST_SHARED_CONSTANT)(model)
    for node in reversed(list(model.graph)):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            model.graph.remove(node, safe=True)


def _parts_before_joining(node: ir.Node) -> list[ir.Value]:
    """For a Split of keys from values, the two that a Concat has just joined."""
    source = node.inputs[0] if node.op_type == "Split" else None
    join = source.producer() if source is not None else None
    if join is None or join.op_type != "Concat" or len(join.inputs) != 2 or len(node.outputs) != 2:
        return []
    parts = [part for part in join.inputs if part is not None]
    on_heads = all(each.attributes.get_int("axis") == 1 for each in (node, join))
    heads = {part.shape[1] if part.shape else None for part in parts}
    is_even = "num_outputs" in node.attributes and len(heads) == 1 and None not in heads
    return parts if on_heads and is_even else []


def _same_value(node: ir.Node) -> ir.Value | None:
    """An earlier value that the node's output equals, if it has one."""
    if node.op_type not in ("Slice", "Reshape"):
        return None
    source, *others = node.inputs
    assert source is not None
    constants = [_constant(value) for value in others]
    if node.op_type == "Slice":
        starts, ends, _, steps = [*constants, [1], [1]][:4]
        is_whole = starts == [0] and steps == [1] and ends is not None and ends[0] > _TO_THE_END
        return source if is_whole else None
    # A size is squeezed to a number as it is read, and made a list again where it is used.
    squeeze = source.producer()
    if constants in ([[1]], [[-1]]) and squeeze is not None and squeeze.op_type == "Squeeze":
        size = squeeze.inputs[0]
        reader = size.producer() if size is not None else None
        return size if reader is not None and reader.op_type == "Shape" else None
    return None


def _constant(value: ir.Value | None) -> list[int] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()
