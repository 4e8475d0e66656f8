"""The other ranks, as the first sees them: starting them, watching them, and ending them."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from redraft.errors import BackendError, EngineError
from redraft.runtime.distributed import protocol, torchrun
from redraft.runtime.distributed.protocol import HEARTBEAT_SECONDS, Heartbeat, RankCommand
from redraft.runtime.worker.cores import usable_cores
from redraft.runtime.worker.group import Group

# The program that each follower's process runs.
FOLLOWER = "from redraft.runtime.distributed.follower import main; main()"
_EXIT_SECONDS = 5


class Launcher:
    """It starts the other ranks on this machine, unless torchrun has started them already."""

    # `start` sets these two.
    group: Group
    heartbeat: Heartbeat

    def __init__(self, ranks: int) -> None:
        self.failure: str | None = None  # why the ranks have stopped, once they have
        self.timeout = protocol.rank_timeout()
        self.is_local = torchrun.launched_rank() is None
        # Ranks that are started here share this process's cores.
        cores = usable_cores()
        self.threads_per_rank = max(cores // ranks if self.is_local else cores, 1)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._ranks = ranks
        self._resources = ExitStack()
        self._stopping = threading.Event()
        self._failure_lock = threading.Lock()
        self._heartbeat_thread = threading.Thread(
            target=self._beat_until_stopped, name="redraft-heartbeat", daemon=True
        )
        self._store: dist.Store
        if self.is_local:
            scratch = self._resources.enter_context(tempfile.TemporaryDirectory())
            self._store_path = Path(scratch, "store")
            self._store = dist.FileStore(str(self._store_path))
        else:
            self._store = torchrun.join(ranks)

    def start(self, folder: Path, device: torch.device) -> Group:
        """Bring up the other ranks of the engine in `folder`, and return the group of them all."""
        if self.is_local:
            self._spawn_followers(folder, device)
        deadline = time.monotonic() + protocol.LOADING_SECONDS
        # Adding 0 reads the counter, without waiting for it to exist.
        while self._store.add(protocol.STARTED, 0) < self._ranks - 1:
            if self._follower_failure() or time.monotonic() > deadline:
                raise self.fail("A rank never came.")
            time.sleep(0.02)
        self._store.set(protocol.ALL_STARTED, "")
        self.group = Group(
            self._store,
            rank=0,
            size=self._ranks,
            device=device,
            timeout=self.timeout,
            is_local=self.is_local,
        )
        self.heartbeat = Heartbeat(self.group)
        self._heartbeat_thread.start()
        self._connect()
        return self.group

    def fail(self, symptom: str) -> EngineError:
        """End every rank, and return the error for all calls from now on.

        The error gives the cause, if a follower shows one, and otherwise the caller's `symptom`.
        """
        with self._failure_lock:
            if self.failure is None:
                time.sleep(0.1)  # a process closes its connections just before it has a status
                # After `close`, the store is gone and cannot be asked.
                cause = None if self._stopping.is_set() else self._follower_failure()
                self.failure = f"This engine's ranks have stopped. {cause or symptom}"
                self._stopping.set()
                self._kill_followers()
        return EngineError(f"{self.failure} Open the engine again.")

    def close(self) -> None:
        """Tell the other ranks to exit, and kill any that was started here and is still alive."""
        self._stopping.set()
        thread = self._heartbeat_thread
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(_EXIT_SECONDS)
        self._kill_followers()
        self._resources.close()

    def _connect(self) -> None:
        """Connect the group on another thread, which is left behind if a rank dies meanwhile."""
        connected: Future[None] = Future()

        def connect() -> None:
            try:
                self.group.connect()
                connected.set_result(None)
            except Exception as cause:
                connected.set_exception(cause)

        threading.Thread(target=connect, daemon=True).start()
        while not wait([connected], HEARTBEAT_SECONDS).done:
            if self.failure:
                raise self.fail(self.failure)
        connected.result()

    def _spawn_followers(self, folder: Path, device: torch.device) -> None:
        gpus = self._gpu_of_each_rank(folder, device)
        for rank in range(1, self._ranks):
            arguments = [
                str(folder.absolute()),
                str(self._store_path),
                str(rank),
                str(gpus[rank]),
                str(self.threads_per_rank),
            ]
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", FOLLOWER, *arguments],
                stdin=subprocess.PIPE,  # a follower exits when this closes
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that Ctrl-C in a terminal stops only an answer
            )
            self.processes.append(self._resources.enter_context(process))

    def _gpu_of_each_rank(self, folder: Path, device: torch.device) -> list[int]:
        """Count on from the first rank's GPU. On a CPU the followers ignore these numbers."""
        if device.type != "cuda":
            return list(range(self._ranks))
        gpu_count = torch.cuda.device_count()
        if gpu_count < self._ranks:
            raise BackendError(
                f"{folder} is split over {self._ranks} GPUs, and torch finds {gpu_count}. Show it "
                "more with CUDA_VISIBLE_DEVICES, use torchrun, or lower --tp-size."
            )
        return [(device.index + rank) % gpu_count for rank in range(self._ranks)]

    def _beat_until_stopped(self) -> None:
        """Fail the engine if a heartbeat does. The last heartbeat tells the others to exit."""
        try:
            deadline = time.monotonic() + protocol.LOADING_SECONDS
            while not self._stopping.wait(HEARTBEAT_SECONDS):
                self.heartbeat.beat()
                if self.heartbeat.is_loading and time.monotonic() > deadline:
                    self.fail("Loading took over an hour.")
            self.heartbeat.beat(RankCommand.FAIL if self.failure else RankCommand.EXIT)
        except RuntimeError:
            if not self._stopping.is_set():
                self.fail(f"A rank has gone, or was silent for {self.timeout:g} s.")

    def _follower_failure(self) -> str | None:
        """Return why a follower has ended, or None if none is known to have."""
        statuses = [process.poll() for process in self.processes]
        # A signal comes first, since the error in the store may only be another rank's report
        # that it has lost this one.
        for rank, status in enumerate(statuses, start=1):
            if status is not None and status < 0:
                return f"Rank {rank} was killed by signal {-status}."
        with suppress(RuntimeError):  # the store may be on the machine that was lost
            if self._store.check([protocol.FAILURE]):
                return self._store.get(protocol.FAILURE).decode()
        for rank, status in enumerate(statuses, start=1):
            if status is not None:
                return f"Rank {rank} ended with status {status}."
        return None

    def _kill_followers(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        if hasattr(self, "group"):  # `start` may have failed before it made one
            self.group.abort()
