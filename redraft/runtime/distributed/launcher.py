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
from redraft.runtime.distributed.protocol import PULSE_SECONDS, Heartbeat, Order
from redraft.runtime.worker.cores import usable_cores
from redraft.runtime.worker.group import Group

FOLLOWER = "from redraft.runtime.distributed.follower import main; main()"
_EXIT_SECONDS = 5


class Launcher:
    group: Group
    pulse: Heartbeat

    def __init__(self, ranks: int) -> None:
        self.failure: str | None = None
        self.patience, self.is_local = protocol.patience(), torchrun.launched_rank() is None
        self.threads = max(usable_cores() // (ranks if self.is_local else 1), 1)
        self.processes: list[subprocess.Popen[bytes]] = []
        self._ranks, self._held = ranks, ExitStack()
        self._ending, self._failing = threading.Event(), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, name="redraft-pulse", daemon=True)
        if self.is_local:
            self._path = Path(self._held.enter_context(tempfile.TemporaryDirectory()), "store")
        self._store = dist.FileStore(str(self._path)) if self.is_local else torchrun.join(ranks)

    def gather(self, folder: Path, device: torch.device) -> Group:
        if self.is_local:
            self._start(folder, device)
        deadline = time.monotonic() + protocol.LOADING_SECONDS
        while self._store.add(protocol.STARTED, 0) < self._ranks - 1:
            if self._cause() or time.monotonic() > deadline:
                raise self.fail("A rank never came.")
            time.sleep(0.02)
        self._store.set(protocol.ALL_STARTED, "")
        self.group = Group(
            self._store, 0, self._ranks, device, self.patience, is_local=self.is_local
        )
        self.pulse = Heartbeat(self.group)
        self._watcher.start()
        self._connect()
        return self.group

    def fail(self, seen: str) -> EngineError:
        """End every rank, and return the error for all calls from now on."""
        with self._failing:
            if self.failure is None:
                time.sleep(0.1)  # a process closes its connections just before it has a status
                # Once we have ended, the store is gone.
                cause = None if self._ending.is_set() else self._cause()
                self.failure = f"This engine's ranks have stopped. {cause or seen}"
                self._ending.set()
                self._kill()
        return EngineError(f"{self.failure} Open the engine again.")

    def close(self) -> None:
        self._ending.set()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(_EXIT_SECONDS)
        self._kill()
        self._held.close()

    def _connect(self) -> None:
        """On another thread, which is left behind if a rank dies meanwhile."""
        done: Future[None] = Future()

        def connect() -> None:
            try:
                self.group.connect()
                done.set_result(None)
            except Exception as cause:
                done.set_exception(cause)

        threading.Thread(target=connect, daemon=True).start()
        while not wait([done], PULSE_SECONDS).done:
            if self.failure:
                raise self.fail(self.failure)
        done.result()

    def _start(self, folder: Path, device: torch.device) -> None:
        gpus = [*range(self._ranks)]
        if device.type == "cuda":
            if (found := torch.cuda.device_count()) < self._ranks:
                raise BackendError(
                    f"{folder} is split over {self._ranks} GPUs, and torch finds {found}. Show it "
                    "more with CUDA_VISIBLE_DEVICES, use torchrun, or lower --tp-size."
                )
            gpus = [(device.index + rank) % found for rank in gpus]
        for rank in range(1, self._ranks):
            arguments = map(str, (folder.absolute(), self._path, rank, gpus[rank], self.threads))
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", FOLLOWER, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # so that Ctrl-C in a terminal stops only an answer
            )
            self.processes.append(self._held.enter_context(process))

    def _watch(self) -> None:
        try:
            deadline = time.monotonic() + protocol.LOADING_SECONDS
            while not self._ending.wait(PULSE_SECONDS):
                self.pulse.beat()
                if self.pulse.is_loading and time.monotonic() > deadline:
                    self.fail("Loading took over an hour.")
            self.pulse.beat(Order.FAIL if self.failure else Order.EXIT)
        except RuntimeError:
            if not self._ending.is_set():
                self.fail(f"A rank has gone, or was silent for {self.patience:g} s.")

    def _cause(self) -> str | None:
        statuses = [process.poll() for process in self.processes]
        for rank, status in enumerate(statuses, start=1):
            if status is not None and status < 0:  # before what the others say of losing it
                return f"Rank {rank} was killed by signal {-status}."
        with suppress(RuntimeError):  # the store may be on the machine that was lost
            if self._store.check([protocol.FAILURE]):
                return self._store.get(protocol.FAILURE).decode()
        ended = ((rank, status) for rank, status in enumerate(statuses, 1) if status is not None)
        return next((f"Rank {rank} ended with status {status}." for rank, status in ended), None)

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()
        if hasattr(self, "group"):
            self.group.abort()
