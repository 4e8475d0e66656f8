"""A short way to write the ONNX nodes that replace a plugin op."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
from torch import Tensor

from redraft.plugins import KERNEL_DOMAIN

Operand = ir.Value | list[int] | float | None


class Emitter:
    def __init__(self) -> None:
        self.tape = ir.tape.Tape()
        # Weights that the new nodes want in another layout, with the function that makes it.
        self.layouts: dict[str, Callable[[Tensor], Tensor]] = {}
        self.functions: dict[str, Callable[[int], ir.Function]] = {}  # made for an opset, by name
        self.outputs: list[ir.Value] = []  # that the graph must have besides the step's

    def __call__(
        self, op: str, *operands: Operand, domain: str = "", **attributes: Any
    ) -> ir.Value:
        """Add one node. A list stands for an int64 constant, and a number for an fp32 one."""
        return self.tape.op(op, [self._value(x) for x in operands], attributes, domain=domain)

    def several(
        self, op: str, outputs: int, *operands: Operand, **attributes: Any
    ) -> Sequence[ir.Value]:
        inputs = [self._value(x) for x in operands]
        return self.tape.op_multi_out(op, inputs, attributes, num_outputs=outputs)

    def kernel(
        self, name: str, standard: Callable[..., ir.Value], *inputs: ir.Value, sizes: str = ""
    ) -> ir.Value:
        """A node for one of our CPU kernels. It calls a function that `standard` writes, so that
        the graph runs without the kernel too. `sizes` tells apart those whose nodes differ."""

        def function(opset: int) -> ir.Function:
            op = Emitter()
            given = [
                ir.Value(name=f"in{i}", type=x.type, shape=x.shape) for i, x in enumerate(inputs)
            ]
            result, opsets = standard(op, *given), {"": opset, "com.microsoft": 1}
            body = ir.Graph(given, [result], nodes=op.tape.nodes, opset_imports=opsets)
            return ir.Function(KERNEL_DOMAIN, whole_name, graph=body, attributes=())

        self.functions[whole_name := f"{name}_{sizes}"] = function
        return self(whole_name, *inputs, domain=KERNEL_DOMAIN)

    def make_output(self, value: ir.Value, axes: list[int | str]) -> None:
        value.shape = ir.Shape(axes)
        self.outputs.append(value)

    def floats(self, values: list[Any]) -> ir.Value:
        return self._constant(np.array(values, np.float32))

    def relayout(
        self,
        weight: ir.Value,
        dtype: ir.DataType,
        shape: list[int],
        convert: Callable[[Tensor], Tensor],
    ) -> None:
        assert weight.name is not None
        # A new type, since the layers of one kind share the old one.
        weight.type, weight.shape = ir.TensorType(dtype), ir.Shape(shape)
        self.layouts[weight.name] = convert

    def _value(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        dtype = np.int64 if isinstance(operand, list) else np.float32
        return self._constant(np.array(operand, dtype))

    def _constant(self, array: npt.NDArray[Any]) -> ir.Value:
        return self.tape.op("Constant", [], {"value": ir.tensor(array)})


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def put_in_place(model: ir.Model, node: ir.Node, op: Emitter, outputs: Sequence[ir.Value]) -> None:
    """Replace a node with those of `op`, which take their names from it."""
    for index, new in enumerate(op.tape.nodes):
        new.name = f"{node.name}.{index}"
        model.opset_imports.setdefault(new.domain, 1)
        for count, value in enumerate(new.outputs):
            value.name = new.name + "'" * count
    for name, function in op.functions.items():
        if (key := (KERNEL_DOMAIN, name, "")) not in model.functions:
            model.functions[key] = function(model.opset_imports[""])
            model.opset_imports.setdefault("com.microsoft", 1)
    ir.convenience.replace_nodes_and_values(
        model.graph, node, [node], op.tape.nodes, node.outputs, outputs
    )


# Called with an emitter, the node's inputs and its attributes; returns the node's outputs.
Lowering = Callable[..., tuple[ir.Value, ...]]
