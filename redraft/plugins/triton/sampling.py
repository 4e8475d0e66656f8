"""Top-k, top-p, min-p and the draw in one kernel, with a program for each node.

A token's level is its distance below the likeliest token, in nats, at the request's temperature.
Levels are worked out again in each pass over the logits, and never stored. The draw is the token
whose Gumbel noise less its level is greatest.

Top-p needs no cutoff: the best draw is kept if the tokens likelier than it add up to less than
top_p, and otherwise the draw is repeated among those. Usually the first one is kept.
"""

import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096
_WARPS = 16
_DEEPEST_LEVEL = tl.constexpr(63.0)  # no token this far down can win a draw. cutoff.py has the same
_WIDEST_GAP = tl.constexpr(512.0)  # of logits, that a search covers at a high temperature
# Five histograms of 32 bins resolve 2e-6 nats.
_BINS = tl.constexpr(32)
_ROUNDS = tl.constexpr(5)


@triton.jit
def _levels(logits, token, max_logit, temperature, VOCABULARY: tl.constexpr):
    """The levels of a tile of tokens. Past the vocabulary's end they are infinite."""
    logit = tl.load(logits + token, mask=token < VOCABULARY, other=-float("inf"))
    return (max_logit - logit) / temperature


@triton.jit
def _top_k_limit(
    logits, max_logit, temperature, top_k, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    """The least level that keeps `top_k` tokens.

    Each round takes a histogram over the bin in which the round before reached that count.
    """
    span = tl.minimum(_WIDEST_GAP / temperature, _DEEPEST_LEVEL + 1)
    range_start = span * 0
    bin_width = span
    for _ in range(_ROUNDS):
        bin_width /= _BINS
        counts = tl.zeros([_BINS], tl.int32)
        for start in range(0, VOCABULARY, TILE):
            levels = _levels(logits, start + tl.arange(0, TILE), max_logit, temperature, VOCABULARY)
            bins = (levels - range_start) / bin_width
            # The first and the last bin also take what lies outside the range.
            bins = tl.maximum(tl.where(bins < _BINS - 1, bins, _BINS - 1), 0)
            counts += tl.histogram(bins.to(tl.int32), _BINS)
        chosen_bin = tl.sum((tl.cumsum(counts, 0) < top_k).to(tl.float32), 0)
        range_start += bin_width * chosen_bin
    limit = range_start + 2 * bin_width  # one bin more, for the rounding of `range_start`
    return tl.where(limit < span, limit, _DEEPEST_LEVEL)


@triton.jit
def _best_draw(
    logits,
    noise,
    max_logit,
    temperature,
    limit,
    rejected_level,
    VOCABULARY: tl.constexpr,
    TILE: tl.constexpr,
):
    """Draw among the tokens whose levels are at most `limit` and less than `rejected_level`.

    The first of equal scores wins.
    """
    best_score = tl.full([TILE], -float("inf"), tl.float32)
    best_token = tl.zeros([TILE], tl.int32)
    for start in range(0, VOCABULARY, TILE):
        token = start + tl.arange(0, TILE)
        levels = _levels(logits, token, max_logit, temperature, VOCABULARY)
        scores = tl.load(noise + token, mask=token < VOCABULARY, other=0.0) - levels
        is_better = (levels <= limit) & (levels < rejected_level) & (scores > best_score)
        best_score = tl.where(is_better, scores, best_score)
        best_token = tl.where(is_better, token, best_token)
    return tl.min(tl.where(best_score == tl.max(best_score, 0), best_token, VOCABULARY), 0)


@triton.jit
def _share_likelier(
    logits, max_logit, temperature, limit, level, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    """Of the probability of the levels up to `limit`, the share that lies before `level`."""
    likelier = tl.zeros([TILE], tl.float32)
    total = tl.zeros([TILE], tl.float32)
    for start in range(0, VOCABULARY, TILE):
        levels = _levels(logits, start + tl.arange(0, TILE), max_logit, temperature, VOCABULARY)
        mass = tl.where(levels <= limit, tl.exp(-levels), 0.0)
        total += mass
        likelier += tl.where(levels < level, mass, 0.0)
    return tl.sum(likelier, 0) / tl.sum(total, 0)


@triton.jit(do_not_specialize=["nodes"])
def draw_a_token(
    logits,  # [B, nodes, VOCABULARY]
    picks,  # [B, nodes], the likeliest tokens. The draws replace them
    positions,  # [B, nodes], where each pick would stand in its text
    rows,  # the rows of the batch that sample
    seq_slots,  # [B], each request's index in the five tables below
    temperatures,
    top_ks,
    top_ps,
    min_ps,
    noise,  # [seq_slots, RING, VOCABULARY], a ring buffer over positions
    nodes,
    VOCABULARY: tl.constexpr,
    RING: tl.constexpr,
    TILE: tl.constexpr,
):
    """Draw the token of one node of one request."""
    row = tl.load(rows + tl.program_id(1))
    seq_slot = tl.load(seq_slots + row)
    node = row * nodes + tl.program_id(0)
    logits += node * VOCABULARY
    noise += (seq_slot * RING + tl.load(positions + node) % RING) * VOCABULARY
    max_logit = tl.load(logits + tl.load(picks + node))
    temperature = tl.load(temperatures + seq_slot)
    top_k = tl.load(top_ks + seq_slot)
    top_p = tl.load(top_ps + seq_slot)

    top_k_limit = tl.full([], _DEEPEST_LEVEL, tl.float32)
    if top_k < VOCABULARY:
        top_k_limit = _top_k_limit(logits, max_logit, temperature, top_k, VOCABULARY, TILE)
    min_p_limit = -tl.log(tl.maximum(tl.load(min_ps + seq_slot), 1e-37))
    limit = tl.minimum(top_k_limit, min_p_limit)

    level = tl.full([], float("inf"), tl.float32)  # of the last draw
    token = tl.full([], 0, tl.int32)
    must_draw = level > 0  # true, as a tensor, which a loop's variable must be
    while must_draw:
        token = _best_draw(logits, noise, max_logit, temperature, limit, level, VOCABULARY, TILE)
        level = (max_logit - tl.load(logits + token)) / temperature
        # Each round lowers the level, so this ends. A NaN ends it at once.
        must_draw = (top_p < 1) & (level > 0) & (level <= limit)
        if must_draw:
            share = _share_likelier(
                logits, max_logit, temperature, top_k_limit, level, VOCABULARY, TILE
            )
            must_draw = share >= top_p
    tl.store(picks + node, token)


def draw(
    logits: Tensor,
    picks: Tensor,
    positions: Tensor,
    rows: Tensor,
    seq_slots: Tensor,
    temperatures: Tensor,
    top_ks: Tensor,
    top_ps: Tensor,
    min_ps: Tensor,
    noise: Tensor,
) -> None:
    """In `rows`, replace the greedy `picks` with draws. `draw_a_token` gives the shapes."""
    _, nodes, vocabulary = logits.shape
    draw_a_token[nodes, len(rows)](
        logits=logits.contiguous(),
        picks=picks,
        positions=positions.contiguous(),
        rows=rows,
        seq_slots=seq_slots,
        temperatures=temperatures,
        top_ks=top_ks,
        top_ps=top_ps,
        min_ps=min_ps,
        noise=noise,
        nodes=nodes,
        VOCABULARY=vocabulary,
        RING=noise.shape[1],
        TILE=_TILE,
        num_warps=_WARPS,
    )
