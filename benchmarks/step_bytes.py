"""Estimate the bytes that a decode step moves on a GPU, at Llama 3.1 8B's shape, without a GPU.

python -m benchmarks.step_bytes [plan] [torch] [experts]. docs/profiling.md gives the method.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_check.random_engine import manifest_of, write_plan
from benchmarks.gpu_check.shapes import subject
from redraft import backends
from redraft.format.kernel_list import read_kernels
from redraft.format.manifest import KERNELS
from redraft.plugins.ops import experts
from redraft.plugins.triton import attention as triton_attention
from redraft.plugins.triton import experts as triton_experts
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors.torch import compile_layers, compile_tree_logic
from redraft.runtime.worker.shapes import Padding, Shape, Stages
from redraft.step.step import Step, run_by_name
from redraft.tools.profiling.estimate import least_bytes


def decode_step(*, batch, nodes, context, **stage_rows):
    tokens = batch * nodes
    return Shape("step", 0, batch, tokens, nodes, nodes, tokens, context, Stages(**stage_rows))


class Mixture(NamedTuple):
    experts: int
    active_experts: int
    hidden_size: int
    expert_size: int
    precision: str


LOADS = {
    "1 x 1,024 tokens, 1 node": decode_step(batch=1, nodes=1, context=1024),
    "1 x 1,024 tokens, 32 nodes": decode_step(batch=1, nodes=32, context=1024, draft_rows=1),
    "32 x 4,000 tokens, 1 node": decode_step(batch=32, nodes=1, context=4000),
    "32 x 4,000 tokens, 16 nodes, top-p": decode_step(
        batch=32,
        nodes=16,
        context=4000,
        sample_rows=512,
        top_p_rows=512,
        draft_rows=32,
        noise_rows=32,
    ),
}
MODEL = subject("redrafter", batch=32, capacity=4608, full_size=True)
COMPILED_LAYERS = 3  # the last stands for the rest
MIXTURES = {
    "gpt-oss-20b": Mixture(32, 4, hidden_size=2880, expert_size=2880, precision="fp4"),
    "Qwen3-30B-A3B": Mixture(128, 8, hidden_size=2048, expert_size=768, precision="int4"),
}
# Torch's ops, by how their traffic is counted.
MOVE_NOTHING = ("_unsafe_view", "new_empty", "empty_like")
PRODUCTS = ("mm", "addmm", "bmm")
READ_A_PART = ("embedding", "index_select", "gather", "index")


def report(backend, load, axes, moved, launches):
    """Print the bytes that a step moves, beside the fewest that any implementation must."""
    least = sum(least_bytes(MODEL.step, axes, LOADS[load].context).values())
    ratio = moved / least
    print(f"{backend}, {load}: {moved / 1e9:.1f} GB, {ratio:.2f} times the least; {launches}")


def padded(manifest, shape):
    """The step's profile and the size of each named axis, as the runtime would have them."""
    padding = Padding(manifest, Cpu())
    shape = padding.pad(shape._replace(context=shape.context + shape.nodes))
    return shape.profile, padding.axes(shape)


def estimate_plan():
    """Compile a plan of a few layers, and add up its list of kernels as if it had them all."""
    layers = MODEL.step.decoder.layers
    decoder = replace(MODEL.step.decoder, layers=layers[:COMPILED_LAYERS])
    with tempfile.TemporaryDirectory() as folder:
        shallow_model = MODEL._replace(step=replace(MODEL.step, decoder=decoder))
        manifest = write_plan(shallow_model, Path(folder), backends.RTX, "sm_89")
        kernels_by_profile = read_kernels(Path(folder, KERNELS))
    for load, shape in LOADS.items():
        profile, axes = padded(manifest, shape)
        compiled = kernels_by_profile[profile]
        per_layer = [kernel for kernel in compiled if kernel.layer == COMPILED_LAYERS - 1]
        kernels = compiled + per_layer * (len(layers) - COMPILED_LAYERS)
        moved = [kernel.bytes(axes) for kernel in kernels]
        with_work = len(moved) - moved.count(0)
        outside = with_work - len(per_layer) * len(layers)
        launches = f"{len(per_layer)} kernels a layer, and {outside} with work outside them"
        report("plan", load, axes, sum(moved), launches)


class Traffic(TorchDispatchMode):
    """Counts what each op reads and writes. In a compiled part, the ops between two products
    count as one kernel, which reads the first product's result and writes the second's input."""

    def __init__(self):
        super().__init__()
        self.bytes = 0
        self.eager_ops = 0
        self._is_compiled = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        read = _bytes_of_each(args)
        written = _bytes_of_each(result)
        if func.is_view or name in MOVE_NOTHING or not sum(written):
            return result
        if not self._is_compiled:
            self.eager_ops += 1
        if name in PRODUCTS:
            self.bytes += sum(read + written)
            if self._is_compiled:  # the fused kernels write its input, and read its result
                self.bytes += read[-2] + written[0]
        elif name in READ_A_PART:
            self.bytes += 2 * written[0]
        elif name == "index_put_":
            self.bytes += 2 * read[-1]
        elif not self._is_compiled:
            sources = read[1:] if name == "copy_" else read  # whose first argument is only written
            self.bytes += sum(sources + written)
        return result

    def compile(self, function):
        """Stands in for torch.compile."""

        def compiled(*args, **kwargs):
            self._is_compiled = True
            result = function(*args, **kwargs)
            self._is_compiled = False
            return result

        return compiled


