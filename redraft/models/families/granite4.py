"""Granite 4's dense models: Granite's layer, stored with the MLP's two inputs already joined."""

from typing import Any

from redraft.models.decoder import DecoderConfig
from redraft.models.families import granite, llama
from redraft.models.family import Family, Unsupported, positive

_DENSE_ONLY = "It builds Granite 4's dense models, which have no Mamba layers and no experts."


def _decoder(c: Any) -> DecoderConfig:
    if set(c.layer_types) != {"full_attention"}:
        raise Unsupported("layer_types", sorted(set(c.layer_types)), _DENSE_ONLY)
    if c.num_local_experts:
        raise Unsupported("num_local_experts", c.num_local_experts, _DENSE_ONLY)
    if c.position_embedding_type != "rope":
        hint = "It builds the models that have rope."
        raise Unsupported("position_embedding_type", c.position_embedding_type, hint)
    model = llama.like_llama(c, qkv_bias=c.attention_bias, output_bias=c.attention_bias)
    # Here intermediate_size is that of an expert.
    model = model.varied(lambda index: {}, mlp={"size": positive(c, "shared_intermediate_size")})
    return granite.with_factors(model, c)


FAMILY = Family(
    _decoder,
    {
        **llama.NAMES,
        "layers.{}.mlp.gate_up": ["model.layers.{}.shared_mlp.input_linear"],
        "layers.{}.mlp.down": ["model.layers.{}.shared_mlp.output_linear"],
    },
    implements=[*granite.FACTORS, "num_local_experts"],
)
