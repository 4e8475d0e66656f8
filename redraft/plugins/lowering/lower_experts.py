"""A mixture of experts in ONNX, for each back end.

There are T tokens and E experts. An Experts node takes x [T, width], the router's logits [T, E],
and two projections: the gate and up projection, and the down projection. Each is a weight, its
scales if it is quantized, and its bias if it has one, with all the experts' rows laid end to end.
Last comes a factor for each expert's result, [E], if it has those.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from redraft.plugins.lowering.cpu_expert_product import expert_product, quantized_expert_product
from redraft.plugins.lowering.emitter import ONNXRUNTIME_DOMAIN, Emitter
from redraft.plugins.lowering.lower_quantized import INT8_COMPUTE, onnxruntime_block
from redraft.plugins.ops.quantized import BITS, unpack


class _ExpertsAttributes(NamedTuple):
    experts: int
    active: int  # for each token
    width: int  # of x
    size: int  # of an expert's activations
    # The activation is gate * sigmoid(alpha * gate + cubic * gate^3) * (up + beta).
    alpha: float
    cubic: float
    beta: float
    limit: float  # at which the gate and up values are clamped first; 0 for none
    has_expert_scales: int
    precision: str

    @property
    def is_quantized(self) -> bool:
        return self.precision in BITS


class _ExpertProjection(NamedTuple):
    weight: ir.Value  # the codes, if it is quantized
    scales: ir.Value | None
    bias: ir.Value | None
    rows: int  # of one expert's matrix
    columns: int
    parts: int  # the matrices that are stacked in those rows: 2 for gate and up, 1 for down

    @property
    def blocks(self) -> int:
        """The number of scales in a row."""
        assert self.scales is not None
        return _last_size(self.scales)


def _projections(
    layer: _ExpertsAttributes, weights: Sequence[ir.Value]
) -> tuple[_ExpertProjection, _ExpertProjection]:
    """Sort the node's weights into the gate and up projection and the down projection."""

    def projection(
        inputs: Sequence[ir.Value], rows: int, columns: int, parts: int
    ) -> _ExpertProjection:
        remaining = iter(inputs)
        weight = next(remaining)
        scales = next(remaining) if layer.is_quantized else None
        bias = next(remaining, None)
        return _ExpertProjection(weight, scales, bias, rows=rows, columns=columns, parts=parts)

    half = len(weights) // 2  # which leaves out any scales of the experts' results
    gate_up = projection(weights[:half], rows=2 * layer.size, columns=layer.width, parts=2)
    down = projection(weights[half : 2 * half], rows=layer.width, columns=layer.size, parts=1)
    return gate_up, down


def _last_size(value: ir.Value) -> int:
    assert value.shape is not None
    size = value.shape[-1]
    assert isinstance(size, int)
    return size


def _in_fp32(op: Emitter, x: ir.Value) -> ir.Value:
    return x if x.dtype == ir.DataType.FLOAT else op("Cast", x, to=ir.DataType.FLOAT)


def experts_for_onnxruntime(
    op: Emitter, x: ir.Value, logits: ir.Value, *weights: ir.Value, **attributes: Any
) -> tuple[ir.Value, ...]:
    """Emit ONNX Runtime's own op, MoE or for quantized weights QMoE, if it has these maths."""
    layer = _ExpertsAttributes(**attributes)
    if layer.cubic or layer.has_expert_scales:
        return (_mix_around_cpu_products(op, x, logits, weights, layer),)
    projections = _projections(layer, weights)
    moe_attributes: dict[str, Any] = {
        "k": layer.active,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,  # the gate's rows and the up rows alternate in one matrix
        "activation_alpha": layer.alpha,
        "activation_beta": layer.beta,
    }
    if layer.limit:
        moe_attributes["swiglu_limit"] = layer.limit
    block = None
    if layer.is_quantized:
        block = _common_block(projections)
        moe_attributes["block_size"] = block
        moe_attributes["expert_weight_bits"] = BITS[layer.precision]
        moe_attributes["accuracy_level"] = INT8_COMPUTE

    moe_weights: list[ir.Value | None] = []
    for projection in projections:
        moe_weights += _moe_inputs(op, projection, layer.experts, block)
    mixed = op(
        "QMoE" if layer.is_quantized else "MoE",
        _in_fp32(op, x),
        _in_fp32(op, logits),
        *moe_weights,
        domain=ONNXRUNTIME_DOMAIN,
        **moe_attributes,
    )
    return (op("Cast", mixed, to=x.dtype),)


