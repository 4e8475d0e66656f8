"""The step run by torch: the reference, and the way on a GPU without TensorRT."""

from collections.abc import Callable, Mapping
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
from redraft.format.manifest import FORMAT_VERSION, WEIGHT_SHARDS, Manifest
from redraft.format.paths import for_rust
from redraft.format.tensors import Signature
from redraft.models.layers import Attention
from redraft.models.spec import UnknownKind, from_json, to_json
from redraft.models.weights import Weights, fill
from redraft.plugins.collectives import AllGather, Collective
from redraft.plugins.triton import triton_works
from redraft.runtime.worker.device import Cpu, Device, Gpu
from redraft.runtime.worker.executors.graphs import Graph, GraphCache
from redraft.runtime.worker.group import Group
from redraft.runtime.worker.shapes import Bindings
from redraft.step.io import StepInputs
from redraft.step.sampling import pick_tokens
from redraft.step.signature import declare
from redraft.step.step import Step, inputs_of, run_by_name
from redraft.step.tree import Tree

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
        self.device = device
        if weights is None:
            shards = [n for n in manifest.files if fnmatch(n, manifest.prefix + WEIGHT_SHARDS)]
            # Not mapped, or a file that is overwritten would change the running engine.
            read = partial(load_file, device=str(device.torch_device), backend="pread")
            weights = (item for name in shards for item in read(for_rust(folder / name)).items())
        self.step = fill(Step(from_json(manifest.step)), weights)
        if device.group:
            _connect(self.step, device.group, device.torch_device.type == "cuda")
        results = [spec for spec in manifest.signature.outputs if spec.role in ("cache", "fresh")]
        self._fresh = {i: spec.name for i, spec in enumerate(results) if spec.role == "fresh"}
        self.graphs: GraphCache | None = None
        self._compiling: Callable[[], AbstractContextManager[object]] = nullcontext
        if isinstance(device, Gpu) and not eager:
            if triton_works():
                compile_layers(self.step)
                compile_tree_logic(self.step)
            # For each run, since torch keeps this setting by thread.
            self._compiling = partial(
                torch._dynamo.config.patch, recompile_limit=_MOST_COMPILATIONS
            )
            self.graphs = GraphCache(device, lambda _, tensors: self.run(tensors), self._capture)

    @staticmethod
    def open_device(folder: Path) -> Device:
        return Gpu() if backends.gpu_capability() else Cpu()

    def launch(self, profile: str, tensors: Bindings) -> None:
        if self.graphs is None:
            self.run(tensors)
        else:
            self.graphs.launch(profile, tensors)

    def run(self, tensors: Mapping[str, Tensor]) -> None:
        with self._compiling():
            results, caches = run_by_name(self.step, tensors)
        for index, name in self._fresh.items():  # the other caches are updated in place
            tensors[name].copy_(caches[index])
        for name, result in results._asdict().items():
            tensors[name].copy_(result)

    def close(self) -> None:
        self.graphs = None

    def _capture(self, profile: str, tensors: Bindings) -> Graph:
        assert isinstance(self.device, Gpu)
        self.run(tensors)  # the step itself, and the warm-up that a capture needs
        return Graph(self.device.capture(partial(self.run, tensors)), tensors)


def _connect(step: Step, group: Group, is_compiled: bool) -> None:
    for module in step.modules():
        if isinstance(module, Collective):
            own = group.all_gather if isinstance(module, AllGather) else group.all_reduce
            module.exchange = torch.compiler.disable(own) if is_compiled else own


def pick_token(
    logits: Tensor, path: list[int], position: int, tensors: Mapping[str, Tensor]
) -> int:
    """The step's own sampler, run for one node whose logits [V] the host has changed. `path` has
    the tokens from the root to it, and `tensors` the sampler's inputs for a batch of that row."""
    tokens = torch.tensor([path], device=logits.device)
    depths = torch.arange(len(path), device=logits.device)[None]
    ancestors = Tree(tokens, depths, depths[:, None] >= 0)
    inputs = inputs_of(StepInputs, tensors)
    return int(pick_tokens(logits[None, None], ancestors, tokens.new_tensor([[position]]), inputs))


def with_todays_step(manifest: Manifest, folder: Path) -> Manifest:
    """A torch engine stores weights and no graph, so its inputs are those of the code that runs."""

    def signature(graph: Manifest) -> Signature:
        try:
            config = from_json(graph.step)
        except UnknownKind as kind:
            problem = f"{folder} has a part that only a newer redraft has ({kind})."
            raise manifest.refusal(folder, problem) from None
        return declare(config, graph.max_batch_size, graph.prompt_chunk, manifest.draft_len)

    draft, record = manifest.draft_model, manifest.draft_graph
    return replace(
        manifest,
        signature=signature(manifest),
        draft_graph=replace(record, signature=signature(draft)) if draft and record else None,
        format_version=FORMAT_VERSION,
    )


def for_one_request(graph: Manifest, cache_blocks: int) -> Manifest:
    """The same step on one rank, with a batch of one, and so many blocks if its cache is paged."""
    step = from_json(graph.step)
    step = replace(step, decoder=replace(step.decoder, ranks=1))
    if step.cache_blocks:
        step = replace(step, cache_blocks=cache_blocks)
    signature = declare(step, 1, graph.prompt_chunk, step.draft_len)
    return replace(graph, step=to_json(step), signature=signature)


def compile_layers(step: Step, **options: Any) -> None:
    """Compile what lies between two attention kernels. Layers are alike, so each part compiles
    once, in seconds, where the whole step would take minutes for every combination of stages."""
    layer: Any
    for layer in step.decoder.layers:
        part = "project" if isinstance(layer.attention, Attention) else "forward"
        setattr(layer.attention, part, torch.compile(getattr(layer.attention, part), **options))
        layer.feed_forward = torch.compile(layer.feed_forward, **options)


def compile_tree_logic(step: Any, **options: Any) -> None:
    """Each of these is many tiny ops, which become a few kernels."""
    for name in ("merge_chains", "verify", "next_tree"):
        setattr(step, name, torch.compile(getattr(step, name), **options))
    if step.drafter is not None and not step.drafter.config.caches:
        step.drafter.propose = torch.compile(step.drafter.propose, **options)
