"""The thread that steps the engine, so that the event loop never waits for it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from redraft.runtime.core import EngineCore
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.request import Request
from redraft.server.errors import ApiError, queue_full
from redraft.server.metrics import Metrics

_log = logging.getLogger("redraft.server")


@dataclass(eq=False)
class Job:
    """The requests of one HTTP call."""

    outputs: list[OutputStream]
    wake: Callable[[], object]  # called from the stepper's thread, when there is news
    streams: bool
    failure: str | None = None  # why the engine died under it
    tokens: int = 0
    ended: bool = False


class Stepper:
    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self.metrics = Metrics(core)
        self._failure: str | None = None
        self._core, self._capacity = core, core.manifest.max_batch_size + max_queue
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="redraft-engine", daemon=True)
        self.metrics.waiting.set_function(lambda: max(self._live() - core.stats().running, 0))

    @property
    def failure(self) -> str | None:
        """Why the engine is dead, in words for a client. A rank may die between two steps."""
        lost_rank = self._core.stats().failure
        return "The engine has lost a rank. Restart the server." if lost_rank else self._failure

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def check_room(self, count: int) -> None:
        if self.failure:
            raise ApiError(503, self.failure)
        if self._live() + count > self._capacity:
            self.metrics.refused(count)
            raise queue_full()

    def submit(self, requests: list[Request], wake: Callable[[], object], *, streams: bool) -> Job:
        if len(requests) > self._capacity:
            message = f"This server takes at most {self._capacity} choices at once. Ask for fewer."
            raise ApiError(400, message, param="n")
        with self._changed:
            self.check_room(len(requests))
            job = Job([self._core.add(request) for request in requests], wake, streams)
            self._jobs.append(job)
            self._changed.notify()
        return job

    def abort(self, job: Job) -> None:
        for output in job.outputs:
            self._core.abort(output)

    def _live(self) -> int:
        return sum(not output.done for job in list(self._jobs) for output in job.outputs)

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                self._core.step()
                self._publish()
        except BaseException as cause:  # whatever it was, the callers must hear of it
            _log.exception("The engine has failed.")
            self._die(cause)

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._jobs or self._core.stats().busy)
            return not self._stopping

    def _publish(self) -> None:
        """Wake the callers that have news."""
        with self._changed:
            for job in self._jobs:
                tokens = sum(output.chunk_count for output in job.outputs)
                grew, job.tokens = tokens > job.tokens, tokens
                if any(output.error for output in job.outputs):
                    self.abort(job)
                if all(output.done for output in job.outputs):
                    for output in job.outputs:
                        self.metrics.ended(output)
                    job.ended = True
                if job.ended or (grew and job.streams):
                    job.wake()
            self._jobs = [job for job in self._jobs if not job.ended]

    def _die(self, cause: BaseException) -> None:
        with self._changed:
            self._failure = f"The engine has failed ({type(cause).__name__}). Restart the server."
            for job in self._jobs:
                job.failure = self.failure
                job.ended = True
                job.wake()
            self._jobs = []
