"""Real plans, compiled by TensorRT. Without a GPU that is TensorRT-RTX, and nothing loads them."""

import dataclasses
from unittest import mock

import onnx
import onnx_ir as ir
import pytest
import torch

import redraft
from redraft import RedraftError, backends
from redraft.builder.onnx.export import OPSET
from redraft.builder.tensorrt import plan
from redraft.format.manifest import Manifest
from redraft.format.recipe import PRECISIONS, Recipe
from redraft.format.tensors import Bounds, Signature, TensorSpec
from redraft.models.spec import from_json
from redraft.plugins.emitter import Emitter
from redraft.plugins.lowering.lower_quantized import for_tensorrt
from redraft.plugins.quantized import quantize
from redraft.progress import Reporter
from tests.checkpoints.test_published import CASES as PUBLISHED
from tests.support import engines, families, published, tiny

pytestmark = pytest.mark.skipif(
    not (
        backends.installed(backends.RTX)
        or (torch.cuda.is_available() and backends.installed("tensorrt"))
    ),
    reason="needs TensorRT-RTX, or TensorRT and a GPU",
)

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")

# One layer with each family's head size, vocabulary and traits, as in Llama 3.2 1B, Mistral 7B,
# Qwen2.5 7B, Qwen3 8B and Phi-3 mini.
FAMILIES = {
    "llama": {"head_dim": 64, "vocab_size": 128256, "tie_word_embeddings": True},
    "mistral": {"head_dim": 128, "vocab_size": 32000, "sliding_window": 32},
    "qwen2": {"hidden_size": 512, "num_key_value_heads": 1, "vocab_size": 152064},
    "qwen3": {"head_dim": 128, "vocab_size": 151936},
    "phi3": {
        "hidden_size": 384,
        "num_key_value_heads": 4,
        "vocab_size": 32064,
        "sliding_window": 32,
    },
}


def compile_model(model, folder, drafter, **options):
    """Build a plan. Return its manifest, and whether its attention was decomposed."""
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    if drafter == "bigram":
        drafter = tiny.save_bigram_drafter(model, folder / "drafter")
    elif drafter == "model":
        drafter = checkpoint
    with (
        mock.patch.object(plan, "check_network", wraps=plan.check_network) as check,
        mock.patch.object(Reporter, "say") as say,
    ):
        out = engines.build(
            checkpoint, folder / "engine", "tensorrt", drafter, keep_onnx=True, **options
        )
    manifest, (network, _) = Manifest.read(out), check.call_args_list[0].args
    assert network.keys() == manifest.signature.tensors.keys()
    first = manifest.of_rank(0).prefix
    plan_size, weights = (manifest.files[first + n].size for n in ("model.plan", "model.onnx.data"))
    assert plan_size > 0.9 * weights
    assert manifest.gpu_targets and ("plain" in manifest.signature.profiles) == (drafter != "none")
    return manifest, "attention is decomposed" in str(say.call_args_list)


@pytest.mark.parametrize(
    "dtype", ["bf16", *(pytest.param(d, marks=pytest.mark.slow) for d in ("fp16", "fp32"))]
)
def test_the_whole_step_compiles(tmp_path, dtype):
    model = tiny.random_model(head_dim=64)
    manifest, decomposed = compile_model(model, tmp_path, "bigram", dtype=dtype)
    assert decomposed == (dtype == "fp32")
    outputs = {spec.name for spec in manifest.signature.outputs}
    assert {"next_draft_tokens", "spec_decoding_mask", "num_accepted_tokens"} <= outputs
    if not torch.cuda.is_available():
        with pytest.raises(
            RedraftError, match="TensorRT engine.*no NVIDIA GPU.*--backend onnxruntime"
        ):
            redraft.Engine(tmp_path / "engine")


def test_the_plans_of_two_ranks_compile(tmp_path):
    model = tiny.random_model(head_dim=64, vocab_size=tiny.VOCAB_SIZE + 1)
    manifest, _ = compile_model(model, tmp_path, "none", tp_size=2)
    assert {"rank-0/model.plan", "rank-1/model.plan"} <= manifest.files.keys()
    nodes = onnx.load(tmp_path / "engine" / "rank-1" / "model.onnx").graph.node
    assert sum(node.op_type == "DistCollective" for node in nodes) == 2 * 2 + 1


