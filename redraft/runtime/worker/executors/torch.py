"""The step run by torch: the reference, and the way on a GPU without TensorRT."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from redraft import backends
from redraft.format.manifest import WEIGHT_SHARDS, Manifest
from redraft.format.paths import for_rust
from redraft.format.tensors import Signature
from redraft.models.layers import Attention, SharedAttention
from redraft.models.spec import UnknownKind, from_json, to_json
from redraft.models.weights import Weights, fill
from redraft.plugins.ops.collectives import AllGather, Collective
from redraft.plugins.triton import triton_works
from redraft.runtime.worker.device import Cpu, Device, Gpu
from redraft.runtime.worker.executors.graphs import CapturedGraph, GraphCache
from redraft.runtime.worker.group import Group
from redraft.runtime.worker.shapes import Bindings
from redraft.step.io import StepInputs
from redraft.step.sampling import ScoredNodes, pick_tokens
from redraft.step.signature import declare
from redraft.step.step import Step, inputs_of, run_by_name

# Each kind of sublayer is compiled for one row and for several, with and without skipping.
_MOST_COMPILATIONS = 64


class TorchExecutor:
    machine = None

    def __init__(
        self,
        manifest: Manifest,
        folder: Path,
        device: Device,
        weights: Weights | None = None,
        *,
        eager: bool = False,
    ) -> None:
        """`weights` take the place of the folder's. `eager` turns off compiling and capturing."""
        self.device = device
        if weights is None:
            weights = _read_weights(manifest, folder, device)
        self.step = fill(Step(from_json(manifest.step)), weights)
        if device.group is not None:
            is_compiled = device.torch_device.type == "cuda"
            _connect_collectives(self.step, device.group, is_compiled)
        # The step returns a tensor for each cache. Most caches are updated in place, but the
        # "fresh" tensors must be copied to their outputs. These are their indices and names.
        caches = [spec for spec in manifest.signature.outputs if spec.role in ("cache", "fresh")]
        self._fresh_outputs = {
            index: spec.name for index, spec in enumerate(caches) if spec.role == "fresh"
        }
        self.graphs: GraphCache | None = None
        has_triton = isinstance(device, Gpu) and triton_works()
        self.skips_padding = has_triton and not self.step.decoder.alibi_heads
        self._compile_settings: Callable[[], AbstractContextManager[object]] = nullcontext
        if isinstance(device, Gpu) and not eager:
            if has_triton:
                compile_layers(self.step)
                compile_tree_logic(self.step)
            # torch keeps this setting by thread, so it is applied around each run.
            self._compile_settings = partial(
                torch._dynamo.config.patch, recompile_limit=_MOST_COMPILATIONS
            )
            self.graphs = GraphCache(device, self._launch_without_graph, self._capture)

    @staticmethod
    def open_device(folder: Path) -> Device:
        return Gpu() if backends.gpu_capability() else Cpu()

    def launch(self, profile: str, tensors: Bindings) -> None:
        if self.graphs is None:
            self.run(tensors)
        else:
            self.graphs.launch(profile, tensors)

    def run(self, tensors: Mapping[str, Tensor]) -> None:
        """Run the step, without a CUDA graph, and write its results to their tensors."""
        with self._compile_settings():
            results, caches = run_by_name(self.step, tensors)
        for index, name in self._fresh_outputs.items():
            tensors[name].copy_(caches[index])
        for name, result in results._asdict().items():
            if result is not None:
                tensors[name].copy_(result)

    def close(self) -> None:
        self.graphs = None

    def _launch_without_graph(self, profile: str, tensors: Bindings) -> None:
        self.run(tensors)

    def _capture(self, profile: str, tensors: Bindings) -> CapturedGraph:
        assert isinstance(self.device, Gpu)
        self.run(tensors)  # the step itself, and the warm-up that a capture needs
        replay = self.device.capture(partial(self.run, tensors))
        return CapturedGraph(replay, keep_alive=tensors)


