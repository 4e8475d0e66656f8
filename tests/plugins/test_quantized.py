import copy
from unittest import mock

import onnx
import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.backends import BackendChoice
from redraft.builder.resolve import resolve
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import locate
from redraft.format.recipe import Recipe
from redraft.models.spec import from_json
from redraft.plugins.ops import quantized
from redraft.plugins.ops.quantized import BITS, dequantize, quantize, quantized_matmul
from tests.support import engines, reference, tiny

ON_TENSORRT = (engines.DOUBLE, "tensorrt")
SHAPE = {"tie_word_embeddings": True, "attention_bias": True, "intermediate_size": 128}


@pytest.mark.parametrize(
    ("precision", "block", "most_error"),
    [("int8", 32, 0.01), ("fp8", 32, 0.03), ("int4", 32, 0.1), ("int4", 128, 0.11)],
)
def test_weights_come_back_within_their_step(precision, block, most_error):
    weight = torch.randn(1500, 128, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    codes, scales = quantize(weight, precision, torch.float32, block)
    restored = dequantize(codes, scales, precision)
    assert codes.nbytes == weight.numel() * BITS[precision] // 8 and (scales > 0).all()
    assert (restored - weight).norm() < most_error * weight.norm()
    assert not restored[3].any()


def test_signed_scales_fit_a_weight_better_whichever_way_it_leans():
    weight = torch.randn(200, 128, generator=torch.Generator().manual_seed(0))
    weight[3] = 0

    def squared_error(weight, signed):
        codes, scales = quantize(weight, "int4", torch.float16, 32, signed=signed)
        return (dequantize(codes, scales.float(), "int4") - weight).square().sum()

    assert squared_error(weight, signed=True) < 0.95 * squared_error(weight, signed=False)
    assert squared_error(-weight, signed=True) == squared_error(weight, signed=True)


def test_an_fp8_scale_that_fp16_rounds_down_makes_no_nan():
    weight = torch.full((1, 32), 448 * 1.4 * 2.0**-24)
    codes, scales = quantize(weight, "fp8", torch.float16, 32)
    assert scales.item() == 2.0**-24 and (codes.view(torch.float8_e4m3fn).float() == 448).all()


@pytest.mark.parametrize("rows", [0, 3])
def test_a_cpu_expands_a_weight_in_slices(rows, monkeypatch):
    monkeypatch.setattr(quantized, "_EXPANDED_AT_ONCE", 4 * 64)
    codes, scales = quantize(torch.randn(10, 64), "int4", torch.float32, 32)
    x = torch.randn(rows, 64)
    expected = x @ dequantize(codes, scales, "int4").T
    torch.testing.assert_close(quantized_matmul(x, codes, scales, "int4"), expected)


def round_rows_to_fp8(layer, inputs):
    peak = inputs[0].abs().amax(-1, keepdim=True)
    return (inputs[0] / peak * 256).to(torch.float8_e4m3fn).float() / 256 * peak


def kept_in_int8(engine):
    """The matrices that are too sensitive for int4, by transformers' names."""
    theirs = {"mlp.down": ["mlp.down"], "mlp.gate_up": ["mlp.gate", "mlp.up"]}
    theirs["attention.qkv"] = [f"self_attn.{part}" for part in "qkv"]
    layers = enumerate(from_json(engines.core_of(engine).manifest.step["decoder"]).layers)
    kept = [(index, name) for index, layer in layers for name, _ in layer.forms]
    return {f"model.layers.{index}.{part}_proj" for index, name in kept for part in theirs[name]}


def rounded_as(model, backend, precision, sensitive=()):
    rounded, in_plan = copy.deepcopy(model), backend in ON_TENSORRT
    head = None if in_plan and precision != "int8" else "int8"
    for name, layer in rounded.named_modules():
        own = head if name == "lm_head" else "int8" if name in sensitive else precision
        if own and isinstance(layer, torch.nn.Linear):
            block = 64 if in_plan else 32
            parts = quantize(layer.weight, own, torch.float32, block, signed=not in_plan)
            layer.weight = torch.nn.Parameter(dequantize(*parts, own))
            if in_plan and own == "fp8":
                layer.register_forward_pre_hook(round_rows_to_fp8)
    return rounded


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
def test_an_engine_computes_with_the_rounded_weights(backend, precision, tmp_path):
    # There the LM head is not quantized, so an untied model can share the other tests' trace.
    is_tied = backend not in ON_TENSORRT or precision == "int8"
    model = tiny.random_model(**SHAPE | {"tie_word_embeddings": is_tied})
    if (backend, precision) == ("onnxruntime", "fp8"):
        with pytest.raises(RedraftError, match="ONNX Runtime has no fp8.*Drop --quantize fp8"):
            engines.engine_for(model, tmp_path, backend, quantize=precision)
        return

    prompts = tiny.random_prompts([5, 30])
    with engines.engine_for(model, tmp_path, backend, quantize=precision) as engine:
        logits, sensitive = engines.score(engine, prompts[1]).logits, kept_in_int8(engine)
        plain, tree = (
            engine.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True, tree_size=size))
            for size in (1, engines.MAX_NODES)
        )
    is_mixed = precision == "int4" and backend not in ON_TENSORRT
    assert "model.layers.1.mlp.down_proj" in sensitive if is_mixed else not sensitive
    expected = reference.raw_logits(rounded_as(model, backend, precision, sensitive), prompts[1])
    # ONNX Runtime's kernels round the activations to 8 bits as well.
    assert (logits - expected).norm() < (
        0.02 if backend == "onnxruntime" else 1e-5
    ) * expected.norm()
    assert [r.token_ids for r in tree] == [r.token_ids for r in plain]
    assert sum(r.stats.accepted_tokens for r in tree) > 5


