"""The product with int4 weights, as a node for the kernel in matmul_int4.c.

The codes of a weight [out, in] are packed as [panels, in / 4, 64], and its scales as
[panels, blocks, 32]. A panel has 32 outputs, and the last is padded. Each line of 64 bytes holds
eight inputs for one half of the panel, in four bytes for each output: the first four inputs in the
low nibbles, and the others in the high ones.
"""

import math

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins.lowering.cpu_matmul import PANEL
from redraft.plugins.lowering.emitter import Emitter

KERNEL = "MatMulInt4"
BLOCK_SCALES = 3  # which of the node's inputs they are
_KERNELS = {ir.DataType.FLOAT: KERNEL, ir.DataType.FLOAT16: f"{KERNEL}Fp16"}
_HALF = PANEL // 2
_LINE = 64


def packed_shapes(rows: int, columns: int, block: int) -> tuple[list[int], list[int]]:
    """Those of the codes and of the scales."""
    panels = math.ceil(rows / PANEL)
    return [panels, columns // 4, _LINE], [panels, columns // block, PANEL]


def packed_codes(codes: Tensor) -> Tensor:
    """Lay out the codes [out, in / 2], in which each byte has two neighbouring inputs."""
    eights = _in_panels(codes).unflatten(1, (2, _HALF)).unflatten(3, (-1, 2, 2))
    low = eights[..., 0, :]  # [panel, half, output, line, 2 bytes]
    high = eights[..., 1, :]
    even = (low & 0xF) | (high << 4)
    odd = (low >> 4) | (high & 0xF0)
    quads = torch.stack([even, odd], dim=-1)
    return quads.permute(0, 3, 1, 2, 4, 5).reshape(len(quads), -1, _LINE)


def packed_scales(scales: Tensor) -> Tensor:
    return _in_panels(scales).transpose(1, 2)


def int4_product(
    op: Emitter, x: ir.Value, codes: ir.Value, ones: ir.Value, scales: ir.Value
) -> ir.Value:
    """Emit x times a packed weight. `ones` has a 1 for each output, and so tells their number."""
    assert scales.dtype is not None
    return op.cpu_kernel(_KERNELS[scales.dtype], [x, codes, ones, scales], _in_standard_ops)


def _in_panels(weight: Tensor) -> Tensor:
    return F.pad(weight, (0, 0, 0, -len(weight) % PANEL)).unflatten(0, (-1, PANEL))


def _in_standard_ops(
    op: Emitter, x: ir.Value, codes: ir.Value, ones: ir.Value, scales: ir.Value
) -> ir.Value:
    """The same product with the weight in fp32, which ONNX Runtime works out once, as it loads."""
    both = op("Cast", op("Reshape", codes, [0, -1, 1, PANEL, 4]), to=ir.DataType.FLOAT)
    high = op("Floor", op("Div", both, 16.0))
    low = op("Sub", both, op("Mul", high, 16.0))
    levels = op("Sub", op("Concat", low, high, axis=2), 8.0)
    levels = op("Transpose", levels, perm=[1, 2, 4, 0, 3])  # the inputs' three axes, then the rest

    scales = op("Transpose", op("Cast", scales, to=ir.DataType.FLOAT), perm=[1, 0, 2])
    scales = op("Reshape", scales, [0, 1, -1])  # [blocks, 1, padded outputs]
    blocks = op("Shape", scales, end=1)
    outputs = op("Shape", scales, start=2)
    weight = op("Mul", op("Reshape", levels, op("Concat", blocks, [-1], outputs, axis=0)), scales)
    return op("MatMul", x, op("Slice", op("Flatten", weight, axis=2), [0], op("Shape", ones), [1]))