def _read_weights(manifest: Manifest, folder: Path, device: Device) -> Iterator[tuple[str, Tensor]]:
    """Yield each weight of one graph, on the device, with its name."""
    for name in manifest.files:
        if fnmatch(name, manifest.prefix + WEIGHT_SHARDS):
            # The file is read and not mapped, or overwriting it would change the running engine.
            path = for_rust(folder / name)
            yield from load_file(path, device=str(device.torch_device), backend="pread").items()


def _connect_collectives(step: Step, group: Group, is_compiled: bool) -> None:
    """Give each collective in the step the function that exchanges its tensor among the ranks."""
    for module in step.modules():
        if isinstance(module, Collective):
            exchange = group.all_gather if isinstance(module, AllGather) else group.all_reduce
            module.exchange = torch.compiler.disable(exchange) if is_compiled else exchange


def pick_token(
    logits: Tensor, path: list[int], seq_slot: int, position: int, tensors: Mapping[str, Tensor]
) -> int:
    """Draw a token with the step's own sampler, for one node whose logits [V] the host changed.

    `path` has the tokens from the root to that node, and `position` is where the new token will
    stand in the text. `tensors` has the sampler's inputs for a call with only that pick.
    """
    tokens = torch.tensor([path], device=logits.device)
    nodes = ScoredNodes(
        seq_slots=tokens.new_tensor([seq_slot]),
        positions=tokens.new_tensor([position]),
        tree_tokens=tokens,
        drafted=torch.arange(len(path), device=logits.device)[None] > 0,
    )
    return int(pick_tokens(logits[None], nodes, inputs_of(StepInputs, tensors)))


def declare_signature(manifest: Manifest, folder: Path, graph: Manifest) -> Signature:
    """Return the inputs and outputs that this release's step has for one graph of an engine.

    `graph` is the engine's own `manifest`, or its draft model's.
    """
    try:
        config = from_json(graph.step)
    except UnknownKind as kind:
        problem = f"{folder} has a part that only a newer redraft has ({kind})."
        raise manifest.refusal(folder, problem) from None
    return declare(config, graph.max_batch_size, graph.prompt_chunk, manifest.draft_len)


def for_one_request(graph: Manifest, cache_blocks: int) -> Manifest:
    """Return the manifest of the same step on one rank, with a batch of one request.

    If its cache is paged, it gets `cache_blocks` blocks.
    """
    step = from_json(graph.step)
    step = replace(step, decoder=replace(step.decoder, ranks=1), snapshots=0)
    if step.cache_blocks:
        step = replace(step, cache_blocks=cache_blocks)
    signature = declare(step, 1, graph.prompt_chunk, step.draft_len)
    return replace(graph, step=to_json(step), signature=signature)


def compile_layers(step: Step, **options: Any) -> None:
    """Apply torch.compile, with these options, to what lies between two attention kernels.

    Layers are alike, so each part compiles once, in seconds. The whole step would take minutes for
    every combination of stages.
    """
    layer: Any
    for layer in step.decoder.layers:
        attention = layer.attention
        if isinstance(layer.attention, Attention | SharedAttention):
            attention.project = torch.compile(attention.project, **options)
        else:  # a recurrent layer has no attention kernel, so all of it compiles
            attention.forward = torch.compile(attention.forward, **options)
        layer.feed_forward = torch.compile(layer.feed_forward, **options)


def compile_tree_logic(step: Any, **options: Any) -> None:
    """Apply torch.compile to the parts that are many tiny ops, which then become a few kernels."""
    step.merge_chains = torch.compile(step.merge_chains, **options)
    step.verify = torch.compile(step.verify, **options)
    step.next_tree = torch.compile(step.next_tree, **options)
    if step.drafter is not None and not step.drafter_attends:
        step.drafter.propose = torch.compile(step.drafter.propose, **options)
