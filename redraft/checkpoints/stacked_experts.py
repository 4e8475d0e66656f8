"""Showing a tensor that holds all of a layer's experts as one tensor for each of their matrices."""

import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from redraft.checkpoints.tensor_files import StoredTensor

_STACKED = re.compile(
    r"(?P<experts>.*\.experts)\.(?P<stack>gate_up_proj|down_proj)"
    r"(?P<suffix>|_bias|_blocks|_scales|_scale_inv)"
)


def unstacked(stored: dict[str, StoredTensor], *, interleaved: bool) -> dict[str, StoredTensor]:
    """Replace each entry such as experts.gate_up_proj with experts.0.gate_proj.weight and the rest.

    Nothing is read: each new entry knows how to cut itself out of the stacked tensor. A stack of
    matrices is [E, out, in], with the gate's outputs first. If `interleaved`, the outputs of gate
    and up alternate, and a stack of float matrices is [E, in, out].
    """
    tensors = {}
    for name, tensor in stored.items():
        match = _STACKED.fullmatch(name)
        if match and _has_expert_axis(tensor, match["suffix"]):
            tensors.update(_split(tensor, match, interleaved=interleaved))
        else:
            tensors[name] = tensor
    return tensors


def rows_by_projection(stack: str, rows: int, *, interleaved: bool) -> dict[str, slice]:
    """Return the part of an expert's `rows` in this stack that each of its projections has."""
    if stack == "down_proj":
        return {"down_proj": slice(None)}
    if interleaved:
        return {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    return {"gate_proj": slice(rows // 2), "up_proj": slice(rows // 2, None)}


def _has_expert_axis(tensor: StoredTensor, suffix: str) -> bool:
    # The matrices themselves have no suffix. A bias or a scale may have only one axis of its own.
    return len(tensor.shape) >= (2 if suffix else 3)


def _split(
    stacked: StoredTensor, name: re.Match[str], *, interleaved: bool
) -> dict[str, StoredTensor]:
    """Return an entry for each projection of each expert."""
    suffix = name["suffix"]
    kind = "bias" if suffix == "_bias" else f"weight{suffix}"
    projections = rows_by_projection(name["stack"], stacked.shape[1], interleaved=interleaved)
    transposed = interleaved and not suffix
    shape_only = torch.empty(stacked.shape, device="meta")
    parts = {}
    for expert in range(stacked.shape[0]):
        for projection, rows in projections.items():
            cut = partial(_cut, expert=expert, rows=rows, transposed=transposed)
            part = replace(stacked, shape=tuple(cut(shape_only).shape), cut=cut)
            parts[f"{name['experts']}.{expert}.{projection}.{kind}"] = part
    return parts


def _cut(stacked: Tensor, *, expert: int, rows: slice, transposed: bool) -> Tensor:
    matrix = stacked[expert].t() if transposed else stacked[expert]
    return matrix[rows]
