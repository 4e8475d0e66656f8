"""Storing an fp32 graph's matrices in 12 or 16 bits, wherever that changes none of their values.

It is for ONNX Runtime on a CPU, where most of a step's time goes to reading the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import Tensor

from redraft.plugins.lowering import (
    cpu_expert_product,
    cpu_experts,
    cpu_matmul,
    cpu_matmul_bf12,
    cpu_matmul_int4,
)
from redraft.plugins.lowering.emitter import Emitter, attributes_of, put_in_place

_16_BIT_TYPES = {torch.bfloat16: ir.DataType.BFLOAT16, torch.float16: ir.DataType.FLOAT16}
_LINEAR_GEMM = {"transA": 0, "transB": 1, "alpha": 1, "beta": 1}


class Initializer(NamedTuple):
    value: ir.Value
    data: Tensor


class _PackedMatrix(NamedTuple):
    parts: dict[str, Tensor]  # by the ends of their names, in the order that the kernels take them
    # Each of these takes an emitter, the node's own input, and a value for each part.
    product: Callable[..., ir.Value]
    lookup: Callable[..., ir.Value]


class WeightPacker:
    """Rewrites a graph to read packed weights, as the weights go by one at a time."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        # One of a layer's two stacks of experts, until the other comes.
        self._waiting: dict[ir.Value, Tensor] = {}
        self.saved_bytes = 0  # that a step no longer reads

    def pack(self, value: ir.Value, weight: Tensor) -> list[Initializer]:
        """Return the initializers to store in the place of `value`, whose data is `weight`."""
        uses = list(value.uses())
        if uses and all(cpu_experts.has_kernel(use.node) for use in uses):
            return self._pack_experts([use.node for use in uses], value, weight)
        if len(uses) == 1 and cpu_expert_product.reads_fp32(uses[0].node):
            return [self._narrow_expert_stack(uses[0].node, value, weight)]
        if uses and all(_reads_int4_scales(node, index) for node, index in uses):
            return [self._narrow_int4_scales([use.node for use in uses], value, weight)]

        unchanged = [Initializer(value, weight)]
        products = [node for node, index in uses if index == 1 and _is_linear(node)]
        lookups = [node for node, index in uses if index == 0 and node.op_type == "Gather"]
        has_other_uses = len(products) + len(lookups) < len(uses)
        if value.dtype != ir.DataType.FLOAT or weight.dim() != 2 or has_other_uses:
            return unchanged
        narrow = _in_16_bits(weight)
        if narrow is weight:
            return unchanged

        if not products:
            return [self._pack_table(lookups, value, narrow)]
        initializers = self._pack_products(products, lookups, str(value.name), narrow)
        del self._model.graph.initializers[str(value.name)]
        return initializers

    def _pack_products(
        self, products: list[ir.Node], lookups: list[ir.Node], name: str, weight: Tensor
    ) -> list[Initializer]:
        """Replace each Gemm in `products` with the CPU kernel, which reads a packed weight.

        The `lookups` of a tied embedding table read their rows from it too.
        """
        matrix = _packed_matrix(weight)
        initializers = []
        for suffix, data in matrix.parts.items():
            value = ir.val(f"{name}.{suffix}", from_torch_dtype(data.dtype), data.shape)
            self._model.graph.initializers.add(value)
            initializers.append(Initializer(value, data))
        parts = [initializer.value for initializer in initializers]

        for node in products:
            x, _, *bias = node.inputs
            op = Emitter()
            product = matrix.product(op, x, *parts)
            if bias:
                product = op("Add", product, *bias)
            put_in_place(self._model, node, op, [product])
        for node in lookups:
            _, tokens = node.inputs
            op = Emitter()
            flat_tokens = op("Reshape", tokens, [-1])
            flat_tokens.dtype = ir.DataType.INT64
            rows = matrix.lookup(op, flat_tokens, *parts)
            shape = op("Concat", op("Shape", tokens), [weight.shape[1]], axis=0)
            put_in_place(self._model, node, op, [op("Reshape", rows, shape, allowzero=1)])
        bytes_read = sum(data.nbytes for data in matrix.parts.values())
        self.saved_bytes += weight.numel() * torch.float32.itemsize - bytes_read
        return initializers

    def _pack_table(self, lookups: list[ir.Node], value: ir.Value, table: Tensor) -> Initializer:
        """Store an embedding table in 16 bits, and cast the rows that `lookups` gather to fp32."""
        value.type = ir.TensorType(_16_BIT_TYPES[table.dtype])
        for node in lookups:
            op = Emitter()
            rows = op("Gather", *node.inputs, axis=node.attributes.get_int("axis", 0))
            put_in_place(self._model, node, op, [op("Cast", rows, to=ir.DataType.FLOAT)])
        return Initializer(value, table)

    def _narrow_int4_scales(
        self, nodes: list[ir.Node], value: ir.Value, scales: Tensor
    ) -> Initializer:
        """Store them in fp16 if that loses nothing. In fp32 they are a fifth of what is read."""
        narrow = scales.half()
        if not narrow.float().equal(scales):
            return Initializer(value, scales)
        value.type = ir.TensorType(ir.DataType.FLOAT16)
        for node in nodes:
            x, codes, ones, _ = node.inputs
            assert x is not None and codes is not None and ones is not None
            op = Emitter()
            product = cpu_matmul_int4.int4_product(op, x, codes, ones, value)
            put_in_place(self._model, node, op, [product])
        self.saved_bytes += narrow.nbytes
        return Initializer(value, narrow)

    def _narrow_expert_stack(self, node: ir.Node, value: ir.Value, weight: Tensor) -> Initializer:
        """Store the matrices of one expert product in 16 bits. Their layout stays as it is."""
        narrow = _in_16_bits(weight)
        if narrow is not weight:
            x, chosen, _ = node.inputs
            assert x is not None and chosen is not None and value.shape is not None
            experts = value.shape.numpy()[0]
            self.saved_bytes += narrow.nbytes * cpu_expert_product.active_experts(node) // experts
            value.type = ir.TensorType(_16_BIT_TYPES[narrow.dtype])
            op = Emitter()
            product = cpu_expert_product.expert_product(op, x, chosen, value)
            put_in_place(self._model, node, op, [product])
        return Initializer(value, narrow)

    def _pack_experts(
        self, nodes: list[ir.Node], value: ir.Value, weight: Tensor
    ) -> list[Initializer]:
        """Pack both of the stacked matrices that `nodes` read. The first waits for the second.

        The kernel takes one dtype for the two, so either both are packed or neither is. A layer
        has one node, and a draft head has one for each depth.
        """
        assert value.shape is not None
        self._waiting[value] = _in_16_bits(weight.reshape(value.shape.numpy()))
        operands = [nodes[0].inputs[index] for index in cpu_experts.MATRICES]
        arrived = [operand for operand in operands if operand in self._waiting]
        if len(arrived) < 2:
            return []
        first, second = (Initializer(operand, self._waiting.pop(operand)) for operand in arrived)
        dtype = _16_BIT_TYPES.get(first.data.dtype)
        if dtype is None or first.data.dtype != second.data.dtype:
            return [Initializer(stack.value, stack.data.float()) for stack in (first, second)]

        active = nodes[0].attributes.get_int("k", 0)
        initializers = []
        for stack in (first, second):
            self.saved_bytes += stack.data[:active].nbytes
            data = cpu_experts.packed_experts(stack.data, dtype)
            stack.value.type = ir.TensorType(dtype)
            stack.value.shape = ir.Shape(data.shape)
            initializers.append(Initializer(stack.value, data))
        for node in nodes:
            op = Emitter()
            mixture = cpu_experts.packed_mixture(op, node, first.value, second.value)
            put_in_place(self._model, node, op, [mixture])
        return initializers


