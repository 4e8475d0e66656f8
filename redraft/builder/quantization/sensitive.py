"""The matrices that `--quantize int4` keeps at 8 bits."""

from dataclasses import replace

import torch

from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.quantization import matrices_of
from redraft.models.spec import QuantScheme

_MOST_GROWTH = 0.2  # of the quantized weights' bytes: the layers' and the head's


def with_sensitive_in_int8(model: DecoderConfig, block: int, dtype: torch.dtype) -> DecoderConfig:
    """Take them in order, as far as the bytes allow. No text is run, so no build waits for it."""
    with torch.device("meta"):
        layers = [matrices_of(layer) for layer in Decoder(model, 1).layers]
    scale = dtype.itemsize / block
    sizes = {(i, name): m.weight.numel() for i, own in enumerate(layers) for name, m in own.items()}
    before = sum(sizes.values()) * (0.5 + scale) + model.vocab_size * model.hidden_size
    room, chosen = _MOST_GROWTH * before, []
    for matrix in _by_sensitivity(len(layers)):
        # ONNX Runtime gives int8 a scale for every 64 weights, which is the most that any has.
        if matrix in sizes and (cost := sizes[matrix] * (0.5 - scale / 2)) <= room:
            room -= cost
            chosen.append(matrix)
    return replace(
        model,
        layers=tuple(
            replace(
                layer, forms=tuple((n, QuantScheme("int8")) for n in own if (index, n) in chosen)
            )
            for index, (layer, own) in enumerate(zip(model.layers, layers, strict=True))
        ),
    )


def _by_sensitivity(layers: int) -> list[tuple[int, str]]:
    """For their size, rounding hurts most in the last MLP, and then in the queries, keys and
    values. The other MLPs' outputs follow, from both ends inwards."""
    last, backwards = layers - 1, range(layers - 1, -1, -1)
    inwards = sorted(backwards, key=lambda index: min(index, last - index))
    ranked = [(last, f"mlp.{name}") for name in ("down", "gate_up", "up")]
    ranked += [(index, "attention.qkv") for index in backwards]
    return list(dict.fromkeys([*ranked, *((index, "mlp.down") for index in inwards)]))
