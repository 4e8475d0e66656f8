"""The families whose layers are not Llama's: their maths, their files, and the tools on them."""

import json
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import redraft
from redraft import RedraftError, SamplingParams
from redraft.builder import resolve
from redraft.checkpoints.checkpoint import open_model
from redraft.checkpoints.config import ModelConfig
from tests.support import engines, families, heads, reference, tiny
from tests.support.cli import redraft_command

GRAPH_BACKENDS = ("onnxruntime", engines.DOUBLE)
# The families that need lowerings of their own, and the cache that `make test` runs their graphs
# with. Tracing the frame around the decoder takes ten seconds, so these changes give them Llama's.
OWN_LOWERINGS = {
    "bloom": ("linear", {"hidden_size": tiny.HIDDEN, "num_attention_heads": 4}),
    "gemma2": ("paged", {"final_logit_softcapping": None}),
    "gpt_oss": ("linear", {}),
    "qwen3_5_moe_text": ("paged", {}),
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def cases():
    """`make test` runs each family with one cache on torch, and the slow tests do the rest."""
    for index, family in enumerate(families.CHANGES):
        cache, other_cache = ("paged", "linear") if index % 2 else ("linear", "paged")
        yield family, cache, "torch"
        yield slow(family, other_cache, "torch")
        for backend in GRAPH_BACKENDS:
            yield slow(family, other_cache, backend)
            if family in OWN_LOWERINGS:
                yield slow(family, cache, backend)
        yield pytest.param(family, "linear", "tensorrt", marks=engines.needs_gpu)


def logits_of(checkpoint, folder, text, **options):
    with redraft.Engine(engines.build(checkpoint, folder / "engine", "torch", **options)) as engine:
        return engines.score(engine, text).logits


def assert_same_model(checkpoint, model, folder):
    (text,) = tiny.random_prompts([30])
    expected = reference.raw_logits(model, text)
    torch.testing.assert_close(logits_of(checkpoint, folder, text), expected, atol=1e-4, rtol=0)


def check_logits_and_text(model, cache, backend, folder):
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    drafter = families.save_drafter(model, folder / "drafter")
    # With one size of chunk, the back ends share their traces.
    built = engines.build(checkpoint, folder / "e", backend, drafter, kv_cache=cache, chunk=128)
    prompts = tiny.random_prompts([9, 21, 35])
    prompts.append(prompts[1])
    greedy = SamplingParams(max_tokens=20, ignore_eos=True)
    sampled = SamplingParams(max_tokens=12, ignore_eos=True, temperature=0.8, seed=3)
    params = [greedy, greedy, greedy, sampled]
    answers_by_size = []
    with engines.open_engine(built, backend) as engine:
        for size in (1, 3, engines.MAX_NODES):
            results = engine.generate(prompts, [replace(p, tree_size=size) for p in params])
            answers_by_size.append([result.token_ids for result in results])
        text = prompts[2] + results[2].token_ids
        logits = engines.score(engine, text).logits
    plain, small_tree, full_tree = answers_by_size
    assert plain == small_tree == full_tree
    for prompt, answer, settings in zip(prompts, plain, params, strict=True):
        families.assert_same_answer(model, prompt, answer, settings)
    assert sum(result.stats.accepted_tokens for result in results) > 10
    torch.testing.assert_close(logits, reference.raw_logits(model, text), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "cache", "backend"), list(cases()))
def test_logits_and_text_match_transformers(family, cache, backend, tmp_path):
    check_logits_and_text(families.random_model(family), cache, backend, tmp_path)


@pytest.mark.parametrize("backend", GRAPH_BACKENDS)
@pytest.mark.parametrize("family", OWN_LOWERINGS)
def test_a_familys_own_lowerings_match_transformers(family, backend, tmp_path):
    cache, changes = OWN_LOWERINGS[family]
    check_logits_and_text(families.random_model(family, **changes), cache, backend, tmp_path)


def test_a_text_runs_to_the_last_learned_position(tmp_path):
    model = families.random_model("opt", max_position_embeddings=tiny.MAX_SEQ_LEN)
    checkpoint = tiny.save(model, tmp_path / "model", tokenizer=False)
    drafter = families.save_drafter(model, tmp_path / "drafter")
    (prompt,) = tiny.random_prompts([tiny.MAX_SEQ_LEN - 6])
    with redraft.Engine(engines.build(checkpoint, tmp_path / "e", "torch", drafter)) as engine:
        (result,) = engine.generate([prompt], SamplingParams(ignore_eos=True, tree_size=8))
    assert result.token_ids == reference.greedy(model, prompt, 6)
    with pytest.raises(RedraftError, match="made for 64 positions"):
        engines.build(checkpoint, tmp_path / "e", "torch", max_seq_len=tiny.MAX_SEQ_LEN + 1)


@pytest.mark.parametrize("family", ["gpt2", "opt", "bloom"])
def test_a_checkpoint_saved_without_its_head_builds(family, tmp_path):
    """As the published ones are. GPT-2's also holds each layer's causal mask."""
    model = families.random_model(family, tie_word_embeddings=True)
    checkpoint = tiny.save(model, tmp_path / "model", tokenizer=False)
    stored = load_file(checkpoint / "model.safetensors")
    bare = {name.partition(".")[2]: tensor for name, tensor in stored.items()}
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)} if family == "gpt2" else {}
    save_file(bare | masks, checkpoint / "model.safetensors")
    assert_same_model(checkpoint, model, tmp_path)
    name = min(stored)
    save_file(bare | {name: stored[name].clone()}, checkpoint / "model.safetensors")
    with pytest.raises(RedraftError, match="holds both .* which name one weight"):
        engines.build(checkpoint, tmp_path / "engine", "torch")


