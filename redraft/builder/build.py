"""From a recipe to an engine folder."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from redraft import backends
from redraft.backends import BackendChoice, choose_backend
from redraft.builder import fallback
from redraft.builder.graph_files import GraphFiles, write_graph
from redraft.builder.resolve import GraphConfig, ResolvedBuild, resolve
from redraft.builder.sharding import shard, with_ranks
from redraft.builder.tensorrt.targets import choose_targets
from redraft.checkpoints.checkpoint import Checkpoint, open_model
from redraft.checkpoints.generation_config import sampling_settings
from redraft.checkpoints.tokenization.tokenizer import Tokenizer, end_tokens
from redraft.errors import (
    BuildError,
    FusionError,
    NoReferenceError,
    PlanError,
    RedraftError,
    UnprovedError,
)
from redraft.format.manifest import (
    DRAFT_FOLDER,
    MANIFEST,
    RUNTIME_CACHE,
    SELF_CHECK,
    FileRecord,
    GraphRecord,
    Manifest,
    rank_prefix,
)
from redraft.format.recipe import Recipe
from redraft.format.staging import check_space, staged
from redraft.jsonfile import read_object
from redraft.models.quantization import convert_weights
from redraft.models.spec import to_json
from redraft.models.weights import Weights
from redraft.plugins.cpu import library as kernels
from redraft.progress import Reporter
from redraft.step.step import Step
from redraft.version import __version__

_LIBRARIES = ("torch", "transformers", "onnx", "onnxruntime")
_SMALL_FILES_BYTES = 30_000_000  # the tokenizer, the graph and a plan's kernels

# Compares the plans in a folder with the torch step, for which it is given the model's weights and
# any draft model's. It returns the names of the GPU and the library, or raises a PlanError.
Prover = Callable[[Path, list[Weights]], str]


class _SourceModel(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    end_tokens: list[int]


def build_engine(
    recipe: Recipe, out: Path, reporter: Reporter, prove: Prover, replicas: int = 1
) -> Manifest:
    """Write the engine to `out`. If the plan of `--backend auto` fails, build for torch instead.

    On a CPU, the default sizes leave room for `replicas` copies of the engine.
    """
    choice = choose_backend(recipe.backend)._replace(replicas=replicas)
    choice = fallback.avoid_poor_plan(recipe, choice)
    choose_targets(recipe, choice)  # a mistake in them should not wait for a download
    with staged(out, _check_is_engine) as folder:
        model = _read_model(recipe, reporter)
        choice = fallback.avoid_poor_plan(recipe, choice, model.checkpoint.config.decoder)
        try:
            return _build_on_backend(recipe, model, choice, folder, reporter, prove)
        except PlanError as cause:
            if not fallback.may_use_torch(recipe):
                raise
            reporter.say(f"The plan is dropped. {cause.problem}")
        _clear_folder(folder)
        choice = fallback.on_torch("since no plan could be compiled and proved")
        return _build_on_backend(recipe, model, choice, folder, reporter, prove)


def _clear_folder(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()


def _read_model(recipe: Recipe, reporter: Reporter) -> _SourceModel:
    with reporter.task(f"Reading {recipe.model}"):
        checkpoint = open_model(recipe.model, recipe.revision, recipe.lora)
        tokenizer = checkpoint.load_tokenizer()
        vocab_size = checkpoint.config.decoder.vocab_size
        end_token_ids = end_tokens(checkpoint.end_tokens(), tokenizer, vocab_size)
    if lora := checkpoint.lora:
        reporter.say(f"Model: {checkpoint.source.name}, with the LoRA {lora.source.name}.")
    return _SourceModel(checkpoint, tokenizer, end_token_ids)


def _build_on_backend(
    recipe: Recipe,
    model: _SourceModel,
    choice: BackendChoice,
    folder: Path,
    reporter: Reporter,
    prove: Prover,
) -> Manifest:
    """Fill `folder` with an engine, and compare a plan with the torch step if that can be done."""
    resolved = resolve(recipe, model.checkpoint, choice, reporter)
    try:
        manifest = _write_engine(resolved, model, choice, folder, reporter)
    except FusionError as cause:
        # Attention that is in place but not fused would run over the cache's whole capacity.
        reporter.say(f"{cause} The plan will copy each request's context instead.")
        _clear_folder(folder)
        manifest = _write_engine(resolved, model, choice._replace(in_place=False), folder, reporter)
    if not choice.traits.compiles_plan:
        return manifest
    try:
        if backends.gpu_target() not in manifest.gpu_targets:
            raise UnprovedError(f"This machine has no {' or '.join(manifest.gpu_targets)} GPU.")
        with reporter.task("Comparing the plan with the torch step"):
            manifest = replace(manifest, proved_on=prove(folder, _unsharded_weights(resolved)))
    except UnprovedError as cause:
        # If it is the torch step that fails, an engine on torch would be no better.
        if fallback.may_use_torch(recipe) and not isinstance(cause, NoReferenceError):
            raise
        reporter.say(f"The plan is unproved. {cause} Run `redraft verify` where it will be used.")
    manifest.write(folder)
    return manifest


def _write_engine(
    resolved: ResolvedBuild,
    model: _SourceModel,
    choice: BackendChoice,
    folder: Path,
    reporter: Reporter,
) -> Manifest:
    """Write the tokenizer, each graph's files, and last the manifest."""
    recipe = resolved.recipe
    check_space(folder, _disk_bytes(resolved, choice))
    with reporter.task("Checking the weights"):
        graphs = _graphs_by_folder(resolved, folder)
    reporter.say(f"Back end: {choice.backend} in {recipe.dtype}, {choice.reason}.")
    _save_tokenizer(model.tokenizer, folder, reporter)

    written = []
    for graph_folder, (graph, weights) in graphs.items():
        graph_folder.mkdir(exist_ok=True)
        if recipe.ranks > 1:
            reporter.say(f"Making {graph_folder.name}.")
        graph_files = write_graph(
            step=graph.step,
            signature=graph.signature,
            weights=_with_progress(weights, graph.weight_bytes, reporter),
            folder=graph_folder,
            recipe=recipe,
            choice=choice,
            reporter=reporter,
        )
        written.append(graph_files)
    if choice.traits.compiles_cpu_kernels:
        _compile_cpu_kernels(reporter)

    manifest = _make_manifest(resolved, model, choice, folder, written)
    manifest.write(folder)
    return manifest


