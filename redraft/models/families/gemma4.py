"""Gemma 4: Gemma 3's layer, with larger heads where it sees the whole context.

Its sizes differ in what they add. E2B and E4B have embeddings for each layer, and their last layers
share earlier layers' caches. The larger ones take a full layer's values from its keys' matrix, and
26B-A4B has experts beside each MLP.
"""

import re
from dataclasses import replace
from typing import Any

from redraft.models.decoder import DecoderConfig, LayerSpec
from redraft.models.experts import ExpertsSpec
from redraft.models.families import gemma3, llama
from redraft.models.family import Family, Unsupported, activation, head_sizes, positive
from redraft.models.layer_embeddings import LayerEmbeddingsSpec
from redraft.models.layers import AttentionSpec
from redraft.models.mlps import GatedMLPSpec
from redraft.models.norms import NO_NORM, RMSNormSpec, ScaleSpec, UnweightedRMSNormSpec
from redraft.models.spec import ModuleSpec
from redraft.plugins.ops.experts import TANH_GELU, GatedActivation

_LAYER_NAMES = {
    "scale": ["layer_scalar"],
    "embedding_gate.gate": ["per_layer_input_gate"],
    "embedding_gate.output": ["per_layer_projection"],
    "embedding_gate.output_norm": ["post_per_layer_input_norm"],
    "mlp.dense.norm": ["pre_feedforward_layernorm"],
    "mlp.dense.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.dense.down": ["mlp.down_proj"],
    "mlp.dense_output_norm": ["post_feedforward_layernorm_1"],
    "mlp.router_norm.weight": ["router.scale"],
    "mlp.router": ["router.proj"],
    "mlp.expert_scales": ["router.per_expert_scale"],
    "mlp.experts_norm": ["pre_feedforward_layernorm_2"],
    "mlp.experts_in": ["experts.{e}.gate_proj", "experts.{e}.up_proj"],
    "mlp.experts_out": ["experts.{e}.down_proj"],
    "mlp.experts_output_norm": ["post_feedforward_layernorm_2"],
}
NAMES = {
    **gemma3.FAMILY.names,
    **{
        f"layers.{{}}.{ours}": [f"model.layers.{{}}.{name}" for name in theirs]
        for ours, theirs in _LAYER_NAMES.items()
    },
    "layer_embeddings.tables.{}": ["model.embed_tokens_per_layer.{}"],
    "layer_embeddings.projection": ["model.per_layer_model_projection"],
    "layer_embeddings.norm": ["model.per_layer_projection_norm"],
}
# The modules that serve images and sound.
_NOT_FOR_TEXT = re.compile(r"model\.(audio_tower|embed_audio|embed_vision|vision_embedder)\.")
_KEYS_OR_VALUES = re.compile(r"model\.layers\.(?P<layer>[0-9]+)\.self_attn\.[kv]_(proj|norm)\.")
_EXPERT_ACTIVATIONS = {"gelu_tanh": TANH_GELU, "silu": GatedActivation()}


def like_gemma4(c: Any, shared_layers: list[int | None]) -> DecoderConfig:
    """`shared_layers` has, for each layer, the one whose cache it reads, or None for its own."""
    if c.use_bidirectional_attention == "all":  # "vision" changes only an image's tokens
        raise Unsupported("use_bidirectional_attention", "all")
    windows = llama.windows(c)
    layers = []
    for index, shared in enumerate(shared_layers):
        attention = replace(_attention(c, index), window=windows[index], shares_layer=shared)
        is_double = c.use_double_wide_mlp and shared is not None
        layers.append(LayerSpec(attention, _mlp(c, c.intermediate_size * (2 if is_double else 1))))
    return DecoderConfig(
        vocab_size=c.vocab_size,
        hidden_size=c.hidden_size,
        rotary_size=sum(head_sizes(c).values()),
        layers=tuple(layers),
        norm=RMSNormSpec(c.rms_norm_eps),
        tied_head=c.tie_word_embeddings,
        embedding_norm=ScaleSpec(c.hidden_size**0.5),
        scaled_table=True,
        soft_cap=positive(c, "final_logit_softcapping"),
        layer_embeddings=_layer_embeddings(c),
        scaled_layers=True,
    )


