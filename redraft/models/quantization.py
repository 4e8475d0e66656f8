"""Quantized weights, applied to the models from outside."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.errors import OptionError
from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.layers import GateLinear
from redraft.models.spec import QuantScheme
from redraft.models.weights import Weights
from redraft.plugins.quantized import BITS, BLOCK, quantize, quantized_matmul

# The head and the drafter suffer most. An fp8 head nearly tripled SmolLM2-135M's KL divergence.
HEAD_FORM = QuantScheme("int8")
_TIED_HEAD = {"decoder.embedding": "decoder.head"}


class QuantizedLinear(nn.Module):
    codes: Tensor
    scales: Tensor
    offsets: Tensor  # what each block adds to all its weights
    order: Tensor  # the input that each column is for

    def __init__(self, linear: nn.Linear, form: QuantScheme) -> None:
        super().__init__()
        self.form, self.bias, (rows, columns) = form, linear.bias, linear.weight.shape
        size, blocks = columns * BITS[form.precision] // 8, columns // (form.block or columns)
        self.register_buffer("codes", torch.empty(rows, size, dtype=torch.uint8))
        for name in ("scales", "offsets") if form.offsets else ("scales",):
            self.register_buffer(name, torch.empty(rows, blocks))
        if form.ordered:
            self.register_buffer("order", torch.empty(columns, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        x = x.index_select(1, self.order) if self.form.ordered else x
        product = quantized_matmul(x, self.codes, self.scales, self.form.precision)
        if self.form.offsets:  # apart, so that every back end's symmetric kernel serves
            blocks = self.offsets.shape[1]
            sums = x.reshape(x.shape[0], blocks, x.shape[1] // blocks).sum(2)
            product = product + F.linear(sums, self.offsets)
        return product if self.bias is None else product + self.bias


def matrices_of(root: nn.Module) -> dict[str, nn.Linear]:
    """Those that may be quantized, by name."""
    return {
        name: module
        for name, module in root.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, GateLinear)
    }


def quantize_layers(decoder: Decoder, config: DecoderConfig, usual: QuantScheme | None) -> None:
    """Swap each matrix for a quantized one, if its layer names a form or there is a usual one."""
    if usual and (size := width_off_block(decoder, BLOCK)):
        raise OptionError(
            f"--quantize needs layer widths that are multiples of {BLOCK}, and this model has "
            f"one of {size}. Build it without --quantize."
        )
    for layer, spec in zip(decoder.layers, config.layers, strict=True):
        for name, linear in matrices_of(layer).items():
            if form := dict(spec.forms).get(name, usual):
                layer.set_submodule(name, QuantizedLinear(linear, form))


def quantize_head(decoder: Decoder) -> None:
    """A tied head gets its own copy, since the embeddings stay as they are."""
    rows, width = (decoder.head or decoder.embedding).get_parameter("weight").shape
    decoder.head = QuantizedLinear(nn.Linear(width, rows, bias=False), HEAD_FORM)


def quantize_drafter(drafter: nn.Module) -> None:
    for name, linear in matrices_of(drafter).items():
        if linear.in_features % BLOCK == 0:
            drafter.set_submodule(name, QuantizedLinear(linear, HEAD_FORM))


def width_off_block(decoder: Decoder, block: int) -> int | None:
    """The first of the layers' input widths that `block` does not divide, if there is one."""
    widths = (linear.in_features for linear in matrices_of(decoder.layers).values())
    return next((width for width in widths if width % block), None)


def convert_weights(step: nn.Module, weights: Weights, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """Turn a stream of checkpoint weights into the step's own: quantized, and in its dtype."""
    modules, wanted = dict(step.named_modules()), step.state_dict()
    for name, weight in weights:
        if name in wanted:
            yield name, _cast(name, weight, wanted[name].dtype)
        owner, _, kind = name.rpartition(".")
        owner = _TIED_HEAD.get(owner, owner) if tied else owner
        if kind == "weight" and isinstance(module := modules.get(owner), QuantizedLinear):
            form = module.form
            codes, scales = quantize(weight, form.precision, module.scales.dtype, form.block)
            yield from ((f"{owner}.codes", codes), (f"{owner}.scales", scales))


def _cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype).contiguous()
    if dtype == torch.float16 and cast.isinf().any():
        raise OptionError(f"{name} has values too large for fp16. Use --dtype bf16 or fp32.")
    return cast
