"""LoRA adapters that PEFT itself wrote, against PEFT's own output."""

import contextlib
import json
import shlex
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import redraft
from redraft import RedraftError
from redraft.checkpoints.checkpoint import open_model
from redraft.checkpoints.lora import Lora
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.tools.reference import find_checkpoint, reference_for_checks
from tests.support import engines, families, reference, tiny
from tests.support.cli import redraft_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
(TEXT,) = tiny.random_prompts([30])
ALL = {"target_modules": "all-linear"}
TABLES = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
MODELS = {
    "llama": tiny.random_model,
    "tied": lambda: tiny.random_model(tie_word_embeddings=True),
    "biased": lambda: tiny.random_model(attention_bias=True, mlp_bias=True),
    "gemma2": lambda: families.random_model("gemma2", attn_logit_softcapping=None),
    "gpt2": lambda: families.random_model("gpt2"),
    "bloom": lambda: families.random_model("bloom"),
    "mixtral": lambda: families.random_model("mixtral"),
    "qwen3_moe": lambda: families.random_model("qwen3_moe"),  # its gate_up_proj is square
    "gpt_oss": lambda: families.random_model("gpt_oss"),
}
USUAL = {"target_modules": [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]}
GATE_UP = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}
CASES = {
    "rslora": ("llama", ALL | {"use_rslora": True}),
    "dora": ("llama", ALL | {"use_dora": True}),
    "patterns": (
        "llama",
        ALL | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20, "up_proj": 1}},
    ),
    "one layer": ("llama", {"layers_to_transform": [1]}),
    "biases": ("biased", ALL | {"bias": "all", "lora_bias": True}),
    "saved modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "saved embeddings of a tied model": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "kept tied": ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tables": ("tied", TABLES),
    "scaled embeddings": ("gemma2", TABLES),
    "transposed": ("gpt2", ALL | {"use_dora": True, "fan_in_fan_out": True}),
    "interleaved": ("bloom", ALL),
    "the usual targets, with experts": ("qwen3_moe", USUAL),
    "experts and routers": ("mixtral", ALL | {"alpha_pattern": {r"gate\.weight": 20}}),
    "one stack": ("qwen3_moe", GATE_UP | {"use_rslora": True}),
    "interleaved stacks": (
        "gpt_oss",
        {"target_modules": [], "target_parameters": ["down_proj", "1.mlp.experts.gate_up_proj"]},
    ),
}


def save_adapter(checkpoint, folder, **settings):
    """Return PEFT's logits, as it gives them after loading the folder."""
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **settings)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        tuned = peft.get_peft_model(load(checkpoint), config)
        for weight in tuned.parameters():
            weight.add_(0.1 * weight.requires_grad * torch.randn_like(weight))
    tuned.save_pretrained(folder)
    return reference.raw_logits(peft.PeftModel.from_pretrained(load(checkpoint), folder), TEXT)


@pytest.fixture
def adapter(checkpoint, tmp_path):
    save_adapter(checkpoint, tmp_path / "adapter")
    return tmp_path / "adapter"


def logits_of(folder):
    with redraft.Engine(folder) as engine:
        return engines.score(engine, TEXT).logits


