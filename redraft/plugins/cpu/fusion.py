"""Folding a layer's small ops into the C kernels, as the graph is loaded.

The stored graph keeps them apart, so that it also runs where the kernels cannot be compiled.
"""

from typing import Any, NamedTuple

from redraft.plugins import KERNEL_DOMAIN
from redraft.plugins.cpu.graph_edits import (
    FLOAT,
    GraphIndex,
    Node,
    add_scalar,
    attribute_of,
    remove_unused_nodes,
)

# In these stages, whatever is added to a product is a bias, or has the product's own shape.
_LAYER_STAGES = ("attention/", "mlp/")


class _RotatedHeads(NamedTuple):
    """The queries or the keys, from the Split of a layer's heads to the end of their rotation."""

    unrotated: str  # an output of the Split
    norm: Node | None
    rotation: Node
    end: Node


def fuse(graph: Any) -> None:
    """Rewrite a GraphProto whose kernels' nodes have their plain names."""
    index = GraphIndex(graph)
    sums = {name: node for node in index.nodes if node.op_type == "Add" for name in node.input}
    rotated = [_rotated_heads(index, node) for node in index.nodes if node.op_type == "Squeeze"]
    rotated_heads = {heads.unrotated: heads for heads in rotated if heads}
    fp32_inputs = {value.name for value in graph.input if value.type.tensor_type.elem_type == FLOAT}
    for node in index.nodes:
        if node.domain == KERNEL_DOMAIN and node.op_type.startswith("MatMul"):
            node.input.extend(_fuse_input(index, node))
            _fuse_sum(index, node, sums.get(node.output[0]))
        elif node.op_type == "AttendPackedInt8":
            node.input.pop()  # the result of the standard ops, which nothing then needs
        elif node.op_type in ("ScatterND", "TensorScatter") and node.input[0] in fp32_inputs:
            _fuse_cache_write(index, node, rotated_heads)
    remove_unused_nodes(graph)


def _fuse_input(index: GraphIndex, product: Node) -> list[str]:
    """Let a product read what its norm or its SwiGLU read. Return any norm's two inputs."""
    x = product.input[0]
    if norm := index.producer(x, "RMSNormalization"):
        product.input[0] = norm.input[0]
        return [norm.input[1], add_scalar(index.graph, _epsilon_of(norm))]
    gated = index.producer(x, "Mul")
    silu = index.chain(x, "Mul", "Mul")
    split = index.chain(x, "Mul", "Mul", "Split")
    if gated and silu and split:
        sigmoid = index.producer(silu.input[1], "Sigmoid")
        halves = [silu.input[0], gated.input[1]]
        if sigmoid and sigmoid.input[0] == silu.input[0] and list(split.output) == halves:
            product.input[0] = split.input[0]  # the kernel knows SwiGLU by this width
    return ["", ""]


def _fuse_sum(index: GraphIndex, product: Node, add: Node | None) -> None:
    """Let a product add its bias or its residual itself."""
    result = product.output[0]
    if add is None or index.use_counts[result] > 1 or not add.name.startswith(_LAYER_STAGES):
        return
    if not add.output:  # the other term is a product too, and has taken the sum
        return
    (addend,) = (name for name in add.input if name != result)
    product.input.append(addend)
    product.output[0] = add.output.pop()


def _fuse_cache_write(index: GraphIndex, write: Node, rotated: dict[str, _RotatedHeads]) -> None:
    """Turn the write to a cache into the kernel that also splits, norms and rotates the heads."""
    cache = write.input[0]
    if write.op_type == "ScatterND":
        places = write.input[1]
        new = index.producer(write.input[2], "Concat")
    else:
        places = ""
        new = index.chain(write.input[1], "Transpose", "Unsqueeze", "Concat")
    split = index.producer(new.input[-1], "Split") if new else None
    heads = index.producer(split.input[0], "Reshape") if split else None
    if not (new and split and heads) or len(split.output) != 3:
        return
    query = rotated.get(split.output[0])
    key = rotated.get(split.output[1])
    if not (query and key) or list(new.input) != [*key.end.output, split.output[2]]:
        return
    tables = query.rotation.input[1:]
    if key.rotation.input[1:] != tables:
        return

    norms = []
    if query.norm and key.norm:  # one spec makes both, so they have one epsilon
        epsilon = add_scalar(index.graph, _epsilon_of(query.norm))
        norms = [query.norm.input[1], key.norm.input[1], epsilon]
    write.op_type = "RotateAndStore"
    write.domain = KERNEL_DOMAIN
    write.input[:] = [heads.input[0], *tables, cache, places, *norms]
    write.output.insert(0, query.end.output.pop())


def _rotated_heads(index: GraphIndex, end: Node) -> _RotatedHeads | None:
    rotation = index.producer(end.input[0], "RotaryEmbedding")
    start = index.chain(end.input[0], "RotaryEmbedding", "Unsqueeze")
    if rotation is None or start is None:
        return None
    norm = index.producer(start.input[0], "RMSNormalization")
    return _RotatedHeads((norm or start).input[0], norm, rotation, end)


def _epsilon_of(norm: Node) -> float:
    return attribute_of(norm, "epsilon").f
