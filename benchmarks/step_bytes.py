"""Estimate the bytes that a decode step moves on a GPU, at Llama 3.1 8B's shape, without a GPU.

python -m benchmarks.step_bytes [plan] [torch] [experts]. docs/profiling.md gives the method.
"""

import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_check.random_engine import manifest_of, write_plan
from benchmarks.gpu_check.shapes import subject
from redraft import backends
from redraft.format.kernel_list import read_kernels
from redraft.format.manifest import KERNELS
from redraft.plugins import experts
from redraft.plugins.triton import attention as triton_attention
from redraft.plugins.triton import experts as triton_experts
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors.torch import compile_layers, compile_tree_logic
from redraft.runtime.worker.shapes import Padding, Shape, Stages
from redraft.step.step import Step, run_by_name
from redraft.tools.profiling.estimate import least_bytes

LOADS = {
    "1 x 1,024 tokens, 1 node": Shape("decode", 0, 1, 1, 1024, Stages()),
    "1 x 1,024 tokens, 32 nodes": Shape("decode", 0, 1, 32, 1024, Stages(draft_rows=1)),
    "32 x 4,000 tokens, 1 node": Shape("decode", 0, 32, 1, 4000, Stages()),
    "32 x 4,000 tokens, 16 nodes, top-p": Shape(
        "decode", 0, 32, 16, 4000, Stages(sample_rows=32, top_p_rows=32, draft_rows=32)
    ),
}
MODEL = subject("redrafter", batch=32, capacity=4608, full_size=True)
COMPILED_LAYERS = 3  # the last stands for the rest
# Experts, active ones, hidden size, an expert's width, and how the weights are stored.
MIXTURES = {"gpt-oss-20b": (32, 4, 2880, 2880, "fp4"), "Qwen3-30B-A3B": (128, 8, 2048, 768, "int4")}
PRODUCTS = ("mm", "addmm", "bmm")
READ_A_PART = ("embedding", "index_select", "gather", "index")


def report(name, load, axes, moved, launches):
    least = sum(least_bytes(MODEL.step, axes, LOADS[load].context).values())
    print(f"{name}, {load}: {moved / 1e9:.1f} GB, {moved / least:.2f} times the least; {launches}")


def axes_of(manifest, shape):
    return Padding(manifest, Cpu()).axes(shape._replace(context=shape.context + shape.nodes))


def estimate_plan():
    layers = MODEL.step.decoder.layers
    decoder = replace(MODEL.step.decoder, layers=layers[:COMPILED_LAYERS])
    with tempfile.TemporaryDirectory() as folder:
        short = MODEL._replace(step=replace(MODEL.step, decoder=decoder))
        manifest = write_plan(short, Path(folder), backends.RTX, "sm_89")
        by_profile = read_kernels(Path(folder, KERNELS))
    for load, shape in LOADS.items():
        axes, kernels = axes_of(manifest, shape), by_profile[shape.profile(manifest.signature)]
        last = [kernel for kernel in kernels if kernel.layer == COMPILED_LAYERS - 1]
        sizes = [k.bytes(axes) for k in kernels + last * (len(layers) - COMPILED_LAYERS)]
        outside = sum(map(bool, sizes)) - len(last) * len(layers)
        launches = f"{len(last)} kernels a layer, and {outside} with work outside them"
        report("plan", load, axes, sum(sizes), launches)


