"""Experts with 16-bit weights, as a node that takes the place of ONNX Runtime's MoE."""

import onnx_ir as ir
import torch
from torch import Tensor

from redraft.plugins.lowering.cpu_matmul import PANEL, packed
from redraft.plugins.lowering.emitter import Emitter, attributes_of

# MoE's inputs are x, the router's logits, and then each of the two matrices followed by its bias.
MATRICES = (2, 4)  # the matrices' indices among them
_KERNELS = {ir.DataType.BFLOAT16: "ExpertsBf16", ir.DataType.FLOAT16: "ExpertsFp16"}


def has_kernel(node: ir.Node) -> bool:
    """Whether the C kernel can run this node: a MoE with no biases, and with plain SwiGLU."""
    if node.op_type != "MoE":
        return False
    attributes = attributes_of(node)
    is_plain_swiglu = (
        attributes.get("activation_alpha") == 1
        and attributes.get("activation_beta") == 0
        and "swiglu_limit" not in attributes
    )
    inputs = [value for value in node.inputs if value is not None]
    has_biases = len(inputs) != 2 + len(MATRICES)
    return is_plain_swiglu and not has_biases


def packed_experts(weight: Tensor, dtype: ir.DataType) -> Tensor:
    """Lay out a weight [experts, out, in] as experts.c reads it."""
    return torch.stack([packed(matrix, dtype) for matrix in weight])


def packed_mixture(op: Emitter, node: ir.Node, first: ir.Value, second: ir.Value) -> ir.Value:
    """Emit the kernel's node for what the MoE `node` computes, given its packed matrices."""
    x, logits = node.inputs[:2]
    assert x and logits and first.dtype and first.shape and second.shape
    dtype = first.dtype
    hidden_size = first.shape.numpy()[2]
    expert_size = second.shape.numpy()[2]
    attributes = attributes_of(node)

    def fallback(
        op: Emitter, x: ir.Value, logits: ir.Value, first: ir.Value, second: ir.Value, _: ir.Value
    ) -> ir.Value:
        """MoE again, which has the number of active experts as an attribute and not an input."""
        first = _unpack(op, first, dtype, rows=2 * expert_size, columns=hidden_size)
        second = _unpack(op, second, dtype, rows=hidden_size, columns=expert_size)
        return op("MoE", x, logits, first, None, second, domain=node.domain, **attributes)

    active = attributes["k"]
    inputs = [x, logits, first, second, op("Constant", value_int=active)]
    variant = f"{active}_{hidden_size}_{expert_size}"
    return op.cpu_kernel(_KERNELS[dtype], inputs, fallback, variant)


def _unpack(op: Emitter, weight: ir.Value, dtype: ir.DataType, rows: int, columns: int) -> ir.Value:
    """Undo `packed_experts`, giving fp32 [experts, rows, columns].

    ONNX Runtime works this out once, as it loads the graph.
    """
    interleaved = 2 if dtype == ir.DataType.BFLOAT16 else 1  # bf16 alternates a panel's two halves
    wide = op("Cast", weight, to=ir.DataType.FLOAT)
    wide = op("Reshape", wide, [0, 0, 0, PANEL // interleaved, interleaved])
    wide = op("Transpose", wide, perm=[0, 1, 4, 3, 2])
    padded = op("Reshape", wide, [0, -1, columns])
    return op("Slice", padded, [0], [rows], [1])
