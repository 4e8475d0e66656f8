"""The first rank's worker, which has every other rank do what it does."""

import pickle
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from redraft.errors import RedraftError
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.distributed import protocol
from redraft.runtime.distributed.launcher import Launcher
from redraft.runtime.worker.batch import (
    Admit,
    Batch,
    ClearRow,
    Reset,
    StepResult,
    SwapRows,
    Update,
)
from redraft.runtime.worker.cores import limit_this_thread
from redraft.runtime.worker.executors import open_device
from redraft.runtime.worker.loading import open_worker
from redraft.runtime.worker.worker import Worker

Result = TypeVar("Result")


def lead(manifest: Manifest, folder: Path) -> "Leader":
    """Start the other ranks of a split engine, and return the first once they have all loaded."""
    launcher = Launcher(manifest.ranks)
    try:
        device = open_device(manifest, folder)
        group = launcher.start(folder, device.torch_device)
        device.group = group
        group.broadcast_object(protocol.engine_identity(manifest))
        worker = open_worker(manifest, folder, device)
        group.barrier(protocol.LOADING_SECONDS)
    except BaseException as cause:
        failure = launcher.fail(repr(cause))
        launcher.close()
        if isinstance(cause, RuntimeError):  # such as a lost connection, which names no cause
            raise failure from cause
        raise
    launcher.heartbeat.is_loading = False
    return Leader(manifest, worker, launcher)


class Leader(Worker):
    """A worker that sends each batch and update to the other ranks before it runs it.

    Its calls run on a thread of their own. So Ctrl-C never leaves the ranks in different places,
    and a caller can stop waiting for a device that hangs. A draft model is not split, so the other
    ranks are sent nothing that concerns it.
    """

    def __init__(self, manifest: Manifest, worker: Worker, launcher: Launcher) -> None:
        """It takes over the runners of `worker`, which has the first rank's part of the model."""
        super().__init__(manifest, worker.runners, worker.memory_advice)
        self.launcher = launcher
        self._thread = ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix="redraft-rank",
            initializer=limit_this_thread,
            initargs=(launcher.threads_per_rank,),
        )
        self._close_launcher = weakref.finalize(self, launcher.close)

    @property
    def failure(self) -> str | None:
        return self.launcher.failure

    def submit(self, batch: Batch) -> None:
        message = None if batch.draft_model else batch
        self._run(partial(super().submit, batch), message)

    def collect(self) -> StepResult:
        """The other ranks collect each batch by themselves, so they are sent nothing."""
        return self._run(super().collect)

    def apply(self, *updates: Update) -> None:
        """The other ranks get all the updates in one message."""
        if any(isinstance(update, Reset) for update in updates):
            # The other ranks have collected any batch that is under way, so this one must too.
            self._run(self._collect_if_pending)
        shared = [_for_other_ranks(update) for update in updates if not _is_draft_models(update)]
        self._run(partial(super().apply, *updates), shared or None)

    def warm_up(self, reporter: Reporter) -> None:
        work = partial(super().warm_up, reporter)
        self._run(work, protocol.WARM_UP, timeout=protocol.LOADING_SECONDS)

    def close(self) -> None:
        """Free this rank's CUDA graphs first, since NCCL waits for those that hold a collective."""
        try:
            # After a failure the device may never answer, and at exit no thread can be given work.
            with suppress(RedraftError, RuntimeError):
                self._run(self._close_this_rank)
        finally:
            self._close_launcher()
            self._thread.shutdown(wait=False)

    def _collect_if_pending(self) -> None:
        if self._batch is not None:
            super().collect()

    def _close_this_rank(self) -> None:
        self._collect_if_pending()
        super().close()

    def _run(
        self, work: Callable[[], Result], message: object = None, timeout: float | None = None
    ) -> Result:
        """On the leader's thread, send the other ranks any `message`, and then do `work`.

        Return its result. An error or a timeout ends every rank.
        """
        launcher = self.launcher
        # It is pickled here, so that a message that cannot be pickled does not end the ranks.
        pickled = None if message is None else pickle.dumps(message)

        def send_and_work() -> Result:
            try:
                if pickled is not None:
                    launcher.group.broadcast_object(pickled)
                return work()
            except Exception as cause:  # the other ranks are now elsewhere in the step
                raise launcher.fail(protocol.describe_failure(0, cause)) from cause

        if launcher.failure:
            raise launcher.fail(launcher.failure)
        if timeout is None:
            timeout = launcher.timeout
        try:
            return self._thread.submit(send_and_work).result(timeout)
        except TimeoutError:
            raise launcher.fail(
                f"A step took over {timeout:g} s, which {protocol.TIMEOUT_VARIABLE} can raise."
            ) from None


def _is_draft_models(update: Update) -> bool:
    return isinstance(update, SwapRows | ClearRow) and update.draft_model


def _for_other_ranks(update: Update) -> Update:
    """Return the form of an update that the other ranks get."""
    if isinstance(update, Admit) and update.params.logits_processors:
        # Processors may not be picklable, and the other ranks need only know that there are some.
        params = replace(update.params, logits_processors=None)
        return update._replace(params=params, processors_on_first_rank=True)
    return update
