"""Which of a quantized checkpoint's matrices a back end can run as they are."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from redraft.backends import BackendTraits
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.codes import Codes
from redraft.models.decoder import SUMMED, Decoder, DecoderConfig
from redraft.models.experts import MATRICES as EXPERT_MATRICES
from redraft.models.quantization import matrices_of
from redraft.models.spec import QuantScheme
from redraft.plugins.ops.quantized import BITS
from redraft.progress import Reporter, human_size


class QuantTarget(NamedTuple):
    """The engine in which the checkpoint's codes are to run."""

    traits: BackendTraits
    dtype: torch.dtype
    quantize: str | None  # the precision that --quantize asks for
    gpus_have_fp8: bool  # every GPU that a plan is for
    ranks: int


class _CannotKeepCodes(Exception):
    """Its message says why, and completes a sentence that ends in "since"."""


def with_published_schemes(
    checkpoint: Checkpoint, target: QuantTarget, reporter: Reporter
) -> DecoderConfig:
    """The model's config, with a scheme for each matrix that can keep the checkpoint's codes.

    The other matrices will be expanded or quantized again. The user is told how many, and why.
    """
    model = checkpoint.config.decoder
    with torch.device("meta"):
        layer_modules = Decoder(model, 1).layers
    chooser = _SchemeChooser(checkpoint, target)
    layers = []
    with reporter.task("Reading the checkpoint's scales", len(layer_modules)) as advance:
        for index, (layer, module) in enumerate(zip(model.layers, layer_modules, strict=True)):
            schemes: dict[str, QuantScheme] = {}
            for group in _matrix_groups(list(matrices_of(module))):
                schemes |= chooser.choose(index, group)
            layers.append(replace(layer, forms=tuple(schemes.items())))
            advance(1)
    chooser.report(reporter)
    return replace(model, layers=tuple(layers))


def _matrix_groups(names: list[str]) -> list[tuple[str, ...]]:
    """Each matrix is decided alone, except the experts' two, since one op takes both."""
    groups: list[tuple[str, ...]] = [(name,) for name in names if name not in EXPERT_MATRICES]
    if EXPERT_MATRICES[0] in names:
        groups.append(EXPERT_MATRICES)
    return groups


class _SchemeChooser:
    """Chooses the matrices' schemes, and counts what became of the checkpoint's codes."""

    def __init__(self, checkpoint: Checkpoint, target: QuantTarget) -> None:
        self._checkpoint = checkpoint
        self._target = target
        self._unvisited = set(checkpoint.quantized)  # the names of its quantized tensors
        self._kept_matrices = 0
        self._widened_weights = 0  # from 4 bits to 8
        self._lost_weights: Counter[str] = Counter()  # by the reason
        self._rounds_scales = False

    def choose(self, layer: int, matrices: tuple[str, ...]) -> dict[str, QuantScheme]:
        """A scheme for each of these matrices of a layer, or none if they cannot keep codes."""
        checkpoint = self._checkpoint
        # One of our matrices may join several of the checkpoint's tensors, as qkv does.
        tensors_by_matrix = {
            matrix: list(checkpoint.layout[f"layers.{layer}.{matrix}.weight"])
            for matrix in matrices
        }
        tensors = [tensor for joined in tensors_by_matrix.values() for tensor in joined]
        quantized_tensors = self._unvisited.intersection(tensors)
        if not quantized_tensors:
            return {}
        self._unvisited -= quantized_tensors

        try:
            if len(quantized_tensors) < len(tensors):
                raise _CannotKeepCodes("the matrices that they are joined with are not quantized")
            if any(checkpoint.is_adapted(tensor) for tensor in tensors):
                raise _CannotKeepCodes("the adapter changes them")
            codes = {
                matrix: [checkpoint.quantized[tensor].codes() for tensor in joined]
                for matrix, joined in tensors_by_matrix.items()
            }
            schemes = _schemes_for_target(codes, self._target)
        except _CannotKeepCodes as reason:
            self._lost_weights[str(reason)] += self._count_weights(quantized_tensors)
            return {}

        self._kept_matrices += len(tensors)
        first = matrices[0]
        if schemes[first].precision != codes[first][0].precision:
            self._widened_weights += self._count_weights(quantized_tensors)
        all_scales = (part.scales for parts in codes.values() for part in parts)
        if any(not scales.to(self._target.dtype).float().equal(scales) for scales in all_scales):
            self._rounds_scales = True
        return schemes

    def report(self, reporter: Reporter) -> None:
        """Tell the user what became of the codes. Call this once, after the last layer."""
        checkpoint = self._checkpoint
        target = self._target
        config = checkpoint.config.quantization
        assert config is not None
        dtype_name = str(target.dtype).removeprefix("torch.")
        reporter.say(
            f"{checkpoint.source.name} is quantized ({config.method}). {self._kept_matrices:,} of "
            f"its {len(checkpoint.quantized):,} quantized matrices keep their own codes."
        )
        if self._widened_weights:
            reporter.say(
                f"{self._widened_weights:,} 4-bit codes are stored in 8 bits, for this back end. "
                f"No weight changes, and they take {human_size(self._widened_weights // 2)} more."
            )
        if self._unvisited:
            reason = "they are embeddings, a head or gates"
            self._lost_weights[reason] = self._count_weights(self._unvisited)
        for reason, count in self._lost_weights.items():
            if target.quantize:
                reporter.say(
                    f"Warning: {count:,} weights are rounded a second time, to {target.quantize} "
                    f"or wider, since {reason}. The original model would give better results."
                )
            else:
                reporter.say(
                    f"{count:,} weights are expanded to {dtype_name}, since {reason}. They take "
                    f"{human_size(count * target.dtype.itemsize)}."
                )
        if self._rounds_scales:
            reporter.say(f"The checkpoint's scales are rounded to {dtype_name}, as --dtype asks.")
        if config.rounds_activations:
            reporter.say("Its scheme for activations is not applied: see Quantization in the docs.")

    def _count_weights(self, tensors: set[str]) -> int:
        return sum(math.prod(self._checkpoint.shapes[tensor]) for tensor in tensors)


