"""The worker: it takes batches as plain data, and runs them on one device."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.worker.batch import (
    Admit,
    Batch,
    ClearBlocks,
    ClearRow,
    CopyRow,
    Feed,
    LoadSnapshot,
    Place,
    Reset,
    SaveSnapshot,
    StepResult,
    SwapRows,
    Update,
    WritePrefix,
)
from redraft.runtime.worker.kv_cache.cache import LinearCache, PagedCache
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.warm_up import warm_up


class Worker:
    """Each batch must be collected before the next batch or update is sent."""

    def __init__(
        self,
        manifest: Manifest,
        runners: list[Runner],
        memory_advice: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`runners` has the model's runner, and then the draft model's if there is one.

        `memory_advice` makes a context in which running out of memory raises an error that says
        which setting to lower.
        """
        self.runners = runners
        self.padding = runners[0].padding
        self.device = runners[0].executor.device
        self.memory_advice = memory_advice
        self.decode_seconds = 0.0  # the device's time in decode steps and in drafting
        self._manifest = manifest
        self._batch: Batch | None = None  # that is submitted and not yet collected

    @property
    def failure(self) -> str | None:
        """Why no batch can run any more, if that is known without trying one."""
        return None

    def runner_for(self, draft_model: bool) -> Runner:
        return self.runners[1] if draft_model else self.runners[0]

    def submit(self, batch: Batch) -> None:
        """Launch a call. On a GPU this returns at once, and the host can work until `collect`."""
        with self._scope(), self.device.span(_span_name(batch)):
            self.runner_for(batch.draft_model).submit(batch)
        self._batch = batch

    def collect(self) -> StepResult:
        """Wait for the call that was submitted, and return its results."""
        batch = self._batch
        self._batch = None
        assert batch is not None
        with self._scope():
            result = self.runner_for(batch.draft_model).collect()
        if _span_name(batch) != "prompt":
            self.decode_seconds += result.seconds
        return result

    def apply(self, *updates: Update) -> None:
        """Change the caches or the sampling tables between two calls."""
        with self._scope():
            for update in updates:
                self._apply(update)

    def works(self) -> bool:
        """Whether the worker can still prefill one token. The caller must send a Reset next."""
        blocks = [1] if self._manifest.cache_blocks else []
        place = Place(row=0, blocks=blocks, start=0)
        probe = Batch.of_feed(place, seq_slot=0, feed=Feed([0], next_token=0))
        try:
            self.apply(Reset())
            self.submit(probe)
            self.collect()
        except Exception:  # of whatever kind the back end raises
            return False
        return True

    def warm_up(self, reporter: Reporter) -> None:
        """Capture the CUDA graphs of the common calls."""
        has_draft_model = len(self.runners) > 1
        drafts_for_itself = "skippable_rows" in self._manifest.signature.tensors
        with self._scope():
            warm_up(self.runners[0], "step", reporter)
            if has_draft_model or drafts_for_itself:
                warm_up(self.runner_for(has_draft_model), "draft", reporter)
            self._apply(Reset())

    def close(self) -> None:
        """Free the runners, and give their memory back to the device."""
        with self.device.scope():
            self.device.synchronize()  # a step may have been cut short
            while self.runners:
                self.runners.pop().executor.close()
        if torch.cuda.is_initialized():
            gc.collect()  # compiled layers and graphs lie in reference cycles
            torch.cuda.empty_cache()  # TensorRT cannot use what torch's allocator holds

    def _apply(self, update: Update) -> None:
        runner = self.runners[0]
        match update:
            case Admit():
                runner.settings.admit(update)
            case WritePrefix(place, layers):
                runner.cache.write(place, self._heads_of_this_rank(layers))
            case SwapRows(first, second, draft_model):
                self.runner_for(draft_model).swap_rows(first, second)
            case CopyRow(source, target, length):
                assert isinstance(runner.cache, LinearCache)
                runner.cache.copy_row(source, target, length)
            case ClearRow(row, kept, draft_model):
                self.runner_for(draft_model).cache.clear_row(row, kept)
            case ClearBlocks(blocks):
                assert isinstance(runner.cache, PagedCache)
                runner.cache.clear_blocks(blocks)
            case SaveSnapshot(snapshot, place):
                assert runner.snapshots is not None
                runner.snapshots.save(snapshot, place)
            case LoadSnapshot(snapshot, place):
                assert runner.snapshots is not None
                runner.snapshots.load(snapshot, place)
            case Reset():
                self.device.synchronize()
                for runner in self.runners:
                    for row in range(self._manifest.max_batch_size):
                        runner.cache.clear_row(row)

    def _heads_of_this_rank(self, layers: Tensor) -> Tensor:
        """Cut keys and values, [L, 2 * heads, tokens, head size], down to this rank's heads."""
        group = self.device.group
        if group is None:
            return layers
        heads = layers.shape[1] // 2
        first = group.rank * heads // group.size
        count = max(heads // group.size, 1)  # with more ranks than heads, ranks share a head
        keys_and_values = layers.unflatten(1, (2, heads))
        return keys_and_values[:, :, first : first + count].flatten(1, 2)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with self.memory_advice(), self.device.scope():
            yield


def _span_name(batch: Batch) -> str:
    """What a profiler calls the call. One that has any tree is a decode step."""
    if batch.draft_model or batch.kind == "draft":
        return "draft"
    return "decode" if not batch.feeds or any(batch.tree_sizes) else "prompt"
