"""Finding and changing the nodes of an ONNX GraphProto as it is loaded.

Nothing here imports onnx, which would slow every start. A new node is made by the graph itself.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Any

Node = Any  # a NodeProto
FLOAT = 1  # among ONNX's types of tensors
_GRAPH_ATTRIBUTE = 5  # among its types of attributes


class GraphIndex:
    """Who writes and who reads each value of a graph, as it was when this was made."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.nodes = list(graph.node)
        self.reads = [values_read_by(node) for node in self.nodes]
        self.producers = {
            name: index for index, node in enumerate(self.nodes) for name in node.output
        }
        self.outputs = [output.name for output in graph.output]

    @cached_property
    def use_counts(self) -> Counter[str]:
        return Counter([*self.outputs, *(name for names in self.reads for name in names)])

    def producer(self, value: str, op_type: str) -> Node | None:
        """The node that computes `value`, if it is of this type."""
        if value not in self.producers:
            return None
        node = self.nodes[self.producers[value]]
        return node if node.op_type == op_type else None

    def chain(self, value: str, *op_types: str) -> Node | None:
        """Go up from `value` through first inputs, and return the last of nodes of these types."""
        node = None
        for op_type in op_types:
            node = self.producer(value, op_type)
            if node is None:
                return None
            value = node.input[0]
        return node

    def needed_for(
        self, values: Iterable[str], other_reads: Mapping[int, Sequence[str]] | None = None
    ) -> set[int]:
        """The indexes of the nodes that `values` come from, were some to read other values."""
        other_reads = other_reads or {}
        needed: set[int] = set()
        unvisited = list(values)
        while unvisited:
            index = self.producers.get(unvisited.pop())
            if index is not None and index not in needed:
                needed.add(index)
                unvisited += other_reads.get(index, self.reads[index])
        return needed

    def in_running_order(self, indexes: Iterable[int]) -> list[int]:
        """These nodes, each after those that it reads from. A branch of an If needs that order."""
        chosen = set(indexes)
        sources = {
            index: chosen.intersection(self.producers.get(name) for name in self.reads[index])
            for index in sorted(chosen)
        }
        return list(TopologicalSorter(sources).static_order())


def values_read_by(node: Node) -> list[str]:
    """Its inputs, and all that any branch of it reads."""
    names = list(node.input)
    if node.op_type == "If":
        for branch in node.attribute:
            for inner in branch.g.node:
                names += values_read_by(inner)
    return names


def attribute_of(node: Node, name: str) -> Any:
    """The AttributeProto, or None."""
    return next((attribute for attribute in node.attribute if attribute.name == name), None)


def add_branch(node: Node, name: str) -> Any:
    """Give an If one of its two graphs, and return that."""
    branch = node.attribute.add(name=name, type=_GRAPH_ATTRIBUTE).g
    branch.name = f"{node.name}.{name}"
    return branch


def add_scalar(graph: Any, value: float) -> str:
    """Return the name of a new fp32 constant."""
    name = f"scalar_{len(graph.initializer)}"
    graph.initializer.add(name=name, data_type=FLOAT, float_data=[value])
    return name


def remove_nodes(graph: Any, indexes: Iterable[int]) -> None:
    for index in sorted(indexes, reverse=True):
        del graph.node[index]


def remove_unused_nodes(graph: Any) -> None:
    index = GraphIndex(graph)
    remove_nodes(graph, set(range(len(index.nodes))) - index.needed_for(index.outputs))