@pytest.mark.parametrize(
    ("precision", "stored", "block"),
    [("int4", onnx.TensorProto.INT4, 64), ("fp8", onnx.TensorProto.FLOAT8E4M3FN, None)],
)
def test_tensorrt_is_given_only_forms_that_have_kernels(precision, stored, block, tmp_path):
    model = tiny.random_model(**SHAPE | {"tie_word_embeddings": False})
    engines.engine_for(model, tmp_path, engines.DOUBLE, quantize=precision, keep_onnx=True)
    graph = onnx.load(tmp_path / "engine" / "model.onnx").graph
    types = {weight.name: weight.data_type for weight in graph.initializer}
    forms = [
        (types[node.input[0]], {a.name: a.i for a in node.attribute}.get("block_size"))
        for node in graph.node
        if node.op_type == "DequantizeLinear" and node.input[0] in types
    ]
    assert forms == [(stored, block)] * 4 * model.config.num_hidden_layers


def resolved(folder, library="tensorrt_rtx", **options):
    """The graphs that a plan would have, and what the build would say."""
    recipe, reporter = Recipe(str(folder), backend="tensorrt", **options), mock.Mock()
    choice = BackendChoice("tensorrt", True, library, "")
    return resolve(recipe, Checkpoint(locate(str(folder))), choice, reporter), reporter.say


def test_a_model_and_its_draft_each_get_the_largest_block_that_fits(tmp_path):
    model, draft = (
        tiny.save(tiny.random_model(hidden_size=128, intermediate_size=size), tmp_path / str(size))
        for size in (256, 192)
    )
    graphs, _ = resolved(model, quantize="int4", drafter=str(draft))
    assert (graphs.main.step.int4_block, graphs.draft_model.step.int4_block) == (128, 64)


def test_a_width_that_fits_only_the_smallest_block_still_builds(tmp_path):
    graphs, said = resolved(tiny.save(tiny.random_model(), tmp_path), quantize="int4")
    assert graphs.main.step.int4_block == 32 and "may be slow" in str(said.call_args_list)


def test_a_width_off_the_block_size_is_refused(tmp_path):
    with pytest.raises(RedraftError, match="multiples of 32.*100"):
        engines.engine_for(tiny.random_model(intermediate_size=100), tmp_path, quantize="int4")
