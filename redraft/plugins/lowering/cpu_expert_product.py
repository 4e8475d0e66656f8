"""Each token's products with its chosen experts' matrices, as a node for expert_product.c.

It serves the mixtures whose maths ONNX Runtime's MoE lacks on a CPU, such as Gemma 4's. There are T
tokens, and each has chosen K of E experts:

    x        [T, K, columns], in fp32
    chosen   [T, K], from a TopK
    weight   [E, rows, columns], or bytes of codes
    scales   [E, rows, blocks]

The product is [T, K, rows].
"""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir
import torch

from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.ops.quantized import BITS, unpack

_KERNELS = {
    ir.DataType.FLOAT: "ExpertProductFp32",
    ir.DataType.BFLOAT16: "ExpertProductBf16",
    ir.DataType.FLOAT16: "ExpertProductFp16",
}
_QUANTIZED_KERNELS = {"int8": "ExpertProductInt8", "int4": "ExpertProductInt4"}


def expert_product(op: Emitter, x: ir.Value, chosen: ir.Value, weight: ir.Value) -> ir.Value:
    assert weight.dtype is not None
    inputs = [x, chosen, weight]
    return op.cpu_kernel(_KERNELS[weight.dtype], inputs, _with_floats, _variant(weight))


def quantized_expert_product(
    op: Emitter, x: ir.Value, chosen: ir.Value, codes: ir.Value, scales: ir.Value, precision: str
) -> ir.Value:
    assert codes.shape is not None and scales.shape is not None
    columns = codes.shape.numpy()[2] * 8 // BITS[precision]
    blocks = scales.shape.numpy()[2]
    fallback = partial(_with_codes, precision=precision, columns=columns, blocks=blocks)
    inputs = [x, chosen, codes, op("Cast", scales, to=ir.DataType.FLOAT)]
    variant = f"{_variant(codes)}_{blocks}"
    return op.cpu_kernel(_QUANTIZED_KERNELS[precision], inputs, fallback, variant)


def reads_fp32(node: ir.Node) -> bool:
    """Whether the node is such a product, with a weight that might be stored in 16 bits."""
    return node.op_type.startswith(_KERNELS[ir.DataType.FLOAT])


def active_experts(node: ir.Node) -> int:
    """K, for the node of such a product."""
    chosen = node.inputs[1]
    top_k = chosen.producer() if chosen else None
    assert top_k is not None and top_k.inputs[1] is not None
    count = ir.convenience.get_const_tensor(top_k.inputs[1])
    assert count is not None
    return int(count.numpy()[0])


def _variant(weight: ir.Value) -> str:
    """A fallback function declares its weight's shape, so each shape needs its own."""
    return "_".join(str(size) for size in weight.shape or ())


def _with_floats(op: Emitter, x: ir.Value, chosen: ir.Value, weight: ir.Value) -> ir.Value:
    def gather(expert_ids: ir.Value) -> ir.Value:
        return op("Cast", op("Gather", weight, expert_ids), to=ir.DataType.FLOAT)

    return _in_standard_ops(op, x, chosen, op("Shape", weight), gather)


def _with_codes(
    op: Emitter,
    x: ir.Value,
    chosen: ir.Value,
    codes: ir.Value,
    scales: ir.Value,
    *,
    precision: str,
    columns: int,
    blocks: int,
) -> ir.Value:
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    levels_of_byte = op.float_constant(unpack(every_byte, precision).tolist())

    def gather(expert_ids: ir.Value) -> ir.Value:
        byte_values = op("Cast", op("Gather", codes, expert_ids), to=ir.DataType.INT32)
        levels = op("Gather", levels_of_byte, byte_values)
        by_block = op("Reshape", levels, [0, 0, blocks, columns // blocks])
        block_scales = op("Unsqueeze", op("Gather", scales, expert_ids), [3])
        return op("Reshape", op("Mul", by_block, block_scales), [0, 0, columns])

    return _in_standard_ops(op, x, chosen, op("Shape", codes), gather)


def _in_standard_ops(
    op: Emitter,
    x: ir.Value,
    chosen: ir.Value,
    weight_shape: ir.Value,
    gather: Callable[[ir.Value], ir.Value],  # from G experts to their fp32 [G, rows, columns]
) -> ir.Value:
    """The product without the kernel: run each chosen expert on all T * K inputs, and pick."""
    expert_ids, _, places = op.multi_output("Unique", op("Reshape", chosen, [-1]), outputs=3)
    inputs = op("Transpose", op("Flatten", x, axis=2))
    products = op("MatMul", gather(expert_ids), inputs)  # [G, rows, T * K]
    rows = op("Slice", weight_shape, [1], [2])
    pairs = op("Shape", places)
    own_expert = op("Expand", places, op("Concat", [1], rows, pairs, axis=0))
    picked = op("Transpose", op("GatherElements", products, own_expert), perm=[0, 2, 1])
    return op("Reshape", picked, op("Concat", op("Shape", chosen), rows, axis=0), allowzero=1)
