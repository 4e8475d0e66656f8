"""The models and drafters that are timed: of real sizes on a GPU, and tiny without one."""

from typing import NamedTuple

from benchmarks.gpu_check.part import HAS_GPU
from redraft.checkpoints.config import ModelConfig
from redraft.models.drafters.dflash import DFlashConfig
from redraft.models.drafters.eagle3 import Eagle3Config
from redraft.models.drafters.redrafter import ReDrafterConfig
from redraft.step.config import StepConfig
from tests.support import tiny

CONTEXT, DTYPE = (1024, "bfloat16") if HAS_GPU else (64, "float32")
MAX_NODES, CAPACITY = 32, 2048
_8B = {"hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
_30B = {"hidden_size": 2048, "num_key_value_heads": 4, "moe_intermediate_size": 768}
_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
_TINY = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MODELS = {
    "Llama 3.1 8B": ("llama", {"vocab_size": 128256, "intermediate_size": 14336}, 32),
    "Qwen3-8B": ("qwen3", {"vocab_size": 151936, "intermediate_size": 12288}, 36),
    "A quarter of Qwen3-30B-A3B in int4": ("qwen3_moe", {"vocab_size": 151936} | _30B, 12),
}


class Subject(NamedTuple):
    name: str
    fields: dict  # of the model's config.json
    step: StepConfig
    batch: int


def model_of(fields):
    return ModelConfig(fields, "the shape")


def subject(kind, batch=1, capacity=CAPACITY, *, full_size=HAS_GPU):
    llama, qwen, experts = _MODELS
    name = {"redrafter": llama, "experts": experts}.get(kind, qwen)
    family, sizes, layers = _MODELS[name]
    fields = tiny.SHAPE | {"model_type": family, "max_position_embeddings": capacity}
    fields |= _8B | sizes | {"num_hidden_layers": layers} if full_size else _TINY
    decoder = model_of(fields).decoder
    drafter, beams, draft_len = _DRAFTERS[kind](fields, decoder)
    step = StepConfig(
        **{"decoder": decoder, "drafter": drafter, "beams": beams, "draft_len": draft_len},
        **{"max_nodes": MAX_NODES, "chains": 2, "capacity": capacity, "block_size": 16},
        dtype="bfloat16" if full_size else "float32",
        quantize="int4" if kind == "experts" else None,
        int4_block=128 if full_size else 64,
        quantize_head=False,
    )
    return Subject(name if full_size else "tiny, on the CPU", fields, step, batch)


def _redrafter(fields, model):
    words, size = model.vocab_size, model.hidden_size
    return ReDrafterConfig(words, size, size, 2, True, min(4096, words)), 8, 5


def _head(fields, model, family, layers, taps):
    own = model_of(fields | {"model_type": family, "num_hidden_layers": layers}).decoder
    return {
        **{"tapped": tuple(min(tap, len(model.layers)) for tap in taps), "layers": own.layers},
        **{"tap_size": model.hidden_size, "hidden_size": model.hidden_size, "norm": own.norm},
        **{"positions": CAPACITY, "vocab_size": model.vocab_size, "own_embedding": False},
    }


def _eagle3(fields, model):
    """As the published heads for Qwen3-8B, with the builder's tree for a GPU."""
    shared = _head(fields, model, "llama", 1, (2, 18, 33))
    return (
        Eagle3Config(**shared, draft_vocab_size=min(32000, model.vocab_size), own_head=True),
        10,
        7,
    )


def _dflash(fields, model):
    shared = _head(fields, model, "qwen3", 5, (2, 10, 18, 26, 34))
    block = {"block_size": 16, "mask_token": 0, "causal": (False,) * 5}
    return DFlashConfig(**shared, **block, draft_vocab_size=model.vocab_size, own_head=False), 8, 15


_DRAFTERS = {"redrafter": _redrafter, "experts": _redrafter, "eagle3": _eagle3, "dflash": _dflash}
