"""The sizes that TensorRT limits, and the forms in a plan's graph that it may not accept."""

import math
from unittest import mock

import onnx
import onnxruntime as ort
import pytest

from redraft import RedraftError
from redraft.backends import BackendChoice
from redraft.builder import graph_files, resolve
from redraft.builder.onnx import tracing
from redraft.builder.tensorrt import limits
from redraft.checkpoints.checkpoint import open_model
from redraft.format.manifest import Manifest
from redraft.format.recipe import Recipe
from redraft.models.spec import from_json
from redraft.progress import Reporter
from redraft.runtime.worker.shapes import Shape
from tests.support import engines, tiny

LIMITED = ("ArgMax", "TopK", "ScatterND", "ConstantOfShape", "Gather", "GatherND", "GatherElements")


def values_of_the_largest_step(folder):
    """The graph, and each value in it, as ONNX Runtime computes them."""
    engine = engines.open_engine(folder, engines.DOUBLE)
    manifest, runner = engines.core_of(engine).manifest, engines.runner_of(engine)
    batch, padding = manifest.max_batch_size, runner.padding
    most = {axis: bounds.max for axis, bounds in manifest.signature.profiles["batch"].items()}
    sizes = [most[axis] for axis in ("batch", "tokens", "width", "nodes", "scored", "context")]
    stages = padding.every_stage(batch, most["scored"])
    with runner.executor.device.scope(), mock.patch.object(runner.executor, "launch") as launch:
        runner.run_idle(Shape("step", 0, *sizes, stages, "batch"))
    tensors = launch.call_args.args[1]
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node:
        if node.op_type == "Attention":
            del node.attribute[:]
    inner = {name for node in model.graph.node for name in node.output} - tensors.keys()
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    feeds = {spec.name: tensors[spec.name].numpy() for spec in manifest.signature.inputs}
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [output.name for output in session.get_outputs()]
    return model.graph, feeds | dict(zip(names, session.run(None, feeds), strict=True))


@pytest.fixture(scope="module", params=["linear", "paged", "linear on Ampere", "paged on Ampere"])
def traced(request, checkpoint, drafter, tmp_path_factory):
    cache, _, is_ampere = request.param.partition(" ")
    folder = tmp_path_factory.mktemp("limits") / "e"
    options = {"kv_cache": cache, "gpu": (8, 0) if is_ampere else (8, 9), "keep_onnx": True}
    with mock.patch.object(resolve, "attention_fuses", return_value=True):  # for its block size
        engines.build(checkpoint, folder, engines.DOUBLE, drafter, chunk=16, **options)
    return Manifest.read(folder), *values_of_the_largest_step(folder)


def test_the_table_has_the_largest_tensors_of_the_graph(traced):
    manifest, graph, values = traced
    table = limits.largest_tensors(from_json(manifest.step), manifest.signature)
    nodes = [node for node in graph.node if node.op_type in (*LIMITED, "TensorScatter")]
    found = {values[n].size for node in nodes for n in (*node.input, *node.output) if n in values}
    listed = {entry.elements for entry in table if "prompt" not in entry.description}
    assert listed <= found and max(listed) == max(found)


def test_no_scatter_is_over_booleans(traced):
    _, graph, values = traced
    scattered = [values[node.output[0]] for node in graph.node if "Scatter" in node.op_type]
    assert scattered and not any(value.dtype == bool for value in scattered)


def test_a_layer_copies_its_context_only_on_ampere(traced):
    manifest, graph, values = traced
    step = from_json(manifest.step)
    attention = step.decoder.layers[0].attention
    keys = (manifest.max_batch_size, attention.kv_heads, step.capacity, attention.head_size)
    in_place = ("TensorScatter", "Reshape")
    made = [values[name] for n in graph.node if n.op_type not in in_place for name in n.output]
    copies = [x for x in made if x.shape[-1:] == keys[-1:] and x.size >= math.prod(keys)]
    expected = [keys] * 2 * len(step.decoder.layers) if manifest.gpu_targets == ["sm_80"] else []
    assert [copy.shape for copy in copies] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch_size": 256, "max_nodes": 64}, "logits .* 1.16 times .* or --max-nodes"),
        ({"max_batch_size": 256, "max_seq_len": 2**18}, "cached keys .* or --max-seq-len"),
        ({"kv_cache": "paged", "cache_memory": 40}, "pool .* Lower --cache-memory"),
    ],
)
def test_too_large_a_plan_is_refused_before_it_is_traced(tmp_path, options, message):
    model = tiny.random_model(vocab_size=152588, max_position_embeddings=2**18)
    checkpoint, tree = tiny.save(model, tmp_path / "m", False), {"beams": 16, "draft_len": 4}
    with (
        mock.patch.object(tracing, "trace_step") as trace,
        pytest.raises(RedraftError, match=message),
    ):
        engines.build(checkpoint, tmp_path / "e", engines.DOUBLE, "ngram", **tree | options)
    assert not trace.called


@pytest.mark.parametrize(("batch", "is_too_large"), [(128, False), (256, True)])
def test_a_pool_is_too_large_when_its_mask_passes_the_limit(tmp_path, batch, is_too_large):
    # The mask is over about 2,100 slots for each request, and has 32 nodes for each.
    model = tiny.random_model(head_dim=64, max_position_embeddings=2048)
    checkpoint = open_model(str(tiny.save(model, tmp_path, tokenizer=False)))
    options = {"kv_cache": "paged", "max_batch_size": batch, "gpu_targets": "sm_89"}
    options["cache_memory"] = batch * 2112 * 1024e-9  # a pool that is chosen is never too large
    recipe = Recipe(str(tmp_path), drafter="ngram", dtype="bf16", **options)
    choice = BackendChoice("tensorrt", for_gpu=True, library="tensorrt_rtx", reason="")
    graph = resolve.resolve(recipe, checkpoint, choice, mock.Mock()).main
    assert limits.pool_is_too_large(graph.step, graph.signature) == is_too_large
    listed = {tensor.description for tensor in limits.largest_tensors(graph.step, graph.signature)}
    assert ("a layer's gathered keys" in listed) == is_too_large
    assert ("the mask over the pool" in listed) != is_too_large


@pytest.mark.parametrize("is_too_large", [False, True])
def test_too_large_a_pool_is_gathered_and_the_build_says_so(
    checkpoint, drafter, tmp_path, is_too_large
):
    with (
        mock.patch.object(graph_files, "pool_is_too_large", return_value=is_too_large),
        mock.patch.object(Reporter, "say") as say,
    ):
        folder = engines.build(
            checkpoint, tmp_path / "e", engines.DOUBLE, drafter, kv_cache="paged", chunk=16
        )
    message = "The pool is too large to be read in place, so each step gathers the live context."
    assert (message in str(say.call_args_list)) == is_too_large
    reads_in_place = "queries_0" in Manifest.read(folder).signature.tensors
    assert reads_in_place != is_too_large
