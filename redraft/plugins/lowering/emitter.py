"""A short way to write the ONNX nodes that replace a plugin op."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
from torch import Tensor

from redraft.plugins import KERNEL_DOMAIN

ONNXRUNTIME_DOMAIN = "com.microsoft"  # of the ops that ONNX Runtime adds to the standard

# A list stands for an int64 constant, a number for an fp32 one, and None for an input left out.
Operand = ir.Value | list[int] | float | None

# It is called with an emitter, a node's inputs and its attributes, and returns the node's outputs.
Lowering = Callable[..., tuple[ir.Value, ...]]


class Emitter:
    """Records new nodes, as in `op("Add", x, 1.0)`, and what else they need of the graph."""

    def __init__(self) -> None:
        self.tape = ir.tape.Tape()
        # For each weight that the nodes want in another layout, the function that converts it.
        self.layouts: dict[str, Callable[[Tensor], Tensor]] = {}
        # For each ONNX function that the nodes call, what defines it, given the model's opset.
        self.functions: dict[str, Callable[[int], ir.Function]] = {}
        # The values that must be outputs of the graph, besides the step's own.
        self.outputs: list[ir.Value] = []

    def __call__(
        self, op_type: str, *operands: Operand, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Add a node with one output, and return that output."""
        inputs = [self._as_value(operand) for operand in operands]
        return self.tape.op(op_type, inputs, attributes, domain=domain)

    def multi_output(
        self, op_type: str, *operands: Operand, outputs: int, **attributes: Any
    ) -> Sequence[ir.Value]:
        """Add a node with several outputs, and return them."""
        inputs = [self._as_value(operand) for operand in operands]
        return self.tape.op_multi_out(op_type, inputs, attributes, num_outputs=outputs)

    def cpu_kernel(
        self,
        kernel: str,
        inputs: Sequence[ir.Value],
        fallback: Callable[..., ir.Value],
        variant: str = "",
    ) -> ir.Value:
        """Add a node for one of our C kernels, and return its output.

        The node calls an ONNX function, so the graph also runs where the kernels cannot be
        compiled. `fallback(op, *inputs)` writes that function's body. Nodes whose bodies differ
        need different `variant`s, since a model has one function of each name.
        """
        function_name = f"{kernel}_{variant}"

        def define_function(opset: int) -> ir.Function:
            parameters = [
                ir.Value(name=f"in{index}", type=value.type, shape=value.shape)
                for index, value in enumerate(inputs)
            ]
            op = Emitter()
            result = fallback(op, *parameters)
            opsets = {"": opset, ONNXRUNTIME_DOMAIN: 1}
            body = ir.Graph(parameters, [result], nodes=op.tape.nodes, opset_imports=opsets)
            return ir.Function(KERNEL_DOMAIN, function_name, graph=body, attributes=())

        self.functions[function_name] = define_function
        return self(function_name, *inputs, domain=KERNEL_DOMAIN)

    def add_graph_output(self, value: ir.Value, axes: list[int | str]) -> None:
        value.shape = ir.Shape(axes)
        self.outputs.append(value)

    def float_constant(self, values: list[Any]) -> ir.Value:
        """An fp32 constant, from a list that may be nested."""
        return self._constant(np.array(values, np.float32))

    def relayout(
        self,
        weight: ir.Value,
        dtype: ir.DataType,
        shape: list[int],
        convert: Callable[[Tensor], Tensor] = lambda stored: stored,
    ) -> None:
        """Give a weight a new type and shape. `convert` is applied to its data when that is
        written. By default the bytes stay as they are, and are only read in the new way."""
        assert weight.name is not None
        # The type is replaced and not changed, since the layers of one kind share the old one.
        weight.type = ir.TensorType(dtype)
        weight.shape = ir.Shape(shape)
        self.layouts[weight.name] = convert

    def _as_value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        dtype = np.int64 if isinstance(operand, list) else np.float32
        return self._constant(np.array(operand, dtype))

    def _constant(self, array: npt.NDArray[Any]) -> ir.Value:
        return self.tape.op("Constant", [], {"value": ir.tensor(array)})


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def put_in_place(model: ir.Model, node: ir.Node, op: Emitter, outputs: Sequence[ir.Value]) -> None:
    """Replace `node` with the nodes that `op` has recorded, which are named after it.

    Whatever read the node's outputs then reads `outputs`.
    """
    for node_index, new_node in enumerate(op.tape.nodes):
        new_node.name = f"{node.name}.{node_index}"
        model.opset_imports.setdefault(new_node.domain, 1)
        for output_index, value in enumerate(new_node.outputs):
            value.name = new_node.name + "'" * output_index
    for name, define_function in op.functions.items():
        identifier = (KERNEL_DOMAIN, name, "")
        if identifier not in model.functions:
            model.functions[identifier] = define_function(model.opset_imports[""])
            model.opset_imports.setdefault(ONNXRUNTIME_DOMAIN, 1)
    ir.convenience.replace_nodes_and_values(
        model.graph,
        insertion_point=node,
        old_nodes=[node],
        new_nodes=op.tape.nodes,
        old_values=node.outputs,
        new_values=outputs,
    )
