"""The settings of the published Gemma 4 models, and tiny assistants with transformers' drafts."""

from itertools import pairwise

import torch
import transformers

from tests.support import families, tiny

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


def published_assistant_config(size):
    """E2B's is narrow, and scores clusters of tokens. The large models' score all the tokens."""
    model = _COMMON | PUBLISHED[size]
    is_small = size == "E2B"
    own = {
        **_layers(windowed=3, repeats=1),
        "hidden_size": 256 if is_small else 1024,
        "intermediate_size": 2048 if is_small else 8192,
        "num_attention_heads": 4 if is_small else model["num_attention_heads"],
    }
    return {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": model["hidden_size"],
        "centroid_intermediate_top_k": 32,
        "num_centroids": 2048,
        "use_ordered_embeddings": is_small,
        "tie_word_embeddings": True,
        "text_config": model | _OF_AN_ASSISTANT | own | {"num_kv_shared_layers": 4},
    }


_OF_AN_ASSISTANT = {
    "enable_moe_block": False,
    "final_logit_softcapping": None,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "vocab_size_per_layer_input": 0,
}


@torch.no_grad()
def random_assistant(model, clusters=0, **changes):
    """An assistant for a model of `families`, with fewer heads and another width than it."""
    text_type = model.config.model_type
    own = {"hidden_size": 32, "num_attention_heads": 2, **_layers(windowed=2, repeats=1)}
    text = tiny.SHAPE | families.CHANGES[text_type] | _OF_AN_ASSISTANT | own | changes
    config = transformers.AutoConfig.for_model(
        text_type.replace("text", "assistant"),
        text_config=text | {"model_type": text_type, "tie_word_embeddings": True},
        backbone_hidden_size=model.config.hidden_size,
        use_ordered_embeddings=clusters > 0,
        num_centroids=clusters or 1,
        centroid_intermediate_top_k=3,
    )
    assistant = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    rng = torch.Generator().manual_seed(1)
    for name, weight in assistant.state_dict().items():
        noise = torch.randn(weight.shape, generator=rng)
        if name.endswith("token_ordering"):
            weight.copy_(noise.argsort())
        elif weight.dim() == 1:
            weight.copy_((1 + 0.2 * noise) * (0.2 if "q_norm" in name or "bias" in name else 1))
        else:
            weight.copy_(noise * 1.5 / weight.shape[1] ** 0.5)
    return assistant


class AssistantReference:
    """transformers' assistant after one text, whose last token is the root."""

    @torch.no_grad()
    def __init__(self, model, assistant, text):
        self._embed = model.get_input_embeddings()
        self._assistant = assistant
        self._position = torch.tensor([[len(text) - 1]])
        output = model.model(torch.tensor([text[:-1]]), return_shared_kv_states=True)
        self._shared = output.shared_kv_states
        self._state = output.last_hidden_state[:, -1:]

    @torch.no_grad()
    def score(self, path):
        """The log-probability of a path that starts with the root."""
        state, total = self._state, 0.0
        for token, following in pairwise(path):
            output = self._assistant(
                inputs_embeds=torch.cat([self._embed(torch.tensor([[token]])), state], dim=-1),
                position_ids=self._position,
                shared_kv_states=self._shared,
            )
            state, logits = output.last_hidden_state, output.logits[0, 0]
            if self._assistant.config.use_ordered_embeddings:  # it gives the unscored the least
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            total += float(logits.log_softmax(0)[following])
        return total
