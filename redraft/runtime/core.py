"""The core that `Engine`, the server and the tools all drive: schedule, run, record."""

import logging
from collections import deque
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple, Self

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import GenerationError
from redraft.format.manifest import TOKENIZER, Manifest
from redraft.format.paths import user_path
from redraft.progress import Reporter
from redraft.runtime.distributed.follower import follow_if_launched
from redraft.runtime.distributed.leader import lead
from redraft.runtime.fault_isolation import FaultIsolation
from redraft.runtime.kv_manager.blocks import BlockManager
from redraft.runtime.kv_manager.manager import KVManager
from redraft.runtime.kv_manager.rows import RowManager
from redraft.runtime.kv_manager.snapshots import SnapshotManager
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.request import Request
from redraft.runtime.request_state import RequestState
from redraft.runtime.scheduler import Schedule, Scheduler, TokenBudget
from redraft.runtime.speculation.drafters import check_drafter, host_drafter
from redraft.runtime.speculation.policy import Speculator
from redraft.runtime.worker.batch import Batch, Feed, Output, Place, Reset, StepResult
from redraft.runtime.worker.executors import opening
from redraft.runtime.worker.loading import open_worker
from redraft.runtime.worker.worker import Worker

_PROBES = 2  # of the worker after a failed step, before the engine counts as broken
_log = logging.getLogger("redraft")


class CoreStats(NamedTuple):
    busy: bool  # whether a step has anything to do
    running: int  # requests in the batch
    cache_use: float  # the share of the cache that they hold
    decode_seconds: float  # spent in the engine so far, the prefills left out
    failure: str | None  # why the engine is dead, as when a rank has died


class _Call(NamedTuple):
    batch: Batch
    requests: Sequence[RequestState]  # of its rows


