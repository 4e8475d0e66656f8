"""Qwen3.5: Gated DeltaNet in most layers, and in the rest attention with a gate on its result."""

from typing import Any

from redraft.models.decoder import DecoderConfig, LayerSpec
from redraft.models.delta_net import DeltaNetSpec
from redraft.models.families import qwen3
from redraft.models.family import Family, Unsupported, positive
from redraft.models.layers import AttentionSpec
from redraft.models.mlps import GatedMLPSpec
from redraft.models.norms import RMSNormSpec

_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
_RECURRENT = {
    "inputs": ["in_proj_qkv", "in_proj_z"],
    "rates": ["in_proj_b", "in_proj_a"],
    "convolution": ["conv1d.weight"],
    "decay_bias": ["dt_bias"],
    "log_decay_rate": ["A_log"],
    "value_norm": ["norm"],
    "result": ["out_proj"],
}
NAMES = {**qwen3.FAMILY.names} | {
    f"layers.{{}}.attention.{ours}": [f"model.layers.{{}}.linear_attn.{name}" for name in theirs]
    for ours, theirs in _RECURRENT.items()
}
# The three axes of a position are equal in a text, so how they share the rotation is of no effect.
IMPLEMENTS = ("partial_rotary_factor", "mrope_section", "mrope_interleaved")


def hybrid(c: Any, mlp_size: int) -> DecoderConfig:
    if set(c.layer_types) - {"linear_attention"} != {"full_attention"}:
        hint = "It needs a full_attention layer, and only linear_attention beside."
        raise Unsupported("layer_types", sorted(set(c.layer_types)), hint)
    for key, usual in (("attn_output_gate", [True]), ("output_gate_type", ["silu", "swish"])):
        if getattr(c, key, None) not in (None, *usual):
            raise Unsupported(key, getattr(c, key))
    norm, bias = RMSNormSpec(c.rms_norm_eps, offset=1.0), c.attention_bias
    heads = (c.num_attention_heads, positive(c, "num_key_value_heads"), c.head_dim)
    full = AttentionSpec(norm, *heads, None, bias, bias, head_norm=norm, gated=True)
    sizes = [*(positive(c, f"linear_{key}") for key in _SIZES), c.rms_norm_eps]
    recurrent = DeltaNetSpec(norm, *sizes)
    if full.heads % full.kv_heads or recurrent.value_heads % recurrent.key_heads:
        hint = "They must divide num_attention_heads and linear_num_value_heads."
        found = (full.kv_heads, recurrent.key_heads)
        raise Unsupported("num_key_value_heads and linear_num_key_heads", found, hint)
    mlp = GatedMLPSpec(norm, mlp_size)
    layers = (LayerSpec(full if t == "full_attention" else recurrent, mlp) for t in c.layer_types)
    rotary_size = int(c.head_dim * c.rope_parameters.get("partial_rotary_factor", 1.0))
    return DecoderConfig(
        c.vocab_size, c.hidden_size, rotary_size, tuple(layers), norm, c.tie_word_embeddings
    )


FAMILY = Family(
    lambda c: hybrid(c, c.intermediate_size),
    NAMES,
    implements=IMPLEMENTS,
    architectures=["Qwen3_5ForCausalLM"],
    has_mtp_head=True,
)
