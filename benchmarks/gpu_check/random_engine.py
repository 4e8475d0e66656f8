"""An engine with random weights, made without a checkpoint."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.gpu_check.part import HAS_GPU
from benchmarks.gpu_check.shapes import model_of
from redraft import backends
from redraft.builder.graph_files import write_graph
from redraft.format.manifest import PLAN, FileRecord, Manifest
from redraft.format.recipe import Recipe
from redraft.models.spec import to_json
from redraft.progress import Reporter
from redraft.runtime.worker.executors.torch import TorchExecutor
from redraft.runtime.worker.loading import open_worker
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.worker import Worker
from redraft.step.signature import declare
from redraft.step.step import Step
from tests.support import engines
from tests.support.traces import SharedTraces

_CHUNK = 512


def random_weights(subject, device):
    cos, sin = model_of(subject.fields).rotary_tables(subject.step.capacity, subject.step.capacity)
    vocabulary = torch.arange(subject.step.drafter.draft_vocab_size)
    tables = {"rotary_cos": cos, "rotary_sin": sin, "vocabulary": vocabulary}
    for name, wanted in Step(subject.step).state_dict().items():
        weight, kind = torch.empty_like(wanted, device=device), name.rpartition(".")[2]
        if kind in tables:
            yield name, weight.copy_(tables[kind])
        elif kind == "codes":
            yield name, weight.random_(256)
        elif kind == "scales":
            yield name, weight.fill_(0.005)
        else:
            yield name, weight.normal_(float("norm" in name), 0.02)


def manifest_of(subject, backend):
    step = subject.step
    weights = Step(step).decoder.state_dict().values()
    return Manifest(
        recipe=Recipe("random", backend=backend, max_seq_len=step.capacity - _CHUNK),
        step=to_json(step),
        signature=declare(step, subject.batch, _CHUNK, step.draft_len),
        weight_bytes=sum(weight.nbytes for weight in weights),
        **{"model_fingerprint": "", "end_tokens": [], "drafter_kind": step.drafter.kind},
        **{"draft_graph": None, "libraries": {}, "gpu_targets": [], "files": {}},
    )


def write_plan(subject, folder, library, targets):
    manifest = manifest_of(subject, "tensorrt")
    weights = ((name, x.cpu()) for name, x in random_weights(subject, "cuda" if HAS_GPU else "cpu"))
    recipe = replace(manifest.recipe, gpu_targets=targets)
    choice = backends.BackendChoice("tensorrt", True, library, "")
    files = write_graph(
        subject.step, manifest.signature, weights, folder, recipe, choice, Reporter()
    )
    return replace(
        manifest,
        signature=files.signature,
        libraries={library: files.compiler_version},
        files={PLAN: FileRecord.of(folder / PLAN)},
    )


def _on_torch(subject, scratch):
    manifest, device = manifest_of(subject, "torch"), TorchExecutor.open_device(scratch)
    with device.scope():
        weights = random_weights(subject, device.torch_device)
        runner = Runner(manifest, TorchExecutor(manifest, scratch, device, weights))
    return manifest, Worker(manifest, [runner])


def _as_a_plan(subject, scratch):
    SharedTraces(scratch).install()
    library = backends.choose_backend("tensorrt").library if HAS_GPU else backends.STANDARD
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,  # the next part needs the disk
        engines.building_on("tensorrt" if HAS_GPU else engines.DOUBLE),
    ):
        manifest = write_plan(subject, Path(folder), library, "current")
        return manifest, open_worker(manifest, Path(folder))


OPENERS = {"torch": _on_torch, "tensorrt": _as_a_plan}
