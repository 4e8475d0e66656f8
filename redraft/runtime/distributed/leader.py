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
from redraft.runtime.worker.batch import Admit, Batch, Reset, StepResult, Update
from redraft.runtime.worker.cores import limit_this_thread
from redraft.runtime.worker.executors import open_device
from redraft.runtime.worker.loading import open_worker
from redraft.runtime.worker.worker import Worker

Result = TypeVar("Result")


def lead(manifest: Manifest, folder: Path) -> "Leader":
    crew = Launcher(manifest.ranks)
    try:
        device = open_device(manifest, folder)
        device.group = group = crew.gather(folder, device.torch_device)
        group.share(protocol.identity(manifest))
        worker = open_worker(manifest, folder, device)
        group.meet(protocol.LOADING_SECONDS)
    except BaseException as cause:
        failure = crew.fail(repr(cause))
        crew.close()
        if isinstance(cause, RuntimeError):
            raise failure from cause
        raise
    crew.pulse.is_loading = False
    return Leader(manifest, worker, crew)


class Leader(Worker):
    """Its calls run on a thread of their own. So Ctrl-C never leaves the ranks in different places,
    and a caller can stop waiting for a device that hangs."""

    def __init__(self, manifest: Manifest, own: Worker, crew: Launcher) -> None:
        super().__init__(manifest, own.runners, own.memory_advice)
        self.crew = crew
        self._thread = ThreadPoolExecutor(1, "redraft-rank", limit_this_thread, (crew.threads,))
        self._end_ranks = weakref.finalize(self, crew.close)

    @property
    def failure(self) -> str | None:
        return self.crew.failure

    def submit(self, batch: Batch) -> None:
        self._call(partial(super().submit, batch), None if batch.draft_model else batch)

    def collect(self) -> StepResult:
        return self._call(super().collect)

    def apply(self, update: Update) -> None:
        if isinstance(update, Reset):  # the others collect every batch
            self._call(self._collect_any)
        message = None if getattr(update, "draft_model", False) else update
        if isinstance(update, Admit) and update.params.logits_processors:
            # They may not be picklable, and the others need only know that there are some.
            message = update._replace(params=replace(update.params, logits_processors=[max]))
        self._call(partial(super().apply, update), message)

    def warm_up(self, reporter: Reporter) -> None:
        self._call(partial(super().warm_up, reporter), protocol.WARM_UP, protocol.LOADING_SECONDS)

    def close(self) -> None:
        """The graphs go first, since NCCL waits for those that hold its collectives."""
        try:
            # After a failure the device may never answer, and at exit no thread can be given work.
            with suppress(RedraftError, RuntimeError):
                self._call(self._close_own)
        finally:
            self._end_ranks()
            self._thread.shutdown(wait=False)

    def _collect_any(self) -> None:
        if self._batch:
            super().collect()

    def _close_own(self) -> None:
        self._collect_any()
        super().close()

    def _call(
        self, work: Callable[[], Result], message: object = None, seconds: float = 0
    ) -> Result:
        crew, pickled = self.crew, message is not None and pickle.dumps(message)

        def in_step() -> Result:
            try:
                if pickled:
                    crew.group.share(pickled)
                return work()
            except Exception as cause:  # the others are now elsewhere in the step
                said = str(cause) if isinstance(cause, RedraftError) else repr(cause)
                raise crew.fail(f"Rank 0: {said}") from cause

        if crew.failure:
            raise crew.fail(crew.failure)
        try:
            return self._thread.submit(in_step).result(seconds := seconds or crew.patience)
        except TimeoutError:
            raise crew.fail(
                f"A step took over {seconds:g} s, which {protocol.PATIENCE_VARIABLE} can raise."
            ) from None
