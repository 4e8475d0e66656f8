"""Storing an fp32 graph's matrices in 16 bits, wherever that changes none of their values."""

import onnx_ir as ir
import torch
from torch import Tensor

from redraft.plugins.cpu import experts
from redraft.plugins.cpu.matmul import INPUT_MULTIPLE, packed, packed_product, packed_shape
from redraft.plugins.emitter import Emitter, attributes_of, put_in_place

_TYPES = {torch.bfloat16: ir.DataType.BFLOAT16, torch.float16: ir.DataType.FLOAT16}


class Narrower:
    """For ONNX Runtime on a CPU, where a step's time goes to reading them."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._waiting: dict[ir.Value, Tensor] = {}  # experts' matrices, until their pairs come
        self.saved_bytes = 0  # that a step no longer reads

    def stored(self, value: ir.Value, weight: Tensor) -> list[tuple[ir.Value, Tensor]]:
        """The initializers that stand for this one, with their data. It rewrites the graph."""
        uses = list(value.uses())
        if len(uses) == 1 and experts.has_kernel(uses[0].node):
            return self._mix(uses[0].node, value, weight)
        products = [node for node, place in uses if place == 1 and _is_linear(node)]
        lookups = [node for node, place in uses if place == 0 and node.op_type == "Gather"]
        if value.dtype != ir.DataType.FLOAT or weight.dim() != 2:
            return [(value, weight)]
        if len(products + lookups) < len(uses) or (narrow := _narrowed(weight)) is weight:
            return [(value, weight)]
        dtype = _TYPES[narrow.dtype]
        found = self._multiply(products, str(value.name), narrow, dtype) if products else []
        if not lookups:
            del self._model.graph.initializers[str(value.name)]
            return found
        value.type = ir.TensorType(dtype)
        for node in lookups:
            op = Emitter()
            rows = op("Gather", *node.inputs, axis=node.attributes.get_int("axis", 0))
            put_in_place(self._model, node, op, [op("Cast", rows, to=ir.DataType.FLOAT)])
        return [*found, (value, narrow)]

    def _mix(self, node: ir.Node, value: ir.Value, weight: Tensor) -> list[tuple[ir.Value, Tensor]]:
        assert value.shape is not None
        self._waiting[value] = _narrowed(weight.reshape(value.shape.numpy()))
        pair = [own for place in experts.MATRICES if (own := node.inputs[place]) in self._waiting]
        if len(pair) < 2:
            return []
        found = [(own, self._waiting.pop(own)) for own in pair]
        dtype, other = (_TYPES.get(x.dtype) for _, x in found)
        if dtype is None or dtype != other:
            return [(own, x.float()) for own, x in found]
        active = node.attributes.get_int("k", 0)
        self.saved_bytes += sum(x[:active].nbytes for _, x in found)
        found = [(own, experts.packed_experts(x, dtype)) for own, x in found]
        for own, x in found:
            own.type, own.shape = ir.TensorType(dtype), ir.Shape(x.shape)
        op = Emitter()
        put_in_place(self._model, node, op, [experts.packed_mixture(op, node, *pair)])
        return found

    def _multiply(
        self, products: list[ir.Node], name: str, weight: Tensor, dtype: ir.DataType
    ) -> list[tuple[ir.Value, Tensor]]:
        panels = ir.val(f"{name}.packed", dtype, packed_shape(len(weight), weight.shape[1], dtype))
        ones = ir.val(f"{name}.scales", ir.DataType.FLOAT, [len(weight)])
        for value in (panels, ones):
            self._model.graph.initializers.add(value)
        for node in products:
            op, (x, _, *bias) = Emitter(), node.inputs
            assert x is not None
            product = packed_product(op, x, panels, ones)
            put_in_place(self._model, node, op, [op("Add", product, *bias) if bias else product])
        self.saved_bytes += weight.nbytes
        return [(panels, packed(weight, dtype)), (ones, torch.ones(len(weight)))]


def _narrowed(weight: Tensor) -> Tensor:
    """In 16 bits if that loses nothing and a kernel can read it, and otherwise as it is."""
    kinds = () if weight.shape[-1] % INPUT_MULTIPLE else _TYPES
    return next((x for kind in kinds if (x := weight.to(kind)).float().equal(weight)), weight)


def _is_linear(node: ir.Node) -> bool:
    found = attributes_of(node)
    return node.op_type == "Gemm" and found == {"transA": 0, "transB": 1, "alpha": 1, "beta": 1}
