"""Real plans, and what TensorRT-RTX makes of a step by its own list of kernels. None is run."""

import dataclasses
import json
import re
from collections import Counter

import onnx
import onnx_ir as ir
import pytest
import torch

import redraft
from redraft import RedraftError, backends
from redraft.builder.onnx.export import OPSET
from redraft.builder.tensorrt import plan
from redraft.format.kernel_list import read_kernels
from redraft.format.manifest import KERNELS, Manifest
from redraft.format.recipe import PRECISIONS, Recipe
from redraft.format.tensors import Bounds, Signature, TensorSpec
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.lowering.lower_quantized import for_tensorrt
from redraft.plugins.ops.quantized import quantize
from tests.builder.plans import compile_checkpoint, needs_a_compiler, needs_rtx_and_no_gpu
from tests.support import engines, tiny
from tests.support.cli import redraft_command

pytestmark = needs_a_compiler

LAYERS = 3
# The aim is 120. A greedy step has work for fewer than 100 of them: see docs/profiling.md.
MOST_OUTSIDE_THE_LAYERS = 143


def build_narrow_llama(folder, drafter="redrafter", **options):
    """Llama 3.1 8B's heads and vocabulary in a narrow model, at the default limits."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    sizes = {"hidden_size": 512, "vocab_size": 128256, "max_position_embeddings": 4096}
    model = tiny.random_model(num_hidden_layers=LAYERS, **heads, **sizes)
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    if drafter == "redrafter":
        drafter = tiny.save_random_drafter(model, folder / "drafter")
    elif drafter == "model":
        drafter = checkpoint
    out = folder / "engine"
    _, decomposed = compile_checkpoint(
        checkpoint, out, drafter, build=redraft.build, dtype="bf16", quiet=True, **options
    )
    assert not decomposed
    return out


def cache_traffic(folder, profile, context):
    """The bytes of the caches that a step reads, and all that its layers' attention writes."""
    manifest = Manifest.read(folder)
    axes = {axis: bounds.min for axis, bounds in manifest.signature.profiles[profile].items()}
    axes |= {"context": context, "blocks": context // manifest.block_size}
    caches = {name for name, spec in manifest.signature.tensors.items() if spec.role == "cache"}
    kernels = [k for k in read_kernels(folder / KERNELS)[profile] if k.layer == LAYERS - 1]
    readers = {k.name for k in kernels for access in k.reads if access.tensor in caches}
    read = sum(a.bytes(axes) for k in kernels for a in k.reads if a.tensor in caches)
    return readers, read, sum(a.bytes(axes) for k in kernels for a in k.writes)


def assert_nothing_copies_the_cache(folder):
    for profile in Manifest.read(folder).signature.profiles:
        (readers, short, written), (_, long, written_later) = (
            cache_traffic(folder, profile, context) for context in (128, 4096)
        )
        assert readers and all("mha" in name for name in readers)
        assert (short, long) == (128 * 2 * 2 * 128 * 2, 4096 * 2 * 2 * 128 * 2)
        assert written == written_later < long / 2


def assert_has_the_default_kernels(folder):
    assert Manifest.read(folder).draft_len == 5
    assert_nothing_copies_the_cache(folder)
    by_profile = read_kernels(folder / KERNELS)
    assert [*by_profile] == ["prompt", "generation", "plain", "batch"]
    for kernels in by_profile.values():
        counts = Counter(kernel.layer for kernel in kernels)
        assert 0 < counts[LAYERS - 1] <= 10 and counts[1] <= 10
        assert len(kernels) - 10 * LAYERS <= MOST_OUTSIDE_THE_LAYERS

    flags = ("--batch-size", 8, "--context", 4000, "--tree-size", 16)
    shown = redraft_command("profile", folder, *flags).out
    assert re.search("16 nodes at a context of 4000, for 8 requests: an estimate of", shown)
    stages = json.loads(redraft_command("profile", folder, *flags, "--json").out)["decode"][
        "estimate"
    ]
    live_cache = 8 * 4000 * LAYERS * 2 * 2 * 128 * 2
    attention = stages["attention"]
    assert (
        live_cache < attention["least_bytes"] < attention["bytes"] < 1.2 * attention["least_bytes"]
    )
    assert sum(len(stage["kernels"]) for stage in stages.values()) - 10 * LAYERS < 100


@pytest.fixture(scope="module")
def default_plan(tmp_path_factory):
    """The one whole step that `make test` compiles."""
    target = "current" if torch.cuda.is_available() else "sm_89"
    return build_narrow_llama(tmp_path_factory.mktemp("plan"), gpu_targets=target)


def test_the_whole_step_compiles(default_plan):
    outputs = {spec.name for spec in Manifest.read(default_plan).signature.outputs}
    assert {"next_draft_tokens", "spec_decoding_mask", "num_accepted_tokens"} <= outputs


@needs_rtx_and_no_gpu
def test_a_plan_does_not_open_without_a_gpu(default_plan):
    with pytest.raises(RedraftError, match="TensorRT engine.*no NVIDIA GPU.*--backend onnxruntime"):
        redraft.Engine(default_plan)


@needs_rtx_and_no_gpu
def test_the_kernels_of_a_default_plan(default_plan):
    assert_has_the_default_kernels(default_plan)


@pytest.mark.slow
@needs_rtx_and_no_gpu
def test_the_kernels_of_a_default_plan_for_blackwell(tmp_path):
    assert_has_the_default_kernels(build_narrow_llama(tmp_path, gpu_targets="sm_120"))


@pytest.mark.slow
def test_a_pool_is_read_in_place_beside_an_int8_drafter(tmp_path):
    folder = build_narrow_llama(tmp_path, kv_cache="paged", draft_quantize="int8")
    if not torch.cuda.is_available():  # standard TensorRT may choose other kernels
        assert_nothing_copies_the_cache(folder)


@pytest.mark.slow
def test_a_draft_model_for_one_request_and_one_ampere_target(tmp_path):
    """The model's own graph is that of --drafter ngram."""
    targets = "current" if torch.cuda.is_available() else "sm_86,sm_89"
    folder = build_narrow_llama(tmp_path, "model", max_batch_size=1, gpu_targets=targets)
    manifest = Manifest.read(folder)
    assert "draft/model.plan" in manifest.files
    if not torch.cuda.is_available():
        assert manifest.gpu_targets == ["sm_86", "sm_89"]
        # The Ampere target makes the whole plan copy the cache.
        readers, read, written = cache_traffic(folder, "generation", 4096)
        assert not any("mha" in name for name in readers)
        assert written > read == 4096 * 2 * 2 * 128 * 2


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


def test_the_graph_is_kept_only_on_request(checkpoint, drafter, tmp_path):
    out = engines.build(checkpoint, tmp_path / "engine", engines.DOUBLE, drafter, chunk=16)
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
    plan.check_network({"flat_tokens": ("INT64", [-1, 8])}, signature)
    for found in ({"flat_tokens": ("INT32", [-1, 8])}, {"flat_tokens": ("INT64", [1, 8])}, {}):
        with pytest.raises(RedraftError, match="flat_tokens"):
            plan.check_network(found, signature)