def _mix_around_cpu_products(
    op: Emitter,
    x: ir.Value,
    logits: ir.Value,
    weights: Sequence[ir.Value],
    layer: _ExpertsAttributes,
) -> ir.Value:
    """Route and activate in standard ops, and leave the two products to our C kernel."""
    best_logits, chosen = op.multi_output("TopK", _in_fp32(op, logits), [layer.active], outputs=2)
    shares = op("Softmax", best_logits)
    if layer.has_expert_scales:
        shares = op("Mul", shares, op("Gather", _in_fp32(op, weights[-1]), chosen))

    def project(inputs: ir.Value, projection: _ExpertProjection) -> ir.Value:
        assert projection.bias is None
        weight = projection.weight
        scales = projection.scales
        for value in filter(None, (weight, scales)):
            assert value.dtype is not None
            op.relayout(value, value.dtype, [layer.experts, projection.rows, _last_size(value)])
        if scales is None:
            return expert_product(op, inputs, chosen, weight)
        return quantized_expert_product(op, inputs, chosen, weight, scales, layer.precision)

    gate_up, down = _projections(layer, weights)
    for_each_choice = op("Tile", op("Unsqueeze", _in_fp32(op, x), [1]), [1, layer.active, 1])
    activations = _activate(op, project(for_each_choice, gate_up), layer, axis=2)
    weighted = op("Mul", project(activations, down), op("Unsqueeze", shares, [2]))
    return op("Cast", op("ReduceSum", weighted, [1], keepdims=0), to=x.dtype)


def _common_block(projections: Sequence[_ExpertProjection]) -> int:
    """QMoE has one size of block for both projections."""
    blocks = []
    for projection in projections:
        stored_block = projection.columns // projection.blocks
        blocks.append(onnxruntime_block(stored_block, projection.columns))
    return math.gcd(*blocks)


