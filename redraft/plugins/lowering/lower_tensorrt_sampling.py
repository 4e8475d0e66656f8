"""The sampler's ops in TensorRT's native layers, written so that each kernel reads the logits once.

A token's level is its distance below the likeliest token, in nats. Levels are [R, K, V], for R
requests, K nodes and V tokens. A cutoff, [R, K, 1], is the highest level to keep.

TopK stops at k = 3,840, so a cutoff is searched for. Each round sums the tokens' weights up to 15
levels, and the next one searches just below the least level whose sum was enough. TensorRT fuses
such sums into one pass only if they are short, so the vocabulary is cut into groups. During a
search the levels are [R, K, groups, group size], and every other tensor has four axes too.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.ops.cutoff import DEEPEST_LEVEL

_RADIX = 16  # about as many comparisons as a GPU makes in the time that it takes to read a logit
_GROUP_SIZES = range(1024, 127, -1)
# A search covers 64 nats. At a high temperature it covers this many units of logits, which is less.
_WIDEST_GAP = 512.0
_SCORE_SCALE = 2.0**24  # as fine as fp32 is near 1
_LEAST_SCORE = -2 * DEEPEST_LEVEL

# Given the cutoff so far, it returns the tokens' weights and the total that they must reach.
_WeightsAndTarget = Callable[[ir.Value], tuple[ir.Value | float, ir.Value]]


def search_rounds(dtype: str) -> int:
    """Four rounds resolve 0.001 nats. A bf16 logit of 10 is rounded to a multiple of 0.06."""
    return 8 if dtype == "float32" else 4


def top_k_cutoff(
    op: Emitter,
    levels: ir.Value,
    top_k: ir.Value,
    temperature: ir.Value,
    *,
    vocab_size: int,
    rounds: int,
) -> tuple[ir.Value, ...]:
    """The least level that keeps `top_k` tokens."""
    levels = _split_into_groups(op, levels, vocab_size)
    top_k = op("Unsqueeze", top_k, [3])
    temperature = op("Unsqueeze", temperature, [3])

    def weights_and_target(cutoff: ir.Value) -> tuple[float, ir.Value]:
        return 1.0, top_k

    return (_search(op, levels, temperature, weights_and_target, rounds),)


def top_p_cutoff(
    op: Emitter,
    levels: ir.Value,
    top_p: ir.Value,
    temperature: ir.Value,
    limit: ir.Value,
    *,
    vocab_size: int,
    rounds: int,
) -> tuple[ir.Value, ...]:
    """The least level that keeps the share `top_p` of the probability up to the level `limit`."""
    levels = _split_into_groups(op, levels, vocab_size)
    top_p = op("Unsqueeze", top_p, [3])
    temperature = op("Unsqueeze", temperature, [3])
    limit = op("Unsqueeze", limit, [3])
    is_kept = op("LessOrEqual", levels, limit)
    mass = op("Where", is_kept, op("Exp", op("Neg", levels)), 0.0)
    total_mass = op("ReduceSum", op("ReduceSum", mass, [3]), [2])
    target = op("Mul", top_p, total_mass)

    def weights_and_target(cutoff: ir.Value) -> tuple[ir.Value, ir.Value]:
        # Both are scaled by exp(cutoff). If the rounds shared weights, TensorRT would store them.
        weights = op("Exp", op("Sub", cutoff, levels))
        return weights, op("Mul", target, op("Exp", cutoff))

    return (_search(op, levels, temperature, weights_and_target, rounds),)


def _search(
    op: Emitter,
    levels: ir.Value,
    temperature: ir.Value,
    weights_and_target: _WeightsAndTarget,
    rounds: int,
) -> ir.Value:
    """The least level at which the tokens' weights add up to the target.

    The cutoff starts at the far end of the span. Each round lowers it by as many steps as it can,
    from 0 to 15, and the next round's steps are a sixteenth as long.
    """
    span = op("Min", op("Div", _WIDEST_GAP, temperature), DEEPEST_LEVEL + 1)
    cutoff = span
    for depth in range(1, rounds + 1):
        weights, target = weights_and_target(cutoff)
        step = op("Mul", span, _RADIX**-depth)
        steps_below_cutoff = op("Div", op("Sub", cutoff, levels), step)
        group_totals = []
        for steps in range(1, _RADIX):
            stays = op("Greater", steps_below_cutoff, float(steps))
            group_totals.append(op("ReduceSum", op("Where", stays, weights, 0.0), [3]))
        totals = op("ReduceSum", op("Concat", *group_totals, axis=3), [2])
        is_enough = op("Where", op("Less", totals, target), 0.0, 1.0)
        # Split and Sum take the place of a third reduction, which would be a kernel of its own.
        tries = _RADIX - 1
        terms = op.multi_output("Split", is_enough, outputs=tries, axis=3, num_outputs=tries)
        steps_taken = op("Sum", *terms)
        cutoff = op("Sub", cutoff, op("Mul", steps_taken, step))
    # A cutoff that never moved found too little weight in the span, so every token is kept.
    cutoff = op("Where", op("Less", cutoff, span), cutoff, DEEPEST_LEVEL)
    return op("Squeeze", cutoff, [3])


def _split_into_groups(op: Emitter, levels: ir.Value, vocab_size: int) -> ir.Value:
    """[R, K, V] -> [R, K, groups, group size], with the size that needs the least padding."""
    group_size = min(_GROUP_SIZES, key=lambda size: -vocab_size % size)
    groups = math.ceil(vocab_size / group_size)
    padding = groups * group_size - vocab_size
    if padding:
        levels = op("Pad", levels, [0, padding], DEEPEST_LEVEL, [2])
    shape = op("Concat", op("Shape", levels, end=2), [groups, group_size], axis=0)
    return op("Reshape", levels, shape, allowzero=1)


def best_draw(op: Emitter, scores: ir.Value, *, vocab_size: int) -> tuple[ir.Value, ...]:
    """The argmax of scores [R, K, V] over the tokens.

    ArgMax would have the scores stored first, while a maximum fuses with the ops that make them.
    So each score becomes an integer with its token in the lowest digits, and the largest is taken.
    """
    bounded = op("Where", op("Greater", scores, _LEAST_SCORE), scores, _LEAST_SCORE)
    integers = op("Cast", op("Mul", bounded, _SCORE_SCALE), to=ir.DataType.INT64)
    non_negative = op("Add", integers, [int(-_LEAST_SCORE * _SCORE_SCALE)])
    # The tokens are counted down, so that of equal scores the first token wins, as in ArgMax.
    last_token = vocab_size - 1
    countdown = op("Range", op("Squeeze", [last_token]), op("Squeeze", [-1]), op("Squeeze", [-1]))
    tagged = op("Add", op("Mul", non_negative, [vocab_size]), countdown)
    best = op("ReduceMax", tagged, [2], keepdims=0)
    return (op("Sub", [last_token], op("Mod", best, [vocab_size])),)
