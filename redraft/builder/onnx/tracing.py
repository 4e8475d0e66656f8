"""The step as an ONNX graph with no weights in it, and with its plugin ops not yet lowered.

Tracing is the slow part of an export, so the step is traced in parts: the frame around the decoder,
the decoder around its layers, and one layer of each kind. A part is at first a placeholder node in
the part around it, and its graph is then spliced in.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor, nn

from redraft.builder.onnx.trace_cache import trace
from redraft.format.tensors import Signature, TensorSpec
from redraft.models.decoder import SUBLAYERS, Decoded, Decoder, DecoderConfig, LayerSpec
from redraft.models.forward_context import CONTEXT_TENSORS, DecoderInputs, ForwardContext
from redraft.models.layers import AttentionSpec
from redraft.plugins.context import Packing
from redraft.step.config import LAYER_CACHE, LAYER_STATE, StepConfig
from redraft.step.signature import cache_tensors
from redraft.step.step import Step, caches_of, inputs_of, run_by_name

# What the frame computes and hands to the decoder. No trace reads the last argument, a role.
_NODES = (
    TensorSpec("tokens", "int64", ("tokens",), "result"),
    TensorSpec("depths", "int64", ("tokens",), "result"),
    TensorSpec("mask", "bool", ("tokens", "width"), "result"),
)
_PACKING = (
    TensorSpec("starts", "int64", ("batch",), "result"),
    TensorSpec("sizes", "int64", ("batch",), "result"),
    TensorSpec("rows", "int64", ("tokens",), "result"),
    TensorSpec("offsets", "int64", ("tokens",), "result"),
    TensorSpec("grid", "int64", ("batch", "width"), "result"),
)
# The step's inputs that go straight to the decoder, and not through its placeholder.
_DECODER_ONLY = {"context_slots", *DecoderInputs._field_defaults}


def trace_step(config: StepConfig, signature: Signature) -> ir.Model:
    """Trace the whole step. Its initializers are named as in its state dict, and hold no data."""
    decoder = _trace_decoder(config, signature).graph
    _splice_layers(decoder, config)

    model = _trace_frame(config, signature)
    graph = model.graph
    (placeholder,) = _placeholders(graph)
    unbound = _splice(graph, placeholder, decoder, prefix="decoder.")

    frame_values = {str(value.name): value for value in (*graph.inputs, *graph.outputs)}
    for name, value in unbound.inputs.items():
        if name in frame_values:  # the frame has this input too, so the two become one
            value.replace_all_uses_with(frame_values[name])
    values = unbound.inputs | frame_values | unbound.outputs
    graph.inputs.clear()
    graph.inputs.extend(_as_declared(values, signature.inputs))
    graph.outputs.clear()
    graph.outputs.extend(_as_declared(values, signature.outputs))
    for spec in signature.outputs:
        if spec.role == "cache":  # the lowering of an op that reads it asks for its sizes
            values[spec.name].shape = ir.Shape(spec.axes)
    return model


def _as_declared(values: Mapping[str, ir.Value], specs: Sequence[TensorSpec]) -> list[ir.Value]:
    """The values of `specs`, in order. Those that a splice has renamed get their names back."""
    for spec in specs:
        values[spec.name].name = spec.name
    return [values[spec.name] for spec in specs]


def _splice_layers(decoder: ir.Graph, config: StepConfig) -> None:
    """Replace each layer's placeholder with its graph. Equal layers are traced once."""
    traced: dict[tuple[LayerSpec, tuple[str, ...]], ir.Graph] = {}
    layers = zip(_placeholders(decoder), config.decoder.layers, strict=True)
    for index, (placeholder, spec) in enumerate(layers):
        if isinstance(spec.attention, AttentionSpec):  # a window is in the mask, not in the layer
            spec = replace(spec, attention=replace(spec.attention, window=None))
        skippable = tuple(
            sublayer for sublayer in SUBLAYERS if f"{sublayer}.{index}" in config.decoder.skippable
        )
        kind = (spec, skippable)
        if kind not in traced:
            traced[kind] = _trace_layer(config, spec, skippable).graph
        _splice(decoder, placeholder, traced[kind].clone(), prefix=f"layers.{index}.")


