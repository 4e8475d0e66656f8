"""Sparing torch's ONNX exporter its second trace, which takes longer than all the rest.

It traces a graph again to break up the ops that have no ONNX form. Ours has only a few such kinds,
and they are replaced here.
"""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops.core import aten_view
from torch import Tensor
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten
# The exporter's own translation of `reshape` would take a size of 0 to mean "as it was".
TRANSLATIONS: dict[Any, Any] = {aten.reshape.default: aten_view}
_EQUIVALENT_OPS = {
    aten.__and__.Tensor: aten.bitwise_and.Tensor,
    aten.__or__.Tensor: aten.bitwise_or.Tensor,
}
_ASSERTIONS = (aten._assert_scalar.default, aten._assert_tensor_metadata.default)


class PlainOps(TorchFunctionMode):
    """While tracing, replaces `flatten` with a `reshape` that names every size.

    An exported `flatten` leaves one size to be inferred, which fails on an empty tensor.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.flatten:
            func = _flatten
        return func(*args, **(kwargs or {}))


def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start = start_dim % x.dim()
    end = end_dim % x.dim() + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])


def as_decomposed(exported: ExportedProgram) -> ExportedProgram:
    """The program in ops that ONNX has, marked as needing no second trace."""
    graph = exported.graph
    for node in list(graph.nodes):
        if node.target in _ASSERTIONS:
            graph.erase_node(node)
        elif node.target is aten.to.dtype:
            source, dtype = node.args[:2]
            node.target = aten._to_copy.default
            node.args = (source,)
            node.kwargs = {"dtype": dtype}
        else:
            node.target = _EQUIVALENT_OPS.get(node.target, node.target)
    graph.eliminate_dead_code()
    exported.graph_module.recompile()
    # The exporter has no option to skip its second trace, so the method for it does nothing here.
    marked: Any = copy.copy(exported)
    marked.run_decompositions = lambda *table, **options: exported
    return marked
