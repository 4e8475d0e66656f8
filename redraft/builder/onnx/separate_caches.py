"""Giving a traced step the separate caches for keys and for values that a plan declares.

The step sees one tensor for both. So each pair of inputs is joined, and each output is split.
TensorRT's lowerings split and join them again, and `simplify` cancels all of these nodes.
"""

import onnx_ir as ir

from redraft.builder.onnx.export import STAGE_KEY
from redraft.format.tensors import Signature, separate_names


def separate_caches(graph: ir.Graph, signature: Signature) -> None:
    """Replace each input and output that `signature` lacks with its two halves, which it has."""
    declared = signature.tensors
    inputs: list[ir.Value] = []
    for value in graph.inputs:
        if value.name in declared:
            inputs.append(value)
        else:
            inputs.extend(_separate_input(graph, value, signature))
    graph.inputs.clear()
    graph.inputs.extend(inputs)

    outputs: list[ir.Value] = []
    for value in graph.outputs:
        if value.name in declared:
            outputs.append(value)
        else:
            outputs.extend(_separate_output(graph, value))
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def _separate_input(graph: ir.Graph, cache: ir.Value, signature: Signature) -> list[ir.Value]:
    """Return new inputs for the keys and the values. The graph reads their join for `cache`."""
    names = separate_names(str(cache.name))
    axes = signature.tensors[names[0]].axes
    rows, heads, *other_axes = axes
    halves = [ir.Value(name=name, type=cache.type, shape=ir.Shape(axes)) for name in names]
    join = _node_on_heads("Concat", halves, cache, outputs=1)
    joined = join.outputs[0]
    joined.type = cache.type
    joined.shape = ir.Shape([rows, 2 * int(heads), *other_axes])
    graph.insert_before(graph[0], join)
    cache.replace_all_uses_with(joined)
    return halves


def _separate_output(graph: ir.Graph, cache: ir.Value) -> list[ir.Value]:
    """Split `cache` at the graph's end, and return the keys and the values."""
    split = _node_on_heads("Split", [cache], cache, outputs=2)
    split.attributes.add(ir.AttrInt64("num_outputs", 2))
    graph.append(split)
    return list(split.outputs)


def _node_on_heads(op: str, inputs: list[ir.Value], cache: ir.Value, outputs: int) -> ir.Node:
    """A node that works along the axis of heads, and is named after `cache`."""
    return ir.node(
        op,
        inputs,
        {"axis": 1},
        num_outputs=outputs,
        name=f"{op}_{cache.name}",
        metadata_props={STAGE_KEY: "attention"},
    )
