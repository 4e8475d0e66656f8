"""Qwen3.5 with a mixture of experts, and one more expert that every token shares."""

from typing import Any

from redraft.models.decoder import DecoderConfig
from redraft.models.families import qwen3_5
from redraft.models.families.mixtral import EXPERT_KEYS, EXPERT_NAMES, with_experts
from redraft.models.family import Family, positive

_SHARED = "model.layers.{}.mlp.shared_expert"


def _decoder(c: Any) -> DecoderConfig:
    size, shared_size = c.moe_intermediate_size, positive(c, "shared_expert_intermediate_size")
    return with_experts(c, qwen3_5.hybrid(c, size), size, shared_size=shared_size)


FAMILY = Family(
    _decoder,
    {
        **qwen3_5.NAMES,
        **EXPERT_NAMES,
        "layers.{}.mlp.shared.gate_up": [f"{_SHARED}.gate_proj", f"{_SHARED}.up_proj"],
        "layers.{}.mlp.shared.down": [f"{_SHARED}.down_proj"],
        "layers.{}.mlp.shared_gate": [f"{_SHARED}_gate"],
    },
    implements=[*qwen3_5.IMPLEMENTS, *EXPERT_KEYS],
    sizes=("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    architectures=["Qwen3_5MoeForCausalLM"],
    has_mtp_head=True,
)