def _bytes_of_each(tensors):
    return [leaf.nbytes for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]


def estimate_torch():
    manifest = manifest_of(MODEL, "torch")
    for load, shape in LOADS.items():
        _, axes = padded(manifest, shape)
        traffic = torch_traffic(manifest, axes)
        report("torch", load, axes, traffic.bytes, f"{traffic.eager_ops} eager ops")


def torch_traffic(manifest, axes):
    """The step runs on tensors that have no data. Each Triton kernel's reads are added up here."""
    traffic = Traffic()
    step = Step(MODEL.step)
    tensors = {
        name: torch.empty(spec.shape(axes), dtype=getattr(torch, spec.dtype), device="meta")
        for name, spec in manifest.signature.tensors.items()
    }

    class CountingAttentionKernel:
        """Launched as a Triton kernel is: kernel[grid](...)."""

        def __getitem__(self, grid):
            def count(query, cache, mask, partial, **sizes):
                pairs, row_tiles, _ = grid
                cache_bytes = 2 * pairs * row_tiles * axes["context"] * cache[0, 0, 0].nbytes
                mask_bytes = pairs * row_tiles * sizes["ROW_TILE"] * axes["context"]
                traffic.bytes += cache_bytes + min(mask_bytes, sizes["KV_HEADS"] * mask.nbytes)
                # A second kernel joins the splits.
                traffic.bytes += 2 * (query.nbytes + partial.nbytes)

            return count

    def draw(logits, *others):
        traffic.bytes += 3 * logits.nbytes  # the logits twice, and the noise

    with (
        mock.patch("torch.compile", traffic.compile),
        mock.patch("redraft.plugins.triton.has_kernels", lambda x: True),
        mock.patch.multiple(
            triton_attention,
            attend_to_a_split=CountingAttentionKernel(),
            join_splits=mock.MagicMock(),
        ),
        mock.patch("redraft.plugins.triton.sampling.draw", draw),
    ):
        compile_layers(step)
        compile_tree_logic(step)
        with traffic:
            results, _ = run_by_name(step, tensors)
            for name, result in results._asdict().items():
                if result is not None:
                    tensors[name].copy_(result)
    return traffic


def estimate_experts():
    for name, mixture in MIXTURES.items():
        for tokens in (1, 32, 128):
            ratio = experts_traffic_ratio(mixture, tokens)
            print(f"{name}, {tokens} tokens: {ratio:.2f} times the woken experts")


def experts_traffic_ratio(mixture, tokens):
    """The bytes that one layer moves, over those of the experts that its tokens choose.

    The routing is drawn at random. The kernel reads an expert once for each tile of its tokens.
    """
    count, active, hidden_size, expert_size, precision = mixture
    shapes = ((2 * expert_size, hidden_size), (hidden_size, expert_size))
    matrices = [
        experts.ExpertMatrices(
            torch.empty(count, rows, columns // 2, dtype=torch.uint8, device="meta"),
            torch.empty(count, rows, columns // 32, dtype=torch.bfloat16, device="meta"),
            precision=precision,
        )
        for rows, columns in shapes
    ]
    expert_bytes = sum(_bytes_of_each(matrices)) // count

    scores = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0))
    chosen = scores.topk(active).indices
    tokens_by_expert = chosen.flatten().bincount()
    row_tile = triton_experts.tiles(chosen.numel(), count, hidden_size, precision, 2)["ROW_TILE"]
    tiles = int((tokens_by_expert / row_tile).ceil().sum())

    x = torch.empty(tokens, hidden_size, dtype=torch.bfloat16, device="meta")
    routing_weights = torch.empty(tokens, active, dtype=torch.bfloat16, device="meta")
    with (
        mock.patch.object(triton_experts, "multiply_a_tile", mock.MagicMock()),
        Traffic() as traffic,  # of the torch ops around the kernel
    ):
        experts.fused(x, chosen.to("meta"), routing_weights, *matrices, experts.GatedActivation())
    activation_bytes = 2 * chosen.numel() * sum(rows + columns for rows, columns in shapes)
    moved = tiles * expert_bytes + activation_bytes + traffic.bytes
    return moved / (int(tokens_by_expert.count_nonzero()) * expert_bytes)


ESTIMATES = {"plan": estimate_plan, "torch": estimate_torch, "experts": estimate_experts}

if __name__ == "__main__":
    for part in sys.argv[1:] or ESTIMATES:
        ESTIMATES[part]()
