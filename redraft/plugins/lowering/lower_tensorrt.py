"""The plugin ops as native TensorRT layers, so that one graph serves TensorRT and TensorRT-RTX."""

from functools import partial

import onnx_ir as ir

from redraft.plugins.emitter import Emitter, Lowering
from redraft.plugins.lowering.lower_experts import experts_for_tensorrt
from redraft.plugins.lowering.lower_quantized import for_tensorrt
from redraft.plugins.lowering.lower_tensorrt_attention import (
    CachedAttention,
    attention,
    read_both,
    store_nodes,
)
from redraft.plugins.lowering.lower_tensorrt_sampling import Cutoffs, best_draw


def lowerings(dtype: str, *, in_place: bool) -> dict[str, Lowering]:
    """`in_place` says that every GPU that the plan is for can read a cache in place."""
    cached = CachedAttention(in_place)
    cutoffs = Cutoffs.for_logits(dtype)
    return {
        "AllGather": partial(_collective, "all_gather", "none"),
        "AllReduce": partial(_collective, "all_reduce", "sum"),
        "Attention": attention,
        "Experts": experts_for_tensorrt,
        "CachedAttention": cached.linear,
        "PagedAttention": cached.paged,
        "QuantizedMatMul": for_tensorrt,
        "ReadContext": read_both,
        "StoreNodes": store_nodes,
        "TopKCutoff": cutoffs.top_k,
        "TopPCutoff": cutoffs.top_p,
        "BestDraw": best_draw,
    }


def _collective(kind: str, reduction: str, op: Emitter, x: ir.Value, ranks: int) -> tuple[ir.Value]:
    fields = {"collective_operation": kind, "reduce_op": reduction, "root": -1, "nb_rank": ranks}
    return (op("DistCollective", x, domain="", **fields),)
