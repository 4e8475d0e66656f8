"""Cached tree attention in Triton.

A decode step has too few queries to fill a GPU, so each request's live context is split among
several programs, and a second kernel joins their softmaxes. The heads of a group share one program,
which reads their keys once. Both kinds of cache are read in place, and int8 is expanded as it is
read.

The T tokens of a call belong to B requests, and the mask covers S positions of each. A row is one
query: a token's, in one of the heads of a group. A lane is one of a head's values. Scores are in
bits, so that exp2 gives their weights.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.plugins.context import AttentionContext

_PROGRAMS = 256  # about two for each of an H100's multiprocessors
_MOST_SPLITS = 32
_LEAST_TILE = 16  # of a product on tensor cores
_LARGEST_TILE = 64
_TILE_BYTES = 16_384  # of keys, so that a few stages of keys and values fit in shared memory
_BITS_PER_NAT = math.log2(math.e)


@triton.jit
def _load_heads(
    cache, slot, is_live, lane, dtype: tl.constexpr, HEAD_SIZE: tl.constexpr, INT8: tl.constexpr
):
    """Load a tile of keys or values, [slots, lanes], with zeros for the slots that are not live.

    The codes of an int8 head are followed by the exponents of its four quarters' scales.
    """
    STORED_SIZE: tl.constexpr = HEAD_SIZE + 4 if INT8 else HEAD_SIZE
    heads = cache + slot * STORED_SIZE
    stored = tl.load(
        heads[:, None] + lane[None, :], mask=is_live[:, None] & (lane < HEAD_SIZE)[None, :], other=0
    )
    if INT8:
        scales = tl.zeros(stored.shape, tl.float32)
        for quarter in tl.static_range(4):
            exponent = tl.load(heads + HEAD_SIZE + quarter, mask=is_live, other=0).to(tl.float32)
            in_quarter = (lane // (HEAD_SIZE // 4) == quarter)[None, :]
            scales = tl.where(in_quarter, tl.exp2(exponent / 8 - 4)[:, None], scales)
        return (stored.to(tl.float32) * scales).to(dtype)
    else:
        return stored


@triton.jit
def attend_to_a_split(
    query,  # [T, heads, head size]
    cache,  # [B or 1, 2 * key-value heads, capacity, head size]
    mask,  # [T, S]
    lengths,  # [B], the cached tokens
    starts,  # [B], each request's first token among the T
    sizes,  # [B], how many it has
    slots,  # [B, S] if the cache is paged, and otherwise None
    partial,  # out: [T, heads, splits, head size], each split's own average
    log_weights,  # out: [T, heads, splits], log2 of each split's total weight
    width,  # S
    window,
    scale,  # from a product of query and key to a score in bits
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the heads that share a key-value head
    HEAD_SIZE: tl.constexpr,
    CAPACITY: tl.constexpr,
    PAGED: tl.constexpr,
    INT8: tl.constexpr,
    SOFT_CAP: tl.constexpr,  # in bits; 0 for none
    ROW_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
):
    """Attend from a tile of one key-value head's rows to one split of the request's context."""
    request_head = tl.program_id(0).to(tl.int64)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    request = request_head // KV_HEADS
    head = request_head % KV_HEADS
    nodes = tl.load(sizes + request).to(tl.int32)
    first_row = tl.program_id(1) * ROW_TILE
    if first_row >= nodes * GROUP:  # the grid has room for the largest request
        return
    row = first_row + tl.arange(0, ROW_TILE)
    lane = tl.arange(0, HEAD_TILE)
    is_real_row = row < nodes * GROUP
    is_real_lane = lane < HEAD_SIZE
    is_real = is_real_row[:, None] & is_real_lane[None, :]
    # These stay in registers through the loop, so they have 32 bits.
    token = tl.load(starts + request).to(tl.int32) + tl.minimum(row // GROUP, nodes - 1)
    token_head = (token * KV_HEADS + head.to(tl.int32)) * GROUP + row % GROUP
    q = tl.load(query + token_head[:, None] * HEAD_SIZE + lane[None, :], mask=is_real, other=0.0)
    mask_rows = mask + token.to(tl.int64) * width

    # The positions from the oldest in the window to the last node are shared among the splits.
    length = tl.load(lengths + request).to(tl.int32)
    oldest = tl.maximum(length + 1 - window, 0)
    context_end = length + nodes
    context_start = oldest // SLOT_TILE * SLOT_TILE  # aligned, so the mask is read in wide loads
    split_size = tl.cdiv(tl.cdiv(context_end - context_start, splits), SLOT_TILE) * SLOT_TILE
    split_start = context_start + split * split_size
    split_end = tl.minimum(context_end, split_start + split_size)

    # An online softmax. The maximum starts finite, so a row which sees nothing here makes no NaN.
    max_score = tl.full([ROW_TILE], -1e30, tl.float32)
    total_weight = tl.zeros([ROW_TILE], tl.float32)
    weighted_sum = tl.zeros([ROW_TILE, HEAD_TILE], tl.float32)
    for start in range(split_start, split_end, SLOT_TILE):
        position = tl.multiple_of(start, SLOT_TILE) + tl.arange(0, SLOT_TILE)
        is_live = (position >= oldest) & (position < split_end)
        if PAGED:
            head_start = head * CAPACITY
            slot = head_start + tl.load(slots + request * width + position, mask=is_live, other=0)
        else:
            slot = (request * 2 * KV_HEADS + head) * CAPACITY + position
        k = _load_heads(cache, slot, is_live, lane, q.dtype, HEAD_SIZE, INT8)
        v = _load_heads(cache, slot + KV_HEADS * CAPACITY, is_live, lane, q.dtype, HEAD_SIZE, INT8)
        mask_cells = mask_rows[:, None] + position[None, :]
        visible = tl.load(mask_cells, mask=(position < width)[None, :], other=0)

        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)  # which is tanh
        scores = tl.where((visible != 0) & is_live[None, :], scores, -float("inf"))

        new_max_score = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max_score[:, None])
        rescale = tl.exp2(max_score - new_max_score)
        max_score = new_max_score
        total_weight = total_weight * rescale + tl.sum(weights, 1)
        weighted_sum *= rescale[:, None]
        weighted_sum += tl.dot(weights.to(v.dtype), v, input_precision="ieee")

    total_weight = tl.where(total_weight == 0, 1.0, total_weight)
    out_row = token_head.to(tl.int64) * splits + split
    average = (weighted_sum / total_weight[:, None]).to(partial.dtype.element_ty)
    tl.store(partial + out_row[:, None] * HEAD_SIZE + lane[None, :], average, mask=is_real)
    tl.store(log_weights + out_row, max_score + tl.log2(total_weight), mask=is_real_row)


@triton.jit
def join_splits(
    partial,  # [T, heads, splits, head size]
    log_weights,  # [T, heads, splits]
    sinks,  # [heads], in nats, or None
    starts,  # [B], each request's first token
    requests,  # [T], each token's request
    offsets,  # [T], its index among that request's tokens
    attended,  # out: [T, heads, head size]
    splits,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SINKS: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
):
    """Average one row's splits by their total weights. A sink adds a weight with no value."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    # A token that only pads T gets the result of the real one that it is a copy of.
    real_token = tl.load(starts + tl.load(requests + token)) + tl.load(offsets + token)
    row = real_token * HEADS + head
    split = tl.arange(0, SPLIT_TILE)
    lane = tl.arange(0, HEAD_TILE)
    log_weight = tl.load(
        log_weights + row * splits + split, mask=split < splits, other=-float("inf")
    )
    weights = tl.exp2(log_weight - tl.max(log_weight, 0))
    cells = (row * splits + split[:, None]) * HEAD_SIZE + lane[None, :]
    averages = tl.load(
        partial + cells, mask=(split < splits)[:, None] & (lane < HEAD_SIZE)[None, :], other=0.0
    )
    total_weight = tl.sum(weights, 0)
    if SINKS:
        sink = tl.load(sinks + head).to(tl.float32)
        max_in_nats = tl.max(log_weight, 0) * 0.6931471805599453
        total_weight += tl.exp(sink - max_in_nats)
    joined = tl.sum(averages.to(tl.float32) * weights[:, None], 0) / total_weight
    out = attended + (token * HEADS + head) * HEAD_SIZE + lane
    tl.store(out, joined.to(attended.dtype.element_ty), mask=lane < HEAD_SIZE)


