"""Gemma 4: its published configs, its files, and its shared caches as requests come and go.

test_other_families.py compares its logits with transformers' on every back end.
"""

import json
import re
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from redraft import RedraftError, SamplingParams
from redraft.checkpoints.config import ModelConfig
from redraft.format.manifest import Manifest
from redraft.models.decoder import Decoder
from redraft.models.spec import CacheSpec
from redraft.runtime.worker.executors.torch import compile_layers
from redraft.tools.bandwidth import step_bytes
from tests.models.test_other_families import assert_same_model, slow
from tests.support import engines, families, gemma4, reference, tiny


@pytest.fixture(scope="module")
def model():
    """Its weights fit in 16 bits, as published ones do, so ONNX Runtime stores them so."""
    model = families.random_model("gemma4_text", tie_word_embeddings=True).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())
    return model


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("gemma4"))


@pytest.mark.parametrize("size", gemma4.PUBLISHED)
def test_a_published_config_calls_for_as_many_weights_as_transformers_has(size):
    raw = gemma4.published_config(size)
    config = ModelConfig(raw, "config.json")
    assert len(config.warnings) == 1 and "text model alone" in config.warnings[0]
    parsed = transformers.AutoConfig.for_model(**raw).text_config
    with torch.device("meta"):
        theirs = transformers.Gemma4TextModel(parsed).state_dict().values()
        ours = list(Decoder(config.decoder, 1).parameters())
    assert sum(weight.numel() for weight in ours) == sum(weight.numel() for weight in theirs)
    assert max(weight.numel() for weight in ours) < 2**31  # which TensorRT can gather from
    assert config.decoder.soft_cap == 30

    rotary = transformers.models.gemma4.modeling_gemma4.Gemma4TextRotaryEmbedding(parsed)
    cos, sin = config.rotary_tables(64, max_seq_len=64)
    for attention, layer_type in zip(
        config.decoder.attentions[:6], parsed.layer_types, strict=False
    ):
        expected = rotary(cos, torch.arange(64)[None], layer_type)
        columns, _ = attention.rotary_columns
        for table, doubled in zip((cos, sin), expected, strict=True):
            torch.testing.assert_close(table[:, columns].repeat(1, 2), doubled[0])


