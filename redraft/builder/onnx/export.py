"""One torch module as an ONNX graph, in which each node knows its stage."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from redraft.builder.onnx.plain_ops import TRANSLATIONS, PlainOps, as_decomposed
from redraft.format.tensors import TensorSpec
from redraft.quiet import quiet_libraries

OPSET = 24
STAGE_KEY = "stage"  # in a node's metadata
_WRAPPER_PREFIX = "module."  # what _ListWrapper puts before a weight's name

# Calls a module with the tensors of a graph's inputs, by name, and lists the graph's outputs.
Run = Callable[[Any, Mapping[str, Tensor]], list[Tensor]]


class _ListWrapper(nn.Module):
    """Gives a module the flat list of tensors that an exported graph takes."""

    def __init__(self, module: nn.Module, run: Run, names: list[str]) -> None:
        super().__init__()
        self.module = module
        self._run = run
        self._names = names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        with PlainOps():
            return self._run(self.module, dict(zip(self._names, tensors, strict=True)))


def trace(
    module: nn.Module, run: Run, inputs: Sequence[TensorSpec], outputs: list[str]
) -> ir.Model:
    """The graph of `run(module, inputs by name)`. Its initializers have names and no data."""
    with quiet_libraries(), torch.fx.traceback.preserve_node_meta():
        program = _to_onnx(_export(module, run, inputs), inputs, outputs)
        for weight in list(program.model.graph.initializers.values()):
            weight.const_value = None
            weight.name = str(weight.name).removeprefix(_WRAPPER_PREFIX)
        # onnxscript's pattern rewrites would double the time, and each back end has its own.
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    _note_stages(program.model.graph, program.exported_program)
    return program.model


def _export(module: nn.Module, run: Run, inputs: Sequence[TensorSpec]) -> ExportedProgram:
    """Trace the module with torch.export, so that every named axis of `inputs` is dynamic."""
    axes = dict.fromkeys(axis for spec in inputs for axis in spec.axes if isinstance(axis, str))
    # The examples' sizes are distinct and above 1, so torch ties no two together and fixes none.
    sizes = {axis: size for size, axis in enumerate(axes, start=2)}
    dims = {axis: Dim(axis) for axis in axes}
    dynamic_shapes = [
        {index: dims[axis] for index, axis in enumerate(spec.axes) if isinstance(axis, str)}
        for spec in inputs
    ]
    # Tracing reads no values, so these tensors take address space but no memory.
    module.to_empty(device="cpu")
    examples = [torch.empty(spec.shape(sizes), dtype=getattr(torch, spec.dtype)) for spec in inputs]
    return torch.export.export(
        _ListWrapper(module, run, [spec.name for spec in inputs]).eval(),
        (examples,),
        dynamic_shapes=(dynamic_shapes,),
        prefer_deferred_runtime_asserts_over_guards=True,
    )


def _to_onnx(
    exported: ExportedProgram, inputs: Sequence[TensorSpec], outputs: list[str]
) -> torch.onnx.ONNXProgram:
    """Translate a program to ONNX, without the exporter's slow decomposition if that works."""
    convert = partial(
        torch.onnx.export,
        input_names=[spec.name for spec in inputs],
        output_names=outputs,
        opset_version=OPSET,
        optimize=False,
        verbose=False,
    )
    try:
        program = convert(as_decomposed(exported), custom_translation_table=TRANSLATIONS)
    except torch.onnx.OnnxExporterError:  # it has some other op that must be decomposed
        program = convert(exported)
    assert program is not None
    return program


def _note_stages(graph: ir.Graph, exported: Any) -> None:
    """Carry each node's stage over from torch's graph. One that has none takes the last one's."""
    stages = {node.name: node.meta.get("custom", {}).get("stage") for node in exported.graph.nodes}
    stage = "tree"
    for node in graph:
        # The last of an ONNX node's scopes is the name of the torch node that it came from.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
        stage = stages.get(scopes[-1]) or stage
        node.metadata_props.clear()
        node.metadata_props[STAGE_KEY] = stage
