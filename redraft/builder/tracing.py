"""The step as an ONNX graph with no weights in it, and with its plugin ops still standing.

Tracing is the slow part of an export, so one decoder layer is traced, and then repeated.
"""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir
import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.export import Dim

from redraft.models.decoder import DecoderLayer
from redraft.models.step import Step, StepConfig, run_flat
from redraft.plugins.attention import LayerCache
from redraft.quiet import quiet_libraries
from redraft.tensors import Signature, TensorSpec

OPSET = 24
_FLAT_ROWS = "batch * nodes"
_ROOT = "module."  # the prefix that the wrappers below give to a weight's name


def trace_step(config: StepConfig, signature: Signature) -> ir.Model:
    """The graph's initializers carry the names of the step's state dict, and no data."""
    model = trace_frame(config, signature)
    layer = trace_layer(config).graph
    for node in list(model.graph):
        if (node.domain, node.op_type) == ("redraft", "DecoderLayer"):
            _splice(
                model.graph,
                node,
                layer.clone(),
                f"decoder.layers.{node.attributes['index'].value}.",
            )
    return model


def trace_frame(config: StepConfig, signature: Signature) -> ir.Model:
    """All of the step but its decoder layers, each of which is one node."""
    step = Step(config)
    step.decoder.layers = nn.ModuleList(map(_LayerNode, range(config.decoder.layers)))
    flat = _FlatStep(step, [spec.name for spec in signature.inputs])
    return _trace(flat, signature.inputs, [spec.name for spec in signature.outputs])


def trace_layer(config: StepConfig) -> ir.Model:
    shape, dtype = config.decoder, config.dtype
    layer = Step(replace(config, decoder=replace(shape, windows=(None,)))).decoder.layers[0]
    rotary = ("batch", "nodes", shape.rotary_size // 2)
    cache = ("batch", shape.kv_heads, config.capacity, shape.head_size)
    inputs = [
        TensorSpec("x", dtype, (_FLAT_ROWS, shape.hidden_size), "result"),
        TensorSpec("cos", dtype, rotary, "result"),
        TensorSpec("sin", dtype, rotary, "result"),
        TensorSpec("mask", "bool", ("batch", 1, "nodes", "context"), "result"),
        TensorSpec("lengths", "int64", ("batch",), "upload"),
        TensorSpec("keys", dtype, cache, "cache"),
        TensorSpec("values", dtype, cache, "cache"),
    ]
    assert isinstance(layer, DecoderLayer)
    return _trace(_FlatLayer(layer), inputs, ["y", "new_keys", "new_values"])


class _FlatStep(nn.Module):
    def __init__(self, step: Step, names: list[str]) -> None:
        super().__init__()
        self.module, self._names = step, names

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        return run_flat(self.module, dict(zip(self._names, tensors, strict=True)))


class _FlatLayer(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        self.module = layer

    def forward(self, tensors: list[Tensor]) -> tuple[Tensor, ...]:
        *others, keys, values = tensors
        y, cache = self.module(*others, LayerCache(keys, values))
        return y, *cache


class _LayerNode(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, lengths: Tensor, cache: LayerCache
    ) -> tuple[Tensor, LayerCache]:
        y, keys, values = torch.onnx.ops.symbolic_multi_out(
            "redraft::DecoderLayer",
            (x, cos, sin, mask, lengths, *cache),
            {"index": self.index},
            dtypes=[x.dtype] * 3,
            shapes=[x.shape, cache.keys.shape, cache.values.shape],
            version=1,
        )
        return y, LayerCache(keys, values)


def _trace(module: nn.Module, inputs: Sequence[TensorSpec], outputs: list[str]) -> ir.Model:
    names = dict.fromkeys(axis for spec in inputs for axis in spec.axes if isinstance(axis, str))
    # Distinct sizes above 1, so that torch ties no two axes together and fixes none.
    sizes = {name: size for size, name in enumerate(names, start=2)}
    sizes[_FLAT_ROWS] = sizes["batch"] * sizes["nodes"]
    dims = {name: Dim.DYNAMIC if name == _FLAT_ROWS else Dim(name) for name in names}
    # Tracing reads no values, so these tensors take address space but no memory.
    module.to_empty(device="cpu")
    examples = [torch.empty(spec.shape(sizes), dtype=getattr(torch, spec.dtype)) for spec in inputs]
    dynamic = [
        {i: dims[a] for i, a in enumerate(spec.axes) if isinstance(a, str)} for spec in inputs
    ]
    with quiet_libraries():
        exported = torch.export.export(
            module.eval(),
            (examples,),
            dynamic_shapes=(dynamic,),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
        program = torch.onnx.export(
            exported,
            input_names=[spec.name for spec in inputs],
            output_names=outputs,
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        for weight in list(program.model.graph.initializers.values()):
            weight.const_value, weight.name = None, str(weight.name).removeprefix(_ROOT)
        # onnxscript's pattern rewrites would double the time, and each back end has its own.
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    return program.model


def _splice(graph: ir.Graph, node: ir.Node, layer: ir.Graph, prefix: str) -> None:
    """Put the nodes and weights of `layer` in the place of `node`."""
    inputs, outputs, nodes = list(layer.inputs), list(layer.outputs), list(layer)
    weights = list(layer.initializers.values())
    layer.outputs.clear()
    layer.initializers.clear()
    layer.remove(nodes)
    for value in (*weights, *(value for inner in nodes for value in inner.outputs)):
        value.name = f"{prefix}{value.name}"
    for inner in nodes:
        inner.name = f"{prefix}{inner.name}"
    for weight in weights:
        graph.initializers.add(weight)
    for inner_input, outer_input in zip(inputs, node.inputs, strict=True):
        assert outer_input is not None
        inner_input.replace_all_uses_with(outer_input)
    ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, outputs)
