"""Ranks that torchrun has started. Each runs the user's program, up to where it opens an engine."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from redraft.errors import EngineError
from redraft.runtime.distributed.protocol import LOADING_SECONDS


def launched_rank() -> int | None:
    """Return this process's rank, or None if torchrun did not start it."""
    return int(os.environ["RANK"]) if dist.is_torchelastic_launched() else None


def join(ranks: int) -> dist.Store:
    """Take this process's GPU, and return the store at which the ranks meet."""
    started = int(os.environ["WORLD_SIZE"])
    if started != ranks:
        raise EngineError(
            f"torchrun has started {started} processes, and this engine has {ranks} ranks. Make "
            f"--nnodes times --nproc-per-node {ranks}, or rebuild with --tp-size {started}."
        )
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rendezvous = dist.rendezvous("env://", timeout=timedelta(seconds=LOADING_SECONDS))
    shared_store, rank, _ = next(rendezvous)
    # torchrun keeps its store when it restarts the processes, so each attempt has its own keys.
    store = dist.PrefixStore(f"redraft/{os.environ['TORCHELASTIC_RESTART_COUNT']}", shared_store)
    times_joined = store.add(f"joined/{rank}", 1)
    if times_joined > 1:
        raise EngineError(
            "Under torchrun a program can open one split engine, since the other ranks end with "
            "it. Launch it once for each."
        )
    return store