def edit(adapter, **changes):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("case", CASES)
def test_the_engine_gives_pefts_logits(case, tmp_path):
    model = MODELS[CASES[case][0]]()
    checkpoint = tiny.save(model, tmp_path / "model", tokenizer=False)
    expected = save_adapter(checkpoint, tmp_path / "adapter", **CASES[case][1])
    assert (expected - reference.raw_logits(model, TEXT)).abs().max() > 0.05
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", lora=tmp_path / "adapter")
    torch.testing.assert_close(logits_of(folder), expected, atol=1e-4, rtol=0)
    manifest = Manifest.read(folder)
    checked = reference_for_checks(find_checkpoint(manifest, None), manifest, Reporter(quiet=True))
    assert checked.notes == ["PEFT read the adapter for the reference."]
    found = reference.raw_logits(checked.model, TEXT)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_verify_finds_a_wrong_merge_only_with_peft(adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(Lora, "scale", lambda *_, **__: 3.0)
    folder = engines.build(adapter, tmp_path / "engine", "torch")
    assert redraft_command("verify", folder, "--layers").status == 1
    monkeypatch.setattr("redraft.tools.library_readers.installed", lambda _: False)
    ran = redraft_command("verify", folder, "--layers")
    assert ran.status == 0 and "pip install peft" in " ".join(ran.err.split())


def test_an_adapter_finds_its_base_and_verify_finds_both(checkpoint, tmp_path):
    adapter = tmp_path / "adapter"
    expected = save_adapter(checkpoint, adapter, **TABLES)
    tiny.byte_tokenizer(tiny.TEMPLATE + "!").save_pretrained(adapter)
    for named in ([adapter], [checkpoint, "--lora", adapter]):
        flags = ("--backend", "torch", "--drafter", "none", "--out", tmp_path / "engine")
        built = redraft_command("build", *named, *flags)
        assert built.status == 0 and "with the LoRA" in " ".join(built.err.split())
        torch.testing.assert_close(logits_of(tmp_path / "engine"), expected, atol=1e-4, rtol=0)
        assert str(adapter) in Manifest.read(tmp_path / "engine").recipe.command(tmp_path)
        assert redraft_command("verify", tmp_path / "engine", "--max-tokens", 4).status == 0
    with redraft.Engine(tmp_path / "engine") as engine:
        assert engine.tokenize({"messages": [{"role": "user", "content": "a"}]})[-1] == ord("!")
    moved = adapter.rename(tmp_path / "moved")
    verify = ("verify", tmp_path / "engine", "--max-tokens", 2, "--model", moved)
    assert redraft_command(*verify).status == 0
    edit(moved, lora_alpha=7)
    assert "does not hold the weights" in redraft_command(*verify).err


def test_an_adapter_with_only_a_template_keeps_the_models_tokenizer(adapter):
    (adapter / "tokenizer_config.json").write_text("{}")
    (adapter / "chat_template.jinja").write_text("[{{ messages[0].content }}]")
    tokenizer = open_model(str(adapter)).load_tokenizer()
    assert tokenizer.encode_turns([{"role": "user", "content": "a"}]) == [*b"[a]"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type to 'IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type to 'SEQ_CLS'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights to 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"target_parameters": ["experts.down_proj_bias"]}, "target_parameters"),
        ({"target_parameters": "down_proj"}, "target_parameters"),
        ({"a_later_invention": 1}, "a_later_invention"),
        ({"use_dora": True}, "no such tensor for lora_magnitude_vector"),
        ({"r": 8}, "has rank 4 .* says 8"),
        ({"alpha_pattern": {"(": 1}}, "regular expressions"),
        ({"lora_alpha": None}, "needs numbers"),
        ({"base_model_name_or_path": "/gone"}, "is an adapter of /gone.*base_model_name_or_path"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(adapter, tmp_path, changes, message):
    edit(adapter, **changes)
    with pytest.raises(RedraftError, match=message):
        engines.build(adapter, tmp_path / "engine", "torch")


def test_a_bitsandbytes_base_gets_the_command_for_the_plain_one(checkpoint, adapter, tmp_path):
    def printed_command(name, **fields):
        (base := tmp_path / name).mkdir()
        fields["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
        (base / "config.json").write_text(json.dumps(fields))
        edit(adapter, base_model_name_or_path=str(base))
        refusal = redraft_command("build", adapter, "--out", tmp_path / "e", "--backend", "torch")
        assert refusal.status == 2 and "bitsandbytes" in refusal.err
        return shlex.split(refusal.err.splitlines()[-1])

    assert printed_command("unknown")[2] == "MODEL"
    assert printed_command("saved", _name_or_path="org/Model-8B-bnb-4bit")[2] == "org/Model-8B"
    shutil.copytree(checkpoint, tmp_path / "a model")
    _, *words = printed_command("a model-unsloth-bnb-4bit")
    with contextlib.chdir(tmp_path):
        built = redraft_command(*words, "--backend", "torch", "--drafter", "none")
    assert built.status == 0 and "with the LoRA" in " ".join(built.err.split())


def test_tensors_that_do_not_fit_are_named(checkpoint, adapter):
    path = adapter / "adapter_model.safetensors"
    tensors = load_file(path)
    first = min(tensors)
    for changed, message in (
        ({k: v for k, v in tensors.items() if k != first}, "no such tensor for lora_A"),
        (tensors | {first: torch.ones(4, 65)}, r"\[4, 65\] for lora_A .* calls for \[4, 64\]"),
        (tensors | {first.replace(".0.", ".7."): torch.ones(4, 64)}, r"layers\.7.*model lacks"),
        (tensors | {"prompt_embeddings": torch.ones(1)}, "prompt_embeddings, which is no part"),
    ):
        save_file(changed, path)
        with pytest.raises(RedraftError, match=message):
            open_model(str(checkpoint), lora=str(adapter))
    with pytest.raises(RedraftError, match="is an adapter already"):
        open_model(str(adapter), lora=str(adapter))


def merged_experts(adapter):
    return dict(open_model(str(adapter)).adapted_weights())


@pytest.mark.parametrize(("settings", "version"), [(USUAL, "0.22.0"), (GATE_UP, "0.18.1")])
def test_stacks_as_earlier_releases_of_peft_laid_them_out(settings, version, tmp_path):
    """Their B @ A is the transpose. The shapes show that, or for a square stack the version."""
    checkpoint = tiny.save(MODELS["qwen3_moe"](), tmp_path / "model", tokenizer=False)
    save_adapter(checkpoint, adapter := tmp_path / "adapter", **settings)
    expected = merged_experts(adapter)
    tensors = load_file(adapter / "adapter_model.safetensors")
    for a_name in [name for name in tensors if "experts" in name and "lora_A" in name]:
        b_name = a_name.replace("lora_A", "lora_B")
        a = tensors[a_name].unflatten(0, (6, -1))  # [experts, rank, in]
        b = tensors[b_name].unflatten(1, (-1, 6))  # [out, rank, experts]
        tensors[a_name] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[b_name] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit(adapter, peft_version=version)
    torch.testing.assert_close(merged_experts(adapter), expected)


def test_stacks_that_do_not_fit_are_named(checkpoint, tmp_path):
    mixtral = tiny.save(MODELS["mixtral"](), tmp_path / "model", tokenizer=False)
    save_adapter(mixtral, adapter := tmp_path / "adapter", **GATE_UP)
    narrower = families.random_model("mixtral", intermediate_size=32)
    for base, message in (
        (checkpoint, "experts, which the model lacks"),
        (tiny.save(narrower, tmp_path / "other", tokenizer=False), "shapes that do not suit"),
    ):
        with pytest.raises(RedraftError, match=message):
            open_model(str(base), lora=str(adapter))
    edit(adapter, target_parameters=["gate_up_proj", "down_proj"])
    with pytest.raises(RedraftError, match="target_parameters about .*base_layer.lora_A"):
        open_model(str(adapter))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_verify_takes_an_adapter_of_single_experts(family, tmp_path):
    model, rng = families.random_model(family), torch.Generator().manual_seed(0)
    checkpoint, weights = tiny.save(model, tmp_path / "model"), {}
    shapes = open_model(str(checkpoint)).shapes
    for part in ("gate", "up", "down"):
        rows, columns = shapes[f"{(module := f'model.layers.1.mlp.experts.1.{part}_proj')}.weight"]
        for name, shape in (("A", (2, columns)), ("B", (rows, 2))):
            weights[f"base_model.model.{module}.lora_{name}.weight"] = torch.randn(
                shape, generator=rng
            )
    (adapter := tmp_path / "adapter").mkdir()
    save_file(weights, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 1}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    folder = engines.build(checkpoint, tmp_path / "e", "torch", lora=adapter, max_seq_len=256)
    ran = redraft_command("verify", folder, "--layers")
    assert ran.status == 0 and "PEFT cannot read the adapter" in " ".join(ran.err.split())
