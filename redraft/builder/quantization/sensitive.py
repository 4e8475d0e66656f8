"""The matrices that `--quantize int4` keeps at 8 bits."""

from dataclasses import replace

import torch

from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.quantization import matrices_of
from redraft.models.spec import QuantScheme

# Of the quantized weights' bytes: the layers' and the LM head's. On SmolLM2-360M, the KL
# divergence was 0.133 with 0.06, 0.090 with 0.12 and 0.082 with 0.2, over three of our own files.
_MAX_SIZE_INCREASE = 1 / 8


def with_sensitive_in_int8(model: DecoderConfig, block: int, dtype: torch.dtype) -> DecoderConfig:
    """Give int8 to the matrices that int4 hurts most, as far as _MAX_SIZE_INCREASE allows.

    Their order is fixed, so a build runs no calibration text.
    """
    with torch.device("meta"):
        matrices_by_layer = [matrices_of(layer) for layer in Decoder(model, 1).layers]
    weight_counts = {
        (index, name): matrix.weight.numel()
        for index, matrices in enumerate(matrices_by_layer)
        for name, matrix in matrices.items()
    }
    # These three are bytes for each weight. ONNX Runtime gives int8 a scale for every 64 weights,
    # which is half as many as int4 has, and the most that any back end gives it.
    scale_bytes = dtype.itemsize / block
    int4_bytes = 0.5 + scale_bytes
    extra_int8_bytes = 0.5 - scale_bytes / 2

    int8_lm_head_bytes = model.vocab_size * model.hidden_size
    budget = _MAX_SIZE_INCREASE * (sum(weight_counts.values()) * int4_bytes + int8_lm_head_bytes)
    chosen = set()
    for matrix in _by_sensitivity(len(model.layers)):
        if matrix not in weight_counts:
            continue
        cost = weight_counts[matrix] * extra_int8_bytes
        if cost <= budget:
            budget -= cost
            chosen.add(matrix)

    layers = []
    for index, layer in enumerate(model.layers):
        names = [name for name in matrices_by_layer[index] if (index, name) in chosen]
        layers.append(replace(layer, forms=tuple((name, QuantScheme("int8")) for name in names)))
    return replace(model, layers=tuple(layers))


def _by_sensitivity(layer_count: int) -> list[tuple[int, str]]:
    """Matrices as (layer, name), from the most sensitive. A model may lack some of them.

    For their size, rounding hurts most in the last MLP, and then in the queries, keys and values.
    The other MLPs' outputs follow, from both ends of the model inwards.
    """
    last = layer_count - 1
    backwards = range(last, -1, -1)
    inwards = sorted(backwards, key=lambda index: min(index, last - index))
    ranked = [(last, f"mlp.{name}") for name in ("down", "gate_up", "up")]
    ranked += [(index, "attention.qkv") for index in backwards]
    ranked += [(index, "mlp.down") for index in inwards if index != last]
    return ranked
