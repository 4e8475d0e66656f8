"""Every family and variant gives transformers' logits and its greedy text, with a tree."""

import pytest
import torch

from redraft import SamplingParams
from tests.support import engines, families, reference, tiny


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **fields}}


def longrope(original):
    factors = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 3.0, 5.0, 8.0]}
    lengths = {"original_max_position_embeddings": original}
    return rope("longrope", partial_rotary_factor=0.5, **factors, **lengths) | lengths


VARIANTS = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-no-groups": ("llama", {"num_key_value_heads": 4}),
    "llama-linear": ("llama", rope("linear", factor=4.0)),
    "llama3": (
        "llama",
        rope(
            "llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        ),
    ),
    "mistral-window-tied": ("mistral", {"sliding_window": 3, "tie_word_embeddings": True}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=8.0, original_max_position_embeddings=32)),
    "qwen2-some-windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    ),
    "qwen3-head-dim": ("qwen3", {"head_dim": 20, "attention_bias": True}),
    "phi3-window-tied": ("phi3", {"sliding_window": 3, "tie_word_embeddings": True}),
    "phi3-partial-short-longrope": ("phi3", longrope(128)),
    "phi3-partial-long-longrope": ("phi3", longrope(8)),
}


PAGED = ["qwen2-some-windows", "qwen3-head-dim"]
# These differ from another variant only in their rotary tables, which are weights of the graph.
SAME_GRAPH = {"llama-linear", "llama3", "qwen2-yarn", "phi3-partial-long-longrope"}
# A trace takes seconds, so this one stands for the other graphs in `make test`.
QUICK_GRAPH = ("qwen3-head-dim", "paged")


def cases():
    linear = [(variant, "linear") for variant in VARIANTS]
    paged = [(variant, "paged") for variant in PAGED]
    for variant, cache in linear + paged:
        yield variant, cache, "torch"
        if variant in SAME_GRAPH:
            continue
        marks = [] if (variant, cache) == QUICK_GRAPH else [pytest.mark.slow]
        yield pytest.param(variant, cache, "onnxruntime", marks=marks)
        yield pytest.param(variant, cache, engines.DOUBLE, marks=marks)
        yield pytest.param(variant, cache, "tensorrt", marks=engines.needs_gpu)


@pytest.mark.parametrize(("variant", "cache", "backend"), list(cases()))
def test_logits_and_text_match_transformers(variant, cache, backend, tmp_path):
    family, changes = VARIANTS[variant]
    model = tiny.random_model(family, **changes)
    prompts = tiny.random_prompts([9, 21, 35])
    # With one size of chunk, the back ends share their traces.
    options = {"tokenizer": False, "kv_cache": cache, "chunk": 128}
    with engines.engine_for(model, tmp_path, backend, **options) as engine:
        params = SamplingParams(max_tokens=24, ignore_eos=True, tree_size=engines.MAX_NODES)
        results = engine.generate(prompts, params)
        text = prompts[2] + results[2].token_ids
        logits = engines.score(engine, text).logits
    for prompt, result in zip(prompts, results, strict=True):
        families.assert_same_answer(model, prompt, result.token_ids, params)
    assert sum(r.stats.accepted_tokens for r in results) > 10
    torch.testing.assert_close(logits, reference.raw_logits(model, text), atol=1e-4, rtol=0)