class EngineCore:
    """One thread at a time may step. Any thread may call `add`, `abort` and `stats`.

    On a GPU a step returns with the next call of the engine under way, so the host makes the text
    and serves its callers while the device works.
    """

    def __init__(self, manifest: Manifest, worker: Worker, tokenizer: Tokenizer | None = None):
        self.manifest = manifest
        self.tokenizer = tokenizer
        self.device = worker.device.torch_device
        self._worker = worker
        # A hybrid from an earlier release has no snapshots, and its keys alone are of no use.
        self._reuses_prefixes = manifest.snapshots > 0 or not manifest.is_hybrid
        self._reads_next_token = manifest.reads_next_token
        self._drafter = host_drafter(manifest, worker)
        self._speculator = Speculator(manifest, worker.padding, self._drafter)
        self._scheduler = self._new_scheduler()
        self._faults = FaultIsolation()

        self._arrivals: deque[RequestState] = deque()  # added since the last step, by any thread
        self._live: dict[RequestState, None] = {}  # in order of arrival
        self._call: _Call | None = None  # submitted, and not yet collected
        self._at_risk: Sequence[RequestState] = ()  # the suspects, if the work at hand fails
        self._unpublished: Sequence[RequestState] = ()
        self._was_interrupted = False

    @classmethod
    def open(cls, folder: Path) -> Self:
        folder = user_path(folder)
        follow_if_launched(folder)
        with opening(folder) as manifest:
            check_drafter(manifest, folder)
            tokenizer = Tokenizer(folder) if TOKENIZER in manifest.files else None
            start_worker = lead if manifest.ranks > 1 else open_worker
            return cls(manifest, start_worker(manifest, folder), tokenizer)

    def add(self, request: Request) -> OutputStream:
        """Queue a request. Its results come in the stream that is returned."""
        state = RequestState(request, self.manifest, self.tokenizer)
        try:
            self._arrivals.append(state)
        except KeyboardInterrupt:  # the caller will never get the stream, so it cannot abort it
            state.stream.abort()
            raise
        return state.stream

    def abort(self, stream: OutputStream) -> None:
        """Only a flag is set, since the garbage collector may close a generator during a step."""
        stream.abort()

    def step(self) -> None:
        """Run one call of the engine. It raises only if the engine is broken: a fault that is one
        request's ends that request, and the others go on."""
        if self._was_interrupted:
            self._start_over()
        self._was_interrupted = True  # and so it stays, if Ctrl-C comes before the last line
        try:
            self._collect()
            schedule = self._schedule()
            self._update_worker(schedule)
            self._submit(schedule)
            if not self._worker.device.asynchronous:
                self._collect()
            self._publish()
        except Exception as cause:
            if not self._at_risk or not self._worker_still_works():
                raise
            _log.warning("A step failed. Its requests are tried one by one.", exc_info=True)
            self._faults.record_failure(self._at_risk, cause)
            self._start_over()
        self._was_interrupted = False

    def stats(self) -> CoreStats:
        rows = list(self._scheduler.running)
        store = self._scheduler.kv.store
        if isinstance(store, BlockManager):
            cache_use = store.held / store.size
        else:
            capacity = self.manifest.max_batch_size * self.manifest.max_seq_len
            cache_use = min(sum(request.cached for request in rows) / capacity, 1.0)
        return CoreStats(
            busy=bool(self._live or self._arrivals),
            running=len(rows),
            cache_use=cache_use,
            decode_seconds=self._worker.decode_seconds,
            failure=self._worker.failure,
        )

    def reset_prefix_cache(self) -> None:
        """Drop all that is cached, so that the next prompt is prefilled in full."""
        self._was_interrupted = True
        self._start_over()
        self._was_interrupted = False

    def warm_up(self, reporter: Reporter) -> None:
        """Capture the CUDA graphs of the common steps."""
        self._was_interrupted = True
        self._start_over()
        self._worker.warm_up(reporter)
        self._was_interrupted = False

    def close(self) -> None:
        self._worker.close()

    def _schedule(self) -> Schedule[RequestState]:
        self._at_risk = list(self._scheduler.running)
        self._take_arrivals()
        schedule = self._scheduler.schedule(most_admitted=self._faults.most_admitted(self._at_risk))
        for request in schedule.ended:
            del self._live[request]
        self._faults.clear(schedule.ended)
        return schedule

    def _take_arrivals(self) -> None:
        while self._arrivals:
            # Listed as live before it leaves the queue, so that Ctrl-C cannot lose it.
            self._live[self._arrivals[0]] = None
            self._scheduler.add(self._arrivals.popleft())

    def _update_worker(self, schedule: Schedule[RequestState]) -> None:
        if schedule.admitted:
            self._at_risk = list(schedule.admitted)
        admissions = []
        for request, reused in schedule.admitted.items():
            request.stream.admitted(cached_tokens=reused)
            admissions.append(request.admission())
        if admissions or schedule.updates:
            self._worker.apply(*admissions, *schedule.updates)

    def _submit(self, schedule: Schedule[RequestState]) -> None:
        requests = schedule.requests
        if not requests:
            return
        batch = _batch_of(schedule)
        self._at_risk = list(compress(requests, batch.sizes))
        if batch.kind == "step":
            if self._drafter:
                self._publish()  # drafting takes several calls, and the text should not wait
            batch = self._speculator.add_drafts(batch, requests)
        self._call = _Call(batch, requests)
        self._worker.submit(batch)

    def _collect(self) -> None:
        """Take in what the next call depends on. Making the text is left for `_publish`."""
        if self._call is None:
            return
        batch, requests = self._call
        self._call = None
        result = self._worker.collect()
        self._unpublished = requests
        if batch.kind == "step":
            self._speculator.learn(result)
            self._faults.clear(compress(requests, batch.tree_sizes))
        else:
            _add_scores(requests[0], result)

        overflowed = []
        for row, (request, output) in enumerate(zip(requests, result.outputs, strict=True)):
            if output.tokens or output.error:
                request.accept(output)
                if row in batch.feeds:
                    self._scheduler.finish_prefill(request)
            self._scheduler.advance(request, output.cached, shareable=self._shares(request, output))
            if not output.finite and not request.scored:
                overflowed.append((request, row not in batch.feeds))
        for request, was_generating in overflowed:
            self._handle_overflow(request, speculated=was_generating)

    def _shares(self, request: RequestState, output: Output) -> bool:
        """Whether later requests may reuse what this one has just cached."""
        if not output.finite or request.scored or not self._reuses_prefixes:
            return False
        # Such a drafter has cached the engine's picks, which processors may have overruled.
        return not (self._reads_next_token and request.params.logits_processors)

    def _handle_overflow(self, request: RequestState, *, speculated: bool) -> None:
        if speculated and request.tree_size != 1:
            # A wrong draft token may have overflowed and spread. Only plain decoding can tell.
            request.stop_speculating()
            self._scheduler.preempt(request)
            return
        remedy = "Check the checkpoint for NaN or infinite weights, and rebuild."
        if self.manifest.recipe.dtype == "fp16":
            remedy = "Rebuild with --dtype bf16 or fp32, since fp16 overflows easily."
        problem = f"The model's logits are not finite after {request.generated} new tokens."
        request.stream.fail(GenerationError(f"{problem} {remedy}"))

    def _publish(self) -> None:
        for request in self._unpublished:
            request.output_processor.publish()
        self._unpublished = ()
        self._speculator.reflect()

    def _worker_still_works(self) -> bool:
        return any(self._worker.works() for _ in range(_PROBES))

    def _new_scheduler(self) -> Scheduler[RequestState]:
        manifest = self.manifest
        rows = manifest.max_batch_size
        reach = 1 if manifest.reads_next_token else 0
        store: RowManager | BlockManager = RowManager(rows, reach)
        if manifest.cache_blocks:
            store = BlockManager(manifest.cache_blocks, manifest.block_size, reach)
        snapshots = None
        if manifest.snapshots:
            snapshots = SnapshotManager(manifest.snapshots, manifest.end_tokens, reach)
        budget = TokenBudget(
            tokens=manifest.prompt_chunk,
            shared_chunk=self._worker.padding.shared_chunk,
            scored_chunk=manifest.signature.profiles["prompt"]["scored"].max,
        )
        return Scheduler(rows, budget, KVManager(rows, store, manifest.lookahead, snapshots))

    def _start_over(self) -> None:
        """Trust no buffer, as after a step that was cut short. Every request is preempted."""
        self._worker.apply(Reset())
        self._call = None
        self._publish()
        if self._drafter:
            self._drafter.reset()
        self._take_arrivals()
        self._scheduler = self._new_scheduler()
        for request in self._faults.suspects_first(self._live):
            self._scheduler.add(request)
            lost_chunks = request.generated != request.stream.chunk_count
            if lost_chunks and not request.done:
                message = "Another call was interrupted as it served this one."
                request.stream.fail(GenerationError(message))