def _disk_bytes(resolved: ResolvedBuild, choice: BackendChoice) -> int:
    """The most space that the folder takes while it is written."""
    weight_bytes = resolved.main.weight_bytes * resolved.recipe.ranks
    if resolved.draft_model:
        weight_bytes += resolved.draft_model.weight_bytes
    if choice.traits.compiles_plan:  # from the ONNX graph's copy of the weights
        weight_bytes *= 2
    return weight_bytes + _SMALL_FILES_BYTES


def _save_tokenizer(tokenizer: Tokenizer | None, folder: Path, reporter: Reporter) -> None:
    if tokenizer is None:
        reporter.say("The checkpoint has no tokenizer, so the engine will take token ids only.")
        return
    tokenizer.save(folder)
    if fault := tokenizer.chat_fault():
        reporter.say(f"This engine may take no chats. {fault}")


def _make_manifest(
    resolved: ResolvedBuild,
    model: _SourceModel,
    choice: BackendChoice,
    folder: Path,
    written: list[GraphFiles],
) -> Manifest:
    """`written` has each rank's files, and then any draft model's."""
    first_rank = written[0]
    draft_graph = None
    if draft := resolved.draft_model:
        draft_graph = GraphRecord(to_json(draft.step), written[-1].signature, draft.weight_bytes)
    libraries = {"redraft": __version__} | {name: version(name) for name in _LIBRARIES}
    if choice.library:
        libraries[choice.library] = str(first_rank.compiler_version)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return Manifest(
        recipe=resolved.recipe,
        model_fingerprint=model.checkpoint.fingerprint,
        end_tokens=model.end_tokens,
        generation_config=sampling_settings(model.checkpoint.generation_config),
        step=to_json(resolved.main.step),
        signature=first_rank.signature,
        weight_bytes=resolved.main.weight_bytes,
        drafter_kind=resolved.drafter_kind,
        draft_graph=draft_graph,
        narrowed_bytes=first_rank.narrowed_bytes,
        libraries=libraries,
        gpu_targets=choose_targets(resolved.recipe, choice),
        files={str(path.relative_to(folder)): FileRecord.of(path) for path in files},
    )


