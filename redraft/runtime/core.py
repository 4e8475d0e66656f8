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
from redraft.runtime.request import Request
from redraft.runtime.scheduler import Scheduler
from redraft.runtime.speculation.drafters import check_drafter, host_drafter
from redraft.runtime.speculation.host_tree import Node, host_tree
from redraft.runtime.speculation.policy import Speculator
from redraft.runtime.worker.batch import (
    Batch,
    ClearBlock,
    ClearRow,
    MoveRow,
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
    failure: str | None  # as of a rank that has died


class EngineCore:
    """One thread at a time may step. Any thread may call `add`, `abort` and `stats`.

    On a GPU a step returns with the next call of the engine under way, so the host makes the text
    and serves its callers while the device works.
    """

    def __init__(self, manifest: Manifest, worker: Worker, tokenizer: Tokenizer | None = None):
        self.manifest, self.tokenizer, self._worker = manifest, tokenizer, worker
        self.device = worker.device.torch_device
        self._is_hybrid = manifest.is_hybrid  # so blocks alone do not hold a prefix
        self._zeroes_overflows = manifest.zeroes_overflows
        self._drafter = host_drafter(manifest, worker)
        self._speculator = Speculator(manifest, worker.padding, self._drafter)
        self._scheduler, self._suspects = self._new_scheduler(), FaultIsolation()
        self._arrivals: deque[Request] = deque()
        self._live: dict[Request, None] = {}  # in order of arrival
        self._batch: Batch | None = None  # submitted, and not yet collected
        self._involved: Sequence[Request] = ()  # in that batch, or in the work at hand
        self._unpublished: Sequence[Request] = ()
        self._cut_short = False

    @classmethod
    def open(cls, folder: Path) -> Self:
        follow_if_launched(folder := user_path(folder))
        with opening(folder) as manifest:
            check_drafter(manifest, folder)
            tokenizer = Tokenizer(folder) if TOKENIZER in manifest.files else None
            start = lead if manifest.ranks > 1 else open_worker
            return cls(manifest, start(manifest, folder), tokenizer)

    def add(self, request: Request) -> None:
        request.start_clock()
        self._arrivals.append(request)

    def abort(self, request: Request) -> None:
        """Only a flag is set, since the garbage collector may close a stream during a step."""
        request.abort()

    def step(self) -> None:
        """Run one prefill chunk or one decode step. It raises only if the engine is broken: a
        fault that is one request's ends that request, and the others go on."""
        if self._cut_short:
            self._start_over()
        self._cut_short = True
        try:
            self._collect()
            self._schedule()
            self._submit()
            if not self._worker.device.asynchronous:
                self._collect()
            self._publish()
        except Exception as cause:
            if not (self._involved and any(self._worker.works() for _ in range(_PROBES))):
                raise
            _log.warning("A step failed. Its requests are tried one by one.", exc_info=True)
            self._suspects.accuse(self._involved, cause)
            self._start_over()
        self._cut_short = False

    def stats(self) -> CoreStats:
        rows, blocks = list(self._scheduler.rows), self._scheduler.blocks
        room = self.manifest.max_batch_size * self.manifest.max_seq_len
        used = blocks.held / blocks.size if blocks else min(sum(r.cached for r in rows) / room, 1.0)
        busy = bool(self._live or self._arrivals)
        return CoreStats(busy, len(rows), used, self._worker.decode_seconds, self._worker.failure)

    def reset_prefix_cache(self) -> None:
        """Drop all that is cached, so that the next prompt is prefilled in full."""
        self._start_over()

    def warm_up(self, reporter: Reporter) -> None:
        """Capture the CUDA graphs of the common steps."""
        self._start_over()
        self._worker.warm_up(reporter)

    def close(self) -> None:
        self._worker.close()

    def _schedule(self) -> None:
        scheduler = self._scheduler
        self._involved = list(scheduler.rows)
        # With no arrival the head is enough. With one, aborted requests could pile up behind it.
        for request in [r for r in scheduler.waiting if r.done] if self._arrivals else ():
            scheduler.waiting.remove(request)
            self._forget(request)
        while self._arrivals:
            self._live[self._arrivals[0]] = None
            scheduler.waiting.append(self._arrivals.popleft())
        for request in [request for request in scheduler.rows if request.done]:
            self._vacate(request)
            self._forget(request)
        while scheduler.waiting and scheduler.waiting[0].done:
            self._forget(scheduler.waiting.popleft())
        while newest := scheduler.to_preempt():
            self._preempt(newest)
        if admitted := None if self._suspects.among(scheduler.rows) else scheduler.admit():
            self._involved = [admitted]
            self._worker.apply(admitted.admission())
        while scheduler.blocks and scheduler.blocks.uncleared:
            self._worker.apply(ClearBlock(scheduler.blocks.uncleared.pop()))
        if admitted and admitted.cached < admitted.virtual.cached:
            self._write_prefix(admitted, row=scheduler.decoding)

    def _write_prefix(self, request: Request, row: int) -> None:
        """As much of it as no shared block holds."""
        assert request.virtual.layers is not None
        rest = request.virtual.layers[:, :, request.cached :]
        self._worker.apply(WritePrefix(Place(row, request.blocks, request.cached), rest))
        self._scheduler.advance(request, rest.shape[2])

    def _submit(self) -> None:
        if request := self._scheduler.next_prefill():
            self._involved = [request]
            self._batch = self._prefill_batch(request, row=self._scheduler.decoding)
        elif requests := self._scheduler.rows[: self._scheduler.decoding]:
            self._involved = requests
            if self._drafter:
                self._publish()  # drafting takes several calls, and the text should not wait
            self._batch = self._speculator.decode_batch(requests)
        else:
            return
        self._worker.submit(self._batch)

    def _prefill_batch(self, request: Request, row: int) -> Batch:
        tokens, start, scores = request.tokens, request.cached, request.needs_every_logit
        most = self.manifest.signature.profiles["prompt"]["scored" if scores else "width"].max
        # The last token of a prompt gives the answer's first, and none of the prompt's logprobs.
        reports = scores and not request.scored
        end = min(start + most, len(tokens) - reports)
        picks = end == len(tokens) and not scores
        drafts = picks and self._speculator.drafts_after_prefill(request, batch=row + 1)
        guided = picks and request.has_host_tree
        return Batch(
            "score" if scores else "prefill",
            [Place(row, request.blocks, start)],
            [request.seq_slot],
            [end - start],
            [tokens[start:end]],
            picks,
            draft_rows=[0] * drafts,
            next_tokens=tokens[end : end + 1],
            trees={0: host_tree(tokens[-1], [Node((), 0.0, request.constraint)])} if guided else {},
            targets=tokens[start + 1 : end + 1] if reports else (),
            embeddings=request.virtual.embeddings_between(start, end),
        )

    def _collect(self) -> None:
        """Take in what the next call depends on, and no more."""
        batch, self._batch = self._batch, None
        if batch is None:
            return
        result = self._worker.collect()
        self._unpublished = requests = self._involved
        if batch.kind == "decode":
            self._suspects.clear(requests)
            self._speculator.learn(result)
        elif result.scores:
            requests[0].add_scores(requests[0].cached, result.scores)
        elif batch.targets and result.outputs[0].finite:
            requests[0].add_prompt_logprobs(requests[0].cached, result.outputs[0].logprobs or ())
        elif batch.picks:
            self._scheduler.finish_prefill()
            self._speculator.start(requests[0], result.outputs[0])
        for request, output in zip(requests, result.outputs, strict=True):
            if batch.picks and output.finite:
                request.accept(output)
            # Such a drafter has cached the engine's picks, which processors may have overruled.
            is_overruled = self.manifest.reads_next_token and request.params.logits_processors
            shareable = output.finite and not (request.scored or is_overruled or self._is_hybrid)
            self._scheduler.advance(request, output.cached, shareable=shareable)
        needs_finite = batch.picks or bool(batch.targets)
        needs_finite |= batch.kind == "prefill" and self._zeroes_overflows
        # Only now, since a preemption moves other rows, which must be up to date.
        for request, output in zip(requests, result.outputs, strict=True):
            if needs_finite and not output.finite:
                self._overflowed(request, speculated=batch.kind == "decode")

    def _publish(self) -> None:
        for request in self._unpublished:
            request.publish()
        self._unpublished = ()
        self._speculator.reflect()

    def _overflowed(self, request: Request, *, speculated: bool) -> None:
        if speculated and request.tree_size != 1:
            # A wrong draft token may have overflowed and spread. Only plain decoding can tell.
            request.stop_speculating()
            self._preempt(request)
            return
        remedy = "Rebuild with --dtype bf16 or fp32, since fp16 overflows easily."
        if self.manifest.recipe.dtype != "fp16":
            remedy = "Check the checkpoint for NaN or infinite weights, and rebuild."
        problem = f"The model's logits are not finite after {request.generated} new tokens."
        request.fail(GenerationError(f"{problem} {remedy}"))

    def _preempt(self, request: Request) -> None:
        """It will be prefilled again, which leaves its text as it would have been."""
        self._vacate(request)
        self._scheduler.waiting.appendleft(request)

    def _vacate(self, request: Request) -> None:
        rows = list(self._scheduler.rows)
        self._worker.apply(ClearRow(row := rows.index(request)))
        for source, target in self._scheduler.remove(row):
            self._worker.apply(MoveRow(source, target, rows[source].cached))

    def _forget(self, request: Request) -> None:
        del self._live[request]
        self._suspects.clear([request])

    def _new_scheduler(self) -> Scheduler[Request]:
        manifest = self.manifest
        sizes = (manifest.cache_blocks, manifest.block_size, int(manifest.reads_next_token))
        blocks = BlockManager(*sizes) if manifest.cache_blocks else None
        return Scheduler(manifest.max_batch_size, blocks, manifest.lookahead)

    def _start_over(self) -> None:
        """Trust no buffer, as after a step that was cut short. Every request is preempted."""
        self._worker.apply(Reset())
        self._batch = None
        self._publish()
        if self._drafter:
            self._drafter.reset()
        self._live |= dict.fromkeys(self._arrivals.popleft() for _ in range(len(self._arrivals)))
        self._scheduler = self._new_scheduler()
        self._scheduler.waiting.extend(self._suspects.first(self._live))
        for request in self._live:
            if request.generated != len(request.chunks) and not request.done:
                request.fail(GenerationError("Another call was interrupted as it served this one."))