@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        ("model", {"gpu_targets": "sm_86,sm_89"}),  # the model's own graph is that of ngram
        ("ngram", {"max_batch_size": 1}),
        (
            "self",
            {"skip": "attention.0,mlp.1", "opt_level": 1, "kv_cache": "paged", "workspace": 1},
        ),
        pytest.param("bigram", {"kv_cache": "paged"}, marks=pytest.mark.slow),
        pytest.param("bigram", {"draft_quantize": "int8"}, marks=pytest.mark.slow),
    ],
    ids=["draft model and ngram", "one request", "self, paged", "paged", "int8 drafter"],
)
def test_each_drafter_and_the_paged_cache_compile(tmp_path, drafter, options):
    if torch.cuda.is_available() and "gpu_targets" in options:
        options = {"gpu_targets": "current"}
    model = tiny.random_model(head_dim=64)
    manifest, decomposed = compile_model(model, tmp_path, drafter, dtype="bf16", **options)
    assert not decomposed and ("draft/model.plan" in manifest.files) == (drafter == "model")
    if manifest.recipe.targets[1:]:
        assert manifest.gpu_targets == ["sm_86", "sm_89"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_compiles_with_fused_attention(tmp_path, family, dtype):
    model = tiny.random_model(family, num_hidden_layers=1, **FAMILIES[family])
    _, decomposed = compile_model(model, tmp_path, "none", dtype=dtype)
    assert not decomposed


# Width, heads, key-value heads and head size of GPT-2, OPT 1.3B, Bloom 560M, Gemma 2 2B, Gemma 3
# 1B, Granite 3.3 8B, OLMo 2 1B, SmolLM3 3B, Ministral 8B, Ministral 3 14B, Mixtral 8x7B, Qwen3 30B,
# gpt-oss 20B, Qwen3.5 9B and Qwen3.5 35B.
REAL_SIZES = {
    "gpt2": (768, 12, 12, 64),
    "opt": (2048, 32, 32, 64),
    "bloom": (1024, 16, 16, 64),
    "gemma2": (2304, 8, 4, 256),
    "gemma3_text": (1152, 4, 1, 256),
    "granite": (4096, 32, 8, 128),
    "olmo2": (2048, 16, 16, 128),
    "smollm3": (2048, 16, 4, 128),
    "ministral": (4096, 32, 8, 128),
    "ministral3": (5120, 32, 8, 128),
    "mixtral": (4096, 32, 8, 128),
    "qwen3_moe": (2048, 32, 4, 128),
    "gpt_oss": (2880, 64, 8, 64),
    "qwen3_5_text": (4096, 16, 4, 256),
    "qwen3_5_moe_text": (2048, 16, 2, 256),
}
_RECURRENT = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
_RECURRENT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
REAL_PARTS = {
    "mixtral": {"num_local_experts": 8, "num_hidden_layers": 1, "intermediate_size": 2048},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 32, "num_experts_per_tok": 4},
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT | {"num_experts": 256, "num_experts_per_tok": 8},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", families.CHANGES)
def test_each_other_family_compiles_at_its_real_width(tmp_path, family):
    names = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
    sizes = dict(zip(names, REAL_SIZES[family], strict=True)) | REAL_PARTS.get(family, {})
    model = families.random_model(family, **sizes)
    _, decomposed = compile_model(model, tmp_path, "none", dtype="bf16")
    # bf16 has no kernel for a head size of 256, and none has sinks.
    assert decomposed == family.startswith(("gemma", "qwen3_5", "gpt_oss"))


def test_recurrent_layers_published_experts_and_an_int8_cache_compile_together(tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.random_model("qwen3_5_moe_text", head_dim=64, **layers)
    published.gptq(model, tmp_path / "model")
    options = {"kv_cache": "paged", "kv_dtype": "int8", "dtype": "fp16"}
    folder = engines.build(tmp_path / "model", tmp_path / "e", "tensorrt", "ngram", **options)
    roles = {(spec.role, spec.dtype) for spec in Manifest.read(folder).signature.inputs}
    assert {("cache", "int8"), ("state", "float32")} <= roles


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gptq, reordered, with zeros", "fp8, static", "mxfp4"])
def test_published_codes_compile(tmp_path, case):
    family, write, kept = PUBLISHED[case]
    make = tiny.random_model if family == "llama" else families.random_model
    write(make(family, head_dim=64), tmp_path / "model")
    manifest = Manifest.read(
        engines.build(tmp_path / "model", tmp_path / "e", "tensorrt", dtype="bf16")
    )
    assert from_json(manifest.step).precisions == {kept.split()[2]}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_quantized_weight_stays_small_in_a_plan(tmp_path, precision):
    size, dtype = 2048, ir.DataType.BFLOAT16
    x = ir.val("x", dtype, ["rows", size])
    weights, op = [ir.val("codes"), ir.val("scales", dtype)], Emitter()
    (y,) = for_tensorrt(op, x, *weights, precision=precision, rows=size, columns=size, block=128)
    y.name, y.type, y.shape = "y", x.type, x.shape
    parts = quantize(torch.randn(size, size), precision, torch.bfloat16, 128)
    for value, part in zip(weights, parts, strict=True):
        data = op.layouts[value.name](part).contiguous().view(torch.uint8).numpy().tobytes()
        stored = onnx.helper.make_tensor(value.name, value.dtype, value.shape, data, raw=True)
        value.const_value = ir.from_proto(stored)
    graph = ir.Graph([x], [y], nodes=op.tape.nodes, initializers=weights, opset_imports={"": OPSET})
    ir.save(ir.Model(graph, ir_version=11), tmp_path / "model.onnx")

    ends = ((TensorSpec(name, "bfloat16", ("rows", size), "result"),) for name in "xy")
    profiles = {str(rows): {"rows": Bounds(0, rows, rows)} for rows in (512, 8)}
    library = backends.choose_backend("tensorrt").library
    recipe = Recipe("model", quantize=precision)
    plan.compile_plan(tmp_path, Signature(*ends, profiles), library, recipe)
    # Expanded, or stored for each profile, it would take twice as much or more.
    assert (tmp_path / "model.plan").stat().st_size < 1.25 * sum(part.nbytes for part in parts)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_quantized_weights_compile(tmp_path, precision):
    shape = FAMILIES["llama"] | {"vocab_size": 152064}  # Qwen's, for the widest token masks
    model = tiny.random_model(num_hidden_layers=1, intermediate_size=128, **shape)
    _, decomposed = compile_model(model, tmp_path, "none", dtype="bf16", quantize=precision)
    assert not decomposed


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        {"head_dim": 20},
        # The head size has a fused kernel, but Ampere has none for two heads and one node.
        pytest.param({"head_dim": 64, "num_attention_heads": 2}, marks=without_gpu),
    ],
    ids=["odd head size", "fusion fails"],
)
def test_attention_that_cannot_fuse_is_decomposed_and_the_build_says_so(tmp_path, shape):
    ampere = {} if torch.cuda.is_available() else {"gpu_targets": "sm_86"}
    assert compile_model(tiny.random_model(**shape), tmp_path, "none", dtype="bf16", **ampere)[1]


