"""Taking out of a traced graph the nodes that do nothing, which torch's indexing leaves behind."""

import onnx_ir as ir
import onnx_ir.passes.common as passes

_TO_THE_END = 2**62  # torch writes an open slice with the largest int64
_LARGEST_SHARED_CONSTANT = 1024  # elements


def simplify(model: ir.Model) -> None:
    """Bypass the nodes that do nothing, merge equal nodes, and remove those that are unused."""
    for node in list(model.graph):
        halves = _halves_before_joining(node)
        if halves:
            ir.convenience.replace_all_uses_with(node.outputs, halves, replace_graph_outputs=True)
        earlier = _equal_earlier_value(node)
        if earlier is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(earlier)
    # This also leaves one copy of the index arithmetic that every layer's attention repeats.
    passes.CommonSubexpressionEliminationPass(size_limit=_LARGEST_SHARED_CONSTANT)(model)
    for node in reversed(list(model.graph)):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            model.graph.remove(node, safe=True)


def _halves_before_joining(node: ir.Node) -> list[ir.Value]:
    """If the node splits keys from values that a Concat has just joined, the Concat's inputs."""
    if node.op_type != "Split" or len(node.outputs) != 2:
        return []
    join = _producer(node.inputs[0], "Concat")
    if join is None or len(join.inputs) != 2:
        return []
    halves = [half for half in join.inputs if half is not None]
    is_on_heads = node.attributes.get_int("axis") == 1 and join.attributes.get_int("axis") == 1
    head_counts = {half.shape[1] if half.shape else None for half in halves}
    is_even = "num_outputs" in node.attributes and len(head_counts) == 1 and None not in head_counts
    return halves if is_on_heads and is_even else []


def _equal_earlier_value(node: ir.Node) -> ir.Value | None:
    """An earlier value that the node's output equals, if there is one."""
    if node.op_type == "Slice" and _slices_everything(node):
        return node.inputs[0]
    if node.op_type == "Reshape":
        return _size_before_squeezing(node)
    return None


def _slices_everything(node: ir.Node) -> bool:
    _, starts, ends, *axes_and_steps = node.inputs
    steps = _constant(axes_and_steps[1]) if len(axes_and_steps) == 2 else [1]
    stops = _constant(ends)
    is_open = stops is not None and stops[0] > _TO_THE_END
    return _constant(starts) == [0] and steps == [1] and is_open


def _size_before_squeezing(reshape: ir.Node) -> ir.Value | None:
    """The output of Shape, if the node ends the chain Shape, Squeeze, Reshape to one element.

    The exporter squeezes a size to a number as it reads it, and makes it a list again to use it.
    """
    source, shape = reshape.inputs
    squeeze = _producer(source, "Squeeze")
    if squeeze is None or _constant(shape) not in ([1], [-1]):
        return None
    size = squeeze.inputs[0]
    return size if _producer(size, "Shape") is not None else None


def _producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """The node that computes `value`, if it is of this type."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def _constant(value: ir.Value | None) -> list[int] | None:
    """The elements of `value`, if it is a constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()
