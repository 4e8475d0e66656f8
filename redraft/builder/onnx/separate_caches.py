"""Giving a traced step the separate caches for keys and for values that a plan declares.

The step sees one tensor for both. So each pair of inputs is joined, and each output is split.
TensorRT's lowerings split and join them again, and `simplify` cancels all of these nodes.
"""

import onnx_ir as ir

from redraft.builder.onnx.export import STAGE_KEY
from redraft.format.tensors import Signature, separate_names


def separate_caches(graph: ir.Graph, signature: Signature) -> None:
    declared = signature.tensors
    inputs: list[ir.Value] = []
    for value in graph.inputs:
        inputs += [value] if value.name in declared else _join(graph, value, signature)
    graph.inputs.clear()
    graph.inputs.extend(inputs)
    outputs: list[ir.Value] = []
    for value in graph.outputs:
        outputs += [value] if value.name in declared else _split(graph, value)
    graph.outputs.clear()
    graph.outputs.extend(outputs)


def _join(graph: ir.Graph, cache: ir.Value, signature: Signature) -> list[ir.Value]:
    names = separate_names(str(cache.name))
    rows, heads, *others = axes = signature.tensors[names[0]].axes
    halves = [ir.Value(name=name, type=cache.type, shape=ir.Shape(axes)) for name in names]
    join = _node("Concat", halves, cache, outputs=1)
    joined = join.outputs[0]
    joined.type = cache.type
    joined.shape = ir.Shape([rows, 2 * int(heads), *others])
    graph.insert_before(graph[0], join)
    cache.replace_all_uses_with(joined)
    return halves


def _split(graph: ir.Graph, cache: ir.Value) -> list[ir.Value]:
    split = _node("Split", [cache], cache, outputs=2)
    split.attributes.add(ir.AttrInt64("num_outputs", 2))
    graph.append(split)
    return list(split.outputs)


def _node(op: str, inputs: list[ir.Value], cache: ir.Value, outputs: int) -> ir.Node:
    return ir.node(
        op,
        inputs,
        {"axis": 1},
        num_outputs=outputs,
        name=f"{op}_{cache.name}",
        metadata_props={STAGE_KEY: "attention"},
    )
