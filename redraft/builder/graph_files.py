"""One graph's files, in the form that its back end loads: weights, an ONNX graph, or a plan."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir
from torch import Tensor

from redraft.backends import BackendChoice
from redraft.builder.onnx import tracing
from redraft.builder.onnx.onnx_writer import write_onnx
from redraft.builder.tensorrt.limits import pool_is_too_large
from redraft.builder.tensorrt.plan import compile_plan
from redraft.builder.tensorrt.targets import choose_targets, copying_targets
from redraft.checkpoints.tensor_files import save_tensors
from redraft.errors import FusionError
from redraft.format.manifest import GRAPH, GRAPH_DATA, WEIGHT_SHARDS
from redraft.format.recipe import Recipe
from redraft.format.tensors import Signature
from redraft.models.weights import Weights
from redraft.plugins.lowering import lower_onnxruntime, lower_tensorrt
from redraft.plugins.lowering.lower_tensorrt_attention import attention_fuses
from redraft.progress import Reporter, human_size
from redraft.step.config import StepConfig
from redraft.step.signature import with_separate_caches

_SHARD_BYTES = 200_000_000  # a safetensors file is held in memory until it is written


class GraphFiles(NamedTuple):
    signature: Signature  # as the files declare it
    narrowed_bytes: int = 0  # that packing the matrices spares each step
    compiler_version: str | None = None  # TensorRT's, for a plan


def write_graph(
    step: StepConfig,
    signature: Signature,
    weights: Weights,
    folder: Path,
    recipe: Recipe,
    choice: BackendChoice,
    reporter: Reporter,
) -> GraphFiles:
    """Write one rank's step, or a draft model's, into `folder`."""
    if not choice.traits.needs_onnx:
        _write_safetensors(weights, folder)
        return GraphFiles(signature)
    with reporter.task("Tracing the step"):
        model = tracing.trace_step(step, signature)
    if choice.traits.compiles_plan:
        return _write_plan(model, step, signature, weights, folder, recipe, choice, reporter)
    lowerings = lower_onnxruntime.LOWERINGS
    written = write_onnx(model, signature, lowerings, weights, folder, narrow=True)
    return GraphFiles(written.signature, narrowed_bytes=written.narrowed_bytes)


def _write_safetensors(weights: Weights, folder: Path) -> None:
    for index, shard in enumerate(_in_shards(weights)):
        save_tensors(shard, folder / WEIGHT_SHARDS.replace("*", f"{index:05d}"))
        shard.clear()  # which frees its tensors before the next shard is read


def _in_shards(weights: Weights) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    for name, weight in weights:
        shard[name] = weight
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
    if shard:
        yield shard


def _write_plan(
    model: ir.Model,
    step: StepConfig,
    signature: Signature,
    weights: Weights,
    folder: Path,
    recipe: Recipe,
    choice: BackendChoice,
    reporter: Reporter,
) -> GraphFiles:
    """Lower the traced `model` for TensorRT and compile it. Say what will make the plan slow."""
    assert choice.library is not None
    copying_gpus = copying_targets(choose_targets(recipe, choice))
    pool_too_large = pool_is_too_large(step, signature)
    in_place = choice.in_place and not copying_gpus and not pool_too_large
    lowerings = lower_tensorrt.lowerings(step.dtype, in_place=in_place)
    written = write_onnx(model, with_separate_caches(signature), lowerings, weights, folder)
    with reporter.share("Compiling the plan") as show_progress:
        compiled = compile_plan(folder, written.signature, choice.library, recipe, show_progress)

    # Only attention that reads its cache in place adds scratch outputs to the graph.
    reads_in_place = any(spec.role == "scratch" for spec in written.signature.outputs)
    if compiled.fusion_failed and reads_in_place:
        raise FusionError("TensorRT has no kernel that reads this model's cache in place.")
    if pool_too_large:
        reporter.say(
            "The pool is too large to be read in place, so each step gathers the live context. A "
            "lower --cache-memory or --max-batch-size would avoid that."
        )
    if step.decoder.has_experts:
        reporter.say(
            "TensorRT's own layer for experts is not used. A step gathers as many experts as its "
            "tokens could wake, and runs each on all of them: see Experts in the docs."
        )
    if note := _why_attention_is_slow(step, copying_gpus, fusion_failed=compiled.fusion_failed):
        reporter.say(note)
    if not recipe.keep_onnx:
        for name in (GRAPH, GRAPH_DATA):
            (folder / name).unlink()
    return GraphFiles(written.signature, compiler_version=compiled.version)


def _why_attention_is_slow(
    step: StepConfig, copying_gpus: list[str], *, fusion_failed: bool
) -> str | None:
    """A note for the user, or None if attention is fused and reads its cache in place."""
    if any(attention.soft_cap or attention.sinks for attention in step.decoder.attentions):
        return "TensorRT has no soft cap or sink, so attention is decomposed, and slower."
    head_sizes = sorted({cache.head_size for cache in step.token_caches})
    unfused_sizes = [size for size in head_sizes if not attention_fuses(step.dtype, size)]
    if fusion_failed or unfused_sizes:
        head_size = unfused_sizes[0] if unfused_sizes else head_sizes[0]
        return (
            f"TensorRT has no fused attention for {step.dtype} at head size "
            f"{head_size}, so attention is decomposed, which is slower."
        )
    if copying_gpus:
        copied_bytes = 2 * 1000 * step.token_bytes  # a copy reads them and writes them
        return (
            f"TensorRT cannot read a cache in place on {copying_gpus[0]}, so this plan copies each "
            "request's context in every step, on all of its targets. That moves "
            f"{human_size(copied_bytes)} more for each 1,000 tokens. "
            "Targets from sm_89 on, and --backend torch, do not."
        )
    return None