def _schemes_for_target(
    codes: dict[str, list[Codes]], target: QuantTarget
) -> dict[str, QuantScheme]:
    """The schemes in which the target runs one matrix, or the experts' two. Raise if it cannot."""
    traits = target.traits
    schemes = {matrix: _joined_scheme(parts) for matrix, parts in codes.items()}
    precisions = {scheme.precision for scheme in schemes.values()}
    if len(precisions) > 1:
        raise _CannotKeepCodes("matrices that are joined differ in their precision")
    (precision,) = precisions
    if precision == "fp8" and precision not in traits.precisions:
        raise _CannotKeepCodes(f"{traits.title} has no fp8 kernels for a CPU")
    if BITS[precision] == 8 and target.quantize not in (None, precision):
        raise _CannotKeepCodes(f"they are {precision}")
    if EXPERT_MATRICES[0] in schemes:
        return _expert_schemes(schemes, precision, traits)

    (matrix,) = schemes
    scheme = schemes[matrix]
    if precision == "fp4" and traits.compiles_plan:
        raise _CannotKeepCodes("a plan has fp4 only for experts, unlike --backend torch")
    if precision == "fp4" and precision not in traits.precisions:
        return {matrix: replace(scheme, precision="int8")}  # which loses nothing
    if scheme.ordered and matrix in SUMMED and target.ranks > 1:
        raise _CannotKeepCodes("--tp-size would cut their groups, whose columns are reordered")
    if BITS[precision] == 8 and scheme.block and not traits.has_8_bit_block_scales:
        raise _CannotKeepCodes(f"{traits.title} has no {precision} with a scale for each block")
    if precision == "fp8" and traits.compiles_plan and not target.gpus_have_fp8:
        raise _CannotKeepCodes("TensorRT's fp8 kernels begin at sm_89")
    if traits.needs_positive_scales:
        for part in codes[matrix]:
            if (part.scales.to(target.dtype) <= 0).any():
                raise _CannotKeepCodes(f"{traits.title} takes only scales above zero")
    return schemes


def _expert_schemes(
    schemes: dict[str, QuantScheme], precision: str, traits: BackendTraits
) -> dict[str, QuantScheme]:
    """Four-bit codes that the experts' op cannot run are widened to int8, which loses nothing."""
    has_zero_points = any(scheme.offsets for scheme in schemes.values())
    is_reordered = any(scheme.ordered for scheme in schemes.values())
    if is_reordered or (has_zero_points and BITS[precision] == 8):
        raise _CannotKeepCodes(
            "experts have no form with reordered columns, or with 8 bits and zero points"
        )
    if has_zero_points or precision not in traits.precisions:
        return {
            matrix: replace(scheme, precision="int8", offsets=False)
            for matrix, scheme in schemes.items()
        }
    return schemes


def _joined_scheme(parts: list[Codes]) -> QuantScheme:
    """The one scheme that holds all the parts of a joined matrix."""
    schemes = [part.scheme for part in parts if part.scheme]
    if len(schemes) < len(parts):
        raise _CannotKeepCodes("their groups are not all of one size, a power of two from 32")
    if len({scheme.precision for scheme in schemes}) > 1:
        raise _CannotKeepCodes("matrices that are joined differ in their precision")
    if not all(part.order.equal(parts[0].order) for part in parts):
        raise _CannotKeepCodes("matrices that are joined differ in the order of their columns")
    return replace(
        schemes[0],
        block=math.gcd(*(scheme.block for scheme in schemes)),
        offsets=any(scheme.offsets for scheme in schemes),
    )
