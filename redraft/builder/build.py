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
from redraft.builder.resolve import Graph, Resolved, resolve
from redraft.builder.sharding import over_ranks, shard
from redraft.builder.tensorrt.targets import choose_targets
from redraft.checkpoints.checkpoint import Checkpoint, open_model
from redraft.checkpoints.generation_config import sampling_keys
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


class _Model(NamedTuple):
    checkpoint: Checkpoint
    tokenizer: Tokenizer | None
    end_tokens: list[int]


def build_engine(recipe: Recipe, out: Path, reporter: Reporter, prove: Prover) -> Manifest:
    choice = fallback.best_for(recipe, choose_backend(recipe.backend))
    choose_targets(recipe, choice)  # a mistake in them should not wait for a download
    with staged(out, _check_is_engine) as folder:
        model = _read_model(recipe, reporter)
        choice = fallback.best_for(recipe, choice, model.checkpoint.config.decoder)
        try:
            return _build(recipe, model, choice, folder, reporter, prove)
        except PlanError as cause:
            if not fallback.may_use_torch(recipe):
                raise
            reporter.say(f"The plan is dropped. {cause.problem}")
        _empty(folder)
        choice = fallback.on_torch("since no plan could be compiled and proved")
        return _build(recipe, model, choice, folder, reporter, prove)


def _empty(folder: Path) -> None:
    shutil.rmtree(folder)
    folder.mkdir()


def _read_model(recipe: Recipe, reporter: Reporter) -> _Model:
    with reporter.task(f"Reading {recipe.model}"):
        checkpoint = open_model(recipe.model, recipe.revision, recipe.lora)
        tokenizer = checkpoint.load_tokenizer()
        vocab_size = checkpoint.config.decoder.vocab_size
        ends = end_tokens(checkpoint.end_tokens(), tokenizer, vocab_size)
    if lora := checkpoint.lora:
        reporter.say(f"Model: {checkpoint.source.name}, with the LoRA {lora.source.name}.")
    return _Model(checkpoint, tokenizer, ends)


def _build(
    recipe: Recipe,
    model: _Model,
    choice: BackendChoice,
    folder: Path,
    reporter: Reporter,
    prove: Prover,
) -> Manifest:
    resolved = resolve(recipe, model.checkpoint, choice, reporter)
    try:
        manifest = _write_engine(resolved, model, choice, folder, reporter)
    except FusionError as cause:  # decomposed, it would run over the cache's whole capacity
        reporter.say(f"{cause} The plan will copy each request's context instead.")
        _empty(folder)
        manifest = _write_engine(resolved, model, choice._replace(in_place=False), folder, reporter)
    if choice.backend != "tensorrt":
        return manifest
    try:
        if backends.gpu_target() not in manifest.gpu_targets:
            raise UnprovedError(f"This machine has no {' or '.join(manifest.gpu_targets)} GPU.")
        with reporter.task("Comparing the plan with the torch step"):
            manifest = replace(manifest, proved_on=prove(folder, _whole_weights(resolved)))
    except UnprovedError as cause:
        if fallback.may_use_torch(recipe) and not isinstance(cause, NoReferenceError):
            raise
        reporter.say(f"The plan is unproved. {cause} Run `redraft verify` where it will be used.")
    manifest.write(folder)
    return manifest


