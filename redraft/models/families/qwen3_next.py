"""Qwen3-Next: Qwen3.5 with experts, but with a recurrent layer's inputs in two fused matrices."""

from typing import Any

import torch
from torch import Tensor

from redraft.models.decoder import DecoderConfig
from redraft.models.delta_net import DeltaNetSpec
from redraft.models.families import qwen3_5, qwen3_5_moe
from redraft.models.families.mixtral import EXPERT_KEYS
from redraft.models.families.qwen3_moe import with_sparse_layers
from redraft.models.family import Family, positive


def _decoder(c: Any) -> DecoderConfig:
    dense = qwen3_5.hybrid(c, c.intermediate_size)
    shared_size = positive(c, "shared_expert_intermediate_size")
    return with_sparse_layers(c, dense, shared_size=shared_size)


def _reorder(name: str, weight: Tensor, model: DecoderConfig) -> Tensor:
    """The file has together all the rows that belong to one key head and its value heads."""
    if not name.endswith(("attention.inputs.weight", "attention.rates.weight")):
        return weight
    attentions = (layer.attention for layer in model.layers)
    spec = next(spec for spec in attentions if isinstance(spec, DeltaNetSpec))
    value_heads = spec.value_heads // spec.key_heads
    if name.endswith("rates.weight"):
        sizes = [value_heads, value_heads]
    else:  # the queries, keys, values and gates
        sizes = [spec.key_size] * 2 + [value_heads * spec.value_size] * 2
    parts = weight.unflatten(0, (spec.key_heads, -1)).split(sizes, dim=1)
    return torch.cat([part.flatten(0, 1) for part in parts])


FAMILY = Family(
    _decoder,
    {
        **qwen3_5_moe.FAMILY.names,
        "layers.{}.attention.inputs": ["model.layers.{}.linear_attn.in_proj_qkvz"],
        "layers.{}.attention.rates": ["model.layers.{}.linear_attn.in_proj_ba"],
    },
    implements=["partial_rotary_factor", *EXPERT_KEYS],
    architectures=["Qwen3NextForCausalLM"],
    reorder=_reorder,
)
