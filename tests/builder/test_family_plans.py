"""A real plan for each family. Between them, these have each dtype, drafter, cache and quantized
form that test_plan.py, test_full_width.py and test_head_plans.py do not compile."""

import onnx
import pytest
import torch

from redraft.models.spec import from_json
from tests.builder.plans import compile_checkpoint, needs_a_compiler, needs_rtx_and_no_gpu
from tests.checkpoints.test_published import CASES as PUBLISHED
from tests.support import families, published, tiny

pytestmark = [pytest.mark.slow, needs_a_compiler]

# Each family's head size, vocabulary and traits, as in Llama 3.2 1B, Mistral 7B, Qwen2.5 7B and
# Phi-3 mini. Qwen3 is in test_head_plans.py.
LLAMA = {"head_dim": 64, "vocab_size": 128256, "tie_word_embeddings": True}
MISTRAL = {"head_dim": 128, "vocab_size": 32000, "sliding_window": 32}
QWEN2 = {"hidden_size": 512, "num_key_value_heads": 1, "vocab_size": 152064}
PHI3 = {"hidden_size": 384, "num_key_value_heads": 4, "vocab_size": 32064, "sliding_window": 32}

# Width, heads, key-value heads and head size of GPT-2, OPT 1.3B, Bloom 560M, Gemma 2 2B, Gemma 3
# 1B, Granite 3.3 8B, Granite 4.0 350M, OLMo 2 1B, SmolLM3 3B, Ministral 8B, Ministral 3 14B,
# Mixtral 8x7B, Qwen3 30B, gpt-oss 20B, Qwen3.5 9B, Qwen3.5 35B, Qwen3-Next 80B, Gemma 4 26B
# and Gemma 4 12B.
REAL_SIZES = {
    "gpt2": (768, 12, 12, 64),
    "opt": (2048, 32, 32, 64),
    "bloom": (1024, 16, 16, 64),
    "gemma2": (2304, 8, 4, 256),
    "gemma3_text": (1152, 4, 1, 256),
    "granite": (4096, 32, 8, 128),
    "granitemoehybrid": (1024, 16, 4, 64),
    "olmo2": (2048, 16, 16, 128),
    "smollm3": (2048, 16, 4, 128),
    "ministral": (4096, 32, 8, 128),
    "ministral3": (5120, 32, 8, 128),
    "mixtral": (4096, 32, 8, 128),
    "qwen3_moe": (2048, 32, 4, 128),
    "gpt_oss": (2880, 64, 8, 64),
    "qwen3_5_text": (4096, 16, 4, 256),
    "qwen3_5_moe_text": (2048, 16, 2, 256),
    "qwen3_next": (2048, 16, 2, 256),
    "gemma4_text": (2816, 16, 8, 256),
    "gemma4_unified_text": (3840, 16, 8, 256),
}
_RECURRENT = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_RECURRENT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
REAL_PARTS = {
    "mixtral": {"num_local_experts": 8, "num_hidden_layers": 1, "intermediate_size": 2048},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 32, "num_experts_per_tok": 4},
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT | {"num_experts": 256, "num_experts_per_tok": 8},
    "qwen3_next": _RECURRENT | {"num_experts": 512, "num_experts_per_tok": 10},
    "gemma4_text": {
        **{"global_head_dim": 512, "num_global_key_value_heads": 2},
        **{"num_experts": 128, "top_k_experts": 8, "hidden_size_per_layer_input": 256},
        # Two layers share the first one's cache.
        "layer_types": [
            f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")
        ],
        "num_kv_shared_layers": 3,
    },
    "gemma4_unified_text": {"global_head_dim": 512},
}


def compile_model(model, folder, drafter="none", **options):
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    return compile_checkpoint(checkpoint, folder / "engine", drafter, **options)


def real_sizes(family):
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    return dict(zip(names, REAL_SIZES[family], strict=True)) | REAL_PARTS.get(family, {})


def real_width_model(family):
    return families.random_model(family, **real_sizes(family))


def test_llama_in_fp16_with_int8_weights_and_a_redrafter(tmp_path):
    model = tiny.random_model(num_hidden_layers=1, **LLAMA)
    drafter = tiny.save_bigram_drafter(model, tmp_path / "drafter")
    _, decomposed = compile_model(model, tmp_path, drafter, dtype="fp16", quantize="int8")
    assert not decomposed