def _batch_of(schedule: Schedule[RequestState]) -> Batch:
    """The call that a schedule asks for: its prompts' chunks, and the other requests' roots."""
    requests = schedule.requests
    rows = enumerate(requests, schedule.first_row)
    sizes = [1] * len(requests)
    feeds = {}
    for row, size in schedule.chunks.items():
        sizes[row] = size
        if size:
            feeds[row] = _feed_of(requests[row], size)
    batch = Batch(
        places=[Place(row, request.blocks, request.cached) for row, request in rows],
        seq_slots=[request.seq_slot for request in requests],
        sizes=sizes,
        feeds=feeds,
    )
    if len(requests) > 1 or not feeds:
        return batch

    # A prompt that has embeddings, or needs every logit, has a call to itself.
    (request,) = requests
    start = request.cached
    end = start + sizes[0]
    batch = batch._replace(embeddings=request.virtual.embeddings_between(start, end))
    if not request.needs_every_logit:
        return batch
    targets = () if request.scored else request.tokens[start + 1 : end + 1]
    return batch._replace(kind="score", targets=targets)


def _feed_of(request: RequestState, size: int) -> Feed:
    tokens = request.tokens
    end = request.cached + size
    return Feed(tokens[request.cached : end], tokens[end] if end < len(tokens) else None)


def _add_scores(request: RequestState, result: StepResult) -> None:
    """Give a request what a "score" call found for its chunk."""
    (output,) = result.outputs
    if result.scores:
        request.add_scores(result.scores)
    elif output.finite:
        request.add_prompt_logprobs(output.logprobs or ())