def _graphs_by_folder(
    resolved: ResolvedBuild, folder: Path
) -> dict[Path, tuple[GraphConfig, Weights]]:
    """Each rank's part of the model, and then any draft model. The weights are read lazily."""
    recipe = resolved.recipe
    main = resolved.main
    drafter_weights = resolved.speculative.load_weights()
    graphs = {}
    for rank in range(recipe.ranks):
        weights = _step_weights(recipe, main, drafter_weights)
        if recipe.ranks > 1:
            weights = shard(weights, main.step, rank)
        graphs[folder / rank_prefix(rank, recipe.ranks)] = (main, weights)
    if draft := resolved.draft_model:
        graphs[folder / DRAFT_FOLDER] = (draft, _step_weights(recipe, draft, drafter_weights={}))
    return graphs


def _unsharded_weights(resolved: ResolvedBuild) -> list[Weights]:
    """The whole model's weights, and then any draft model's."""
    recipe = resolved.recipe
    weights = [_step_weights(recipe, resolved.main, resolved.speculative.load_weights())]
    if resolved.draft_model:
        weights.append(_step_weights(recipe, resolved.draft_model, drafter_weights={}))
    return weights


def _step_weights(
    recipe: Recipe, graph: GraphConfig, drafter_weights: Mapping[str, Tensor]
) -> Weights:
    """The unsharded step's state dict as a stream, quantized and in the engine's dtype."""
    assert recipe.max_seq_len is not None
    config = graph.step.decoder
    _ = graph.checkpoint.files  # this fetches and checks them now, before the slow part
    decoder_weights = graph.checkpoint.decoder_weights(
        graph.step.capacity, recipe.max_seq_len, config.layers
    )
    named_weights = chain(
        ((f"drafter.{name}", weight) for name, weight in drafter_weights.items()),
        (
            (f"decoder.{name}", _fit_to_vocabulary(name, weight, config.vocab_size))
            for name, weight in decoder_weights
        ),
    )
    unsharded_step = Step(with_ranks(graph.step, 1))
    return convert_weights(unsharded_step, named_weights, config.tied_head, graph.step.quantized)


def _fit_to_vocabulary(name: str, weight: Tensor, vocab_size: int) -> Tensor:
    """Pad or cut an embedding or an LM head: a draft model's may be padded to another size."""
    if name not in ("embedding.weight", "head.weight") or len(weight) == vocab_size:
        return weight
    return F.pad(weight, (0, 0, 0, vocab_size - len(weight)))


def _with_progress(
    weights: Weights, total_bytes: int, reporter: Reporter
) -> Iterator[tuple[str, Tensor]]:
    with reporter.task("Writing the weights", total_bytes) as advance:
        for name, weight in weights:
            yield name, weight
            advance(weight.nbytes)


def _compile_cpu_kernels(reporter: Reporter) -> None:
    """Compile them now, so that the first run need not wait. If this fails, that run warns."""
    with suppress(kernels.KernelsUnavailable), reporter.task("Preparing the CPU kernels"):
        kernels.library()


def _check_is_engine(folder: Path) -> None:
    """Refuse to replace a folder that holds anything but an engine's files."""
    engine_files = _engine_files(folder)
    if not engine_files:
        raise BuildError(f"{folder} is not an engine, so it stays. Choose another --out.")
    for path in folder.rglob("*"):
        is_listed = str(path.relative_to(folder)) in engine_files
        is_from_a_run = path.name.startswith((RUNTIME_CACHE, SELF_CHECK))
        if not (path.is_dir() or is_listed or is_from_a_run):
            raise BuildError(
                f"{path} is not part of the engine, and a rebuild would delete it. "
                "Move it, or choose another --out."
            )


def _engine_files(folder: Path) -> set[str]:
    """The manifest and the files that it lists, or nothing if redraft did not write it."""
    # This avoids Manifest.read, since a damaged engine is just the kind that gets rebuilt.
    try:
        manifest = read_object(folder / MANIFEST, BuildError, "")
        return {MANIFEST, *manifest["files"]} if "redraft" in manifest["libraries"] else set()
    except (RedraftError, KeyError, TypeError):
        return set()
