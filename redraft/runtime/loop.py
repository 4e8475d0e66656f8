"""The runtime's loop: schedule, run, record."""

import time
from collections import deque

import torch
from torch import Tensor

from redraft.errors import GenerationError
from redraft.manifest import Manifest
from redraft.runtime.request import Request, Run
from redraft.runtime.runner import Runner
from redraft.runtime.scheduler import Scheduler
from redraft.runtime.speculation import Speculator


class Loop:
    """One thread at a time may step. Any thread may add to `arrivals`, or cancel a request."""

    def __init__(self, manifest: Manifest, runner: Runner) -> None:
        self.arrivals: deque[Request] = deque()
        self.runner, self._recipe = runner, manifest.recipe
        self._rows = manifest.signature.largest["batch"]
        self._scheduler: Scheduler[Request] = Scheduler(self._rows)
        self._speculator = Speculator(manifest, runner.executor.device.torch_device.type)
        self._live: dict[Request, None] = {}  # in order of arrival
        self._mid_step = False

    def step(self) -> None:
        with self.runner.executor.device.scope():
            if self._mid_step:
                self._start_over()
            self._mid_step = True
            self._update_rows()
            if request := self._scheduler.next_prompt():
                self._read_prompt(request)
            elif self._scheduler.decoding:
                self._decode(self._scheduler.rows[: self._scheduler.decoding])
            self._mid_step = False

    def score(self, request: Request) -> Tensor:
        """The logits after each of a request's tokens. Any others must read their text anew."""
        with self.runner.executor.device.scope():
            self._start_over()
            self._mid_step, request.slot, parts = True, 0, []
            while request.cached < len(request.tokens):
                parts.append(self.runner.score(request, row=0))
        return torch.cat(parts)

    def _update_rows(self) -> None:
        scheduler = self._scheduler
        for request in [request for request in scheduler.rows if request.done]:
            self._vacate(request)
            del self._live[request]
        while self.arrivals:
            self._live[self.arrivals[0]] = None
            scheduler.waiting.append(self.arrivals.popleft())
        while scheduler.waiting and scheduler.waiting[0].done:
            del self._live[scheduler.waiting.popleft()]
        if admitted := scheduler.admit():
            admitted.cached = 0
            self.runner.settings.seat(admitted)
            self._speculator.seat(admitted)

    def _read_prompt(self, request: Request) -> None:
        row = self._scheduler.decoding
        run = self.runner.read_prompt(request, row, draft=self._speculator.wants_draft(request))
        if request.cached == len(request.tokens):
            self._scheduler.finish_prompt()
            self._record(request, run, speculated=False)

    def _decode(self, requests: list[Request]) -> None:
        plan, started = self._speculator.plan(requests), time.perf_counter()
        runs = self.runner.decode(requests, plan)
        self._speculator.learn(requests, plan, runs, time.perf_counter() - started)
        for request, run in zip(requests, runs, strict=True):
            self._record(request, run, speculated=True)

    def _record(self, request: Request, run: Run | None, *, speculated: bool) -> None:
        if run is not None:
            request.accept(run)
        elif speculated and request.tree_size != 1:
            # A wrong guess may have overflowed and spread. Only plain decoding can tell.
            request.tree_size = 1
            self._vacate(request)
            self._scheduler.waiting.appendleft(request)
        else:
            remedy = "Rebuild with --dtype bf16 or fp32, since fp16 overflows easily."
            if self._recipe.dtype != "fp16":
                remedy = "Check the checkpoint for NaN or infinite weights, and rebuild."
            request.error = GenerationError(
                f"The model's logits are not finite after {request.generated} new tokens. {remedy}"
            )

    def _vacate(self, request: Request) -> None:
        rows = list(self._scheduler.rows)
        row = rows.index(request)
        self.runner.clear_row(row)
        for source, target in self._scheduler.remove(row):
            self.runner.move_row(source, target, rows[source].cached)

    def _start_over(self) -> None:
        """The last step was cut short, so the buffers are in doubt. Every request reads its text
        anew, which leaves that text as it would have been."""
        self.runner.executor.device.synchronize()
        for row in range(self._rows):
            self.runner.clear_row(row)
        self._live |= dict.fromkeys(self.arrivals.popleft() for _ in range(len(self.arrivals)))
        self._scheduler = Scheduler(self._rows)
        self._scheduler.waiting.extend(self._live)
        for request in self._live:
            if request.generated != len(request.chunks):
                request.error = GenerationError(
                    "Another call was interrupted as it served this one."
                )
