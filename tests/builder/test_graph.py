"""The exported graph has nothing that would keep a step from being replayed as a CUDA graph."""

from unittest import mock

import onnx
import pytest
import torch
from onnx import helper, inliner
from torch.export import ExportedProgram

from redraft.builder.onnx.export import trace
from redraft.format.tensors import TensorSpec
from redraft.plugins.stages import STAGES
from tests.support import engines

CONTROL_FLOW = {"If", "Loop", "Scan", "SequenceMap"}
SIZED_BY_DATA = {"NonZero", "Unique", "Compress", "NonMaxSuppression", "SplitToSequence"}
# The inputs whose values decide the shape of an op's output.
SHAPE_INPUTS = {
    **dict.fromkeys(("Reshape", "Expand", "TopK", "Tile", "Split", "OneHot", "Pad"), slice(1, 2)),
    **dict.fromkeys(("Slice", "Squeeze", "Unsqueeze", "ReduceSum", "ReduceMax"), slice(1, None)),
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
}


def offenders(graph):
    carries_data = {value.name for value in graph.input}
    for node in graph.node:
        shaping = node.input[SHAPE_INPUTS.get(node.op_type, slice(0))]
        if node.op_type in CONTROL_FLOW | SIZED_BY_DATA or carries_data.intersection(shaping):
            yield node.op_type
        if node.op_type not in ("Shape", "Size") and carries_data.intersection(node.input):
            carries_data.update(node.output)


@pytest.mark.parametrize("target", ["onnxruntime", engines.DOUBLE])
@pytest.mark.parametrize(("drafter", "cache"), [("bigram", "linear"), ("self", "paged")])
def test_the_host_chooses_every_shape(model, tmp_path, target, drafter, cache):
    engines.engine_for(model, tmp_path, target, drafter, kv_cache=cache, chunk=16, keep_onnx=True)
    folder = tmp_path / "engine"
    # With the CPU kernels in the standard ops that stand in for them where nothing can compile.
    graph = inliner.inline_local_functions(onnx.load(folder / "model.onnx")).graph
    attention = "FusedMatMul" if target == "onnxruntime" else "Attention"
    assert {"TopK", attention, "ArgMax"} <= {node.op_type for node in graph.node}
    assert list(offenders(graph)) == []
    extensions = {node.op_type for node in graph.node if node.domain}
    assert extensions == ({attention} if target == "onnxruntime" else set())


def test_every_node_is_named_by_its_stage(engine_folder):
    stages = {}
    for node in onnx.load(engine_folder / "model.onnx").graph.node:
        stages.setdefault(node.op_type.partition("_")[0], set()).add(node.name.partition("/")[0])
    assert set().union(*stages.values()) == {*STAGES}
    assert (stages["Gemm"], stages["MatMulFp16"]) == ({"attention", "mlp", "head"}, {"drafting"})
    assert (stages["AttendPackedLinear"], stages["ArgMax"]) == ({"attention"}, {"sampling"})


def test_only_an_unusual_op_costs_a_second_trace():
    specs = [TensorSpec("x", "float32", ("batch", "nodes", 4), "result")]
    real, found = ExportedProgram.run_decompositions, []
    for run in (lambda x: (x.flatten(0, 1) > 0).long(), lambda x: x.swapaxes(0, 1).neg().add_(1)):
        with mock.patch.object(
            ExportedProgram, real.__name__, autospec=True, side_effect=real
        ) as again:
            model = trace(torch.nn.Module(), lambda _, t, run=run: [run(t["x"])], specs, ["y"])
        reshapes = [
            n.attributes.get_int("allowzero")
            for n in model.graph
            if n.op_type == "Reshape" and n.inputs[0].name == "x"
        ]
        found.append((again.call_count, reshapes))
    assert found == [(0, [1]), (1, [])]


def test_the_walk_finds_what_it_looks_for():
    nodes = [
        helper.make_node("Shape", ["x"], ["size"]),
        helper.make_node("Expand", ["x", "size"], ["fine"]),
        helper.make_node("ReduceMax", ["fine"], ["longest"]),
        helper.make_node("Slice", ["x", "size", "longest"], ["cut"]),
        helper.make_node("NonZero", ["x"], ["found"]),
        helper.make_node("If", ["x"], ["either"]),
    ]
    graph = helper.make_graph(nodes, "bad", [helper.make_tensor_value_info("x", 7, [3])], [])
    assert list(offenders(graph)) == ["Slice", "NonZero", "If"]
