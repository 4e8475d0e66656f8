"""One torch module as an ONNX graph, in which each node knows its stage."""

import ast
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import optimizer
from torch import Tensor, nn
from torch.export import Dim

from redraft.builder.onnx.plain_ops import TRANSLATIONS, PlainOps, as_decomposed
from redraft.format.tensors import TensorSpec
from redraft.quiet import quiet_libraries

OPSET = 24
STAGE_KEY = "stage"  # in a node's metadata
FLAT_ROWS = "batch * nodes"  # an axis
_ROOT = "module."  # the prefix that _Flat gives to a weight's name

Run = Callable[[Any, Mapping[str, Tensor]], list[Tensor]]


class _Flat(nn.Module):
    def __init__(self, module: nn.Module, run: Run, names: list[str]) -> None:
        super().__init__()
        self.module, self._run, self._names = module, run, names

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        with PlainOps():
            return self._run(self.module, dict(zip(self._names, tensors, strict=True)))


def trace(
    module: nn.Module, run: Run, inputs: Sequence[TensorSpec], outputs: list[str]
) -> ir.Model:
    """The graph of `run(module, inputs by name)`. Its initializers have names and no data."""
    names = dict.fromkeys(axis for spec in inputs for axis in spec.axes if isinstance(axis, str))
    # Distinct sizes above 1, so that torch ties no two axes together and fixes none.
    sizes = {name: size for size, name in enumerate(names, start=2)}
    sizes[FLAT_ROWS] = sizes["batch"] * sizes["nodes"]
    dims = {name: Dim.DYNAMIC if name == FLAT_ROWS else Dim(name) for name in names}
    # Tracing reads no values, so these tensors take address space but no memory.
    module.to_empty(device="cpu")
    examples = [torch.empty(spec.shape(sizes), dtype=getattr(torch, spec.dtype)) for spec in inputs]
    dynamic = [
        {i: dims[a] for i, a in enumerate(spec.axes) if isinstance(a, str)} for spec in inputs
    ]
    with quiet_libraries(), torch.fx.traceback.preserve_node_meta():
        exported = torch.export.export(
            _Flat(module, run, [spec.name for spec in inputs]).eval(),
            (examples,),
            dynamic_shapes=(dynamic,),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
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
        except torch.onnx.OnnxExporterError:  # it has some other op that must be broken up
            program = convert(exported)
        assert program is not None
        for weight in list(program.model.graph.initializers.values()):
            weight.const_value, weight.name = None, str(weight.name).removeprefix(_ROOT)
        # onnxscript's pattern rewrites would double the time, and each back end has its own.
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    _note_stages(program.model.graph, program.exported_program)
    return program.model


def _note_stages(graph: ir.Graph, exported: Any) -> None:
    """Carry each node's stage over from torch's graph. One that has none takes the last one's."""
    stages = {node.name: node.meta.get("custom", {}).get("stage") for node in exported.graph.nodes}
    stage = "tree"
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "['']"))
        stage = stages.get(scopes[-1]) or stage
        node.metadata_props.clear()
        node.metadata_props[STAGE_KEY] = stage
