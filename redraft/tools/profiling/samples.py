"""Realistic inputs for one prompt step and one decode step, made without running the engine."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import cycle, islice
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Batch, Chain, Place
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.shapes import Bindings


class Sample(NamedTuple):
    name: str
    profile: str
    tensors: Bindings
    axes: dict[str, int]


class Load(NamedTuple):
    """Of the decode step."""

    batch_size: int
    context: int
    nodes: int


class _Binder:
    """An executor that launches nothing."""

    graphs = machine = None
    profile: str
    tensors: Bindings

    def __init__(self, device: Device) -> None:
        self.device = device

    def launch(self, profile: str, tensors: Bindings) -> None:
        self.profile, self.tensors = profile, tensors

    def close(self) -> None:
        pass


def samples(
    manifest: Manifest, device: Device, text: list[int], load: Load, *, will_run: bool
) -> Iterator[Sample]:
    """One request's last chunk, and then a tree for each request. `text` is repeated to fill the
    context. The two share buffers, so use each before taking the next."""
    batch_size, context, nodes = load
    binder = _Binder(device)
    runner = Runner(manifest, binder)
    rows = [*range(batch_size)]
    drafted = rows if "draft_rows" in manifest.signature.tensors else []
    count = blocks_per_request(manifest, context)
    blocks = [range(1 + row * count, 1 + (row + 1) * count) for row in rows]

    def sample(name: str) -> Sample:
        _fill_caches(manifest, binder.tensors, every_layer=will_run)
        axes = runner.padding.axes(binder.tensors.shape)
        return Sample(name, binder.profile, binder.tensors, axes)

    start = max(context - manifest.prompt_chunk, 0)
    chunk = [*islice(cycle(text), start, context)]
    fed = ([Place(0, blocks[0], start)], [0], [len(chunk)], [chunk])
    runner.submit(Batch("prefill", *fed, draft_rows=drafted[:1]))
    device.synchronize()  # before the next call's upload
    yield sample("prompt")

    depths, mask = _tree(manifest.max_nodes, manifest.draft_len)
    scores = [-0.5 * node for node in range(manifest.max_nodes)]
    match = Chain(
        [*islice(cycle(text[::-1]), manifest.draft_len)],
        [-0.7 * (depth + 1) for depth in range(manifest.draft_len)],
    )
    batch = Batch(
        "decode",
        places=[Place(row, blocks[row], context) for row in rows],
        seq_slots=rows,
        sizes=[nodes] * batch_size,
        draft_rows=drafted,
        chains={row: [match] for row in rows} if nodes > 1 else {},
        node_scores=[scores] * batch_size,
    )
    runner.submit(batch)
    tensors, words = binder.tensors, [*dict.fromkeys([*text, *range(manifest.vocab_size)])]
    tensors["flat_tokens"].copy_(torch.tensor([*islice(cycle(words), manifest.max_nodes)]))
    tensors["position_offsets"].copy_(torch.tensor(depths))
    tensors["tree_mask"].copy_(mask)
    yield sample("decode")


def blocks_per_request(manifest: Manifest, context: int) -> int:
    return math.ceil((context + manifest.lookahead) / manifest.block_size)


def _fill_caches(manifest: Manifest, tensors: Bindings, *, every_layer: bool) -> None:
    """Any values will do for the timing, but for zeros, which a GPU multiplies at less power.

    Of the caches of one size, only the first is written to a file."""
    caches = [tensors[spec.name] for spec in manifest.signature.inputs if spec.role == "cache"]
    if not every_layer:
        caches = [*{tensor.numel(): tensor for tensor in reversed(caches)}.values()]
    noise = cache(lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    for tensor in caches:
        tensor.copy_(noise(tensor.shape[2:]).to(tensor.device))


def _tree(nodes: int, draft_len: int) -> tuple[list[int], Tensor]:
    """The beams in turn, each from the root down. Its depths and its ancestor mask."""
    depths, mask = [0], torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        depths.append(1 + (node - 1) % draft_len)
        mask[node] |= mask[node - 1 if depths[-1] > 1 else 0]
    return depths, mask
