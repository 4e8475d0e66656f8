"""Calls of a graph of format 1 or 2, which takes B rows of N tokens each.

That is a packed call whose rows all have one size. Either the host feeds every row, or every row
verifies its tree, so a prompt has its calls to itself. In the shape of a fed call, `nodes` is 0.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from redraft.format.manifest import Manifest
from redraft.format.tensors import Signature
from redraft.runtime.worker.batch import Batch
from redraft.runtime.worker.buffers import Buffer, StepBuffers, Values, allocate
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.input_builder import InputBuilder, Layout
from redraft.runtime.worker.kv_cache.cache import KVCache, LinearCache
from redraft.runtime.worker.shapes import (
    Padding,
    Shape,
    over_all_rows_or_none,
    powers_of_two,
    round_up,
)


class RowPadding(Padding):
    """Every row is padded to the widest, and each stage runs over whole rows."""

    def __init__(self, manifest: Manifest, device: Device, skips_padding: bool) -> None:
        super().__init__(manifest, device, skips_padding)
        every_width = list(range(1, self.max_nodes + 1))
        self.widths = every_width if self.exact else powers_of_two(self.max_nodes)

    def pad(self, shape: Shape) -> Shape:
        batch = shape.batch
        width = shape.width
        context = shape.context
        is_prompt = shape.nodes == 0 and shape.kind != "draft"
        if not is_prompt:
            batch = round_up(batch, self.batches)
            width = round_up(width, self.widths)
            # The context must hold each row's padding too, in any wider shape that is borrowed.
            context += (width if self.exact else self.max_nodes) - 1
        stages = shape.stages
        if not self.empty_stages:
            stages = self.every_stage(batch, batch)
        elif not self.exact:
            stages = over_all_rows_or_none(stages, batch, batch)
        has_every_logit = shape.nodes > 0 or shape.kind == "score"
        return shape._replace(
            batch=batch,
            tokens=batch * width,
            width=width,
            nodes=width if shape.nodes else 0,
            scored=batch * width if has_every_logit else batch,
            context=round_up(context, self.contexts),
            stages=stages,
            profile="prompt" if is_prompt else self._batch_profile(batch, width),
            repeats=not is_prompt and not self.exact,
        )

    def axes(self, shape: Shape) -> dict[str, int]:
        return super().axes(shape) | {
            "width": self._profiles[shape.profile]["width"].max,  # of the buffers of the trees
            "nodes": shape.width,
            "scored": shape.scored // shape.batch,
            "fed": 0 if shape.nodes else 1,  # no axis of the graph: it is for RowBuffers
        }


class RowBuffers(StepBuffers):
    """Tokens that are fed take the place of the trees, each as a chain."""

    def __init__(self, signature: Signature, device: Device) -> None:
        super().__init__(signature, device, also_uploaded=[signature.tensors["flat_tokens"]])
        widths = {profile["width"].max for profile in signature.profiles.values()}
        self._chain_inputs = {width: _chain_inputs(width, signature, device) for width in widths}

    def _tree_inputs(self, sizes: Mapping[str, int]) -> dict[str, Buffer]:
        return self._chain_inputs[sizes["width"]] if sizes["fed"] else super()._tree_inputs(sizes)


class RowInputBuilder(InputBuilder):
    """A row that sits out, or pads the batch, runs one node whose result is dropped."""

    def layout(self, batch: Batch, pick_counts: list[int], shape: Shape) -> Layout:
        rows = range(len(batch.sizes))
        scored = shape.scored // shape.batch
        return Layout(
            starts=[row * shape.width for row in rows],
            first_logits=[row * scored for row in rows],
            logit_counts=[scored] * len(rows),
        )

    def _sampler_rows(self, batch: Batch, pick_counts: list[int]) -> dict[str, Sequence[int]]:
        return self._stages_of_picks(batch, [1] * len(pick_counts))

    def _token_inputs(self, batch: Batch, layout: Layout, shape: Shape) -> dict[str, Values]:
        sizes = np.ones(shape.batch, np.int64)
        sizes[: len(batch.sizes)] = np.maximum(batch.sizes, 1)
        inputs: dict[str, Values] = {"tree_sizes": sizes}
        if shape.nodes or shape.kind == "score":
            inputs["logit_rows"] = np.tile(np.arange(shape.width), shape.batch)
        else:
            inputs["logit_rows"] = sizes - 1

        next_tokens = np.full(shape.batch, -1)
        if not shape.nodes:
            width = self._profiles[shape.profile]["width"].max
            flat_tokens = np.zeros((shape.batch, width), np.int64)
            for row, (tokens, next_token) in batch.feeds.items():
                flat_tokens[row, : len(tokens)] = tokens
                next_tokens[row] = -1 if next_token is None else next_token
            inputs["flat_tokens"] = flat_tokens.ravel()
        if "next_tokens" in self._input_names:
            inputs["next_tokens"] = next_tokens
        return inputs

    def _mask_entries(self, layout: Layout, mask_rows: Values, shape: Shape) -> Values:
        every_row = super()._mask_entries(layout, np.arange(shape.scored), shape)
        return np.reshape(every_row, (shape.batch, -1))[mask_rows].ravel()


def clear_padded_rows(cache: KVCache, batch: Batch, shape: Shape, finite: list[bool]) -> None:
    """Zero what a row with no tokens wrote, if that overflowed and would spoil the row's text."""
    if all(finite) or not isinstance(cache, LinearCache):
        return
    for index, is_finite in enumerate(finite):
        has_tokens = index < len(batch.sizes) and batch.sizes[index] > 0
        if not is_finite and not has_tokens:
            row = shape.first_row + index
            cache.clear_row(row, kept=cache.lengths[row])


def _chain_inputs(width: int, signature: Signature, device: Device) -> dict[str, Buffer]:
    """Return the tree inputs for rows of `width` tokens in which each follows the one before.

    Their depths count up, and their mask is a lower triangle.
    """
    depths = allocate(signature.tensors["position_offsets"], signature, device)
    depths.flat.copy_(torch.arange(len(depths.flat)) % width)
    mask = allocate(signature.tensors["tree_mask"], signature, device)
    triangle = torch.ones(width, width, dtype=torch.bool).tril().flatten()
    mask.flat.copy_(triangle[torch.arange(len(mask.flat)) % width**2])
    return {"position_offsets": depths, "tree_mask": mask}
