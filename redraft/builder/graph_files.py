"""One graph's files, in the form that its back end loads: weights, an ONNX graph, or a plan."""

from pathlib import Path
from typing import NamedTuple

from redraft.backends import BackendChoice
from redraft.builder.onnx import tracing
from redraft.builder.onnx.onnx_writer import write_onnx
from redraft.builder.tensorrt.limits import pool_is_too_large
from redraft.builder.tensorrt.plan import compile_plan
from redraft.builder.tensorrt.targets import choose_targets, copying_targets
from redraft.builder.torch_writer import write_safetensors
from redraft.errors import FusionError
from redraft.format.manifest import GRAPH, GRAPH_DATA
from redraft.format.recipe import Recipe
from redraft.format.tensors import Signature
from redraft.models.weights import Weights
from redraft.plugins.lowering import lower_onnxruntime, lower_tensorrt
from redraft.plugins.lowering.lower_tensorrt_attention import attention_fuses
from redraft.progress import Reporter, human_size
from redraft.step.config import StepConfig
from redraft.step.signature import with_separate_caches


class GraphFiles(NamedTuple):
    signature: Signature  # as the files declare it
    narrowed_bytes: int = 0
    compiler_version: str | None = None


def write_graph(
    step: StepConfig,
    signature: Signature,
    weights: Weights,
    folder: Path,
    recipe: Recipe,
    choice: BackendChoice,
    reporter: Reporter,
) -> GraphFiles:
    if choice.backend == "torch":
        write_safetensors(weights, folder)
        return GraphFiles(signature)
    with reporter.task("Tracing the step"):
        model = tracing.trace_step(step, signature)
    if choice.library is None:
        lowerings = lower_onnxruntime.LOWERINGS
        return GraphFiles(*write_onnx(model, signature, lowerings, weights, folder, narrow=True))

    copying = copying_targets(choose_targets(recipe, choice))
    too_large = pool_is_too_large(step, signature)
    in_place = choice.in_place and not copying and not too_large
    lowerings = lower_tensorrt.lowerings(step.dtype, in_place=in_place)
    written = write_onnx(model, with_separate_caches(signature), lowerings, weights, folder)
    with reporter.task("Compiling the plan"):
        compiled = compile_plan(folder, written.signature, choice.library, recipe)
    if compiled.fusion_failed and any(spec.role == "scratch" for spec in written.signature.outputs):
        raise FusionError("TensorRT has no kernel that reads this model's cache in place.")
    if too_large:
        reporter.say(
            "The pool is too large to be read in place, so each step gathers the live context. A "
            "lower --cache-memory or --max-batch-size would avoid that."
        )
    if step.decoder.has_experts:
        reporter.say(
            "TensorRT's own layer for experts is not used. A step gathers as many experts as its "
            "tokens could wake, and runs each on all of them: see Experts in the docs."
        )
    if note := _slow_attention(step, copying, fusion_failed=compiled.fusion_failed):
        reporter.say(note)
    if not recipe.keep_onnx:
        for name in (GRAPH, GRAPH_DATA):
            (folder / name).unlink()
    return GraphFiles(written.signature, compiler_version=compiled.version)


def _slow_attention(step: StepConfig, copying: list[str], *, fusion_failed: bool) -> str | None:
    """Why this plan's attention is slower than it could be, if it is."""
    sizes = sorted({cache.head_size for cache in step.token_caches})
    unfused = [size for size in sizes if not attention_fuses(step.dtype, size)]
    if any(each.soft_cap or each.sinks for each in step.decoder.attentions):
        return "TensorRT has no soft cap or sink, so attention is decomposed, and slower."
    if fusion_failed or unfused:
        return (
            f"TensorRT has no fused attention for {step.dtype} at head size "
            f"{(unfused or sizes)[0]}, so attention is decomposed, which is slower."
        )
    if copying:
        return (
            f"TensorRT cannot read a cache in place on {copying[0]}, so this plan copies each "
            "request's context in every step, on all of its targets. That moves "
            f"{human_size(2 * 1000 * step.token_bytes)} more for each 1,000 tokens. "
            "Targets from sm_89 on, and --backend torch, do not."
        )
    return None