def test_e2b_keeps_a_cache_for_15_of_its_35_layers():
    decoder = ModelConfig(gemma4.published_config("E2B"), "config.json").decoder
    assert decoder.caches == ([CacheSpec(2, 256)] * 4 + [CacheSpec(2, 512)]) * 3
    assert [layer.shares_layer for layer in decoder.layers[15:]] == [13, 13, 13, 13, 14] * 4


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("use_bidirectional_attention", "all"),
        ("num_kv_shared_layers", 3),  # which leaves no full layer with a cache
        ("num_kv_shared_layers", 5),
        ("num_kv_shared_layers", -1),
        ("vocab_size_per_layer_input", 100),
        ("top_k_experts", 7),
        ("moe_intermediate_size", None),
        ("hidden_activation", "relu"),
        ("head_dim", 15),
        ("num_key_value_heads", 3),
        ("per_layer_config", {"1": {"intermediate_size": 32}}),
        ("per_layer_config", {"1": {"skip": ["mlp"]}}),
        ("per_layer_config", {"1": {"head_dim": 8}}),
        ("per_layer_config", {"3": {"num_key_value_heads": 1}}),
        ("rope_parameters", {"full_attention": {"rope_type": "default", "rope_theta": 9.0}}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(field, value):
    fields = json.loads(families.config_of("gemma4_text").to_json_string()) | {field: value}
    with pytest.raises(RedraftError, match=field):
        ModelConfig(fields, "config.json")


@pytest.mark.parametrize("outer", ["gemma4", "gemma4_unified"])
def test_the_text_model_is_taken_out_of_a_multimodal_checkpoint(outer, tmp_path):
    text_model = families.random_model(f"{outer}_text", tie_word_embeddings=True, pad_token_id=0)
    vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 4}
    audio = {"audio_embed_dim": 16}
    if outer == "gemma4":
        tower = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision = tower | {"intermediate_size": 16, "head_dim": 8, "position_embedding_size": 4}
        audio = tower | {"output_proj_dims": 16, "subsampling_conv_channels": [4, 4]}
    config = transformers.AutoConfig.for_model(
        outer, text_config=text_model.config.to_dict(), vision_config=vision, audio_config=audio
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    assert_same_model(tiny.save(model, tmp_path / "model", tokenizer=False), model, tmp_path)


def test_keys_are_passed_over_only_in_layers_that_share_a_cache(model, tmp_path):
    """The published E2B and E4B store them."""
    path = tiny.save(model, tmp_path / "model", tokenizer=False) / "model.safetensors"
    stored = load_file(path)
    unused = {
        f"model.layers.3.self_attn.{name}.weight": torch.ones(2)
        for name in ("k_proj", "k_norm", "v_proj")
    }
    save_file(stored | unused, path)
    assert_same_model(path.parent, model, tmp_path)
    save_file(stored | {"model.layers.2.self_attn.v_proj.weight": torch.ones(2)}, path)
    with pytest.raises(RedraftError, match="layers.2.self_attn.v_proj.weight, which config.json"):
        engines.build(path.parent, tmp_path / "engine", "torch")


@pytest.mark.parametrize(
    ("cache", "backend"),
    [
        ("linear", "torch"),
        ("paged", "torch"),
        slow("linear", "onnxruntime"),
        slow("linear", engines.DOUBLE),
    ],
)
def test_prompts_beside_trees_reused_prefixes_and_constraints(
    model, checkpoint, cache, backend, tmp_path
):
    drafter = families.save_drafter(model, tmp_path / "drafter")
    folder = engines.build(checkpoint, tmp_path / "e", backend, drafter, kv_cache=cache, chunk=16)
    prompts = tiny.random_prompts([2, 40, 19])
    prompts.append([*prompts[1][:35], 7])
    greedy = SamplingParams(max_tokens=12, ignore_eos=True, tree_size=engines.MAX_NODES)
    digits = SamplingParams(regex="[0-9]{9}", tree_size=engines.MAX_NODES)
    with engines.open_engine(folder, backend) as engine:
        results = engine.generate(prompts, greedy)
        tree, plain = engine.generate(prompts[:1] * 2, [digits, replace(digits, tree_size=1)])
    for prompt, result in zip(prompts, results, strict=True):
        families.assert_same_answer(model, prompt, result.token_ids, greedy)
    assert max(result.stats.cached_tokens for result in results) >= 32
    assert re.fullmatch("[0-9]{9}", tree.text) and tree.text == plain.text


@pytest.mark.parametrize("backend", ["torch", slow("onnxruntime"), slow(engines.DOUBLE)])
def test_layers_share_an_int8_cache(backend, tmp_path):
    # With every expert active, no rounding can change which are chosen.
    model = families.random_model("gemma4_text", top_k_experts=6)
    checkpoint = tiny.save(model, tmp_path / "model", tokenizer=False)
    drafter = families.save_drafter(model, tmp_path / "drafter")
    folder = engines.build(checkpoint, tmp_path / "e", backend, drafter, kv_dtype="int8", chunk=16)
    (prompt,) = tiny.random_prompts([30])
    params = [SamplingParams(max_tokens=12, ignore_eos=True, tree_size=size) for size in (8, 1)]
    with engines.open_engine(folder, backend) as engine:
        tree, plain = engine.generate([prompt] * 2, params)
        logits = engines.score(engine, prompt).logits
    assert tree.token_ids == plain.token_ids and tree.stats.accepted_tokens
    errors = (logits - reference.raw_logits(model, prompt)).abs().amax(1)
    assert 1e-4 < errors.median() < 0.05


@pytest.mark.slow
def test_its_layers_compile_whole_for_a_gpu(model, checkpoint, tmp_path):
    (prompt,) = tiny.random_prompts([9])
    folder = engines.build(checkpoint, tmp_path / "e", "torch")
    with (
        engines.open_engine(folder, "torch") as engine,
        torch._dynamo.config.patch(recompile_limit=64),
    ):
        torch.compiler.reset()
        compile_layers(engines.executor_of(engine).step, fullgraph=True, backend="eager")
        (done,) = engine.generate([prompt], SamplingParams(max_tokens=4, ignore_eos=True))
    assert done.token_ids == reference.greedy(model, prompt, 4)


def test_tables_cost_a_step_nothing_and_virtual_tokens_are_refused(checkpoint, tmp_path):
    folder = engines.build(checkpoint, tmp_path / "e", "torch")
    manifest = Manifest.read(folder)
    tables = manifest.step["capacity"] * (16 + 32) + 5 * (tiny.VOCAB_SIZE + 2) * 8
    idle_experts = 5 * 4 * 3 * 64 * 32
    assert step_bytes(manifest, 0) == manifest.weight_bytes - 4 * (tables + idle_experts)

    (prefix := tmp_path / "prefix").mkdir()
    config = {"peft_type": "PREFIX_TUNING", "task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    (prefix / "adapter_config.json").write_text(json.dumps(config))
    save_file({"prompt_embeddings": torch.ones(2, 5 * 64)}, prefix / "adapter_model.safetensors")
    with engines.open_engine(folder, "torch") as engine:
        with pytest.raises(RedraftError, match="looks up each token's id in every layer"):
            engine.generate([{"prompt_embeds": torch.ones(3, tiny.HIDDEN)}])
        with pytest.raises(RedraftError, match="differ in theirs or share them"):
            engine.generate([{"prompt": "a", "prefix": prefix}])