def _moe_inputs(
    op: Emitter, projection: _ExpertProjection, experts: int, block: int | None
) -> list[ir.Value | None]:
    """A projection's weight, any scales, and its bias or None, laid out as MoE and QMoE take them.

    Each is [experts, rows, ...], and the gate's rows alternate with the up rows.
    """

    def lay_out(value: ir.Value, row_shape: list[int], repeats: int = 1) -> ir.Value:
        def convert(stored: Tensor) -> Tensor:
            if repeats > 1:
                stored = stored.repeat_interleave(repeats, -1)
            return stored.view(experts, projection.parts, -1, *row_shape).transpose(1, 2)

        assert value.dtype is not None
        op.relayout(value, value.dtype, [experts, projection.rows, *row_shape], convert)
        holds_codes = value.dtype == ir.DataType.UINT8
        return value if holds_codes else _in_fp32(op, value)

    inputs: list[ir.Value | None] = [lay_out(projection.weight, [_last_size(projection.weight)])]
    if projection.scales is not None:
        assert block is not None
        blocks = projection.columns // block
        # A stored block may span several of QMoE's, and each of those then gets its scale.
        inputs.append(lay_out(projection.scales, [blocks], repeats=blocks // projection.blocks))
    inputs.append(None if projection.bias is None else lay_out(projection.bias, []))
    return inputs


def experts_for_tensorrt(
    op: Emitter, x: ir.Value, logits: ir.Value, *weights: ir.Value, **attributes: Any
) -> tuple[ir.Value, ...]:
    """Gather as many experts as the tokens could have chosen, and run each on all the tokens.

    TensorRT's own layer for experts is only for sm_100 to sm_110.
    """
    layer = _ExpertsAttributes(**attributes)
    gate_up, down = _projections(layer, weights)
    expert_ids, shares = _route(op, x, logits, layer)

    # The tokens become columns, so that no weight is transposed.
    tokens = op("Unsqueeze", op("Transpose", x), [0])
    gate_and_up = _project(op, tokens, gate_up, expert_ids, layer, dtype=x.dtype)
    activations = op("Cast", _activate(op, gate_and_up, layer, axis=1), to=x.dtype)
    results = _project(op, activations, down, expert_ids, layer, dtype=x.dtype)
    if layer.has_expert_scales:
        factors = op("Gather", _in_fp32(op, weights[-1]), expert_ids)
        results = op("Mul", results, op("Unsqueeze", factors, [1, 2]))

    # An expert may overflow on a token that did not choose it, so a share of zero is not enough.
    weighted = op("Where", op("Greater", shares, 0.0), op("Mul", results, shares), 0.0)
    mixed = op("Transpose", op("ReduceSum", weighted, [0], keepdims=0))
    return (op("Cast", mixed, to=x.dtype),)


def _route(
    op: Emitter, x: ir.Value, logits: ir.Value, layer: _ExpertsAttributes
) -> tuple[ir.Value, ir.Value]:
    """Return the G experts to gather, [G], and their shares of each token's result, [G, 1, T].

    G is min(T * active, E), so it follows from shapes alone and covers every chosen expert.
    """
    best_logits, chosen = op.multi_output("TopK", _in_fp32(op, logits), [layer.active], outputs=2)
    zeros = op("Expand", 0.0, op("Shape", logits))
    all_shares = op("ScatterElements", zeros, chosen, op("Softmax", best_logits), axis=1)  # [T, E]
    largest_shares = op("ReduceMax", all_shares, [0])
    _, ranked_experts = op.multi_output("TopK", largest_shares, [layer.experts], outputs=2)
    choices = op("Mul", op("Shape", x, end=1), [layer.active])
    gathered_count = op("Min", choices, [layer.experts])
    expert_ids = op("Slice", op("Reshape", ranked_experts, [-1]), [0], gathered_count)
    shares = op("Gather", op("Transpose", all_shares), expert_ids)
    return expert_ids, op("Unsqueeze", shares, [1])


def _project(
    op: Emitter,
    x: ir.Value,  # [G or 1, columns, T]
    projection: _ExpertProjection,
    expert_ids: ir.Value,  # [G]
    layer: _ExpertsAttributes,
    dtype: ir.DataType | None,  # of x
) -> ir.Value:
    """Multiply x by the matrix of each of those experts, giving fp32 [G, rows, T]."""

    def gather(value: ir.Value, row_shape: list[int]) -> ir.Value:
        stored_type = value.dtype
        assert stored_type is not None
        if stored_type == ir.DataType.UINT8:  # TensorRT gathers no constant of bytes
            stored_type = ir.DataType.INT32
            row_shape = [row_shape[0] // 4, 1]
        op.relayout(value, stored_type, [layer.experts, projection.rows, *row_shape])
        return op("Gather", value, expert_ids)

    weight = gather(projection.weight, [_last_size(projection.weight)])
    if projection.scales is not None:
        blocks = projection.blocks
        by_block = [0, 0, blocks, projection.columns // blocks]  # no -1, since G may be 0
        levels = op("Reshape", _unpack_words(op, weight, layer.precision, dtype), by_block)
        scaled = op("Mul", levels, gather(projection.scales, [blocks, 1]))
        weight = op("Reshape", scaled, [0, 0, projection.columns])
    product = op("MatMul", weight, x)
    if projection.bias is not None:
        product = op("Add", product, gather(projection.bias, [1]))
    return _in_fp32(op, product)


def _activate(op: Emitter, gate_and_up: ir.Value, layer: _ExpertsAttributes, axis: int) -> ir.Value:
    """The gated activation, which halves `axis`."""
    gate = op("Slice", gate_and_up, [0], [layer.size], [axis])
    up = op("Slice", gate_and_up, [layer.size], [2 * layer.size], [axis])
    if layer.limit:
        gate = op("Clip", gate, None, layer.limit)
        up = op("Clip", up, -layer.limit, layer.limit)
    slope: ir.Value | float = layer.alpha
    if layer.cubic:
        slope = op("Add", op("Mul", op("Mul", gate, gate), layer.cubic), layer.alpha)
    gate = op("Mul", gate, op("Sigmoid", op("Mul", gate, slope)))
    return op("Mul", gate, op("Add", up, layer.beta))


def _unpack_words(
    op: Emitter, words: ir.Value, precision: str, dtype: ir.DataType | None
) -> ir.Value:
    """From codes in int32 words [..., 1], their signed levels: [..., 4 bytes, levels in a byte].

    TensorRT has no bitwise ops. So division cuts a word into its bytes, and a table gives the
    levels that each byte stands for.
    """
    place_values = op("Cast", [256**byte for byte in range(4)], to=ir.DataType.INT32)
    # Without its remainder, a negative word is rounded down too, as a shift would round it.
    multiples = op("Sub", words, op("Mod", words, place_values))
    shifted = op("Div", multiples, place_values)
    byte_values = op("Mod", shifted, op("Cast", [256], to=ir.DataType.INT32))
    every_byte = torch.arange(256, dtype=torch.uint8)[:, None]
    table = unpack(every_byte, precision).float().nan_to_num()
    return op("Gather", op("Cast", op.float_constant(table.tolist()), to=dtype), byte_values)
