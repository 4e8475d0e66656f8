"""Truncation and the draw in one kernel, with a program for each node. It stores no logits.

Top-p needs no cutoff: the best draw is kept if the tokens likelier than it add up to less than
top_p, and otherwise the draw is repeated among those. Usually the first one is kept.
"""

import triton
import triton.language as tl
from torch import Tensor

_TILE, _WARPS = 4096, 16
_DEEPEST = tl.constexpr(63.0)  # as in cutoff.py
_WIDEST_GAP = tl.constexpr(512.0)  # of logits, that a search covers at a high temperature
_BINS, _ROUNDS = tl.constexpr(32), tl.constexpr(5)  # which resolve 2e-6 nats


@triton.jit
def _levels(logits, token, largest, temperature, VOCABULARY: tl.constexpr):
    """Each token's distance below the likeliest, in nats."""
    return (largest - tl.load(logits + token, token < VOCABULARY, -float("inf"))) / temperature


@triton.jit
def _top_k_limit(logits, largest, temperature, top_k, VOCABULARY: tl.constexpr, TILE: tl.constexpr):
    span = tl.minimum(_WIDEST_GAP / temperature, _DEEPEST + 1)
    low, step = span * 0, span
    for _ in range(_ROUNDS):
        step /= _BINS
        counts = tl.zeros([_BINS], tl.int32)
        for start in range(0, VOCABULARY, TILE):
            levels = _levels(logits, start + tl.arange(0, TILE), largest, temperature, VOCABULARY)
            bins = (levels - low) / step
            bins = tl.maximum(tl.where(bins < _BINS - 1, bins, _BINS - 1), 0)
            counts += tl.histogram(bins.to(tl.int32), _BINS)
        low += step * tl.sum((tl.cumsum(counts, 0) < top_k).to(tl.float32), 0)
    limit = low + 2 * step  # one step more, for the rounding of `low`
    return tl.where(limit < span, limit, _DEEPEST)


@triton.jit
def _best_draw(
    logits, noise, largest, temperature, limit, above, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    """Among the levels up to `limit` and less than `above`. The first of equal scores wins."""
    best = tl.full([TILE], -float("inf"), tl.float32)
    best_token = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCABULARY, TILE):
        token = start + tl.arange(0, TILE)
        levels = _levels(logits, token, largest, temperature, VOCABULARY)
        scores = tl.load(noise + token, token < VOCABULARY, 0.0) - levels
        is_better = (levels <= limit) & (levels < above) & (scores > best)
        best = tl.where(is_better, scores, best)
        best_token = tl.where(is_better, token, best_token)
    return tl.min(tl.where(best == tl.max(best, 0), best_token, VOCABULARY), 0)


@triton.jit
def _share_likelier(
    logits, largest, temperature, limit, level, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    """The share of the probability up to `limit` that lies before `level`."""
    likelier, total = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
    for start in range(0, VOCABULARY, TILE):
        levels = _levels(logits, start + tl.arange(0, TILE), largest, temperature, VOCABULARY)
        mass = tl.where(levels <= limit, tl.exp(-levels), 0.0)
        total += mass
        likelier += tl.where(levels < level, mass, 0.0)
    return tl.sum(likelier, 0) / tl.sum(total, 0)


@triton.jit(do_not_specialize=["nodes"])
def draw_a_token(
    logits,  # [B, K, VOCABULARY]
    picks,  # [B, K], the likeliest tokens. The draws replace them
    positions,  # [B, K]
    rows,  # [R], of the batch
    slots,  # [B]
    temperatures,  # each [slots]
    top_ks,
    top_ps,
    min_ps,
    noise,  # [slots, RING, VOCABULARY]
    nodes,
    VOCABULARY: tl.constexpr,
    RING: tl.constexpr,
    TILE: tl.constexpr,
):
    row = tl.load(rows + tl.program_id(1))
    slot = tl.load(slots + row)
    node = row * nodes + tl.program_id(0)
    logits += node * VOCABULARY
    noise += (slot * RING + tl.load(positions + node) % RING) * VOCABULARY
    largest = tl.load(logits + tl.load(picks + node))
    temperature = tl.load(temperatures + slot)
    top_k = tl.load(top_ks + slot)
    top_p = tl.load(top_ps + slot)

    top_k_limit = tl.full([], _DEEPEST, tl.float32)
    if top_k < VOCABULARY:
        top_k_limit = _top_k_limit(logits, largest, temperature, top_k, VOCABULARY, TILE)
    limit = tl.minimum(top_k_limit, -tl.log(tl.maximum(tl.load(min_ps + slot), 1e-37)))
    level = tl.full([], float("inf"), tl.float32)
    token = tl.full([], 0, tl.int32)
    is_cut = level > 0
    while is_cut:
        token = _best_draw(logits, noise, largest, temperature, limit, level, VOCABULARY, TILE)
        level = (largest - tl.load(logits + token)) / temperature
        # Each round lowers the level, so this ends. A NaN ends it at once.
        is_cut = (top_p < 1) & (level > 0) & (level <= limit)
        if is_cut:
            share = _share_likelier(
                logits, largest, temperature, top_k_limit, level, VOCABULARY, TILE
            )
            is_cut = share >= top_p
    tl.store(picks + node, token)


def draw(
    logits: Tensor, picks: Tensor, positions: Tensor, rows: Tensor, slots: Tensor, *settings: Tensor
) -> None:
    """In `rows`, replace the greedy `picks` with draws. `settings` are the kernel's tables."""
    _, nodes, vocabulary = logits.shape
    draw_a_token[nodes, len(rows)](
        *(logits.contiguous(), picks, positions.contiguous(), rows, slots, *settings, nodes),
        VOCABULARY=vocabulary,
        RING=settings[-1].shape[1],
        TILE=_TILE,
        num_warps=_WARPS,
    )
