"""Tiny random models of the families whose layers are not Llama's, with every trait turned on."""

import re
from types import SimpleNamespace

import torch
import transformers

from redraft.models.families import FAMILIES
from tests.support import reference, tiny

_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 7, "sliding_window": 5}
_ONE_WINDOW = {"layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GRANITE = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 8.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_DENSE_GRANITE_4 = {
    "layer_types": ["attention", "attention"],  # as the published configs spell it
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "shared_intermediate_size": 64,
    "attention_bias": True,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 0]},
}
_NEXT = {
    "shared_expert_intermediate_size": 64,
    "mlp_only_layers": [0],
    "norm_topk_prob": False,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}
_GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 5,
    "final_logit_softcapping": 9.0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
# No published size has all of these traits at once.
_GEMMA_4_PARTS = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *_ONE_WINDOW["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE + 2,
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
CHANGES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": True},
    "opt": {"ffn_dim": 96, "tie_word_embeddings": True},
    "bloom": {"hidden_size": 96, "num_attention_heads": 6},  # heads beyond a power of two
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    "gemma3_text": _GEMMA
    | _ONE_WINDOW
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    "granite": _GRANITE,
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2},
    "ministral": _ONE_WINDOW | {"sliding_window": 5, "head_dim": 16},
    "ministral3": {
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 500.0,
            "factor": 16.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.5,
        },
    },
    "mixtral": {"num_local_experts": 5, "sliding_window": 9},
    "qwen3_moe": _EXPERTS | {"mlp_only_layers": [0], "head_dim": 16},
    "gpt_oss": {"num_local_experts": 6, "head_dim": 16, "sliding_window": 5, "swiglu_limit": 1.5},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_next": _HYBRID | _EXPERTS | _NEXT,
    "granitemoehybrid": _GRANITE | _DENSE_GRANITE_4,
    "gemma4_text": _GEMMA_4 | _GEMMA_4_PARTS,
    "gemma4_unified_text": _GEMMA_4 | _ONE_WINDOW | {"attention_bias": True},
}


def _offsets_norms(family):
    return family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next"))


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **tiny.SHAPE | CHANGES[family] | changes)


@torch.no_grad()
def random_model(family, **changes):
    """As `tiny.random_model`. Its attention is eager, as no other kind has a soft cap."""
    config = config_of(family, **changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    ours = {part: name for name, parts in FAMILIES[family].names.items() for part in parts}
    offset, rng = int(_offsets_norms(family)), torch.Generator().manual_seed(0)
    is_scaled = family.startswith(("gemma", "granite"))
    for name, weight in model.named_parameters():
        named = re.sub(r"\.[0-9]+\.", ".{}.", name)
        role = ours.get(named) or ours.get(named.rpartition(".")[0]) or named.removesuffix("_proj")
        noise = torch.randn(weight.shape, generator=rng)
        if name.endswith("bias") or role == "position_embedding":
            value = 0.15 * noise
        elif role.endswith(("sinks", "convolution", "decay_rate")):
            value = 0.7 * noise - float(role.endswith("decay_rate"))
        elif name.endswith(("router.scale", "per_expert_scale")):
            value = (1 + 0.3 * noise) * (8 if name.endswith("router.scale") else 1)
        elif role == "norm":
            value = noise * 2.5 / len(weight) ** 0.5 - offset
        elif role.endswith("norm"):
            value = (1 + 0.3 * noise) * (0.2 if "output" in role else 1)
            value -= offset * (not role.endswith("value_norm"))
        elif role in ("embedding", "head"):
            value = noise / (8 if role == "embedding" and is_scaled else 1)
        else:
            gain = 0.25 if role.endswith(("output", "down", "result")) else 1.2
            value = noise * gain / config.hidden_size**0.5
        weight.copy_(value)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.8, 1.2, generator=rng)
    return model


def assert_same_answer(model, prompt, answer, params):
    """Check that transformers writes `answer` too. One pass gives its pick after every prefix."""
    assert len(answer) == params.max_tokens
    logits = reference.raw_logits(model, prompt + answer)[len(prompt) - 1 :]
    picks = [
        reference.next_token(logits[index], prompt, answer[:index], params)
        for index in range(len(answer))
    ]
    assert answer == picks


def save_drafter(model, folder):
    family = model.config.model_type
    weight = model.get_submodule(FAMILIES[family].names["norm"][0]).weight
    norm = SimpleNamespace(weight=weight + _offsets_norms(family))
    like_llama = SimpleNamespace(lm_head=model.lm_head, model=SimpleNamespace(norm=norm))
    return tiny.save_bigram_drafter(like_llama, folder)