@pytest.mark.parametrize(
    ("outer", "inner"),
    [("gemma3", "gemma3_text"), ("mistral3", "ministral3"), ("qwen3_5", "qwen3_5_text")],
)
def test_the_text_model_is_taken_out_of_a_multimodal_checkpoint(outer, inner, tmp_path, capsys):
    text_model = families.random_model(inner, tie_word_embeddings=True)
    vision = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    vision |= {"depth": 1, "out_hidden_size": 64} if outer == "qwen3_5" else {}
    config = transformers.AutoConfig.for_model(
        outer, text_config=text_model.config.to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    checkpoint = tiny.save(model, tmp_path / "model")
    (checkpoint / "chat_template.jinja").unlink()
    (checkpoint / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    assert_same_model(checkpoint, model, tmp_path)
    redraft.build(checkpoint, tmp_path / "int8", backend="torch", quantize="int8", drafter="none")
    assert "holds its text model alone" in capsys.readouterr().err
    with redraft.Engine(tmp_path / "int8") as engine:
        chat = {"messages": [{"role": "user", "content": "a"}]}
        assert engine.tokenize(chat) == [tiny.TURN, ord("a"), tiny.TURN]
    assert redraft_command("verify", tmp_path / "int8", "--layers").status == 0


@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_of_qwen3_vl(tied, tmp_path):
    text_model = tiny.random_model("qwen3", head_dim=16)
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = tiny.SHAPE | {"head_dim": 16, "rope_theta": 500.0, "rope_scaling": rope}
    del text["tie_word_embeddings"]  # which the published configs have at the top
    vision = {"depth": 1, "hidden_size": 24, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": tiny.HIDDEN, "deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl", text_config=text, vision_config=vision, tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    checkpoint = tiny.save(model, tmp_path / "model")
    assert_same_model(checkpoint, model, tmp_path)
    assert len(open_model(str(checkpoint)).config.warnings) == 1  # that images are left out
    assert redraft_command("verify", tmp_path / "engine", "--layers").status == 0


@pytest.mark.parametrize(
    "family", ["gpt2", "bloom", "gemma2", "gpt_oss", slow("opt"), slow("mixtral")]
)
def test_self_speculation_quantization_and_verify_work(family, tmp_path):
    checkpoint = tiny.save(families.random_model(family), tmp_path / "model")
    options = {"quantize": "int4", "max_seq_len": 256}
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", "self", **options)
    for flags in (["--max-tokens", 6], ["--layers"]):
        ran = redraft_command("verify", folder, *flags)
        assert ran.status == 0, ran


def test_gemma_3_is_never_built_in_fp16(tmp_path):
    checkpoint = tiny.save(families.random_model("gemma3_text").half(), tmp_path / "model")
    with pytest.raises(RedraftError, match="too large for fp16"):
        engines.build(checkpoint, tmp_path / "engine", "torch", dtype="fp16")
    for lacks_bf16, expected in ((True, "fp32"), (False, "bf16")):
        with mock.patch.object(resolve, "gpu_lacks_bf16", return_value=lacks_bf16):
            for_gpu = mock.Mock(backend="torch", for_gpu=True)
            assert resolve._dtype(None, open_model(str(checkpoint)), for_gpu) == expected


def test_a_model_without_rotary_positions_trains_a_head(tmp_path):
    checkpoint = tiny.save(families.random_model("gpt2"), tmp_path / "model")
    flags = ("--kind", "eagle3", "--tokens", 2000, "--epochs", 8, "--out", tmp_path / "head")
    assert redraft_command("train", checkpoint, *flags).status == 0
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", tmp_path / "head")
    with redraft.Engine(folder) as engine:
        params = [SamplingParams(max_tokens=9, tree_size=size) for size in (8, 1)]
        tree, plain = engine.generate(["hello"] * 2, params)
    assert tree.token_ids == plain.token_ids
    assert heads.accepted_tokens(folder) > 70  # 57 after 300 tokens, as this model repeats itself


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("gpt2", "add_cross_attention", True),
        ("gpt2", "activation_function", "quick_gelu"),
        ("gpt2", "n_layer", 0),
        ("opt", "do_layer_norm_before", False),
        ("opt", "word_embed_proj_dim", 32),
        ("opt", "layer_norm_elementwise_affine", False),
        ("bloom", "apply_residual_connection_post_layernorm", True),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma2", "query_pre_attn_scalar", 0),
        ("gemma3_text", "hidden_activation", "mish"),
        ("granite", "logits_scaling", 0),
        ("granitemoehybrid", "layer_types", ["mamba", "attention"]),
        ("granitemoehybrid", "num_local_experts", 4),
        ("granitemoehybrid", "position_embedding_type", "nope"),
        ("mixtral", "num_experts_per_tok", 6),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("gpt_oss", "swiglu_limit", 0.0),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_text", "linear_num_key_heads", 3),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 3),
        ("smollm3", "no_rope_layers", [1]),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(family, field, value):
    fields = json.loads(families.config_of(family).to_json_string()) | {field: value}
    with pytest.raises(RedraftError, match=field.replace("n_layer", "num_hidden_layers")):
        ModelConfig(fields, "config.json")