def test_the_graph_is_kept_only_on_request(checkpoint, drafter, tmp_path):
    out = engines.build(checkpoint, tmp_path / "engine", engines.DOUBLE, drafter)
    assert [path.name for path in out.glob("model*")] == ["model.plan"]


def test_a_node_that_tensorrt_refuses_is_named_with_the_reason(engine_folder, tmp_path):
    graph = "g (float[1, 2] x) => (int32[1, 1] y) { y = Multinomial(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {graph}')
    onnx.save(model, tmp_path / "model.onnx")
    library = backends.choose_backend("tensorrt").library
    with pytest.raises(RedraftError, match="compile the step: .*Multinomial.*UNSUPPORTED_NODE"):
        plan.compile_plan(
            tmp_path, Manifest.read(engine_folder).signature, library, Recipe("model")
        )


def test_a_network_that_departs_from_the_manifest_is_refused(engine_folder):
    signature = Manifest.read(engine_folder).signature
    signature = dataclasses.replace(signature, inputs=signature.inputs[:1], outputs=())
    plan.check_network({"flat_tokens": ("INT64", [-1, -1])}, signature)
    for found in ({"flat_tokens": ("INT32", [-1, -1])}, {"flat_tokens": ("INT64", [1, -1])}, {}):
        with pytest.raises(RedraftError, match="flat_tokens"):
            plan.check_network(found, signature)
