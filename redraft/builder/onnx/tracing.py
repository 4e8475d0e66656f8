"""The step as an ONNX graph with no weights in it, and with its plugin ops still standing.

Tracing is the slow part of an export, so the step is traced in parts: the frame around the decoder,
the decoder around its layers, and one layer of each kind. A part is at first one node of the part
around it, and is then spliced in.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from redraft.builder.onnx.export import FLAT_ROWS
from redraft.builder.onnx.trace_cache import trace
from redraft.format.tensors import Signature, TensorSpec
from redraft.models.decoder import SUBLAYERS, Decoded, Decoder, DecoderInputs, LayerSpec
from redraft.models.layers import AttentionSpec
from redraft.plugins.context import Context
from redraft.step.config import LAYER_CACHE, LAYER_STATE, StepConfig
from redraft.step.signature import cache_tensors
from redraft.step.step import PASSED_ON, Step, caches_of, inputs_of, run_by_name

_DECODER_ONLY = {*PASSED_ON} - {"cache_lengths"}
_TREE = (
    TensorSpec("tokens", "int64", ("batch", "nodes"), "result"),
    TensorSpec("depths", "int64", ("batch", "nodes"), "result"),
    TensorSpec("mask", "bool", ("batch", "nodes", "nodes"), "result"),
)


def trace_step(config: StepConfig, signature: Signature) -> ir.Model:
    """The graph's initializers carry the names of the step's state dict, and no data."""
    decoder = _trace_decoder(config, signature).graph
    traced_layer = cache(lambda *kind: _trace_layer(config, *kind).graph)
    for index, (node, layer) in enumerate(zip(_parts(decoder), config.decoder.layers, strict=True)):
        if isinstance(layer.attention, AttentionSpec):  # a window is in the mask, not in the layer
            layer = replace(layer, attention=replace(layer.attention, window=None))
        skippable = tuple(f"{k}.0" for k in SUBLAYERS if f"{k}.{index}" in config.decoder.skippable)
        _splice(decoder, node, traced_layer(layer, skippable).clone(), f"layers.{index}.")

    model = _trace_frame(config, signature)
    graph, (node,) = model.graph, _parts(model.graph)
    names = [value.name for value in decoder.outputs[len(node.outputs) :]]
    own_inputs, own_outputs = _splice(graph, node, decoder, "decoder.")
    named = {value.name: value for value in (*own_inputs, *graph.inputs, *graph.outputs)}
    named |= dict(zip(names, own_outputs, strict=True))
    for value in own_inputs:
        if named[value.name] is not value:  # the frame has this input too
            value.replace_all_uses_with(named[value.name])
    for values, specs in ((graph.inputs, signature.inputs), (graph.outputs, signature.outputs)):
        values.clear()
        for spec in specs:
            named[spec.name].name = spec.name
            values.append(named[spec.name])
    return model


def _trace_frame(config: StepConfig, signature: Signature) -> ir.Model:
    step, caches = Step(config), config.layer_caches
    step.add_module("decoder", _DecoderNode(step.decoder))
    left_out = {*caches, *_cache_results(config, signature), *_DECODER_ONLY, "layer_states"}
    if config.drafter and config.drafter.caches:
        left_out -= {"context_slots", "block_table"}
    inputs = [spec for spec in signature.inputs if spec.name not in left_out]
    outputs = [spec.name for spec in signature.outputs if spec.name not in left_out]
    return trace(step, _run_frame, inputs, outputs)


def _run_frame(step: Any, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    outputs, caches = run_by_name(step, tensors)
    return [*(output for output in outputs if output is not None), *caches]


def _trace_decoder(config: StepConfig, signature: Signature) -> ir.Model:
    decoder, caches = Step(config).decoder, config.layer_caches
    decoder.layers = nn.ModuleList(_LayerNode() for _ in decoder.layers)
    inputs = [*_TREE, signature.tensors["cache_lengths"]]
    inputs += [spec for spec in signature.inputs if spec.name in _DECODER_ONLY]
    inputs += [replace(signature.tensors[name], axes=("cached",)) for name in caches]
    taps = [f"tap_{index}" for index in range(len(decoder.taps))]
    outputs = ["hidden", *taps, "layer_states", *_cache_results(config, signature)]
    return trace(decoder, _run_decoder, inputs, outputs)


def _run_decoder(decoder: Any, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    inputs = inputs_of(DecoderInputs, tensors)
    hidden, taps, states, caches = decoder(inputs, caches_of(tensors, LAYER_CACHE, LAYER_STATE))
    return [hidden, *taps, states, *caches]


def _trace_layer(config: StepConfig, spec: LayerSpec, skippable: tuple[str, ...]) -> ir.Model:
    shape, dtype = replace(config.decoder, layers=(spec,), skippable=skippable), config.dtype
    rotary, is_recurrent = ("batch", "nodes", shape.rotary_size // 2), shape.is_hybrid
    mask = (dtype, shape.attentions[0].heads // shape.ranks) if shape.alibi else ("bool", 1)
    seen = "nodes" if is_recurrent else "context"
    inputs = [
        TensorSpec("x", dtype, (FLAT_ROWS, shape.hidden_size), "result"),
        *(TensorSpec(name, dtype, rotary, "result") for name in ("cos", "sin") if rotary[2]),
        TensorSpec("lengths", "int64", ("batch",), "upload"),
        TensorSpec("mask", mask[0], ("batch", mask[1], "nodes", seen), "result"),
        cache_tensors("cache", shape.caches[0], dtype, "cache_rows", "cached")[0],
    ]
    if config.cache_blocks and not is_recurrent:
        inputs.append(TensorSpec("slots", "int64", ("batch", "context"), "result"))
    if config.decoder.skippable:
        inputs.append(TensorSpec("rows", "int64", ("unskipped",), "range"))
    (layer,) = Step(replace(config, decoder=shape)).decoder.layers
    return trace(layer, _run_layer, inputs, ["y", "updated"])


def _run_layer(layer: Any, t: Mapping[str, Tensor]) -> list[Tensor]:
    rotary = t.get("cos"), t.get("sin")
    return [*layer(t["x"], *rotary, inputs_of(Context, t), t["cache"], t.get("rows"))]


def _cache_results(config: StepConfig, signature: Signature) -> list[str]:
    caches = config.layer_caches
    return [spec.name for spec in signature.outputs if spec.feeds in caches]


def _parts(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if (node.domain, node.op_type) == ("redraft", "Part")]


class _DecoderNode(nn.Module):
    logits = Decoder.logits

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.embedding, self.head = decoder.embedding, decoder.head
        self.soft_cap, self.gather = decoder.soft_cap, decoder.gather
        self.outputs = 1 + len(decoder.taps)

    def forward(self, inputs: DecoderInputs, caches: object) -> Decoded:
        table, (batch, nodes) = self.embedding.weight, inputs.tokens.shape
        hidden, *taps = torch.onnx.ops.symbolic_multi_out(
            "redraft::Part",
            (inputs.tokens, inputs.depths, inputs.mask, inputs.cache_lengths),
            dtypes=[table.dtype] * self.outputs,
            shapes=[(batch * nodes, table.shape[1])] * self.outputs,
            version=1,
        )
        return Decoded(hidden, taps, None, [])


class _LayerNode(nn.Module):
    def forward(
        self,
        x: Tensor,
        cos: Tensor | None,
        sin: Tensor | None,
        context: Context,
        cache: Tensor,
        skippable_rows: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        given = (x, cos, sin, context.lengths, context.mask, cache, context.slots, skippable_rows)
        y, updated = torch.onnx.ops.symbolic_multi_out(
            "redraft::Part",
            [tensor for tensor in given if tensor is not None],
            dtypes=[x.dtype, cache.dtype],
            shapes=[x.shape, ()],  # nothing reads the cache again, and the signature shapes it
            version=1,
        )
        return y, updated


def _splice(
    graph: ir.Graph, node: ir.Node, part: ir.Graph, prefix: str
) -> tuple[list[ir.Value], list[ir.Value]]:
    """Put `part` in the place of `node`. Return the inputs and outputs that it has besides."""
    inputs, outputs, nodes = list(part.inputs), list(part.outputs), list(part)
    weights = list(part.initializers.values())
    for members in (part.inputs, part.outputs, part.initializers):
        members.clear()
    part.remove(nodes)
    results = [value for inner in nodes for value in inner.outputs]
    renamed: list[ir.Value | ir.Node] = [*weights, *nodes, *results]
    for each in renamed:
        each.name = f"{prefix}{each.name}"
    for weight in weights:
        if weight.name in graph.initializers:
            weight.replace_all_uses_with(graph.initializers[str(weight.name)])
        else:
            graph.initializers.add(weight)
    for inner_input, outer_input in zip(inputs, node.inputs, strict=False):
        assert outer_input is not None
        inner_input.replace_all_uses_with(outer_input)
    taken, given = len(node.inputs), len(node.outputs)
    ir.convenience.replace_nodes_and_values(
        graph, node, [node], nodes, node.outputs, outputs[:given]
    )
    return inputs[taken:], outputs[given:]