@pytest.mark.parametrize(
    ("family", "sizes", "dtype", "case", "precision"),
    [
        ("mistral", MISTRAL, "fp16", "gptq, reordered, with zeros", "int4"),
        ("qwen2", QWEN2, "bf16", "fp8, static", "fp8"),
    ],
    ids=["mistral, gptq", "qwen2, fp8"],
)
def test_published_codes(tmp_path, family, sizes, dtype, case, precision):
    _, write, _ = PUBLISHED[case]
    write(tiny.random_model(family, num_hidden_layers=1, **sizes), tmp_path / "model")
    manifest, decomposed = compile_checkpoint(tmp_path / "model", tmp_path / "engine", dtype=dtype)
    assert not decomposed and from_json(manifest.step).precisions == {precision}


def test_phi3_on_two_ranks(tmp_path):
    sizes = PHI3 | {"vocab_size": PHI3["vocab_size"] + 1}  # so that the ranks do not divide it
    model = tiny.random_model("phi3", num_hidden_layers=1, **sizes)
    manifest, decomposed = compile_model(model, tmp_path, dtype="bf16", tp_size=2)
    assert not decomposed and {"rank-0/model.plan", "rank-1/model.plan"} <= manifest.files.keys()
    nodes = onnx.load(tmp_path / "engine" / "rank-1" / "model.onnx").graph.node
    # Two for the layer, and one for the logits.
    assert sum(node.op_type == "DistCollective" for node in nodes) == 3


def test_phi3_in_fp16_drafting_for_itself_with_a_paged_cache(tmp_path):
    options = {"skip": "attention.0,mlp.1", "kv_cache": "paged", "opt_level": 1, "workspace": 1}
    model = tiny.random_model("phi3", **PHI3)
    _, decomposed = compile_model(model, tmp_path, "self", dtype="fp16", **options)
    assert not decomposed


@pytest.mark.parametrize("family", sorted(families.CHANGES.keys() - {"gemma3_text", "gpt_oss"}))
def test_each_other_family_at_its_real_width(tmp_path, family):
    _, decomposed = compile_model(real_width_model(family), tmp_path, dtype="bf16")
    # bf16 has no kernel for a head size of 256.
    assert decomposed == family.startswith(("gemma", "qwen3_5", "qwen3_next"))


def test_gemma_3_in_fp32_with_a_redrafter(tmp_path):
    model = real_width_model("gemma3_text")
    drafter = families.save_drafter(model, tmp_path / "drafter")
    _, decomposed = compile_model(model, tmp_path, drafter, dtype="fp32")
    assert decomposed


def test_gpt_oss_with_its_published_fp4_experts(tmp_path):
    published.mxfp4(real_width_model("gpt_oss"), tmp_path / "model")
    manifest, decomposed = compile_checkpoint(tmp_path / "model", tmp_path / "engine", dtype="bf16")
    assert decomposed  # since no kernel has sinks
    assert from_json(manifest.step).precisions == {"fp4"}


def test_nvfp4_experts(tmp_path):
    model = families.random_model("mixtral", head_dim=64, num_hidden_layers=1)
    published.modelopt(model, tmp_path / "model")
    manifest, _ = compile_checkpoint(tmp_path / "model", tmp_path / "engine", dtype="bf16")
    assert from_json(manifest.step).precisions == {"fp4"}


def test_recurrent_layers_published_experts_and_an_int8_cache(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.random_model("qwen3_5_moe_text", head_dim=64, **layers)
    published.gptq(model, tmp_path / "model")
    options = {"kv_cache": "paged", "kv_dtype": "int8", "dtype": "fp16"}
    manifest, _ = compile_checkpoint(tmp_path / "model", tmp_path / "engine", "ngram", **options)
    roles = {(spec.role, spec.dtype) for spec in manifest.signature.inputs}
    assert {("cache", "int8"), ("state", "float32")} <= roles


def test_an_odd_head_size_is_decomposed_and_the_build_says_so(tmp_path):
    ampere = {} if torch.cuda.is_available() else {"gpu_targets": "sm_86"}
    assert compile_model(tiny.random_model(head_dim=20), tmp_path, dtype="bf16", **ampere)[1]


@needs_rtx_and_no_gpu
def test_attention_that_fails_to_fuse_is_decomposed_and_the_build_says_so(tmp_path):
    # The head size has a fused kernel, but Ampere has none for two heads and one node.
    model = tiny.random_model(head_dim=64, num_attention_heads=2)
    assert compile_model(model, tmp_path, dtype="bf16", gpu_targets="sm_86")[1]
