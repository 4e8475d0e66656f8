"""From a recipe to an engine folder."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path

from torch import Tensor

import redraft
from redraft.backends import Choice, choose_backend, gpu_capability
from redraft.builder import tracing
from redraft.builder.onnx_writer import write_onnx
from redraft.builder.plan import compile_plan
from redraft.builder.resolve import Resolved, resolve
from redraft.builder.torch_writer import write_safetensors
from redraft.errors import BuildError, RedraftError
from redraft.jsonfile import read_object
from redraft.manifest import GRAPH, GRAPH_DATA, MANIFEST, FileRecord, Manifest
from redraft.models.checkpoint import Checkpoint, Weights
from redraft.models.hub import locate
from redraft.models.quantization import convert_weights
from redraft.models.step import Step
from redraft.plugins import lower_onnxruntime, lower_tensorrt
from redraft.progress import Reporter
from redraft.recipe import Recipe
from redraft.staging import check_space, staged
from redraft.tokenizer import Tokenizer, end_tokens

_SMALL_FILES_BYTES = 30_000_000  # the tokenizer, the graph and a plan's kernels


def build_engine(recipe: Recipe, out: Path, reporter: Reporter) -> Manifest:
    choice = choose_backend(recipe.backend)
    with staged(out, _check_is_engine) as folder:
        with reporter.task(f"Reading {recipe.model}"):
            checkpoint = Checkpoint(locate(recipe.model, recipe.revision))
            tokenizer = Tokenizer.of_checkpoint(checkpoint.source.folder)
            ends = end_tokens(
                checkpoint.end_tokens(), tokenizer, checkpoint.config.decoder.vocab_size
            )
            resolved = resolve(recipe, checkpoint, choice, reporter)
            step = Step(resolved.step)
            weight_bytes = sum(tensor.nbytes for tensor in step.state_dict().values())
            # A plan is compiled from the graph's copy of the weights.
            check_space(folder, weight_bytes * (2 if choice.library else 1) + _SMALL_FILES_BYTES)
            fingerprint = checkpoint.fingerprint
            weights = _weights(checkpoint, resolved, step)
        reporter.say(f"Back end: {choice.backend} in {resolved.recipe.dtype}, {choice.reason}.")
        if tokenizer is None:
            reporter.say("The checkpoint has no tokenizer, so the engine will take token ids only.")
        else:
            tokenizer.save(folder)

        _write_model(resolved, _counted(weights, weight_bytes, reporter), folder, reporter)
        libraries, gpu_targets = _compile(resolved, choice, folder, reporter)
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        manifest = Manifest(
            recipe=resolved.recipe,
            model_fingerprint=fingerprint,
            step=asdict(resolved.step),
            end_tokens=ends,
            signature=resolved.signature,
            libraries=libraries,
            gpu_targets=gpu_targets,
            files={str(path.relative_to(folder)): FileRecord.of(path) for path in files},
        )
        manifest.write(folder)
    return manifest


def _weights(checkpoint: Checkpoint, resolved: Resolved, step: Step) -> Weights:
    assert resolved.recipe.max_seq_len is not None
    decoder = checkpoint.decoder_weights(resolved.step.capacity, resolved.recipe.max_seq_len)
    drafter = resolved.drafter.weights(checkpoint) if resolved.drafter else {}
    named = chain(
        ((f"drafter.{name}", weight) for name, weight in drafter.items()),
        ((f"decoder.{name}", weight) for name, weight in decoder),
    )
    return convert_weights(step, named, resolved.step.decoder.tied_head)


def _counted(weights: Weights, total: int, reporter: Reporter) -> Iterator[tuple[str, Tensor]]:
    with reporter.task("Writing the weights", total) as advance:
        for name, weight in weights:
            yield name, weight
            advance(weight.nbytes)


def _write_model(resolved: Resolved, weights: Weights, folder: Path, reporter: Reporter) -> None:
    if resolved.recipe.backend == "torch":
        write_safetensors(weights, folder)
        return
    with reporter.task("Tracing the step"):
        model = tracing.trace_step(resolved.step, resolved.signature)
    target = lower_tensorrt if resolved.recipe.backend == "tensorrt" else lower_onnxruntime
    write_onnx(model, resolved.signature, target.LOWERINGS, weights, folder)


def _compile(
    resolved: Resolved, choice: Choice, folder: Path, reporter: Reporter
) -> tuple[dict[str, str], list[str]]:
    """Make the plan, if there is to be one. Return the library versions and the GPU targets."""
    libraries = {"redraft": redraft.__version__}
    libraries |= {name: version(name) for name in ("torch", "transformers", "onnx", "onnxruntime")}
    if choice.library is None:
        return libraries, []
    with reporter.task("Compiling the plan"):
        compiled = compile_plan(folder, resolved.signature, choice.library, gpu_capability())
    head_size = resolved.step.decoder.head_size
    if compiled.fusion_failed or not lower_tensorrt.attention_fuses(resolved.step.dtype, head_size):
        reporter.say(
            f"TensorRT has no fused attention for {resolved.recipe.dtype} at head size "
            f"{head_size}, so attention is decomposed, which is slower."
        )
    if not resolved.recipe.keep_onnx:
        for name in (GRAPH, GRAPH_DATA):
            (folder / name).unlink()
    return libraries | {choice.library: compiled.version}, compiled.gpu_targets


def _check_is_engine(folder: Path) -> None:
    # Not Manifest.read, since a damaged engine is just the kind that gets rebuilt.
    try:
        manifest = read_object(folder / MANIFEST, BuildError, "")
        own = {MANIFEST, *manifest["files"]} if "redraft" in manifest["libraries"] else set()
    except (RedraftError, KeyError, TypeError):
        own = set()
    if not own:
        raise BuildError(f"{folder} is not an engine, so it stays. Choose another --out.")
    for path in folder.rglob("*"):
        if not path.is_dir() and str(path.relative_to(folder)) not in own:
            raise BuildError(
                f"{path} is not part of the engine, and a rebuild would delete it. "
                "Move it, or choose another --out."
            )
