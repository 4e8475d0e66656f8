"""The thread that steps the engine, so that the event loop never waits for it."""

import asyncio
import logging
import threading

from redraft.errors import ConstraintError
from redraft.runtime.core import EngineCore
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.request import Request
from redraft.server.errors import ApiError, client_left, queue_full
from redraft.server.metrics import Metrics

_log = logging.getLogger("redraft.server")


class Job:
    """The engine's requests for one HTTP call. The engine's thread wakes the call's task."""

    def __init__(self, outputs: list[OutputStream], *, streaming: bool) -> None:
        self.outputs = outputs  # one for each choice
        self.ended = False
        self.error: ApiError | None = None  # what the client is told, if the job ended badly
        self._streaming = streaming
        self._chunk_count = 0  # at the last wake
        self._event_loop = asyncio.get_running_loop()
        self._updated = asyncio.Event()

    async def wait(self) -> None:
        """Return when the job has ended or, if it is streaming, when it has new chunks."""
        await self._updated.wait()
        self._updated.clear()

    # The engine's thread calls these.

    def report_progress(self) -> None:
        if not self._streaming:
            return
        chunk_count = sum(output.chunk_count for output in self.outputs)
        if chunk_count > self._chunk_count:
            self._chunk_count = chunk_count
            self._wake()

    def end(self, error: ApiError | None) -> None:
        self.error = error
        self.ended = True
        self._wake()

    def _wake(self) -> None:
        self._event_loop.call_soon_threadsafe(self._updated.set)


class EngineLoop:
    """Steps the core while it has work, and bounds the queue. Each choice counts as a request."""

    def __init__(self, core: EngineCore, max_queue: int) -> None:
        self._core = core
        self._capacity = core.manifest.max_batch_size + max_queue
        self._jobs: list[Job] = []
        self._changed = threading.Condition()  # guards `_jobs` and `_stopping`
        self._stopping = False
        self._failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="redraft-engine", daemon=True)
        self.metrics = Metrics(core, self._count_waiting)

    @property
    def failure(self) -> str | None:
        """Why the engine is dead, in words for a client. It is None while the engine works."""
        if self._core.stats().failure:  # a rank may die between two steps
            return "The engine has lost a rank. Restart the server."
        return self._failure

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join()

    def check_room(self, count: int) -> None:
        """Raise unless the engine works, and can take `count` more requests."""
        if self.failure:
            raise ApiError(503, self.failure)
        if self._count_unfinished() + count > self._capacity:
            self.metrics.record_refused(count)
            raise queue_full()

    def submit(self, requests: list[Request], *, streaming: bool) -> Job:
        """Queue all of the requests, or none. Call it from the event loop."""
        if len(requests) > self._capacity:
            message = f"This server takes at most {self._capacity} choices at once. Ask for fewer."
            raise ApiError(400, message, param="n")
        with self._changed:
            self.check_room(len(requests))
            outputs = [self._core.add(request) for request in requests]
            job = Job(outputs, streaming=streaming)
            self._jobs.append(job)
            self._changed.notify()
        return job

    def abort(self, job: Job) -> None:
        """Stop generating for a job. It does nothing to one that has ended."""
        if not job.ended:
            for output in job.outputs:
                self._core.abort(output)

    def _count_unfinished(self) -> int:
        jobs = list(self._jobs)  # a copy, since the caller may not hold the lock
        return sum(1 for job in jobs for output in job.outputs if not output.done)

    def _count_waiting(self) -> int:
        return max(self._count_unfinished() - self._core.stats().running, 0)

    def _run(self) -> None:
        try:
            while self._wait_for_work():
                self._core.step()
                self._update_jobs()
        except BaseException as cause:  # whatever it was, the clients must hear of it
            _log.exception("The engine has failed.")
            self._fail_all_jobs(cause)

    def _wait_for_work(self) -> bool:
        """Return False once the loop is to stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopping or self._jobs or self._core.stats().busy)
            return not self._stopping

    def _update_jobs(self) -> None:
        with self._changed:
            for job in self._jobs:
                if any(output.error for output in job.outputs):
                    self.abort(job)  # one failed choice fails the whole call
                if all(output.done for output in job.outputs):
                    for output in job.outputs:
                        self.metrics.record_ended(output)
                    job.end(self._error_of(job))
                else:
                    job.report_progress()
            self._jobs = [job for job in self._jobs if not job.ended]

    def _error_of(self, job: Job) -> ApiError | None:
        """Return None if each of the job's requests came to its own end."""
        for output in job.outputs:
            if isinstance(output.error, ConstraintError):
                return ApiError(400, str(output.error))
            if output.error:
                return ApiError(503 if self.failure else 500, str(output.error))
        if any(output.aborted for output in job.outputs):
            return client_left()
        return None

    def _fail_all_jobs(self, cause: BaseException) -> None:
        with self._changed:
            self._failure = f"The engine has failed ({type(cause).__name__}). Restart the server."
            message = self.failure or self._failure
            for job in self._jobs:
                job.end(ApiError(503, message))
            self._jobs = []