def _attention(c: Any, index: int) -> AttentionSpec:
    kv_heads = c.per_layer_config[index].num_key_value_heads
    if kv_heads < 1 or c.num_attention_heads % kv_heads:
        key = "num_key_value_heads or num_global_key_value_heads"
        raise Unsupported(key, kv_heads, "It must divide num_attention_heads.")
    sizes = head_sizes(c)
    layer_type = c.layer_types[index]
    is_full = layer_type == "full_attention"
    norm = RMSNormSpec(c.rms_norm_eps)
    return AttentionSpec(
        norm=norm,
        heads=c.num_attention_heads,
        kv_heads=kv_heads,
        head_size=sizes[layer_type],
        qkv_bias=c.attention_bias,
        output_bias=c.attention_bias,
        head_norm=norm,
        output_norm=norm,
        scale=1.0,
        rotary_tables=(0, 0),
        rotary_start=0 if is_full else sizes["full_attention"] // 2,
        value_norm=UnweightedRMSNormSpec(c.rms_norm_eps),
        values_from_keys=is_full and c.attention_k_eq_v,
    )


def _mlp(c: Any, size: int) -> ModuleSpec:
    norm = RMSNormSpec(c.rms_norm_eps)
    name = activation(c, "hidden_activation")
    dense = GatedMLPSpec(norm, size, activation=name, output_norm=norm)
    if not _setting(c, "enable_moe_block"):
        return dense
    if name not in _EXPERT_ACTIVATIONS:
        hint = "Experts take gelu_pytorch_tanh or silu."
        raise Unsupported("hidden_activation", c.hidden_activation, hint)
    for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
        if positive(c, key) is None:
            raise Unsupported(key, None, "enable_moe_block needs it.")
    if c.top_k_experts > c.num_experts:
        hint = f"It must be from 1 to the number of experts, {c.num_experts}."
        raise Unsupported("top_k_experts", c.top_k_experts, hint)
    return ExpertsSpec(
        norm=norm,
        count=c.num_experts,
        active=c.top_k_experts,
        size=c.moe_intermediate_size,
        gate=tuple(_EXPERT_ACTIVATIONS[name]),
        dense=replace(dense, output_norm=NO_NORM),
        router_norm=replace(norm, gain=c.hidden_size**-0.5),
    )


def _layer_embeddings(c: Any) -> LayerEmbeddingsSpec | None:
    if not _setting(c, "hidden_size_per_layer_input"):
        return None
    if c.vocab_size_per_layer_input < c.vocab_size:
        hint = "It must be at least vocab_size."
        raise Unsupported("vocab_size_per_layer_input", c.vocab_size_per_layer_input, hint)
    return LayerEmbeddingsSpec(
        rows=c.vocab_size_per_layer_input,
        size=positive(c, "hidden_size_per_layer_input"),
        norm=RMSNormSpec(c.rms_norm_eps),
        activation=activation(c, "hidden_activation"),
    )


def _setting(c: Any, key: str) -> Any:
    """The 12B model's class lacks some settings, and ignores them if config.json has them."""
    return getattr(c, key) if hasattr(type(c), key) else None


def _decoder(c: Any) -> DecoderConfig:
    """A layer that shares a cache takes that of the last layer of its type that has one."""
    owners = c.num_hidden_layers - c.num_kv_shared_layers
    last_owner = {layer_type: index for index, layer_type in enumerate(c.layer_types[:owners])}
    if not 0 < owners <= c.num_hidden_layers or last_owner.keys() != set(c.layer_types):
        hint = "The layers before them must include one of each of the layer_types."
        raise Unsupported("num_kv_shared_layers", c.num_kv_shared_layers, hint)
    shared = [last_owner[layer_type] for layer_type in c.layer_types[owners:]]
    model = like_gemma4(c, [*[None] * owners, *shared])
    for index, owner in enumerate(shared, start=owners):
        if model.attentions[index].cache != model.attentions[owner].cache:
            hint = f"Layer {index} must have the heads of layer {owner}, whose cache it reads."
            raise Unsupported("per_layer_config", f"other heads in layer {index}", hint)
    return model


def _leaves_out(name: str, model: DecoderConfig) -> bool:
    """The published E2B and E4B store matrices for keys and values in layers that use none."""
    match = _KEYS_OR_VALUES.match(name)
    if match:
        return len(model.caches) <= int(match["layer"]) < len(model.layers)
    return _NOT_FOR_TEXT.match(name) is not None


FAMILY = Family(
    _decoder,
    NAMES,
    implements=[
        *("hidden_act", "hidden_activation"),  # transformers reads only the second
        *("final_logit_softcapping", "use_bidirectional_attention", "num_experts"),
        *("rope_per_layer_type", "per_layer_config"),
    ],
    architectures=["Gemma4ForCausalLM", "Gemma4UnifiedForCausalLM"],
    overflows_fp16=True,
    leaves_out=_leaves_out,
)