def _write_engine(
    resolved: Resolved, model: _Model, choice: BackendChoice, folder: Path, reporter: Reporter
) -> Manifest:
    recipe = resolved.recipe
    main = resolved.main
    draft = resolved.draft_model
    weight_bytes = main.weight_bytes * recipe.ranks + (draft.weight_bytes if draft else 0)
    # A plan is compiled from the graph's copy of the weights.
    check_space(folder, weight_bytes * (2 if choice.library else 1) + _SMALL_FILES_BYTES)
    with reporter.task("Checking the weights"):
        graphs = _graphs_by_folder(resolved, folder)
    reporter.say(f"Back end: {choice.backend} in {recipe.dtype}, {choice.reason}.")
    if model.tokenizer is None:
        reporter.say("The checkpoint has no tokenizer, so the engine will take token ids only.")
    else:
        model.tokenizer.save(folder)
        if fault := model.tokenizer.chat_fault():
            reporter.say(f"This engine may take no chats. {fault}")

    written = []
    for place, (graph, weights) in graphs.items():
        place.mkdir(exist_ok=True)
        if recipe.ranks > 1:
            reporter.say(f"Making {place.name}.")
        counted = _counted(weights, graph.weight_bytes, reporter)
        written.append(
            write_graph(graph.step, graph.signature, counted, place, recipe, choice, reporter)
        )
    if recipe.backend == "onnxruntime":
        _compile_kernels(reporter)
    libraries = {"redraft": __version__} | {name: version(name) for name in _LIBRARIES}
    if choice.library:
        libraries[choice.library] = str(written[0].compiler_version)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = Manifest(
        recipe=recipe,
        model_fingerprint=model.checkpoint.fingerprint,
        end_tokens=model.end_tokens,
        generation_config=sampling_keys(model.checkpoint.generation_config),
        **vars(_record(main, written[0])),
        drafter_kind=resolved.drafter_kind,
        draft_graph=_record(draft, written[-1]) if draft else None,
        narrowed_bytes=written[0].narrowed_bytes,
        libraries=libraries,
        gpu_targets=choose_targets(recipe, choice),
        files={str(path.relative_to(folder)): FileRecord.of(path) for path in files},
    )
    manifest.write(folder)
    return manifest


def _record(graph: Graph, files: GraphFiles) -> GraphRecord:
    return GraphRecord(to_json(graph.step), files.signature, graph.weight_bytes)


def _graphs_by_folder(resolved: Resolved, folder: Path) -> dict[Path, tuple[Graph, Weights]]:
    """Each rank's part of the model, and then any draft model."""
    recipe = resolved.recipe
    main = resolved.main
    drafter = resolved.speculative.weights()
    graphs = {}
    for rank in range(recipe.ranks):
        whole = _weights(recipe, main, drafter)
        part = shard(whole, main.step, rank) if recipe.ranks > 1 else whole
        graphs[folder / rank_prefix(rank, recipe.ranks)] = (main, part)
    if draft := resolved.draft_model:
        graphs[folder / DRAFT_FOLDER] = (draft, _weights(recipe, draft, {}))
    return graphs


def _whole_weights(resolved: Resolved) -> list[Weights]:
    weights = [_weights(resolved.recipe, resolved.main, resolved.speculative.weights())]
    if resolved.draft_model:
        weights.append(_weights(resolved.recipe, resolved.draft_model, {}))
    return weights


def _weights(recipe: Recipe, graph: Graph, drafter: Mapping[str, Tensor]) -> Weights:
    assert recipe.max_seq_len is not None
    config = graph.step.decoder
    _ = graph.checkpoint.files  # fetched and checked before the slow part
    decoder = graph.checkpoint.decoder_weights(
        graph.step.capacity, recipe.max_seq_len, config.layers
    )
    named = chain(
        ((f"drafter.{name}", weight) for name, weight in drafter.items()),
        ((f"decoder.{name}", _fitted(name, weight, config.vocab_size)) for name, weight in decoder),
    )
    return convert_weights(Step(over_ranks(graph.step, 1)), named, config.tied_head)


def _fitted(name: str, weight: Tensor, vocab_size: int) -> Tensor:
    """A draft model's vocabulary may be padded to another size than the model's."""
    if name not in ("embedding.weight", "head.weight") or len(weight) == vocab_size:
        return weight
    return F.pad(weight, (0, 0, 0, vocab_size - len(weight)))


def _counted(weights: Weights, total: int, reporter: Reporter) -> Iterator[tuple[str, Tensor]]:
    with reporter.task("Writing the weights", total) as advance:
        for name, weight in weights:
            yield name, weight
            advance(weight.nbytes)


def _compile_kernels(reporter: Reporter) -> None:
    """Now, so that the first run need not wait. It is that run which warns if there are none."""
    with suppress(kernels.Unavailable), reporter.task("Preparing the CPU kernels"):
        kernels.library()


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
        is_own = str(path.relative_to(folder)) in own
        is_own |= path.name.startswith((RUNTIME_CACHE, SELF_CHECK))
        if not path.is_dir() and not is_own:
            raise BuildError(
                f"{path} is not part of the engine, and a rebuild would delete it. "
                "Move it, or choose another --out."
            )
