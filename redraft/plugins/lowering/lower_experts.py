"""A mixture of experts in ONNX, for each back end."""

import math
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from redraft.plugins.emitter import Emitter
from redraft.plugins.lowering.lower_quantized import INT8_COMPUTE, onnxruntime_block
from redraft.plugins.quantized import BITS, unpack


class _Layer(NamedTuple):
    experts: int
    active: int
    width: int
    size: int  # of an expert's middle
    alpha: float
    beta: float
    limit: float
    precision: str

    @property
    def is_quantized(self) -> bool:
        return self.precision in BITS


class _Matrices(NamedTuple):
    rows: int  # of each expert's
    columns: int
    weight: ir.Value
    scales: ir.Value | None
    bias: ir.Value | None

    @property
    def blocks(self) -> int:
        return _last_size(self.scales)


def _last_size(value: ir.Value | None) -> int:
    assert value is not None and value.shape is not None
    size = value.shape[-1]
    assert isinstance(size, int)
    return size


def _matrices(layer: _Layer, values: list[ir.Value]) -> tuple[_Matrices, _Matrices]:
    def one(rows: int, columns: int, own: list[ir.Value]) -> _Matrices:
        weight, scales = own.pop(0), own.pop(0) if layer.is_quantized else None
        return _Matrices(rows, columns, weight, scales, own[0] if own else None)

    half = len(values) // 2
    first = one(2 * layer.size, layer.width, values[:half])
    return first, one(layer.width, layer.size, values[half:])


def experts_for_onnxruntime(op: Emitter, *inputs: ir.Value, **given: Any) -> tuple[ir.Value, ...]:
    """Its own ops, which take the gate's rows and the others in turn."""
    (x, logits, *values), layer = inputs, _Layer(**given)
    pair, operands = _matrices(layer, values), list[ir.Value | None]()
    attributes: dict[str, Any] = {"swiglu_limit": layer.limit} if layer.limit else {}
    if layer.is_quantized:  # it has one size of block for both matrices
        block = math.gcd(*(onnxruntime_block(m.columns // m.blocks, m.columns) for m in pair))
        bits = BITS[layer.precision]
        attributes |= {"block_size": block, "expert_weight_bits": bits}
        attributes |= {"accuracy_level": INT8_COMPUTE}

    def lay_out(value: ir.Value, own: _Matrices, *last: int, repeats: int = 1) -> ir.Value:
        def convert(stored: Tensor) -> Tensor:
            stored = stored.repeat_interleave(repeats, -1) if repeats > 1 else stored
            halves = stored.view(layer.experts, 2 if own is pair[0] else 1, -1, *last)
            return halves.transpose(1, 2)

        assert value.dtype is not None
        op.relayout(value, value.dtype, [layer.experts, own.rows, *last], convert)
        return value if value.dtype == ir.DataType.UINT8 else _in_fp32(op, value)

    for own in pair:
        operands.append(lay_out(own.weight, own, _last_size(own.weight)))
        if own.scales is not None:
            blocks = own.columns // block
            operands.append(lay_out(own.scales, own, blocks, repeats=blocks // own.blocks))
        operands.append(None if own.bias is None else lay_out(own.bias, own))
    mixed = op(
        "QMoE" if layer.is_quantized else "MoE",
        *(_in_fp32(op, x), _in_fp32(op, logits), *operands),
        domain="com.microsoft",
        k=layer.active,
        normalize_routing_weights=1,
        activation_type="swiglu",
        swiglu_fusion=1,
        activation_alpha=layer.alpha,
        activation_beta=layer.beta,
        **attributes,
    )
    return (op("Cast", mixed, to=x.dtype),)


def _in_fp32(op: Emitter, x: ir.Value) -> ir.Value:
    return x if x.dtype == ir.DataType.FLOAT else op("Cast", x, to=ir.DataType.FLOAT)


def experts_for_tensorrt(op: Emitter, *inputs: ir.Value, **given: Any) -> tuple[ir.Value, ...]:
    """As `experts.gathered`. TensorRT's own layer is only for sm_100 to sm_110."""
    (x, logits, *values), layer = inputs, _Layer(**given)
    best, chosen = op.several("TopK", 2, _in_fp32(op, logits), [layer.active])
    empty = op("Expand", 0.0, op("Shape", logits))
    shares = op("ScatterElements", empty, chosen, op("Softmax", best), axis=1)
    _, ranked = op.several("TopK", 2, op("ReduceMax", shares, [0]), [layer.experts])
    most = op("Min", op("Mul", op("Shape", x, end=1), [layer.active]), [layer.experts])
    woken = op("Slice", op("Reshape", ranked, [-1]), [0], most)
    shares = op("Unsqueeze", op("Gather", op("Transpose", shares), woken), [1])

    def of_woken(value: ir.Value, own: _Matrices, *last: int) -> ir.Value:
        assert value.dtype is not None
        dtype = value.dtype
        if dtype == ir.DataType.UINT8:  # TensorRT gathers no constant of bytes
            dtype, last = ir.DataType.INT32, (last[0] // 4, 1)
        op.relayout(value, dtype, [layer.experts, own.rows, *last], lambda stored: stored)
        return op("Gather", value, woken)

    def apply(own: _Matrices, columns: ir.Value) -> ir.Value:
        """The tokens are columns, so that no weight is transposed."""
        weight = of_woken(own.weight, own, _last_size(own.weight))
        if own.scales is not None:
            levels = op("Reshape", _levels(op, weight, layer.precision, x), [0, 0, own.blocks, -1])
            scaled = op("Mul", levels, of_woken(own.scales, own, own.blocks, 1))
            weight = op("Reshape", scaled, [0, 0, own.columns])
        product = op("MatMul", weight, columns)
        if own.bias is not None:
            product = op("Add", product, of_woken(own.bias, own, 1))
        return _in_fp32(op, product)

    first, second = _matrices(layer, values)
    both = apply(first, op("Unsqueeze", op("Transpose", x), [0]))
    gate, up = (op("Slice", both, [at], [at + layer.size], [1]) for at in (0, layer.size))
    if layer.limit:
        gate, up = op("Clip", gate, None, layer.limit), op("Clip", up, -layer.limit, layer.limit)
    gate = op("Mul", gate, op("Sigmoid", op("Mul", gate, layer.alpha)))
    results = apply(second, op("Cast", op("Mul", gate, op("Add", up, layer.beta)), to=x.dtype))
    counted = op("Where", op("Greater", shares, 0.0), op("Mul", results, shares), 0.0)
    return (op("Cast", op("Transpose", op("ReduceSum", counted, [0], keepdims=0)), to=x.dtype),)


def _levels(op: Emitter, words: ir.Value, precision: str, like: ir.Value) -> ir.Value:
    """Division cuts a word into its bytes, and a table of what each stands for does the rest."""
    places = op("Cast", [256**place for place in range(4)], to=ir.DataType.INT32)
    upper = op("Div", op("Sub", words, op("Mod", words, places)), places)  # rounded down
    index = op("Mod", upper, op("Cast", [256], to=ir.DataType.INT32))
    table = unpack(torch.arange(256, dtype=torch.uint8)[:, None], precision).float().nan_to_num()
    return op("Gather", op("Cast", op.floats(table.tolist()), to=like.dtype), index)