def _trace_frame(config: StepConfig, signature: Signature) -> ir.Model:
    """Trace the frame: the LM head, sampling, verification and drafting, around a placeholder for
    the decoder."""
    step = Step(config)
    step.add_module("decoder", _DecoderPlaceholder(step.decoder))
    left_out = {*_DECODER_ONLY, "layer_states"}
    # Without the layers' caches, models of any depth can share this trace.
    if not (config.drafter and config.drafter.model_caches):
        left_out |= {*config.layer_caches, *_layer_cache_outputs(config, signature)}
    if config.drafter and config.drafter.has_attention:
        left_out -= {"context_slots", "block_table"}
    else:
        step.block_size = 0  # it is not read, and would keep engines from sharing this trace
    inputs = [spec for spec in signature.inputs if spec.name not in left_out]
    outputs = [spec.name for spec in signature.outputs if spec.name not in left_out]
    return trace(step, _run_frame, inputs, outputs)


def _run_frame(step: Any, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    outputs, caches = run_by_name(step, tensors)
    return [*(output for output in outputs if output is not None), *caches]


def _trace_decoder(config: StepConfig, signature: Signature) -> ir.Model:
    """Trace the decoder with a placeholder for each of its layers."""
    decoder = Step(config).decoder
    decoder.layers = nn.ModuleList(_LayerPlaceholder() for _ in decoder.layers)
    # The placeholder's inputs and outputs come first, in its order.
    inputs = [*_NODES, *_PACKING, signature.tensors["cache_lengths"]]
    inputs += [spec for spec in signature.inputs if spec.name in _DECODER_ONLY]
    # The decoder only passes the caches on, so their real shapes do not matter here.
    inputs += [replace(signature.tensors[name], axes=("cached",)) for name in config.layer_caches]
    taps = [f"tap_{index}" for index in range(len(decoder.taps))]
    outputs = ["hidden", *taps, *_layer_cache_outputs(config, signature), "layer_states"]
    return trace(decoder, _run_decoder, inputs, outputs)


def _run_decoder(decoder: Any, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    caches = caches_of(tensors, LAYER_CACHE, LAYER_STATE)
    inputs = inputs_of(DecoderInputs, tensors)._replace(packing=inputs_of(Packing, tensors))
    decoded = decoder(inputs, caches)
    return [decoded.hidden, *decoded.taps, *decoded.caches, decoded.layer_states]


def _trace_layer(config: StepConfig, spec: LayerSpec, skippable: tuple[str, ...]) -> ir.Model:
    """Trace one layer. `skippable` names those of its sublayers that a draft can skip."""
    one_layer = replace(
        config.decoder, layers=(spec,), skippable=tuple(f"{name}.0" for name in skippable)
    )
    (layer,) = Step(replace(config, decoder=one_layer)).decoder.layers
    x = TensorSpec("x", config.dtype, ("tokens", one_layer.hidden_size), "result")
    context = _context_specs(config, one_layer)
    cache_spec = spec.split(one_layer.ranks).attention.cache
    cache, added = cache_tensors("cache", cache_spec, config.dtype, "cache_rows", "cached")
    if spec.shares_layer is not None and spec.full.int8_cache:
        context.append(replace(added, name="shared_codes"))
    return trace(layer, _run_layer, [x, *context, cache], ["y", "updated"])


def _context_specs(config: StepConfig, one_layer: DecoderConfig) -> list[TensorSpec]:
    """The tensors in the ForwardContext of the only layer of `one_layer`, in their order."""
    is_recurrent = one_layer.is_hybrid  # a hybrid has a recurrent layer, and this one has no other
    attended = "width" if is_recurrent else "context"
    specs = [*_PACKING, TensorSpec("lengths", "int64", ("batch",), "upload")]
    if one_layer.alibi:  # the mask is a bias, which differs between the heads
        heads = one_layer.attentions[0].heads // one_layer.ranks
        bias_axes = ("tokens", heads, attended)
        specs.append(TensorSpec("mask", config.dtype, bias_axes, "result"))
    else:
        specs.append(TensorSpec("mask", "bool", ("tokens", 1, attended), "result"))
    if one_layer.rotary_size:
        axes = ("tokens", one_layer.rotary_size // 2)
        specs.append(TensorSpec("cos", config.dtype, axes, "result"))
        specs.append(TensorSpec("sin", config.dtype, axes, "result"))
    if config.cache_blocks and not is_recurrent:
        specs.append(TensorSpec("slots", "int64", ("batch", "context"), "result"))
    if config.decoder.skippable:
        specs.append(TensorSpec("skippable_rows", "int64", ("unskipped",), "range"))
    if one_layer.layer_embeddings:
        axes = ("tokens", one_layer.layer_embeddings.size)
        specs.append(TensorSpec("layer_embeds", config.dtype, axes, "result"))
    return sorted(specs, key=lambda spec: CONTEXT_TENSORS.index(spec.name))


def _run_layer(layer: Any, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    y, updated = layer(tensors["x"], ForwardContext.from_named_tensors(tensors), tensors["cache"])
    return [y, updated]


def _layer_cache_outputs(config: StepConfig, signature: Signature) -> list[str]:
    """The names of the outputs that update the layers' caches."""
    caches = config.layer_caches
    return [spec.name for spec in signature.outputs if spec.feeds in caches]


class _DecoderPlaceholder(nn.Module):
    """Exports one node in the place of the decoder. It keeps the embedding and the LM head, which
    the frame calls itself."""

    logits = Decoder.logits

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.embedding = decoder.embedding
        self.head = decoder.head
        self.soft_cap = decoder.soft_cap
        self.gather = decoder.gather
        self.output_count = 1 + len(decoder.taps)

    def forward(self, inputs: DecoderInputs, caches: Sequence[Tensor]) -> Decoded:
        """`caches` is empty, unless the frame reads the model's caches itself."""
        table = self.embedding.weight
        tokens = inputs.tokens.shape[0]
        # For an int8 cache a layer returns its tokens' codes, and for any other the cache itself.
        cache_shapes = [
            (tokens, cache.shape[1], cache.shape[3]) if cache.dtype == torch.int8 else cache.shape
            for cache in caches
        ]
        outputs = torch.onnx.ops.symbolic_multi_out(
            "redraft::Placeholder",
            (inputs.tokens, inputs.depths, inputs.mask, *inputs.packing, inputs.cache_lengths),
            dtypes=[table.dtype] * self.output_count + [cache.dtype for cache in caches],
            shapes=[*[(tokens, table.shape[1])] * self.output_count, *cache_shapes],
            version=1,
        )
        hidden, *taps = outputs[: self.output_count]
        return Decoded(hidden, taps, layer_states=None, caches=list(outputs[self.output_count :]))


class _LayerPlaceholder(nn.Module):
    """Exports one node in the place of a layer."""

    def forward(self, x: Tensor, context: ForwardContext, cache: Tensor) -> tuple[Tensor, Tensor]:
        y, updated = torch.onnx.ops.symbolic_multi_out(
            "redraft::Placeholder",
            [x, *context.named_tensors().values(), cache],
            dtypes=[x.dtype, cache.dtype],
            shapes=[x.shape, ()],  # the cache is only passed on, and the signature shapes it
            version=1,
        )
        return y, updated


def _placeholders(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if (node.domain, node.op_type) == ("redraft", "Placeholder")]


class _Unbound(NamedTuple):
    """A part's inputs and outputs beyond those of its placeholder, by their names in the part."""

    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]


def _splice(graph: ir.Graph, placeholder: ir.Node, part: ir.Graph, prefix: str) -> _Unbound:
    """Move the nodes and weights of `part` into `graph`, with `prefix` before their names.

    The part's first inputs and outputs take the places of the placeholder's, in order.
    """
    inputs = list(part.inputs)
    outputs = list(part.outputs)
    nodes = list(part)
    weights = list(part.initializers.values())
    bound_outputs = outputs[: len(placeholder.outputs)]
    unbound = _Unbound(
        inputs={str(value.name): value for value in inputs[len(placeholder.inputs) :]},
        outputs={str(value.name): value for value in outputs[len(placeholder.outputs) :]},
    )

    # A node or a value can belong to only one graph.
    part.inputs.clear()
    part.outputs.clear()
    part.initializers.clear()
    part.remove(nodes)

    for node in nodes:
        node.name = f"{prefix}{node.name}"
        for value in node.outputs:
            value.name = f"{prefix}{value.name}"
    for weight in weights:
        name = f"{prefix}{weight.name}"
        weight.name = name
        if name in graph.initializers:  # such as the embedding, which a drafter reads too
            weight.replace_all_uses_with(graph.initializers[name])
        else:
            graph.initializers.add(weight)
    for inner_input, outer_input in zip(inputs, placeholder.inputs, strict=False):
        assert outer_input is not None
        inner_input.replace_all_uses_with(outer_input)
    ir.convenience.replace_nodes_and_values(
        graph,
        insertion_point=placeholder,
        old_nodes=[placeholder],
        new_nodes=nodes,
        old_values=placeholder.outputs,
        new_values=bound_outputs,
    )
    return unbound
