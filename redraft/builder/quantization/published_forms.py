"""Which of a quantized checkpoint's matrices a back end can run as they are."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import torch

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.codes import Codes
from redraft.models.decoder import SUMMED, Decoder, DecoderConfig
from redraft.models.experts import MATRICES
from redraft.models.quantization import matrices_of
from redraft.models.spec import QuantScheme
from redraft.plugins.quantized import BITS
from redraft.progress import Reporter, human_size


class Target(NamedTuple):
    backend: str
    dtype: torch.dtype
    quantize: str | None  # that was asked for
    has_fp8: bool  # for TensorRT: on every GPU that the plan is for
    ranks: int


class _Lost(Exception):
    """Says why a matrix cannot keep its codes."""


def with_published_forms(
    checkpoint: Checkpoint, target: Target, reporter: Reporter
) -> DecoderConfig:
    """The model, with a form for each matrix that keeps its codes. It says what became of all."""
    model = checkpoint.config.decoder
    if not checkpoint.quantized:
        return model
    with torch.device("meta"):
        modules = Decoder(model, 1).layers
    tally, layers = _Tally(checkpoint, target), []
    with reporter.task("Reading the checkpoint's scales", len(modules)) as advance:
        for index, (layer, module) in enumerate(zip(model.layers, modules, strict=True)):
            names = list(matrices_of(module))
            # One op takes both of the experts' matrices.
            together: list[tuple[str, ...]] = [(name,) for name in names if name not in MATRICES]
            together += [MATRICES] * (MATRICES[0] in names)
            forms = (item for group in together for item in tally.forms(index, group).items())
            layers.append(replace(layer, forms=tuple(forms)))
            advance(1)
    tally.report(reporter)
    return replace(model, layers=tuple(layers))


class _Tally:
    def __init__(self, checkpoint: Checkpoint, target: Target) -> None:
        self._checkpoint, self._target = checkpoint, target
        self._unseen = set(checkpoint.quantized)
        self._kept = 0
        self._widened = 0  # weights
        self._lost: Counter[str] = Counter()  # weights, by the reason
        self._rounds_scales = False

    def forms(self, layer: int, modules: tuple[str, ...]) -> dict[str, QuantScheme]:
        checkpoint = self._checkpoint
        parts = {name: [*checkpoint.layout[f"layers.{layer}.{name}.weight"]] for name in modules}
        every = [part for names in parts.values() for part in names]
        if not (coded := self._unseen.intersection(every)):
            return {}
        self._unseen -= coded
        try:
            if len(coded) < len(every):
                raise _Lost("the matrices that they are joined with are not quantized")
            if any(map(checkpoint.is_adapted, every)):
                raise _Lost("the adapter changes them")
            codes = {m: [checkpoint.quantized[p].codes() for p in parts[m]] for m in modules}
            forms = _for_target(codes, self._target)
        except _Lost as reason:
            self._lost[str(reason)] += self._size(coded)
            return {}
        self._kept += len(every)
        if forms[modules[0]].precision != codes[modules[0]][0].precision:
            self._widened += self._size(coded)
        scales = (each.scales for own in codes.values() for each in own)
        self._rounds_scales |= any(not s.to(self._target.dtype).float().equal(s) for s in scales)
        return forms

    def report(self, reporter: Reporter) -> None:
        checkpoint, (_, dtype, quantize, *_) = self._checkpoint, self._target
        config, floats = checkpoint.config.quantization, str(dtype).removeprefix("torch.")
        assert config is not None
        reporter.say(
            f"{checkpoint.source.name} is quantized ({config.method}). {self._kept:,} of its "
            f"{len(checkpoint.quantized):,} quantized matrices keep their own codes."
        )
        if self._widened:
            reporter.say(
                f"The experts' 4-bit codes are stored in 8 bits, for this back end. No weight "
                f"changes, and they take {human_size(self._widened // 2)} more."
            )
        if self._unseen:
            self._lost["they are embeddings, a head or gates"] = self._size(self._unseen)
        for reason, count in self._lost.items():
            reporter.say(
                f"Warning: {count:,} weights are rounded a second time, to {quantize} or wider, "
                f"since {reason}. The original model would give better results."
                if quantize
                else f"{count:,} weights are expanded to {floats}, since {reason}. They take "
                f"{human_size(count * dtype.itemsize)}."
            )
        if self._rounds_scales:
            reporter.say(f"The checkpoint's scales are rounded to {floats}, as --dtype asks.")
        if config.rounds_activations:
            reporter.say("Its scheme for activations is not applied: see Quantization in the docs.")

    def _size(self, names: set[str]) -> int:
        return sum(math.prod(self._checkpoint.shapes[name]) for name in names)


def _for_target(codes: dict[str, list[Codes]], target: Target) -> dict[str, QuantScheme]:
    forms = {module: _joined(own) for module, own in codes.items()}
    precision, *others = {form.precision for form in forms.values()}
    if others:
        raise _Lost("matrices that are joined differ in their precision")
    if precision == "fp8" and target.backend == "onnxruntime":
        raise _Lost("ONNX Runtime has no fp8 kernels for a CPU")
    if BITS[precision] == 8 and target.quantize not in (None, precision):
        raise _Lost(f"they are {precision}")
    if MATRICES[0] in forms:
        return _for_experts(forms, precision, target)
    ((module, form),) = forms.items()
    if precision == "fp4":
        raise _Lost("only experts have an fp4 form")
    if form.ordered and module in SUMMED and target.ranks > 1:
        raise _Lost("--tp-size would cut their groups, whose columns are reordered")
    if target.backend == "tensorrt":
        if precision != "int4" and form.block:
            raise _Lost(f"TensorRT has no {precision} with a scale for each block")
        if precision == "fp8" and not target.has_fp8:
            raise _Lost("TensorRT's fp8 kernels begin at sm_89")
        if any((each.scales.to(target.dtype) <= 0).any() for each in codes[module]):
            raise _Lost("TensorRT takes only scales above zero")
    return forms


def _for_experts(
    forms: dict[str, QuantScheme], precision: str, target: Target
) -> dict[str, QuantScheme]:
    offsets = any(form.offsets for form in forms.values())
    if any(form.ordered for form in forms.values()) or (offsets and BITS[precision] == 8):
        raise _Lost("experts have no form with reordered columns, or with 8 bits and zero points")
    if offsets or (precision == "fp4" and target.backend == "onnxruntime"):
        return {name: replace(f, precision="int8", offsets=False) for name, f in forms.items()}
    return forms


def _joined(parts: list[Codes]) -> QuantScheme:
    """The one form that holds all of these matrices."""
    forms = [form for part in parts if (form := part.form)]
    if len(forms) < len(parts):
        raise _Lost("their groups are not all of one size, a power of two from 32")
    if len({form.precision for form in forms}) > 1:
        raise _Lost("matrices that are joined differ in their precision")
    if not all(part.order.equal(parts[0].order) for part in parts):
        raise _Lost("matrices that are joined differ in the order of their columns")
    block, offsets = math.gcd(*(form.block for form in forms)), any(f.offsets for f in forms)
    return replace(forms[0], block=block, offsets=offsets)
