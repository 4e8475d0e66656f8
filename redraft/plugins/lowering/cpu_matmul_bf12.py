"""bf12: a bf16 matrix in 12 bits a weight, with no value changed, for the kernel in matmul.c.

A bf16 number's high byte has its sign and most of its exponent, so few of them occur in one matrix.
Each weight keeps its low byte, and a 4-bit code for one of the 16 commonest high bytes. The rare
weight with another is an outlier, which is zero in the panels and is listed apart.

The panels are [panels, quads, 192], where a quad is four inputs. It has three lines of 64 bytes:
the low bytes of its first two inputs, those of the other two, and the codes of both, in the low and
the high nibbles. A line takes eight weights from each of its two inputs in turn, in the order of
their bf16 lines (cpu_matmul.py).
"""

from typing import NamedTuple

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from redraft.plugins.lowering import cpu_matmul
from redraft.plugins.lowering.cpu_matmul import PANEL
from redraft.plugins.lowering.emitter import Emitter

_CODES = 16
_LINE = 64
_RUN = 8  # weights of one input that lie together in a line
# An outlier takes 20 bytes and a scalar loop. At this share they cost 5% more bytes.
_MOST_OUTLIERS = 1 / 256
# This leaves out the extreme exponents, which zeros, subnormal numbers, infinities and NaN have.
_ORDINARY = torch.tensor([byte for byte in range(256) if byte % 128 not in (0, 127)])
_WEIGHTS_AT_ONCE = 1 << 22  # bounds the scratch memory
# By its low byte, a weight's ratio to its code's power of two.
_FACTORS = [(1 + byte % 128 / 128) * 2 ** (byte // 128) for byte in range(256)]


class Bf12(NamedTuple):
    """The kernel's inputs after x, in their order."""

    packed: Tensor  # the panels
    ones: Tensor  # [outputs]: the scales that the kernels share with int8 weights
    powers: Tensor  # [16]: the number that has each code's high byte, and zeros below it
    starts: Tensor  # [panels + 1]: where each panel's outliers begin
    places: Tensor  # [outliers, 2]: the input and the output of each
    values: Tensor


def encode(weight: Tensor) -> Bf12 | None:
    """A bf16 weight [out, in] in bf12, or None if it has too many outliers to gain by it."""
    parts = weight.contiguous().split(max(_WEIGHTS_AT_ONCE // (PANEL * weight.shape[1]), 1) * PANEL)
    counts = torch.stack([_high_bytes(part).flatten().bincount(minlength=256) for part in parts])
    commonest = _ORDINARY[counts.sum(0)[_ORDINARY].topk(_CODES - 1).indices]
    high_bytes = F.pad(commonest, (1, 0))  # code 0 is for zeros and outliers
    code_of = torch.zeros(256, dtype=torch.uint8)
    code_of[high_bytes] = torch.arange(_CODES, dtype=torch.uint8)

    panels = []
    outliers = []
    for part in parts:
        codes = code_of[_high_bytes(part).int()]
        low_bytes = part.view(torch.uint8)[:, ::2] * (codes != 0)
        panels.append(_packed(low_bytes, codes))
        outliers.append((codes == 0) & (part != 0))
    is_outlier = torch.cat(outliers)
    if is_outlier.count_nonzero() > _MOST_OUTLIERS * weight.numel():
        return None

    packed = torch.cat(panels)
    places = is_outlier.nonzero()
    starts = torch.searchsorted(places[:, 0] // PANEL, torch.arange(len(packed) + 1))
    # An empty tensor cannot be stored. So the first weight is listed last, where no panel reads it.
    places = F.pad(places, (0, 0, 0, 1))
    return Bf12(
        packed=packed,
        ones=torch.ones(len(weight)),
        powers=(high_bytes << 24).int().view(torch.float32),
        starts=starts,
        places=places.flip(1),
        values=weight[places[:, 0], places[:, 1]].float(),
    )


def _high_bytes(weight: Tensor) -> Tensor:
    return weight.view(torch.uint8)[:, 1::2]


def _packed(low_bytes: Tensor, codes: Tensor) -> Tensor:
    """The panels, from the two halves of each weight, both [out, in]."""
    low_lines = _as_lines(low_bytes)
    first_codes, second_codes = _as_lines(codes).unbind(2)
    return torch.cat([low_lines.flatten(2), first_codes | second_codes << 4], dim=2)


def _as_lines(values: Tensor) -> Tensor:
    """[out, in] -> [panels, quads, 2 lines, 64]."""
    in_bf16_order = cpu_matmul.packed(values, ir.DataType.BFLOAT16)
    runs = in_bf16_order.unflatten(2, (-1, _RUN)).unflatten(1, (-1, 2, 2))
    return runs.transpose(3, 4).flatten(3)


def bf12_product(op: Emitter, x: ir.Value, *weight: ir.Value) -> ir.Value:
    """Emit x times a weight, which is a value for each field of `Bf12`."""

    def fallback(op: Emitter, x: ir.Value, *weight: ir.Value) -> ir.Value:
        return op("MatMul", x, _decoded(op, *weight))

    return op.cpu_kernel("MatMulBf12", [x, *weight], fallback)


def bf12_lookup(op: Emitter, tokens: ir.Value, *weight: ir.Value) -> ir.Value:
    """Emit the rows of a weight that Gather would give for a list of tokens, in fp32."""

    def fallback(op: Emitter, *inputs: ir.Value) -> ir.Value:
        packed, ones, tokens, *others = inputs
        return op("Gather", op("Transpose", _decoded(op, packed, ones, *others)), tokens)

    packed, ones, *others = weight
    return op.cpu_kernel("LookUpBf12", [packed, ones, tokens, *others], fallback)


def _decoded(op: Emitter, *weight: ir.Value) -> ir.Value:
    """The weight in fp32, [in, out]. ONNX Runtime works it out once, as it loads the graph."""
    packed, ones, powers, _, places, values = weight

    def look_up(table: ir.Value, lines: ir.Value) -> ir.Value:
        # The axes are the panel, the quad, the line, the run, the input, the word and the half.
        apart = op("Reshape", lines, [0, 0, 2, -1, 2, _RUN // 2, 2])
        padded = op("Flatten", op("Transpose", apart, perm=[1, 2, 4, 0, 6, 3, 5]), axis=3)
        indices = op("Slice", padded, [0], op("Shape", ones), [1])
        return op("Gather", table, op("Cast", indices, to=ir.DataType.INT32))

    def byte(value: int) -> ir.Value:
        return op("Cast", [value], to=ir.DataType.UINT8)

    low_bytes = op("Slice", packed, [0], [2 * _LINE], [2])
    both_codes = op("Slice", packed, [2 * _LINE], [3 * _LINE], [2])
    first_codes = op("BitwiseAnd", both_codes, byte(0xF))
    second_codes = op("BitShift", both_codes, byte(4), direction="RIGHT")
    codes = op("Concat", first_codes, second_codes, axis=2)
    common = op("Mul", look_up(powers, codes), look_up(op.float_constant(_FACTORS), low_bytes))
    return op("ScatterND", common, places, values)
