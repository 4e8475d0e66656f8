"""Building and opening tiny engines on every back end."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

import redraft
from redraft.builder import resolve
from redraft.plugins.lowering import lower_tensorrt_attention
from redraft.runtime.distributed import launcher
from redraft.runtime.proof import isolation
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors.torch import TorchExecutor
from redraft.runtime.worker.group import Group
from redraft.tools import driving
from tests.support import tensorrt_double, tiny
from tests.support.stand_in_gpu import StandInGpu

DOUBLE = "tensorrt-double"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
BACKENDS = ["onnxruntime", "torch", DOUBLE, pytest.param("tensorrt", marks=needs_gpu)]
DRAFTERS = ["bigram", "model", "self", "ngram", "none"]
BEAMS, DRAFT_LEN, MAX_NODES, BATCH = 3, 3, 8, 4


def build(checkpoint, out, backend="onnxruntime", drafter="none", library="tensorrt", **options):
    """`library` is the one that the double stands in for. `chunk` replaces the real size of a
    prefill's chunks, so that even short prompts take several. Only `prove` proves a plan."""
    chunk = options.pop("chunk", None)
    gpu = options.pop("gpu", (8, 9))
    prove = options.pop("prove", False)
    options = {"max_seq_len": tiny.MAX_SEQ_LEN, "max_batch_size": BATCH, "dtype": "fp32"} | options
    if drafter != "none":
        options = {"beams": BEAMS, "draft_len": DRAFT_LEN, "max_nodes": MAX_NODES} | options
    with building_on(backend, library, gpu), pytest.MonkeyPatch.context() as patch:
        for name in ("_FOR_CPU", "_FOR_GPU") if chunk else ():
            patch.setattr(resolve, name, replace(getattr(resolve, name), prompt_chunk=chunk))
        if backend == DOUBLE and not prove:
            patch.setattr("redraft.runtime.proof.prove", lambda folder, weights: None)
        backend = "tensorrt" if backend == DOUBLE else backend
        return redraft.build(
            checkpoint, out, backend=backend, drafter=drafter, quiet=True, **options
        )


@contextmanager
def building_on(backend, library="tensorrt", gpu=(8, 9)):
    with running_on(backend), pytest.MonkeyPatch.context() as patch:
        if backend == DOUBLE:
            patch.setattr("redraft.builder.graph_files.compile_plan", tensorrt_double.compile_plan)
            # So that tiny fp32 models get the attention that real ones do.
            patch.setattr(
                lower_tensorrt_attention, "attention_fuses", lambda _, size: size % 8 == 0
            )
            patch.setattr("redraft.backends.gpu_capability", lambda: gpu)
            patch.setattr("redraft.backends.installed", library.__eq__)
        yield


@contextmanager
def running_on(backend):
    with pytest.MonkeyPatch.context() as patch:
        if backend == DOUBLE:
            patch.setattr("redraft.backends.gpu_capability", lambda: (8, 9))
            patch.setattr("redraft.runtime.worker.executors.tensorrt.Gpu", StandInGpu)
            patch.setattr(TorchExecutor, "open_device", lambda folder: Cpu())  # for the proof
            for library in ("tensorrt", "tensorrt_rtx"):
                patch.setitem(sys.modules, library, tensorrt_double)
            patch.setattr(Group, "nccl_address", lambda group: id(group))
            on_double = f"from {__name__} import *\nwith running_on(DOUBLE):\n "
            for module, name in ((launcher, "FOLLOWER"), (isolation, "CHILD")):
                patch.setattr(
                    module, name, on_double + getattr(module, name).removeprefix(on_double)
                )
        yield


def open_engine(folder, backend):
    with running_on(backend):
        return redraft.Engine(folder)


def engine_for(model, folder, backend="onnxruntime", drafter="bigram", sharpness=1.0, **options):
    """Save `model` in `folder`, build it there, and open the engine."""
    tokenizer = options.pop("tokenizer", True)
    checkpoint = tiny.save(model, folder / "model", tokenizer)
    if drafter == "bigram":
        drafter = tiny.save_bigram_drafter(model, folder / "drafter", sharpness)
    elif drafter == "model":
        drafter = tiny.save(tiny.blurred(model), folder / "drafter", tokenizer)
    elif drafter == "self":
        options = {"skip": "attention.0,mlp.1"} | options
    return open_engine(build(checkpoint, folder / "engine", backend, drafter, **options), backend)


def core_of(engine):
    return engine._core


def runner_of(engine):
    return core_of(engine)._worker.runners[0]


def executor_of(engine):
    return runner_of(engine).executor


def score(engine, tokens):
    return driving.score(core_of(engine), tokens)


def drafted_scores(engine, request):
    """The scores of the nodes that the last call drafted for a request."""
    call = runner_of(engine)._call
    row = call.batch.seq_slots.index(request.seq_slot)
    return call.readback["next_node_scores"][row].tolist()


def resize_tree(engine, request, tree_size):
    """The policy takes a running request's settings to be fixed, so it is made to look again."""
    request.tree_size = tree_size
    core_of(engine)._speculator._lineup.requests = []
