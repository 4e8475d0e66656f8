"""The worker: it takes batches as plain data, and runs them on one device."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.worker.batch import (
    Admit,
    Batch,
    ClearBlock,
    ClearRow,
    MoveRow,
    Place,
    Reset,
    StepResult,
    Update,
    WritePrefix,
)
from redraft.runtime.worker.kv_cache.cache import PagedCache
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.warm_up import warm_up

_SPANS = {"prefill": "prompt", "score": "prompt", "decode": "decode", "draft": "draft"}


class Worker:
    """Each batch must be collected before the next batch or update is sent."""

    def __init__(
        self,
        manifest: Manifest,
        runners: list[Runner],  # the model's, and then the draft model's if there is one
        memory_advice: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.runners, self.padding = runners, runners[0].padding
        self.device, self.memory_advice = runners[0].executor.device, memory_advice
        self.decode_seconds = 0.0  # in calls for requests that have their first token
        self._manifest = manifest
        self._batch: Batch | None = None

    @property
    def failure(self) -> str | None:
        """Why no batch can run any more, if that is known without trying one."""
        return None

    def submit(self, batch: Batch) -> None:
        """Launch a call. On a GPU this returns at once, and the host can work until `collect`."""
        with self._scope(), self.device.span("draft" if batch.draft_model else _SPANS[batch.kind]):
            self.runners[batch.draft_model].submit(batch)
        self._batch = batch

    def collect(self) -> StepResult:
        batch, self._batch = self._batch, None
        assert batch is not None
        with self._scope():
            result = self.runners[batch.draft_model].collect()
        if batch.draft_model or result.shape.repeats:
            self.decode_seconds += result.seconds
        return result

    def apply(self, update: Update) -> None:
        with self._scope():
            match update:
                case Admit():
                    self.runners[0].settings.admit(update)
                case WritePrefix(place, layers):
                    self.runners[0].cache.write(place, self._own_heads(layers))
                case MoveRow(source, target, length, draft_model):
                    self.runners[draft_model].move_row(source, target, length)
                case ClearRow(row, draft_model):
                    self.runners[draft_model].cache.clear_row(row)
                case ClearBlock(block):
                    cache = self.runners[0].cache
                    assert isinstance(cache, PagedCache)
                    cache.clear_block(block)
                case Reset():
                    self.device.synchronize()
                    for runner in self.runners:
                        for row in range(self._manifest.max_batch_size):
                            runner.cache.clear_row(row)

    def works(self) -> bool:
        """Whether it can prefill one token of no request's. Send a Reset afterwards."""
        blocks = [1] * bool(self._manifest.cache_blocks)
        try:
            self.apply(Reset())
            self.submit(Batch("prefill", [Place(0, blocks, 0)], [0], [1], [[0]], picks=False))
            self.collect()
        except Exception:  # of whatever kind the back end raises
            return False
        return True

    def warm_up(self, reporter: Reporter) -> None:
        """Capture the CUDA graphs of the common calls."""
        with self._scope():
            warm_up(self.runners[0], "decode", reporter)
            if self.runners[1:] or "skippable_rows" in self._manifest.signature.tensors:
                warm_up(self.runners[-1], "draft", reporter)

    def close(self) -> None:
        with self.device.scope():
            self.device.synchronize()  # a step may have been cut short
            while self.runners:
                self.runners.pop().executor.close()
        if torch.cuda.is_initialized():
            gc.collect()  # compiled layers and graphs lie in reference cycles
            torch.cuda.empty_cache()  # TensorRT cannot use what torch's allocator holds

    def _own_heads(self, layers: torch.Tensor) -> torch.Tensor:
        if (group := self.device.group) is None:
            return layers
        by_head = layers.unflatten(1, (2, heads := layers.shape[1] // 2))
        first = group.rank * heads // group.size
        return by_head[:, :, first : first + max(heads // group.size, 1)].flatten(1, 2)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with self.memory_advice(), self.device.scope():
            yield
