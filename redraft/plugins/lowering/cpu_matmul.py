"""The product with 16-bit or int8 weights, as a node for the kernel in matmul.c.

A weight [out, in] is packed as [panels, lines, values in a line]. A panel has 32 outputs, and the
last is padded with zeros. A line is 64 bytes, which hold the panel's weights:

    fp16   for one input, with the outputs in order
    bf16   for one input, with the outputs in the order 0, 16, 1, 17 and so on
    int8   for two inputs, which lie side by side for each output
"""

import math

import onnx_ir as ir
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins.lowering.emitter import Emitter

PANEL = 32  # outputs
INPUT_MULTIPLE = 4  # the kernel's number of inputs must be a multiple of this
_KERNELS = {
    ir.DataType.BFLOAT16: "MatMulBf16",
    ir.DataType.FLOAT16: "MatMulFp16",
    ir.DataType.INT8: "MatMulInt8",
}
_LOOKUPS = {ir.DataType.BFLOAT16: "LookUpBf16", ir.DataType.FLOAT16: "LookUpFp16"}


def packed_shape(rows: int, columns: int, dtype: ir.DataType) -> list[int]:
    inputs_per_line = 2 if dtype == ir.DataType.INT8 else 1
    return [math.ceil(rows / PANEL), columns // inputs_per_line, PANEL * inputs_per_line]


def packed(weight: Tensor, dtype: ir.DataType) -> Tensor:
    """Lay out a weight [out, in] as matmul.c reads it."""
    missing_rows = -len(weight) % PANEL
    padded = F.pad(weight, (0, 0, 0, missing_rows))
    panels = padded.unflatten(0, (-1, 2, PANEL // 2))  # [panel, half, output in the half, input]
    if dtype == ir.DataType.INT8:
        return panels.unflatten(3, (-1, 2)).permute(0, 3, 1, 2, 4).flatten(2)
    if dtype == ir.DataType.BFLOAT16:
        return panels.permute(0, 3, 2, 1).flatten(2)
    return panels.permute(0, 3, 1, 2).flatten(2)


def packed_product(op: Emitter, x: ir.Value, weight: ir.Value, scales: ir.Value) -> ir.Value:
    """Emit x times a packed weight. `scales` has a factor for each output. It and x are fp32."""
    assert weight.dtype is not None
    return op.cpu_kernel(_KERNELS[weight.dtype], [x, weight, scales], _in_standard_ops)


def _in_standard_ops(op: Emitter, x: ir.Value, weight: ir.Value, scales: ir.Value) -> ir.Value:
    return op("MatMul", x, _unpacked(op, weight, scales))


def _unpacked(op: Emitter, weight: ir.Value, scales: ir.Value) -> ir.Value:
    """The weight in fp32, [in, out]. ONNX Runtime works it out once, as it loads the graph."""
    wide = op("Cast", weight, to=ir.DataType.FLOAT)
    wide = op("Transpose", wide, perm=[1, 0, 2])  # [lines, panels, values in a line]
    if weight.dtype == ir.DataType.BFLOAT16:
        wide = op("Transpose", op("Reshape", wide, [0, 0, -1, 2]), perm=[0, 1, 3, 2])
    elif weight.dtype == ir.DataType.INT8:
        wide = op("Transpose", op("Reshape", wide, [0, -1, 2]), perm=[0, 2, 1])
        wide = op("Flatten", wide, axis=2)
    padded = op("Reshape", wide, [0, -1])
    unscaled = op("Slice", padded, [0], op("Shape", scales), [1])
    return op("Mul", unscaled, scales)


def packed_lookup(op: Emitter, tokens: ir.Value, weight: ir.Value, scales: ir.Value) -> ir.Value:
    """Emit the rows of a packed 16-bit weight that Gather would give for a list of tokens."""
    assert weight.dtype is not None

    def fallback(op: Emitter, weight: ir.Value, scales: ir.Value, tokens: ir.Value) -> ir.Value:
        return op("Gather", op("Transpose", _unpacked(op, weight, scales)), tokens)

    return op.cpu_kernel(_LOOKUPS[weight.dtype], [weight, scales, tokens], fallback)
