"""A rank other than the first. It runs what it is sent, and its process ends with the engine."""

import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from redraft.errors import EngineError, RedraftError
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.distributed import protocol, torchrun
from redraft.runtime.distributed.protocol import Heartbeat, RankCommand
from redraft.runtime.worker.batch import Batch
from redraft.runtime.worker.executors import open_device, opening
from redraft.runtime.worker.group import Group
from redraft.runtime.worker.loading import open_worker
from redraft.runtime.worker.worker import Worker


def follow_if_launched(folder: Path) -> None:
    """If torchrun started this process as a later rank of a split engine, serve as that rank, and
    never return. In any other process, do nothing."""
    rank = torchrun.launched_rank()
    if rank is None or rank == 0:
        return
    ranks = Manifest.read(folder).ranks
    if ranks > 1:
        follow(folder, rank, torchrun.join(ranks), is_local=False)


def follow(folder: Path, rank: int, store: dist.Store, *, is_local: bool) -> NoReturn:
    """Load one rank's part of the engine, and run what the first rank sends until it stops."""
    # torchrun and systemd signal every process, but the first rank may have requests to finish.
    with suppress(ValueError):  # which is raised off the main thread
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        with opening(folder, rank) as manifest:
            device = open_device(manifest, folder)
            timeout = protocol.rank_timeout()
            store.add(protocol.STARTED, 1)
            store.wait([protocol.ALL_STARTED], timedelta(seconds=protocol.LOADING_SECONDS))
            group = Group(
                store, rank, manifest.ranks, device.torch_device, timeout, is_local=is_local
            )
            device.group = group
            heartbeat = Heartbeat(group)
            threading.Thread(target=_beat_until_told_to_exit, args=[heartbeat], daemon=True).start()
            group.connect()
            if group.broadcast_object() != protocol.engine_identity(manifest):
                raise EngineError(f"{folder} is not the engine that rank 0 has. Copy that one.")
            worker = open_worker(manifest, folder, device)
        group.barrier(protocol.LOADING_SECONDS)
        heartbeat.is_loading = False
        _serve(worker, group)
    except BaseException as cause:
        with suppress(RuntimeError):  # the store may have gone with the first rank
            # Only the first failure is kept, since the later ones follow from it.
            store.compare_set(protocol.FAILURE, "", protocol.describe_failure(rank, cause))
        # A lost connection is a RuntimeError, and needs no traceback.
        if not isinstance(cause, RedraftError | RuntimeError):
            traceback.print_exc()
        _exit(1)


def _serve(worker: Worker, group: Group) -> NoReturn:
    while True:
        message = pickle.loads(group.broadcast_object())
        if isinstance(message, Batch):
            worker.submit(message)
            worker.collect()
        elif message == protocol.WARM_UP:
            worker.warm_up(Reporter(quiet=True))
        else:
            worker.apply(*message)


def _beat_until_told_to_exit(heartbeat: Heartbeat) -> None:
    """End the process when the first rank says so, or when a heartbeat fails."""
    command = RankCommand.CONTINUE
    try:
        while command == RankCommand.CONTINUE:
            command = heartbeat.beat()
    finally:
        _exit(0 if command == RankCommand.EXIT else 1)


def _exit_when_stdin_closes() -> None:
    """The first rank holds this process's standard input open for as long as it lives."""
    os.read(0, 1)
    _exit(0)


def _exit(status: int) -> NoReturn:
    """End the process at once, since another thread may be in a call that nothing interrupts."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def main() -> None:
    """The entry point of a process that the first rank starts on its own machine."""
    folder, store_path, rank, gpu, threads = sys.argv[1:]
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    torch.set_num_threads(int(threads))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(gpu))
    follow(Path(folder), int(rank), dist.FileStore(store_path), is_local=True)
