"""The settings of the published Gemma 4 models."""

_COMMON = {
    "model_type": "gemma4_text",
    "attention_bias": False,
    "expert_intermediate_size": None,
    "final_logit_softcapping": 30.0,
    "global_head_dim": 512,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "full_attention": {
            "rope_type": "proportional",
            "rope_theta": 1e6,
            "partial_rotary_factor": 0.25,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
    "tie_word_embeddings": True,
    "vocab_size": 262144,
    "vocab_size_per_layer_input": 262144,
}
_LARGE = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "num_kv_shared_layers": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}


def _layers(windowed, repeats):
    types = (["sliding_attention"] * windowed + ["full_attention"]) * repeats
    return {"layer_types": types, "num_hidden_layers": len(types)}


def _sizes(hidden, mlp, heads, kv_heads, global_kv_heads):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": global_kv_heads,
    }


PUBLISHED = {
    "E2B": {
        **_layers(windowed=4, repeats=7),
        **_sizes(1536, 6144, 8, 1, None),
        "hidden_size_per_layer_input": 256,
        "max_position_embeddings": 131072,
        "num_kv_shared_layers": 20,
        "sliding_window": 512,
        "use_double_wide_mlp": True,
    },
    "26B-A4B": {
        **_LARGE,
        **_layers(windowed=5, repeats=5),
        **_sizes(2816, 2112, 16, 8, 2),
        "enable_moe_block": True,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
    },
    "31B": {**_LARGE, **_layers(windowed=5, repeats=10), **_sizes(5376, 21504, 32, 16, 4)},
}


def published_config(size):
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "tie_word_embeddings": True,
        "text_config": _COMMON | PUBLISHED[size],
    }
