"""Weight-only quantization, applied to the models from outside."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from redraft.errors import OptionError
from redraft.models.checkpoint import Weights
from redraft.models.decoder import Decoder
from redraft.plugins.quantized import BLOCK, quantize, quantized_matmul

BITS = {"int8": 8, "int4": 4}
_TIED_HEAD = {"decoder.embedding": "decoder.head"}


class QuantizedLinear(nn.Module):
    codes: Tensor
    scales: Tensor

    def __init__(self, linear: nn.Linear, bits: int) -> None:
        super().__init__()
        self.bits, self.bias = bits, linear.bias
        rows, columns = linear.weight.shape
        self.register_buffer("codes", torch.empty(rows, columns * bits // 8, dtype=torch.uint8))
        self.register_buffer("scales", torch.empty(rows, 1 if bits == 8 else columns // BLOCK))

    def forward(self, x: Tensor) -> Tensor:
        product = quantized_matmul(x, self.codes, self.scales, self.bits)
        return product if self.bias is None else product + self.bias


def quantize_layers(decoder: Decoder, drafter: nn.Module | None, precision: str) -> None:
    """Swap the linear layers for quantized ones. The head and the drafter suffer most, and keep
    8 bits. A tied head gets its own copy, since the embeddings stay as they are."""
    config = decoder.config
    for size in (config.hidden_size, config.mlp_size, config.heads * config.head_size):
        if size % BLOCK:
            raise OptionError(
                f"--quantize needs layer widths that are multiples of {BLOCK}, and this model has "
                f"one of {size}. Build it without --quantize."
            )
    _swap(decoder.layers, BITS[precision])
    decoder.head = QuantizedLinear(nn.Linear(config.hidden_size, config.vocab_size, False), 8)
    if drafter is not None:
        _swap(drafter, 8)


def _swap(root: nn.Module, bits: int) -> None:
    for name, module in list(root.named_modules()):
        if isinstance(module, nn.Linear) and module.in_features % BLOCK == 0:
            root.set_submodule(name, QuantizedLinear(module, bits))


def convert_weights(step: nn.Module, weights: Weights, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """Turn a stream of checkpoint weights into the step's own: quantized, and in its dtype."""
    modules, wanted = dict(step.named_modules()), step.state_dict()
    for name, weight in weights:
        if name in wanted:
            yield name, _cast(name, weight, wanted[name].dtype)
        owner, _, kind = name.rpartition(".")
        owner = _TIED_HEAD.get(owner, owner) if tied else owner
        if kind == "weight" and isinstance(module := modules.get(owner), QuantizedLinear):
            codes, scales = quantize(weight, module.bits, module.scales.dtype)
            yield from ((f"{owner}.codes", codes), (f"{owner}.scales", scales))


def _cast(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    cast = weight.to(dtype).contiguous()
    if dtype == torch.float16 and cast.isinf().any():
        raise OptionError(f"{name} has values too large for fp16. Use --dtype bf16 or fp32.")
    return cast
