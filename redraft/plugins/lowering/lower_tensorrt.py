"""The plugin ops as native TensorRT layers, so that one graph serves TensorRT and TensorRT-RTX."""

from functools import partial

import onnx_ir as ir

from redraft.plugins.lowering.emitter import Emitter, Lowering
from redraft.plugins.lowering.lower_experts import experts_for_tensorrt
from redraft.plugins.lowering.lower_quantized import for_tensorrt
from redraft.plugins.lowering.lower_tensorrt_attention import (
    attention,
    cached_attention,
    paged_attention,
    read_context,
    shared_attention,
    shared_paged_attention,
    store_nodes,
)
from redraft.plugins.lowering.lower_tensorrt_sampling import (
    best_draw,
    search_rounds,
    top_k_cutoff,
    top_p_cutoff,
)


def lowerings(dtype: str, *, in_place: bool) -> dict[str, Lowering]:
    """The lowering of each plugin op, for a model of this `dtype`.

    `in_place` says that every GPU that the plan is for can read a cache in place.
    """
    rounds = search_rounds(dtype)
    return {
        "AllGather": partial(_collective, operation="all_gather", reduction="none"),
        "AllReduce": partial(_collective, operation="all_reduce", reduction="sum"),
        "Attention": attention,
        "Experts": experts_for_tensorrt,
        "CachedAttention": partial(cached_attention, in_place=in_place),
        "Int8Attention": _as_traced,
        "PagedAttention": partial(paged_attention, in_place=in_place),
        "QuantizedMatMul": for_tensorrt,
        "ReadContext": read_context,
        "SharedAttention": shared_attention,
        "SharedPagedAttention": shared_paged_attention,
        "StoreNodes": store_nodes,
        "TopKCutoff": partial(top_k_cutoff, rounds=rounds),
        "TopPCutoff": partial(top_p_cutoff, rounds=rounds),
        "BestDraw": best_draw,
    }


def _as_traced(op: Emitter, result: ir.Value, *_: ir.Value, head_size: int) -> tuple[ir.Value, ...]:
    """TensorRT cannot read an int8 cache in place, so it keeps the ops that decode a copy."""
    return (op("Identity", result),)


def _collective(
    op: Emitter, x: ir.Value, *, ranks: int, operation: str, reduction: str
) -> tuple[ir.Value, ...]:
    result = op(
        "DistCollective",
        x,
        collective_operation=operation,
        reduce_op=reduction,
        root=-1,  # every rank gets the result
        nb_rank=ranks,
    )
    return (result,)