class Traffic(TorchDispatchMode):
    """Counts what each op reads and writes. In a compiled part, the ops between two products
    count as one kernel, which reads the first product's result and writes the second's input."""

    def __init__(self):
        super().__init__()
        self.bytes, self.ops, self.is_compiled = 0, Counter(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        read, written = (_sizes(part) for part in (args, result))
        if func.is_view or name in ("_unsafe_view", "new_empty", "empty_like") or not sum(written):
            return result
        self.ops[self.is_compiled] += 1
        if name in PRODUCTS:
            self.bytes += sum(read + written) + self.is_compiled * (read[-2] + written[0])
        elif name in READ_A_PART:
            self.bytes += 2 * written[0]
        elif name == "index_put_":
            self.bytes += 2 * read[-1]
        elif not self.is_compiled:
            self.bytes += sum(read[name == "copy_" :] + written)
        return result

    def compile(self, function):
        def compiled(*args):
            with self.fused():
                return function(*args)

        return compiled

    @contextmanager
    def fused(self):
        self.is_compiled = True
        yield
        self.is_compiled = False


def _sizes(tensors):
    return [x.nbytes for x in tree_leaves(tensors) if isinstance(x, torch.Tensor)]


def estimate_torch():
    manifest = manifest_of(MODEL, "torch")
    for load, shape in LOADS.items():
        axes = axes_of(manifest, shape)
        traffic = torch_traffic(manifest, axes)
        report("torch", load, axes, traffic.bytes, f"{traffic.ops[False]} eager ops")


def torch_traffic(manifest, axes):
    """The step runs on tensors that have no data. Each Triton kernel's reads are added up here."""
    traffic, step = Traffic(), Step(MODEL.step)
    tensors = {
        name: torch.empty(spec.shape(axes), dtype=getattr(torch, spec.dtype), device="meta")
        for name, spec in manifest.signature.tensors.items()
    }

    class Split:
        def __getitem__(self, grid):
            def count(query, cache, mask, lengths, slots, partial, *others, **sizes):
                pairs, row_tiles, splits = grid
                live = 2 * pairs * row_tiles * axes["context"] * cache[0, 0, 0].nbytes
                masks = pairs * row_tiles * sizes["ROW_TILE"] * axes["context"]
                traffic.bytes += live + min(masks, sizes["KV_HEADS"] * mask.nbytes)
                kernels = 2 if splits > 1 else 1  # the second joins the splits
                traffic.bytes += kernels * (query.nbytes + partial.nbytes)

            return count

    def draw(logits, *others):
        traffic.bytes += 3 * logits.nbytes  # the logits twice, and the noise

    with (
        mock.patch("torch.compile", traffic.compile),
        mock.patch("redraft.plugins.triton.has_kernels", lambda x: True),
        mock.patch.multiple(
            triton_attention, attend_to_a_split=Split(), join_splits=mock.MagicMock()
        ),
        mock.patch("redraft.plugins.triton.sampling.draw", draw),
    ):
        compile_layers(step)
        compile_tree_logic(step)
        with traffic:
            results, _ = run_by_name(step, tensors)
            for name, result in results._asdict().items():
                tensors[name].copy_(result)
    return traffic


def estimate_experts():
    """One layer, with routing drawn at random. The kernel reads an expert once for each tile."""
    for name, (count, active, width, size, precision) in MIXTURES.items():
        shapes = ((2 * size, width), (width, size))
        pair = [
            experts.Matrices(
                torch.empty(count, rows, columns // 2, dtype=torch.uint8, device="meta"),
                torch.empty(count, rows, columns // 32, dtype=torch.bfloat16, device="meta"),
                precision=precision,
            )
            for rows, columns in shapes
        ]
        expert_bytes = sum(_sizes(pair)) // count
        for tokens in (1, 32, 128):
            scores = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0))
            chosen = scores.topk(active).indices
            pairs = chosen.flatten().bincount()
            tile = triton_experts.tiles(chosen.numel(), count, width, precision, 2)["ROW_TILE"]
            x, weights = (
                torch.empty(tokens, n, dtype=torch.bfloat16, device="meta") for n in (width, active)
            )
            with (
                mock.patch.object(triton_experts, "multiply_a_tile", mock.MagicMock()),
                Traffic() as traffic,
            ):
                experts.fused(x, chosen.to("meta"), weights, *pair, experts.Gate())
            activations = 2 * chosen.numel() * sum(map(sum, shapes))
            moved = int((pairs / tile).ceil().sum()) * expert_bytes + activations + traffic.bytes
            woken = int(pairs.count_nonzero()) * expert_bytes
            print(f"{name}, {tokens} tokens: {moved / woken:.2f} times the woken experts")


ESTIMATES = {"plan": estimate_plan, "torch": estimate_torch, "experts": estimate_experts}

if __name__ == "__main__":
    for part in sys.argv[1:] or ESTIMATES:
        ESTIMATES[part]()
