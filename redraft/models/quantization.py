"""Quantized weights, applied to the models from outside."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redraft.errors import OptionError
from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.layers import GateLinear
from redraft.models.spec import QuantScheme
from redraft.models.weights import Weights
from redraft.plugins.ops.quantized import BITS, BLOCK, quantized_matmul

# The LM head and the drafter suffer most from rounding, so they are never below int8. An fp8 LM
# head nearly tripled SmolLM2-135M's KL divergence.
HEAD_FORM = QuantScheme("int8")


class QuantizedLinear(nn.Module):
    """Stands in for an nn.Linear of the same shape. Its buffers are loaded later."""

    codes: Tensor  # [rows, bytes], the quantized weights
    scales: Tensor  # [rows, blocks]
    offsets: Tensor  # [rows, blocks], what each block adds to all its weights
    order: Tensor  # [columns], the input that each column is for

    def __init__(self, linear: nn.Linear, scheme: QuantScheme) -> None:
        super().__init__()
        self.scheme = scheme
        self.bias = linear.bias
        rows, columns = linear.weight.shape
        row_bytes = columns * BITS[scheme.precision] // 8
        blocks = columns // scheme.block if scheme.block else 1
        self.register_buffer("codes", torch.empty(rows, row_bytes, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(rows, blocks))
        if scheme.offsets:
            self.register_buffer("offsets", torch.empty(rows, blocks))
        if scheme.ordered:
            self.register_buffer("order", torch.empty(columns, dtype=torch.long))

    def forward(self, x: Tensor) -> Tensor:
        if self.scheme.ordered:
            x = x.index_select(1, self.order)
        product = quantized_matmul(x, self.codes, self.scales, self.scheme.precision)
        if self.scheme.offsets:
            # Offsets get a product of their own, so every back end's symmetric kernel can be used.
            blocks = self.offsets.shape[1]
            sums = x.reshape(x.shape[0], blocks, x.shape[1] // blocks).sum(2)
            product = product + F.linear(sums, self.offsets)
        return product if self.bias is None else product + self.bias


def matrices_of(root: nn.Module) -> dict[str, nn.Linear]:
    """The linear maps under `root` that may be quantized, by name."""
    return {
        name: module
        for name, module in root.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, GateLinear)
    }


def quantize_layers(decoder: Decoder, config: DecoderConfig, usual: QuantScheme | None) -> None:
    """Quantize each matrix by the scheme that its layer names for it, or else by `usual`."""
    odd_width = width_off_block(decoder, BLOCK) if usual else None
    if odd_width:
        raise OptionError(
            f"--quantize needs layer widths that are multiples of {BLOCK}, and this model has "
            f"one of {odd_width}. Build it without --quantize."
        )
    for layer, spec in zip(decoder.layers, config.layers, strict=True):
        schemes = dict(spec.forms)
        for name, linear in matrices_of(layer).items():
            scheme = schemes.get(name, usual)
            if scheme is not None:
                layer.set_submodule(name, QuantizedLinear(linear, scheme))


def quantize_lm_head(decoder: Decoder) -> None:
    """A tied LM head gets a copy of its own, since the embeddings stay as they are."""
    rows, width = (decoder.head or decoder.embedding).get_parameter("weight").shape
    decoder.head = QuantizedLinear(nn.Linear(width, rows, bias=False), HEAD_FORM)


def quantize_drafter(drafter: nn.Module) -> None:
    """Quantize those of the drafter's matrices whose widths the kernels can take."""
    for name, linear in matrices_of(drafter).items():
        if linear.in_features % BLOCK == 0:
            drafter.set_submodule(name, QuantizedLinear(linear, HEAD_FORM))


def width_off_block(decoder: Decoder, block: int) -> int | None:
    """The first of the layers' input widths that `block` does not divide, if there is one."""
    widths = (linear.in_features for linear in matrices_of(decoder.layers).values())
    return next((width for width in widths if width % block), None)


def convert_weights(
    step: nn.Module,
    weights: Weights,
    tied: bool,
    quantized: Callable[[Tensor, QuantScheme], tuple[Tensor, Tensor]],
) -> Iterator[tuple[str, Tensor]]:
    """Turn a stream of checkpoint weights into the step's: quantized, and in its dtype.

    If the LM head is `tied` and quantized, the embedding's weight gives its codes too.
    """
    modules = dict(step.named_modules())
    expected = step.state_dict()
    for name, weight in weights:
        if name in expected:
            yield name, _cast(name, weight, expected[name].dtype)
        module_name, _, parameter = name.rpartition(".")
        if tied and module_name == "decoder.embedding":
            module_name = "decoder.head"
        module = modules.get(module_name)
        if parameter == "weight" and isinstance(module, QuantizedLinear):
            codes, scales = quantized(weight, module.scheme)
            yield f"{module_name}.codes", codes
            yield f"{module_name}.scales", scales.to(module.scales.dtype)


def _cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype).contiguous()
    if dtype == torch.float16 and cast.isinf().any():
        raise OptionError(f"{name} has values too large for fp16. Use --dtype bf16 or fp32.")
    return cast