def _packed_matrix(weight: Tensor) -> _PackedMatrix:
    """A 16-bit weight in the smallest form that the kernels read."""
    if weight.dtype == torch.bfloat16 and (bf12 := cpu_matmul_bf12.encode(weight)):
        parts = bf12._asdict()
        return _PackedMatrix(parts, cpu_matmul_bf12.bf12_product, cpu_matmul_bf12.bf12_lookup)
    panels = cpu_matmul.packed(weight, _16_BIT_TYPES[weight.dtype])
    # The kernel takes a scale for each row, as int8 weights have. Here they are all 1.
    parts = {"packed": panels, "scales": torch.ones(len(weight))}
    return _PackedMatrix(parts, cpu_matmul.packed_product, cpu_matmul.packed_lookup)


def _in_16_bits(weight: Tensor) -> Tensor:
    """The weight in 16 bits if that loses nothing and a kernel can read it, or else as it is."""
    if weight.shape[-1] % cpu_matmul.INPUT_MULTIPLE:
        return weight
    for dtype in _16_BIT_TYPES:
        narrow = weight.to(dtype)
        if narrow.float().equal(weight):
            return narrow
    return weight


def _reads_int4_scales(node: ir.Node, index: int) -> bool:
    return node.op_type.startswith(cpu_matmul_int4.KERNEL) and index == cpu_matmul_int4.BLOCK_SCALES


def _is_linear(node: ir.Node) -> bool:
    """Whether the node is the Gemm that an nn.Linear exports."""
    return node.op_type == "Gemm" and attributes_of(node) == _LINEAR_GEMM
