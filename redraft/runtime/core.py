"""The core that `Engine`, the server and the tools all drive: schedule, run, record."""

import logging
from collections import deque
from collections.abc import Sequence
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
from redraft.runtime.kv_blocks import BlockManager
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.request import Request
from redraft.runtime.request_state import RequestState
from redraft.runtime.scheduler import FreedRow, Schedule, Scheduler
from redraft.runtime.speculation.drafters import check_drafter, host_drafter
from redraft.runtime.speculation.host_tree import HostNode, host_tree
from redraft.runtime.speculation.policy import Speculator
from redraft.runtime.worker.batch import (
    Batch,
    ClearBlock,
    ClearRow,
    MoveRow,
    Output,
    Place,
    Reset,
    WritePrefix,
)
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
        self._is_hybrid = manifest.is_hybrid
        self._zeroes_overflows = manifest.zeroes_overflows
        self._drafter = host_drafter(manifest, worker)
        self._speculator = Speculator(manifest, worker.padding, self._drafter)
        self._scheduler = self._new_scheduler()
        self._faults = FaultIsolation()

        self._arrivals: deque[RequestState] = deque()  # added since the last step, by any thread
        self._live: dict[RequestState, None] = {}  # in order of arrival
        self._batch: Batch | None = None  # submitted, and not yet collected
        self._batch_requests: Sequence[RequestState] = ()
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
        """Run one prefill chunk or one decode step. It raises only if the engine is broken: a
        fault that is one request's ends that request, and the others go on."""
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
        rows = list(self._scheduler.rows)
        if blocks := self._scheduler.blocks:
            cache_use = blocks.held / blocks.size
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
        self._start_over()

    def warm_up(self, reporter: Reporter) -> None:
        """Capture the CUDA graphs of the common steps."""
        self._start_over()
        self._worker.warm_up(reporter)

    def close(self) -> None:
        self._worker.close()

    def _schedule(self) -> Schedule[RequestState]:
        self._at_risk = list(self._scheduler.rows)
        self._take_arrivals()
        schedule = self._scheduler.schedule(may_admit=not self._faults.has_suspect(self._at_risk))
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
        for freed in schedule.freed_rows:
            self._free_row(freed)
        admitted = schedule.admitted
        if admitted:
            self._at_risk = [admitted]
            admitted.stream.admitted(cached_tokens=admitted.cached)
            self._worker.apply(admitted.admission())
        for block in schedule.new_blocks:
            self._worker.apply(ClearBlock(block))
        if admitted and admitted.cached < admitted.virtual.cached:
            self._write_prefix(admitted, self._scheduler.prefill_row)

    def _free_row(self, freed: FreedRow) -> None:
        self._worker.apply(ClearRow(freed.row))
        for move in freed.moves:
            self._worker.apply(MoveRow(move.source, move.target, move.cached))

    def _write_prefix(self, request: RequestState, row: int) -> None:
        """Put a tuned prefix in the cache, except for the part that shared blocks hold."""
        layers = request.virtual.layers
        assert layers is not None
        rest = layers[:, :, request.cached :]
        self._worker.apply(WritePrefix(Place(row, request.blocks, request.cached), rest))
        self._scheduler.advance(request, rest.shape[2])

    def _submit(self, schedule: Schedule[RequestState]) -> None:
        if schedule.prefill:
            self._at_risk = [schedule.prefill]
            if schedule.prefill.needs_every_logit:
                self._batch = self._scoring_batch(schedule.prefill, self._scheduler.prefill_row)
            else:
                self._batch = self._prefill_batch(schedule.prefill, self._scheduler.prefill_row)
        elif schedule.decode:
            self._at_risk = schedule.decode
            if self._drafter:
                self._publish()  # drafting takes several calls, and the text should not wait
            self._batch = self._speculator.decode_batch(schedule.decode)
        else:
            return
        self._batch_requests = self._at_risk
        self._worker.submit(self._batch)

    def _prefill_batch(self, request: RequestState, row: int) -> Batch:
        """The prompt's next chunk. Its last one picks the first new token, and may draft."""
        longest = self.manifest.signature.profiles["prompt"]["width"].max
        end = min(request.cached + longest, len(request.tokens))
        batch = _chunk_batch(request, row, end)
        if end < len(request.tokens):
            return batch
        drafts = self._speculator.drafts_after_prefill(request, batch=row + 1)
        trees = {}
        if request.has_host_tree:
            trees[0] = host_tree(request.tokens[-1], [HostNode((), 0.0, request.constraint)])
        return batch._replace(picks=True, draft_rows=[0] if drafts else [], trees=trees)

    def _scoring_batch(self, request: RequestState, row: int) -> Batch:
        """The prompt's next chunk, with the logits or the log-probabilities at every position."""
        longest = self.manifest.signature.profiles["prompt"]["scored"].max
        if request.scored:
            end = min(request.cached + longest, len(request.tokens))
            return _chunk_batch(request, row, end)._replace(kind="score")
        # The last token predicts none of the prompt. A plain prefill takes it afterwards.
        end = min(request.cached + longest, len(request.tokens) - 1)
        targets = request.tokens[request.cached + 1 : end + 1]
        return _chunk_batch(request, row, end)._replace(kind="score", targets=targets)

    def _collect(self) -> None:
        """Take in what the next call depends on. Making the text is left for `_publish`."""
        batch = self._batch
        if batch is None:
            return
        self._batch = None
        result = self._worker.collect()
        requests = self._batch_requests
        self._unpublished = requests

        if batch.kind == "decode":
            self._faults.clear(requests)
            self._speculator.learn(result)
        elif result.scores:
            requests[0].add_scores(result.scores)
        elif batch.targets and result.outputs[0].finite:
            requests[0].add_prompt_logprobs(result.outputs[0].logprobs or ())
        elif batch.picks:
            self._scheduler.finish_prefill()
            self._speculator.start(requests[0], result.outputs[0])

        overflowed = []
        for request, output in zip(requests, result.outputs, strict=True):
            if batch.picks and output.finite:
                request.accept(output)
            shareable = self._is_shareable(request, output)
            self._scheduler.advance(request, output.cached, shareable=shareable)
            if not output.finite and self._needs_finite_logits(batch):
                overflowed.append(request)
        # Only now, since a preemption moves other rows, which must be up to date.
        for request in overflowed:
            self._handle_overflow(request, speculated=batch.kind == "decode")

    def _is_shareable(self, request: RequestState, output: Output) -> bool:
        """Whether later requests may reuse what this one has just cached."""
        if not output.finite or request.scored:
            return False
        if self._is_hybrid:  # its blocks hold a prefix's keys, but not its recurrent states
            return False
        # Such a drafter has cached the engine's picks, which processors may have overruled.
        return not (self.manifest.reads_next_token and request.params.logits_processors)

    def _needs_finite_logits(self, batch: Batch) -> bool:
        if batch.picks or batch.targets:
            return True
        # An engine that zeroes what overflows leaves no trace of it for the last chunk to find.
        return batch.kind == "prefill" and self._zeroes_overflows

    def _handle_overflow(self, request: RequestState, *, speculated: bool) -> None:
        if speculated and request.tree_size != 1:
            # A wrong draft token may have overflowed and spread. Only plain decoding can tell.
            request.stop_speculating()
            self._free_row(self._scheduler.preempt(request))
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
        blocks = None
        if manifest.cache_blocks:
            reach = 1 if manifest.reads_next_token else 0
            blocks = BlockManager(manifest.cache_blocks, manifest.block_size, reach)
        return Scheduler(manifest.max_batch_size, blocks, manifest.lookahead)

    def _start_over(self) -> None:
        """Trust no buffer, as after a step that was cut short. Every request is preempted."""
        self._worker.apply(Reset())
        self._batch = None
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


def _chunk_batch(request: RequestState, row: int, end: int) -> Batch:
    """A call that caches a request's tokens up to `end`, and picks none."""
    start = request.cached
    return Batch(
        kind="prefill",
        places=[Place(row, request.blocks, start)],
        seq_slots=[request.seq_slot],
        sizes=[end - start],
        tokens=[request.tokens[start:end]],
        picks=False,
        next_tokens=request.tokens[end : end + 1],
        embeddings=request.virtual.embeddings_between(start, end),
    )
