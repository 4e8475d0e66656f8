"""Realistic inputs for one prompt step and one decode step, made without running the engine."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Batch, Chains, Feed, Place
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.shapes import Bindings


class SampleStep(NamedTuple):
    name: str  # "prompt" or "decode"
    profile: str  # the optimization profile that it runs in
    tensors: Bindings
    axes: dict[str, int]  # the size of each dynamic axis


class DecodeLoad(NamedTuple):
    """The size of the decode step that is profiled."""

    batch_size: int
    context: int  # the tokens that each request has in its cache
    nodes: int


class _RecordingExecutor:
    """An executor that launches nothing, and only keeps what it was last asked to launch."""

    graphs = None
    machine = None
    skips_padding = True
    profile: str
    tensors: Bindings

    def __init__(self, device: Device) -> None:
        self.device = device

    def launch(self, profile: str, tensors: Bindings) -> None:
        self.profile = profile
        self.tensors = tensors

    def close(self) -> None:
        pass


def sample_steps(
    manifest: Manifest, device: Device, text: list[int], load: DecodeLoad, *, will_run: bool
) -> Iterator[SampleStep]:
    """Yield the inputs of one request's last prefill chunk, and then those of a decode step.

    The runtime's own runner prepares them, from the tokens of `text`. The two steps share buffers,
    so use the first before taking the second. Without `will_run`, they are only fit to be saved.
    """
    executor = _RecordingExecutor(device)
    runner = Runner(manifest, executor)

    def recorded_step(name: str) -> SampleStep:
        _fill_caches(manifest, executor.tensors, every_layer=will_run)
        axes = runner.padding.axes(executor.tensors.shape)
        return SampleStep(name, executor.profile, executor.tensors, axes)

    runner.submit(_prefill_batch(manifest, text, load.context))
    device.synchronize()  # This upload must end before the next one begins.
    yield recorded_step("prompt")

    runner.submit(_decode_batch(manifest, text, load))
    _write_draft_tree(manifest, executor.tensors, text)
    yield recorded_step("decode")


def blocks_per_request(manifest: Manifest, context: int) -> int:
    return math.ceil((context + manifest.lookahead) / manifest.block_size)


def _prefill_batch(manifest: Manifest, text: list[int], context: int) -> Batch:
    """The last chunk of a prompt of `context` tokens."""
    start = max(context - manifest.prompt_chunk, 0)
    chunk = _repeated(text, context)[start:]
    place = Place(0, _blocks_of_row(manifest, 0, context), start)
    batch = Batch.of_feed(place, seq_slot=0, feed=Feed(chunk))
    return batch._replace(draft_rows=[0] if _drafts_in_graph(manifest) else [])


def _decode_batch(manifest: Manifest, text: list[int], load: DecodeLoad) -> Batch:
    """A tree for each request. If it has room for drafts, a chain from the host is merged in."""
    rows = list(range(load.batch_size))
    places = [Place(row, _blocks_of_row(manifest, row, load.context), load.context) for row in rows]
    shape = (load.batch_size, manifest.chains, manifest.draft_len)
    chains = Chains(
        tokens=np.full(shape, _repeated(text[::-1], manifest.draft_len), np.int64),
        scores=np.full(shape, -0.7 * np.arange(1, manifest.draft_len + 1)),
        node_scores=np.tile(-0.5 * np.arange(manifest.max_nodes), (load.batch_size, 1)),
    )
    return Batch(
        places=places,
        seq_slots=rows,
        sizes=[load.nodes] * load.batch_size,
        draft_rows=rows if _drafts_in_graph(manifest) else [],
        chain_rows=rows if load.nodes > 1 else [],
        chains=chains,
    )


def _write_draft_tree(manifest: Manifest, tensors: Bindings, text: list[int]) -> None:
    """Write the tree that an earlier step would have drafted: separate beams from one root."""
    nodes = manifest.max_nodes
    depths = [0]
    ancestor_mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        depth = 1 + (node - 1) % manifest.draft_len
        parent = 0 if depth == 1 else node - 1
        depths.append(depth)
        ancestor_mask[node] |= ancestor_mask[parent]
    distinct_tokens = list(dict.fromkeys([*text, *range(manifest.vocab_size)]))
    tensors["flat_tokens"].copy_(torch.tensor(_repeated(distinct_tokens, nodes)))
    tensors["position_offsets"].copy_(torch.tensor(depths))
    tensors["tree_mask"].copy_(ancestor_mask)


def _fill_caches(manifest: Manifest, tensors: Bindings, *, every_layer: bool) -> None:
    """Fill the KV caches with noise. Zeros would mislead, as a GPU multiplies them at less power.

    Without `every_layer`, only the first cache of each size is filled, since only it is saved.
    """
    noise_by_shape: dict[torch.Size, Tensor] = {}
    filled_sizes = set()
    caches = [tensors[spec.name] for spec in manifest.signature.inputs if spec.role == "cache"]
    for cache in caches:
        if cache.numel() in filled_sizes and not every_layer:
            continue
        shape = cache.shape[2:]
        if shape not in noise_by_shape:
            noise_by_shape[shape] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        cache.copy_(noise_by_shape[shape].to(cache.device))
        filled_sizes.add(cache.numel())


def _blocks_of_row(manifest: Manifest, row: int, context: int) -> range:
    """The blocks of the paged cache that a row gets. Block 0 belongs to no request."""
    count = blocks_per_request(manifest, context)
    first = 1 + row * count
    return range(first, first + count)


def _drafts_in_graph(manifest: Manifest) -> bool:
    return "draft_rows" in manifest.signature.tensors


def _repeated(tokens: Sequence[int], length: int) -> list[int]:
    """`tokens` over and over, cut off at `length`."""
    return list(islice(cycle(tokens), length))
