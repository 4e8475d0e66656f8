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
from redraft.runtime.distributed.protocol import Heartbeat, Order
from redraft.runtime.worker.batch import Batch
from redraft.runtime.worker.executors import open_device, opening
from redraft.runtime.worker.group import Group
from redraft.runtime.worker.loading import open_worker
from redraft.runtime.worker.worker import Worker


def follow_if_launched(folder: Path) -> None:
    """Under torchrun only the first rank returns from this."""
    if (rank := torchrun.launched_rank()) and (ranks := Manifest.read(folder).ranks) > 1:
        follow(folder, rank, torchrun.join(ranks), is_local=False)


def follow(folder: Path, rank: int, store: dist.Store, *, is_local: bool) -> NoReturn:
    with suppress(ValueError):  # off the main thread
        # torchrun and systemd signal every process, and the first rank may have requests to finish.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    try:
        with opening(folder, rank) as manifest:
            device, patience = open_device(manifest, folder), protocol.patience()
            store.add(protocol.STARTED, 1)
            store.wait([protocol.ALL_STARTED], timedelta(0, protocol.LOADING_SECONDS))
            place = (rank, manifest.ranks, device.torch_device)
            device.group = group = Group(store, *place, patience, is_local=is_local)
            threading.Thread(target=_watch, args=[pulse := Heartbeat(group)], daemon=True).start()
            group.connect()
            if group.share() != protocol.identity(manifest):
                raise EngineError(f"{folder} is not the engine that rank 0 has. Copy that one.")
            worker = open_worker(manifest, folder, device)
        group.meet(protocol.LOADING_SECONDS)
        pulse.is_loading = False
        _serve(worker, group)
    except BaseException as cause:
        with suppress(RuntimeError):  # the store may have gone with the first rank
            said = str(cause) if isinstance(cause, RedraftError) else repr(cause)
            store.compare_set(protocol.FAILURE, "", f"Rank {rank}: {said}")
        if not isinstance(cause, RedraftError | RuntimeError):  # as a lost connection is
            traceback.print_exc()
        _exit(1)


def _serve(worker: Worker, group: Group) -> NoReturn:
    while True:
        message = pickle.loads(group.share())
        if isinstance(message, Batch):
            worker.submit(message)
            worker.collect()
        elif message == protocol.WARM_UP:
            worker.warm_up(Reporter(quiet=True))
        else:
            worker.apply(message)


def _watch(pulse: Heartbeat) -> None:
    order = Order.GO_ON
    try:
        while order == Order.GO_ON:
            order = pulse.beat()
    finally:
        _exit(int(order != Order.EXIT))


def _exit(status: int) -> NoReturn:
    """At once, since another thread may be waiting in a call that nothing can interrupt."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)


def main() -> None:
    """As the first rank starts it. That rank holds its standard input open while it lives."""
    folder, path, rank, gpu, threads = sys.argv[1:]
    threading.Thread(target=lambda: (os.read(0, 1), _exit(0)), daemon=True).start()
    torch.set_num_threads(int(threads))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(gpu))
    follow(Path(folder), int(rank), dist.FileStore(path), is_local=True)