def tiles(rows: int, head_size: int, element_size: int, *, int8: bool) -> dict[str, int]:
    """The tile sizes and the launch options for `attend_to_a_split`.

    They are chosen so that no register spills, and an H100's multiprocessor holds three programs.
    """
    head_tile = max(triton.next_power_of_2(head_size), _LEAST_TILE)
    heads_that_fit = _TILE_BYTES // (head_tile * element_size)
    large_tile = max(min(heads_that_fit, _LARGEST_TILE), _LEAST_TILE)
    if rows <= _LEAST_TILE:
        row_tile = _LEAST_TILE
        slot_tile = large_tile
    else:
        row_tile = large_tile
        slot_tile = max(large_tile // 2, _LEAST_TILE)
    has_large_heads = head_tile > 256  # of which even the least tile is large
    return {
        "ROW_TILE": row_tile,
        "SLOT_TILE": slot_tile,
        "HEAD_TILE": head_tile,
        "num_warps": 8 if int8 or has_large_heads else 4,  # expanding codes takes registers
        "num_stages": 2 if has_large_heads else 3,
    }


def attend_to_cache(
    query: Tensor,  # [T, heads, head size]
    cache: Tensor,  # [B or 1, 2 * key-value heads, capacity, head size]: the keys, then the values
    context: AttentionContext,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend to a cache that already holds the tokens. The result is shaped as `query`.

    It reads no slot past a request's own tokens, nor before its window.
    """
    tokens, heads, head_size = query.shape
    packing = context.packing
    batch, most_tokens = packing.grid.shape
    kv_heads = cache.shape[1] // 2
    group = heads // kv_heads
    width = context.mask.shape[2]
    is_int8 = cache.dtype == torch.int8

    mean_rows = group * math.ceil(tokens / batch)  # of one request
    tiling: dict[str, Any] = tiles(mean_rows, head_size, query.element_size(), int8=is_int8)
    busy_programs = batch * kv_heads * math.ceil(mean_rows / tiling["ROW_TILE"])
    slot_tiles = math.ceil(width / tiling["SLOT_TILE"])
    splits = min(math.ceil(_PROGRAMS / busy_programs), slot_tiles, _MOST_SPLITS)
    row_tiles = math.ceil(group * most_tokens / tiling["ROW_TILE"])

    log_weights = query.new_empty(tokens, heads, splits, dtype=torch.float32)
    partial_dtype = torch.float32 if splits > 1 or sinks is not None else query.dtype
    partial = query.new_empty(tokens, heads, splits, head_size, dtype=partial_dtype)
    attend_to_a_split[batch * kv_heads, row_tiles, splits](
        query=query.contiguous(),
        cache=cache,
        mask=context.mask.contiguous().view(torch.uint8),
        lengths=context.lengths,
        starts=packing.starts,
        sizes=packing.sizes,
        slots=context.slots,
        partial=partial,
        log_weights=log_weights,
        width=width,
        window=context.window or width,
        scale=head_size**-0.5 * _BITS_PER_NAT,
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_SIZE=head_size,
        CAPACITY=cache.shape[2],
        PAGED=context.slots is not None,
        INT8=is_int8,
        SOFT_CAP=(soft_cap or 0) * _BITS_PER_NAT,
        **tiling,
    )
    attended = query.new_empty(query.shape)
    join_splits[tokens, heads](
        partial=partial,
        log_weights=log_weights,
        sinks=sinks,
        starts=packing.starts,
        requests=packing.rows,
        offsets=packing.offsets,
        attended=attended,
        splits=splits,
        HEADS=heads,
        HEAD_SIZE=head_size,
        SINKS=sinks is not None,
        SPLIT_TILE=_MOST_SPLITS if splits > 1 else 1,
        HEAD_TILE=tiling["HEAD_TILE"],
    )
    return attended
