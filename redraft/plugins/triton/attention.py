"""Cached tree attention in Triton.

A decode step has too few queries to fill a GPU, so each row's live context is split among several
programs, and a second kernel joins their softmaxes. The heads of a group share one program, which
reads their keys once. Both kinds of cache are read in place, and int8 is expanded as it is read.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from redraft.plugins.context import Context

_PROGRAMS = 256  # about two for each of an H100's multiprocessors
_MOST_SPLITS = 32
_LEAST_TILE = 16  # of a product on tensor cores
_TILE_BYTES = 16_384  # of keys, so that a few stages of keys and values fit in shared memory


@triton.jit
def _load(cache, slot, live, lane, dtype: tl.constexpr, HEAD: tl.constexpr, INT8: tl.constexpr):
    """[slots, lanes]. The codes of an int8 head are followed by the exponents of its quarters."""
    SIZE: tl.constexpr = HEAD + 4 if INT8 else HEAD
    heads = cache + slot * SIZE
    stored = tl.load(heads[:, None] + lane[None, :], live[:, None] & (lane < HEAD)[None, :], 0)
    if INT8:
        scales = tl.zeros(stored.shape, tl.float32)
        for quarter in tl.static_range(4):
            exponent = tl.load(heads + HEAD + quarter, live, 0).to(tl.float32)
            is_there = (lane // (HEAD // 4) == quarter)[None, :]
            scales = tl.where(is_there, tl.exp2(exponent / 8 - 4)[:, None], scales)
        return (stored.to(tl.float32) * scales).to(dtype)
    else:
        return stored


@triton.jit
def attend_to_a_split(
    query,  # [B, key-value heads, group * N, head size]
    cache,  # [rows, 2 * key-value heads, capacity, head size]
    mask,  # [B, N, S]
    lengths,
    slots,  # [B, S]
    partial,  # [B, key-value heads, group * N, splits, head size], each split's own average
    log_weights,  # the same less the last axis: each split's total weight, in bits
    nodes,
    rows,
    width,
    window,
    scale,
    KV_HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    CAPACITY: tl.constexpr,
    PAGED: tl.constexpr,
    INT8: tl.constexpr,
    SOFT_CAP: tl.constexpr,  # in bits, as the scores are. 0 for none
    ROW_TILE: tl.constexpr,
    SLOT_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
):
    pair, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    request, head = pair // KV_HEADS, pair % KV_HEADS
    row = tl.program_id(1) * ROW_TILE + tl.arange(0, ROW_TILE)
    lane = tl.arange(0, HEAD_TILE)
    real_row, real_lane = row < rows, lane < HEAD
    in_tile = real_row[:, None] & real_lane[None, :]
    q = tl.load(query + (pair * rows + row[:, None]) * HEAD + lane[None, :], in_tile, 0.0)
    mask_rows = mask + (request * nodes + row % nodes) * width

    length = tl.load(lengths + request).to(tl.int32)
    oldest, end = tl.maximum(length + 1 - window, 0), length + nodes
    first = oldest // SLOT_TILE * SLOT_TILE  # aligned, so that the mask is read in wide loads
    share = tl.cdiv(tl.cdiv(end - first, splits), SLOT_TILE) * SLOT_TILE
    first += split * share
    end = tl.minimum(end, first + share)

    # The maximum starts finite, so that a row which sees nothing here makes no NaN.
    most = tl.full([ROW_TILE], -1e30, tl.float32)
    total = tl.zeros([ROW_TILE], tl.float32)
    summed = tl.zeros([ROW_TILE, HEAD_TILE], tl.float32)
    for start in range(first, end, SLOT_TILE):
        position = tl.multiple_of(start, SLOT_TILE) + tl.arange(0, SLOT_TILE)
        live = (position >= oldest) & (position < end)
        if PAGED:
            slot = head * CAPACITY + tl.load(slots + request * width + position, live, 0)
        else:
            slot = (request * 2 * KV_HEADS + head) * CAPACITY + position
        k = _load(cache, slot, live, lane, q.dtype, HEAD, INT8)
        v = _load(cache, slot + KV_HEADS * CAPACITY, live, lane, q.dtype, HEAD, INT8)
        seen = tl.load(mask_rows[:, None] + position[None, :], (position < width)[None, :], 0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFT_CAP > 0:
            scores = SOFT_CAP * (2 * tl.sigmoid(2 * scores / SOFT_CAP) - 1)  # which is tanh
        scores = tl.where((seen != 0) & live[None, :], scores, -float("inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_most[:, None]), tl.exp2(most - new_most)
        most, total = new_most, total * fade + tl.sum(weights, 1)
        summed = summed * fade[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    out = (pair * rows + row) * splits + split
    average = (summed / total[:, None]).to(partial.dtype.element_ty)
    tl.store(partial + out[:, None] * HEAD + lane[None, :], average, in_tile)
    tl.store(log_weights + out, most + tl.log2(total), real_row)


@triton.jit
def join_splits(
    partial,
    log_weights,
    sinks,  # [SINKS]: one for each head, or none
    attended,
    splits,
    nodes,
    HEAD: tl.constexpr,
    SINKS: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    split, lane = tl.arange(0, SPLIT_TILE), tl.arange(0, HEAD_TILE)
    bits = tl.load(log_weights + row * splits + split, split < splits, -float("inf"))
    weights = tl.exp2(bits - tl.max(bits, 0))
    cells = (row * splits + split[:, None]) * HEAD + lane[None, :]
    parts = tl.load(partial + cells, (split < splits)[:, None] & (lane < HEAD)[None, :], 0.0)
    total = tl.sum(weights, 0)
    if SINKS > 0:
        sink = tl.load(sinks + row // nodes % SINKS).to(tl.float32)
        total += tl.exp(sink - tl.max(bits, 0) * 0.6931471805599453)  # from bits to nats
    joined = tl.sum(parts * weights[:, None], 0) / total
    tl.store(attended + row * HEAD + lane, joined.to(attended.dtype.element_ty), lane < HEAD)


def tiles(rows: int, head_size: int, element_size: int, *, int8: bool) -> dict[str, int]:
    """Chosen so that no register spills, and an H100's multiprocessor holds three programs."""
    head = max(triton.next_power_of_2(head_size), _LEAST_TILE)
    most = max(min(_TILE_BYTES // (head * element_size), 64), _LEAST_TILE)
    has_few_rows = rows <= _LEAST_TILE
    return {
        "ROW_TILE": _LEAST_TILE if has_few_rows else most,
        "SLOT_TILE": most if has_few_rows else max(most // 2, _LEAST_TILE),
        "HEAD_TILE": head,
        "num_warps": 8 if int8 else 4,  # expanding codes takes registers
    }


def attend(
    query: Tensor,
    cache: Tensor,
    context: Context,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """As `attention.attend`. It reads no slot past a row's own nodes, nor before its window."""
    batch, heads, nodes, head_size = query.shape
    kv_heads = cache.shape[1] // 2
    is_int8 = cache.dtype == torch.int8
    rows, width, slots = heads // kv_heads * nodes, context.mask.shape[3], context.slots
    sizes: dict[str, Any] = tiles(rows, head_size, query.element_size(), int8=is_int8)
    row_tiles = math.ceil(rows / sizes["ROW_TILE"])
    wanted = math.ceil(_PROGRAMS / (batch * kv_heads * row_tiles))
    splits = min(wanted, math.ceil(width / sizes["SLOT_TILE"]), _MOST_SPLITS)
    attended = query.new_empty(query.shape)
    log_weights = query.new_empty(batch * kv_heads * rows, splits, dtype=torch.float32)
    needs_joining = splits > 1 or sinks is not None
    partial = log_weights.new_empty(*log_weights.shape, head_size) if needs_joining else attended
    attend_to_a_split[batch * kv_heads, row_tiles, splits](
        *(query.contiguous(), cache, context.mask.contiguous().view(torch.uint8)),
        *(context.lengths, context.lengths if slots is None else slots, partial, log_weights),
        *(nodes, rows, width, context.window or width, head_size**-0.5 * math.log2(math.e)),
        KV_HEADS=kv_heads,
        HEAD=head_size,
        CAPACITY=cache.shape[2],
        PAGED=slots is not None,
        INT8=is_int8,
        SOFT_CAP=(soft_cap or 0) * math.log2(math.e),
        **sizes,
    )
    if not needs_joining:
        return attended
    join_splits[(len(partial),)](
        *(partial, log_weights, query if sinks is None else sinks, attended, splits, nodes),
        HEAD=head_size,
        SINKS=0 if sinks is None else heads,
        SPLIT_TILE=_MOST_SPLITS,
        HEAD_TILE=sizes["HEAD_TILE"],
    )
    return attended
