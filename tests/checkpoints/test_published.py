"""Checkpoints that other tools have quantized."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from redraft import RedraftError, SamplingParams
from redraft.checkpoints.checkpoint import open_model
from redraft.checkpoints.quantized_files import QuantizedMatrix
from redraft.format.manifest import Manifest
from redraft.models.spec import from_json
from redraft.progress import Reporter
from tests.checkpoints.test_lora import save_adapter
from tests.support import engines, families, published, reference, tiny
from tests.support.cli import redraft_command

(TEXT,) = tiny.random_prompts([30])
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32}
ROWS, FP8 = {"strategy": "channel"}, {"type": "float"}
DYNAMIC = {"strategy": "token", "dynamic": True}
# The family, the writer, and the precision that is kept on torch, ONNX Runtime and TensorRT.
CASES = {
    "gptq": ("llama", published.gptq, "int4 int4 int4"),
    "gptq, reordered, with zeros": (
        "llama",
        partial(published.gptq, sym=False, desc_act=True),
        "int4 int4 int4",
    ),
    "gptq v2 by rows": (
        "llama",
        partial(published.gptq, sym=False, group_size=-1, version="gptq_v2"),
        "int4 int4 int4",
    ),
    "gptq of Qwen3.5": ("qwen3_5_text", partial(published.gptq, as_qwen=True), "int4 int4 int4"),
    "gptq in 8 bits": ("llama", partial(published.gptq, bits=8, desc_act=True), "int8 int8 -"),
    "gptq in small groups": ("llama", partial(published.gptq, group_size=16), "- - -"),
    "awq": ("llama", published.awq, "int4 int4 int4"),
    "awq experts": ("mixtral", published.awq, "int4+int8 int4+int8 int4+int8"),
    "w4a16": ("llama", partial(published.compressed, **GROUPS), "int4 int4 int4"),
    "w4a16 with zeros": (
        "llama",
        partial(published.compressed, symmetric=False, **GROUPS),
        "int4 int4 int4",
    ),
    "w8a16": ("llama", partial(published.compressed, **ROWS), "int8 int8 int8"),
    "w8a8": ("llama", partial(published.compressed, activations=DYNAMIC, **ROWS), "int8 int8 int8"),
    "fp8, static": (
        "llama",
        partial(published.compressed, activations=FP8, strategy="tensor", **FP8),
        "fp8 - fp8",
    ),
    "fp8 in blocks": (
        "llama",
        partial(
            published.compressed,
            activations=FP8 | DYNAMIC,
            strategy="block",
            block_structure=[32, 32],
            **FP8,
        ),
        "fp8 - -",
    ),
    "fine-grained fp8": ("llama", published.fine_grained_fp8, "fp8 - -"),
    "fp8 of Qwen3-Next": (
        "qwen3_next",
        partial(published.modelopt, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
        "fp8 - fp8",
    ),
    "fp8 experts": ("mixtral", published.fine_grained_fp8, "fp8 - fp8"),
    "mxfp4": ("gpt_oss", published.mxfp4, "fp4 int8 fp4"),
    "nvfp4": ("llama", partial(published.modelopt, own_file=True), "fp4 int8 -"),
    "nvfp4 experts": ("mixtral", published.modelopt, "fp4 int8 fp4"),
    "ModelOpt, mixed": (
        "llama",
        partial(published.modelopt, algorithm="MIXED_PRECISION"),
        "fp4+fp8 int8 fp8",
    ),
    "ModelOpt's fp8 by rows": (
        "llama",
        partial(published.modelopt, algorithm="FP8_PER_CHANNEL_PER_TOKEN"),
        "fp8 - fp8",
    ),
    "ModelOpt's fp8 in blocks": (
        "llama",
        partial(published.modelopt, algorithm="FP8_PB_WO"),
        "fp8 - -",
    ),
}
BACKENDS = ["torch", "onnxruntime", engines.DOUBLE]
TRACED = ("gptq, reordered, with zeros", "mxfp4")  # they stand for the rest in `make test`


@pytest.fixture
def said(monkeypatch):
    lines = []
    monkeypatch.setattr(Reporter, "say", lambda self, line: lines.append(line))
    return lines


def model_of(family):
    """With every expert active, no rounding can change which are chosen."""
    if family == "llama":
        return tiny.random_model()
    if family == "qwen3_next":
        return families.random_model(family, num_experts=3, num_experts_per_tok=3)
    return families.random_model(family, num_local_experts=3, num_experts_per_tok=3)


def logits_of(folder, backend="torch"):
    with engines.open_engine(folder, backend) as engine:
        return engines.score(engine, TEXT).logits


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        pytest.param(c, b, marks=[] if b == "torch" or c in TRACED else [pytest.mark.slow])
        for c in CASES
        for b in BACKENDS
    ],
)
def test_the_engine_holds_the_model_that_the_files_mean(case, backend, tmp_path, said):
    family, write, kept = CASES[case]
    meant, kept = write(model_of(family), tmp_path / "model"), kept.split()[BACKENDS.index(backend)]
    has_fp8 = backend == engines.DOUBLE and family != "mixtral" and kept == "fp8"
    options = {"gpu": (8, 9)} if has_fp8 else {}
    folder = engines.build(tmp_path / "model", tmp_path / "e", backend, max_seq_len=256, **options)
    assert ("+".join(sorted(from_json(Manifest.read(folder).step).precisions)) or "-") == kept
    assert kept != "-" or any("weights are expanded to float32, since" in line for line in said)
    assert not any("second time" in line or "scales are rounded" in line for line in said)
    expected = reference.raw_logits(meant, TEXT)
    # These two round the activations, by the share that `verify` allows them.
    share = 2**-3 if has_fp8 else 2**-5 if backend == "onnxruntime" and kept != "-" else 0
    tolerance = max(share * float(expected.abs().max()), 1e-4)
    torch.testing.assert_close(logits_of(folder, backend), expected, atol=tolerance, rtol=0)
    if backend == "torch":
        ran = redraft_command("verify", folder, "--layers")
        assert ran.status == 0, ran
        assert not any("cannot read" in line for line in said), said


@pytest.mark.parametrize("case", ["w4a16 with zeros", "fp8 experts", "mxfp4", "ModelOpt, mixed"])
def test_verify_finds_a_wrong_reading_with_the_formats_own_library(case, tmp_path, monkeypatch):
    if case.startswith("ModelOpt"):
        pytest.importorskip("modelopt")

    def misread(matrix, codes=QuantizedMatrix.codes):
        return replace(codes(matrix), scales=codes(matrix).scales * 1.125)

    family, write, _ = CASES[case]
    write(model_of(family), tmp_path / "model")
    monkeypatch.setattr(QuantizedMatrix, "codes", misread)
    folder = engines.build(tmp_path / "model", tmp_path / "e", "torch", max_seq_len=256)
    assert redraft_command("verify", folder, "--layers").status == 1
    monkeypatch.setattr("redraft.tools.library_readers.installed", lambda _: False)
    assert redraft_command("verify", folder, "--layers").status == 0


def test_verify_does_not_let_a_library_round_to_its_scales_dtype(tmp_path, said):
    published.compressed(tiny.random_model().bfloat16(), tmp_path / "model", **GROUPS)
    folder = engines.build(tmp_path / "model", tmp_path / "e", "torch", max_seq_len=256)
    assert redraft_command("verify", folder, "--layers").status == 0
    assert "compressed-tensors read the quantized weights for the reference." in said


def test_its_text_is_the_same_with_a_tree(model, drafter, tmp_path):
    meant = published.awq(model, tmp_path / "model")
    folder = engines.build(tmp_path / "model", tmp_path / "e", "torch", drafter)
    with engines.open_engine(folder, "torch") as engine:
        (result,) = engine.generate([TEXT], SamplingParams(max_tokens=20, tree_size=8))
    assert result.token_ids == reference.greedy(meant, TEXT, 20)


def test_only_what_cannot_keep_its_codes_is_expanded(model, tmp_path, said):
    meant = published.gptq(model, tmp_path / "model", desc_act="apart")
    folder = engines.build(tmp_path / "model", tmp_path / "e", "torch")
    assert "4 of its 14" in str(said) and "differ in the order of their columns" in str(said)
    torch.testing.assert_close(
        logits_of(folder), reference.raw_logits(meant, TEXT), atol=1e-4, rtol=0
    )


def test_an_adapter_is_merged_into_the_expanded_matrices(model, tmp_path, said):
    meant = tiny.save(published.awq(model, tmp_path / "model"), tmp_path / "meant")
    expected = save_adapter(meant, tmp_path / "lora", target_modules=["o_proj"])
    folder = engines.build(tmp_path / "model", tmp_path / "e", "torch", lora=tmp_path / "lora")
    assert any("since the adapter changes them" in line for line in said)
    torch.testing.assert_close(logits_of(folder), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("bits", "options", "message"),
    [
        (8, {"quantize": "int4"}, "rounded a second time, to int4"),
        (4, {"dtype": "bf16"}, "scales are rounded to bfloat16"),
        (4, {"quantize": "int8"}, "14 of its 14 quantized matrices keep"),
    ],
)
def test_nothing_is_rounded_again_in_silence(model, bits, options, message, tmp_path, said):
    published.gptq(model, tmp_path / "model", bits)
    folder = engines.build(tmp_path / "model", tmp_path / "e", "torch", max_seq_len=256, **options)
    assert any(message in line for line in said)
    assert redraft_command("verify", folder, "--max-tokens", 4).status == 0


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method to 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, "bits to 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "group_size": "all"}, "block sizes"),
        ({"quant_method": "awq", "version": "gemv"}, "version to 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend to 'llm-awq'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "awq"}, "qweight of shape .* does not suit"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "compressed-tensors", "format": "int-quantized"}, "config_groups"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo to 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size to 32"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}},
            "quant_algo to 'MXFP8'",
        ),
        ({"quant_method": "modelopt_fp4", "quant_algo": 4}, "Check its groups"),
        (None, "lacks the tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(model, config, cause, tmp_path):
    published.gptq(model, tmp_path / "model")
    published.set_quantization(tmp_path / "model", config)
    with pytest.raises(RedraftError, match=cause):
        engines.build(tmp_path / "model", tmp_path / "e", "torch")


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("scales", None, "lacks the tensor .*scales"),
        ("g_idx", lambda groups: groups + 9, "for which there is no scale"),
        ("bias", lambda bias: bias + 1, "bias, which config.json has no place"),
    ],
)
def test_a_damaged_matrix_is_named(model, part, change, cause, tmp_path):
    published.gptq(model, tmp_path / "model")
    stored = load_file(path := tmp_path / "model" / "model.safetensors")
    tensor = stored.pop(name := f"model.layers.1.mlp.up_proj.{part}")
    save_file(stored | ({name: change(tensor)} if change else {}), path)
    with pytest.raises(RedraftError, match=cause):
        engines.build(tmp_path / "model", tmp_path / "e", "torch")


def test_what_is_refused_in_modelopts_own_file_is_named_with_it(tmp_path):
    folder = tiny.save(model_of("gpt_oss"), tmp_path, tokenizer=False)
    for algorithm, cause in (
        ("W4A8_AWQ", "hf_quant_config.json sets .* to 'W4A8_AWQ'"),
        ("NVFP4", "this family's experts in a layout"),
    ):
        content = {"quantization": {"quant_algo": algorithm}}
        (folder / "hf_quant_config.json").write_text(json.dumps(content))
        with pytest.raises(RedraftError, match=cause):
            open_model(str(folder))


def test_a_multimodal_fine_tune_has_its_settings_and_names_found(tmp_path):
    meant = published.awq(families.random_model("qwen3_5_text"), folder := tmp_path / "model")
    stored, extra = load_file(folder / "model.safetensors"), {"mtp.fc.weight": torch.ones(1)}
    extra["model.language_model.visual.pos_embed.weight"] = torch.ones(1)
    deep = "model.language_model.language_model."
    renamed = {re.sub(r"^model\.(language_model\.)?", deep, n): x for n, x in stored.items()}
    save_file(renamed | extra, folder / "model.safetensors")
    config = {
        "model_type": "qwen3_5",
        "text_config": json.loads((folder / "config.json").read_text()),
    }
    (folder / "config.json").write_text(json.dumps(config))
    found = logits_of(engines.build(folder, tmp_path / "e", "torch"))
    torch.testing.assert_close(found, reference.raw_logits(meant, TEXT), atol=1e-4, rtol=0)


def test_a_checkpoint_that_quantizes_only_its_cache_is_read_as_a_plain_one(tmp_path):
    model = tiny.random_model()
    for layer in model.model.layers:
        layer.self_attn.k_proj.register_buffer("k_scale", torch.tensor(1.0))
        layer.self_attn.v_proj.register_buffer("v_scale", torch.tensor(1.0))
    folder = tiny.save(model, tmp_path / "model")
    quantization = {"quant_algo": None, "kv_cache_quant_algo": "FP8"}
    settings = {"producer": {"name": "modelopt"}, "quantization": quantization}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    (prompt,) = tiny.random_prompts([9])
    with engines.open_engine(engines.build(folder, tmp_path / "e", "torch"), "torch") as engine:
        logits = engines.score(engine, prompt).logits
    torch.testing.assert_close(logits, reference.raw_logits(model, prompt), atol=1e-4, rtol=0)
