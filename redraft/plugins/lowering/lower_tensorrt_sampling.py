"""The sampler's ops in TensorRT's native layers, written so that each kernel reads the logits once.

TopK stops at k = 3,840, so a cutoff is searched for. Each round sums the tokens' weights up to 15
levels, and the next one searches just below the least level whose sum was enough. TensorRT fuses
such sums into one pass only if they are short, so the vocabulary is cut into groups.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from redraft.plugins.cutoff import DEEPEST_LEVEL
from redraft.plugins.emitter import Emitter

_RADIX = 16  # about as many comparisons as a GPU makes in the time that it takes to read a logit
_GROUP_SIZES = range(1024, 127, -1)
# A search covers 64 nats. At a high temperature it covers this many units of logits, which is less.
_WIDEST_GAP = 512.0
_SCORE_SCALE = 2.0**24  # as fine as fp32 is near 1
_LEAST_SCORE = -2 * DEEPEST_LEVEL


@dataclass(frozen=True)
class Cutoffs:
    """Inside, the levels are [R, K, groups, group size], and all else has as many axes."""

    rounds: int

    @classmethod
    def for_logits(cls, dtype: str) -> "Cutoffs":
        """Four rounds resolve 0.001 nats. A bf16 logit of 10 is rounded to a multiple of 0.06."""
        return cls(8 if dtype == "float32" else 4)

    def top_k(self, op: Emitter, *inputs: ir.Value, vocab_size: int) -> tuple[ir.Value, ...]:
        levels = _in_groups(op, inputs[0], vocab_size)
        top_k, temperature = (op("Unsqueeze", x, [3]) for x in inputs[1:])
        return (self._search(op, levels, temperature, lambda cutoff: (1.0, top_k)),)

    def top_p(self, op: Emitter, *inputs: ir.Value, vocab_size: int) -> tuple[ir.Value, ...]:
        levels = _in_groups(op, inputs[0], vocab_size)
        top_p, temperature, limit = (op("Unsqueeze", x, [3]) for x in inputs[1:])
        is_kept = op("LessOrEqual", levels, limit)
        mass = op("Where", is_kept, op("Exp", op("Neg", levels)), 0.0)
        target = op("Mul", top_p, _total(op, mass))

        def weigh(cutoff: ir.Value) -> tuple[ir.Value, ir.Value]:
            # Each round has its own scale, since TensorRT would store weights that they shared.
            return op("Exp", op("Sub", cutoff, levels)), op("Mul", target, op("Exp", cutoff))

        return (self._search(op, levels, temperature, weigh),)

    def _search(
        self,
        op: Emitter,
        levels: ir.Value,
        temperature: ir.Value,
        weigh: Callable[[ir.Value], tuple[ir.Value | float, ir.Value]],
    ) -> ir.Value:
        """`weigh` gives a round's weights, and the target that they must add up to."""
        span = op("Min", op("Div", _WIDEST_GAP, temperature), DEEPEST_LEVEL + 1)
        cutoff = span
        for depth in range(1, self.rounds + 1):
            weights, target = weigh(cutoff)
            step = op("Mul", span, _RADIX**-depth)
            steps_below = op("Div", op("Sub", cutoff, levels), step)
            tries = (op("Greater", steps_below, float(digit)) for digit in range(1, _RADIX))
            by_group = [op("ReduceSum", op("Where", kept, weights, 0.0), [3]) for kept in tries]
            reached = op("ReduceSum", op("Concat", *by_group, axis=3), [2])
            enough = op("Where", op("Less", reached, target), 0.0, 1.0)
            # Not a third reduction, which would be a kernel of its own.
            digit = op(
                "Sum", *op.several("Split", _RADIX - 1, enough, axis=3, num_outputs=_RADIX - 1)
            )
            cutoff = op("Sub", cutoff, op("Mul", digit, step))
        return op("Squeeze", op("Where", op("Less", cutoff, span), cutoff, DEEPEST_LEVEL), [3])


def _in_groups(op: Emitter, levels: ir.Value, vocab_size: int) -> ir.Value:
    size = min(_GROUP_SIZES, key=lambda size: -vocab_size % size)
    groups = math.ceil(vocab_size / size)
    if missing := groups * size - vocab_size:
        levels = op("Pad", levels, [0, missing], DEEPEST_LEVEL, [2])
    shape = op("Concat", op("Shape", levels, end=2), [groups, size], axis=0)
    return op("Reshape", levels, shape, allowzero=1)


def _total(op: Emitter, weights: ir.Value) -> ir.Value:
    return op("ReduceSum", op("ReduceSum", weights, [3]), [2])


def best_draw(op: Emitter, scores: ir.Value, vocab_size: int) -> tuple[ir.Value, ...]:
    """ArgMax would have the scores stored first. A maximum fuses with the ops that make them, so
    each score becomes an integer with its token in the lowest digits."""
    bounded = op("Where", op("Greater", scores, _LEAST_SCORE), scores, _LEAST_SCORE)
    whole = op("Cast", op("Mul", bounded, _SCORE_SCALE), to=ir.DataType.INT64)
    positive = op("Add", whole, [int(-_LEAST_SCORE * _SCORE_SCALE)])
    # Counted down, so that of equal scores the first token wins, as in ArgMax.
    ranks = op("Range", *(op("Squeeze", [bound]) for bound in (vocab_size - 1, -1, -1)))
    best = op("ReduceMax", op("Add", op("Mul", positive, [vocab_size]), ranks), [2], keepdims=0)
    return (op("Sub", [vocab_size - 1], op("Mod", best, [vocab_size])),)
