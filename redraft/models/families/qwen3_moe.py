"""Qwen3-MoE: Qwen3's attention, and experts in all layers or in some."""

from dataclasses import replace
from typing import Any

from redraft.models.decoder import DecoderConfig
from redraft.models.families import llama, qwen3
from redraft.models.families.mixtral import EXPERT_KEYS, EXPERT_NAMES, with_experts
from redraft.models.family import Family, positive


def _decoder(c: Any) -> DecoderConfig:
    llama.require_one_window(c)
    return with_sparse_layers(c, qwen3.FAMILY.decoder(c))


def with_sparse_layers(c: Any, dense: DecoderConfig, **traits: Any) -> DecoderConfig:
    """Put experts in the place of the MLP, in the layers where the config has them."""
    every = positive(c, "decoder_sparse_step")
    sparse = with_experts(c, dense, c.moe_intermediate_size, normalised=c.norm_topk_prob, **traits)
    layers = (
        (dense if index in c.mlp_only_layers or (index + 1) % every else sparse).layers[index]
        for index in range(c.num_hidden_layers)
    )
    return replace(dense, layers=tuple(layers))


FAMILY = Family(
    _decoder,
    {**qwen3.FAMILY.names, **EXPERT_NAMES},
    implements=EXPERT_KEYS,
    architectures=["Qwen3MoeForCausalLM"],
)
