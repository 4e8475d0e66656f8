"""One call of one graph: fill the inputs and launch, then read back and update the KV cache."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.runtime.outputs.results import Scores
from redraft.runtime.worker import old_engines
from redraft.runtime.worker.batch import Batch, Feed, Floats, Likely, Output, Place, StepResult
from redraft.runtime.worker.buffers import Arrays, StepBuffers
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.executors import Executor
from redraft.runtime.worker.input_builder import InputBuilder, Layout, StageRows
from redraft.runtime.worker.kv_cache.cache import KVCache, LinearCache, PagedCache
from redraft.runtime.worker.kv_cache.snapshots import SnapshotStore
from redraft.runtime.worker.old_engines.format_1_cache import Format1PagedCache
from redraft.runtime.worker.old_engines.padded_calls import (
    RowBuffers,
    RowInputBuilder,
    RowPadding,
    clear_padded_rows,
)
from redraft.runtime.worker.sampling.logprobs import logprobs_from_logits, logprobs_from_outputs
from redraft.runtime.worker.sampling.masks import MaskTable
from redraft.runtime.worker.sampling.processors import ProcessedPath, verify_with_processors
from redraft.runtime.worker.sampling.settings import SamplingSettings
from redraft.runtime.worker.shapes import SAMPLER_STAGES, Bindings, Padding, Shape

_MOST_BINDINGS = 512  # that are cached. They take a few kilobytes each
_DRAFT_ALTERNATIVES = 2  # a draft call reports its pick and the runner-up


class _LaunchedCall(NamedTuple):
    batch: Batch
    shape: Shape  # with its padding
    layout: Layout
    pick_counts: list[int]
    readback: Arrays  # valid once the device is done
    is_typical: bool  # False if the call compiles or captures


class Runner:
    """The buffers and the KV cache of one graph: the model's, or the draft model's."""

    _call: _LaunchedCall  # the last that was launched

    def __init__(
        self, manifest: Manifest, executor: Executor, settings: SamplingSettings | None = None
    ) -> None:
        """A draft model's runner is given the model's `settings`, and so draws the same noise."""
        device = executor.device
        self.executor = executor
        self._is_packed = manifest.is_packed
        self._vocab_size = manifest.vocab_size
        buffers_class = StepBuffers if manifest.is_packed else RowBuffers
        self.buffers = buffers_class(manifest.signature, device)
        self.cache = _make_cache(manifest, device)
        self._states = None
        self.snapshots = None
        if manifest.is_hybrid:
            # This import loads the models' code, which other engines do not need.
            from redraft.runtime.worker.kv_cache.states import RecurrentStates

            self._states = RecurrentStates(manifest, device)
            if manifest.snapshots:
                self.snapshots = SnapshotStore(manifest, self._states.states, self.cache, device)
        self.settings = settings or SamplingSettings(manifest, device)
        self._masks = None
        if "token_masks" in self.buffers.tables:
            self._masks = MaskTable(self.buffers.tables["token_masks"].view({}), device)
        padding_class = Padding if manifest.is_packed else RowPadding
        self.padding = padding_class(manifest, device, executor.skips_padding)
        builder_class = InputBuilder if manifest.is_packed else RowInputBuilder
        self._inputs = builder_class(manifest, self.settings, self._masks, self.padding.exact)
        self._stopwatch = device.stopwatch()
        self._group = device.group if manifest.ranks > 1 else None  # a draft model is not split
        self._bindings: dict[tuple[Shape, bool], tuple[Bindings, Arrays]] = {}

    def submit(self, batch: Batch) -> None:
        """Launch a call. On a GPU this does not wait for it."""
        pick_counts = batch.pick_counts
        picking = list(compress(batch.seq_slots, pick_counts))
        self.settings.prepare(picking)
        self._upload_host_trees(batch)
        stage_rows = self._inputs.stage_rows(batch, pick_counts)
        shape = self.padding.pad(self._inputs.exact_shape(batch, pick_counts, stage_rows))
        if shape.repeats and self.executor.graphs is not None:
            shape = self.executor.graphs.choose(shape)
        self._launch(batch, pick_counts, stage_rows, shape)

        # Prepare the next step while the device works on this one.
        if batch.kind == "step" and picking:
            if len(batch.places) == 1 and batch.feeds:
                self.buffers.keep_prompt_tree(batch.places[0].row)
            else:
                self.buffers.keep_trees()
            self.settings.prefetch_noise(picking)

    def collect(self) -> StepResult:
        """Wait for the last call, keep its accepted tokens in the cache, and return its results."""
        batch, shape, layout, _, readback, is_typical = self._call
        seconds = self._stopwatch.wait()
        rows = len(batch.places)  # those after them are padding
        finite = readback["logits_finite"].tolist()
        node_scores = readback["next_node_scores"][:rows].copy()

        # The tokens that each row keeps: the accepted path of a tree, or all that it was fed.
        lengths = readback["num_accepted_tokens"].tolist()
        paths: list[Sequence[int]] = [
            path[:length] if size else ()
            for size, path, length in zip(
                batch.sizes, readback["accepted_path"].tolist(), lengths, strict=False
            )
        ]
        for row in batch.feeds:
            paths[row] = range(batch.sizes[row])

        # For a row with logits processors, the host's path takes the place of the engine's.
        processed = self._run_processors(finite) if batch.trees else {}
        for row, host_path in processed.items():
            if not host_path.nodes:
                finite[row] = False
            elif row not in batch.feeds:
                paths[row] = host_path.nodes

        self.cache.keep(batch.places, paths, layout.starts, shape)
        if self._states is not None:
            self._states.keep(batch.places, paths, layout.starts, shape)
        if not self._is_packed:
            clear_padded_rows(self.cache, batch, shape, finite)

        if batch.targets:
            return StepResult([self._prompt_logprobs()], node_scores, shape, seconds)
        outputs = self._outputs(paths, lengths, finite)
        for row in self._rows_with_extras().union(processed):
            if outputs[row].tokens:
                outputs[row] = self._with_extras(row, outputs[row], processed.get(row), node_scores)
        if batch.kind == "step" and not batch.draft_model:
            for seq_slot, output in zip(batch.seq_slots, outputs, strict=True):
                self.settings.append_tokens(seq_slot, output.tokens)
        scores = self._scores() if batch.kind == "score" else None
        return StepResult(outputs, node_scores, shape, seconds, scores, is_typical, self._likely())

    def run_idle(self, shape: Shape) -> None:
        """Run a call that is nearly all padding, so that its graph is captured.

        It writes to the first row and the first block, so no request may be running.
        """
        place = Place(row=0, blocks=[1], start=0)
        batch = Batch.of_feed(place, seq_slot=0, feed=Feed([0], next_token=0))
        batch = batch._replace(kind=shape.kind)
        self._launch(batch, batch.pick_counts, stage_rows={}, shape=shape)
        self._stopwatch.wait()

    def swap_rows(self, first: int, second: int) -> None:
        """Exchange two rows' cached tokens, trees and states."""
        self.cache.swap_rows(first, second)
        self.buffers.swap_rows(first, second)
        if self._states is not None:
            self._states.swap_rows(first, second)

    def logits(self, row: int) -> Tensor:
        """Return a row's logits from the last call, [its scored tokens, V], on the device."""
        layout = self._call.layout
        first = layout.first_logits[row]
        every_row = self._last_tensors()["logits"].view(-1, self._vocab_size)
        return every_row[first : first + layout.logit_counts[row]]

    def _upload_host_trees(self, batch: Batch) -> None:
        """Upload the trees that the host made, and their masks."""
        trees = {row: tree for row, tree in batch.trees.items() if row not in batch.feeds}
        if trees:
            self.buffers.write_trees(trees)
        masks = {row: tree.masks for row, tree in batch.trees.items() if tree.masks}
        # A call with no masks must still replace the entries of one that had some.
        if self._masks is not None and (masks or self._masks.entries):
            self._masks.upload(masks)

    def _launch(
        self, batch: Batch, pick_counts: list[int], stage_rows: StageRows, shape: Shape
    ) -> None:
        """Queue the upload, the step and the read-back on the device."""
        device = self.executor.device
        if device.group is not None and device.group.is_aborted:
            # A plan must not run now, since its NCCL communicator has been destroyed.
            raise EngineError("The other ranks are gone.")
        tensors, readback = self._bind(shape)
        if self._states is not None:
            self._states.reset_new_rows(batch.places)
        if batch.embeddings is not None:
            tensors["prompt_embeds"][: len(batch.embeddings)] = batch.embeddings
        layout = self._inputs.layout(batch, pick_counts, shape)
        uploads = {
            **self._inputs.build(batch, layout, stage_rows, shape),
            **self.cache.reserve(batch.places, shape),
        }
        graphs = self.executor.graphs
        is_typical = graphs is None or graphs.is_warm(shape)
        self._call = _LaunchedCall(batch, shape, layout, pick_counts, readback, is_typical)

        self._stopwatch.start()
        self.buffers.uploads.upload(uploads)
        with device.span("engine"):
            self.executor.launch(shape.profile, tensors)
        if self._group is not None:
            # Each rank has picked and drafted for itself, and may have rounded differently.
            self._group.broadcast(self.buffers.decisions)
        self.buffers.readback.download()
        if batch.trees and batch.draft_rows:
            self.buffers.download_trees()
        self._stopwatch.stop()

    def _bind(self, shape: Shape) -> tuple[Bindings, Arrays]:
        """Return a call's tensors, and the host's copies of the outputs that are read back."""
        key = (shape, self.padding.empty_stages)
        if key not in self._bindings:
            if len(self._bindings) == _MOST_BINDINGS:
                oldest = next(iter(self._bindings))
                del self._bindings[oldest]
            axes = self.padding.axes(shape)
            tensors = self.buffers.bind(axes)
            tensors |= self.settings.tables
            tensors |= self.cache.tensors(shape)
            if self._states is not None:
                tensors |= self._states.tensors(shape)
            self._bindings[key] = (Bindings(shape, tensors), self.buffers.readback.arrays(axes))
        return self._bindings[key]

    def _outputs(
        self, paths: Sequence[Sequence[int]], lengths: list[int], finite: list[bool]
    ) -> list[Output]:
        """Return each row's result as the graph gave it. `lengths` counts its accepted tokens."""
        call = self._call
        accepted = call.readback["accepted_tokens"].tolist()
        outputs = []
        for row, picks in enumerate(call.pick_counts):
            cached = len(paths[row])
            if picks and finite[row]:
                outputs.append(Output(cached, True, accepted[row][: lengths[row]], picks - 1))
            else:  # what the graph says of a row that sat out means nothing
                outputs.append(Output(cached, finite[row] or not cached, tokens=[]))
        return outputs

    def _rows_with_extras(self) -> set[int]:
        """Return the rows whose results need more than their tokens."""
        batch = self._call.batch
        if batch.kind == "draft":
            return set(batch.feeds)
        rows = batch.trees.keys() & batch.draft_rows
        if self._call.shape.stages.logprob_rows:
            stage_rows = self.settings.request_stages(batch.seq_slots, self._call.pick_counts, ())
            rows.update(stage_rows.get("logprob_rows", ()))
        return rows

    def _with_extras(
        self, row: int, output: Output, host_path: ProcessedPath | None, node_scores: Floats
    ) -> Output:
        """Add a row's log-probabilities and its next tree's paths, and apply any host's path."""
        batch = self._call.batch
        readback = self._call.readback
        tokens = output.tokens
        if batch.kind == "draft":
            alternatives = logprobs_from_outputs(readback, row, tokens, _DRAFT_ALTERNATIVES)
            return output._replace(logprobs=alternatives)
        if host_path is not None and host_path.error is not None:
            return output._replace(tokens=[], error=host_path.error)

        top_logprobs = self.settings.params(batch.seq_slots[row]).logprobs
        logprobs = None
        if host_path is not None and host_path.tokens != tokens:
            tokens = host_path.tokens
            node_scores[row, 1:] = -np.inf  # the engine has drafted for another text
            if top_logprobs is not None:
                logits = self.logits(row)[host_path.nodes]
                logprobs = logprobs_from_logits(logits, tokens, top_logprobs)
        elif top_logprobs is not None:
            logprobs = logprobs_from_outputs(readback, row, tokens, top_logprobs)

        output = output._replace(tokens=tokens, logprobs=logprobs)
        if row not in batch.trees or row not in batch.draft_rows:
            return output
        nodes = np.count_nonzero(node_scores[row] > -np.inf)
        return output._replace(node_paths=self.buffers.drafted_paths(row, int(nodes)))

    def _run_processors(self, finite: list[bool]) -> dict[int, ProcessedPath]:
        """Verify again each row that has logits processors, and return its path, by row.

        Only the first rank has the processors. It tells the others where each row went.
        """
        batch = self._call.batch
        rows = [
            row
            for row in batch.trees
            if finite[row] and self.settings.has_processors(batch.seq_slots[row])
        ]
        if not rows:
            return {}
        group = self.executor.device.group
        if group is not None and group.rank > 0:
            return group.broadcast_object()
        host_paths = {row: self._verify_on_host(row) for row in rows}
        if group is not None:
            group.broadcast_object({row: path.picklable() for row, path in host_paths.items()})
        return host_paths

    def _verify_on_host(self, row: int) -> ProcessedPath:
        """Go down a row's tree, drawing from the processed logits with the step's own sampler."""
        from redraft.runtime.worker.executors.torch import pick_token

        seq_slot = self._call.batch.seq_slots[row]
        tree = self._call.batch.trees[row]
        logits = self.logits(row)

        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=logits.device)

        # The sampler's inputs for a call that has only one pick, which is this request's.
        stage_rows = self.settings.sampler_stages([seq_slot], pick_counts=[1])
        stage_rows["mask_rows"] = [0] if tree.masks else []
        inputs = dict(self._last_tensors())
        for name in SAMPLER_STAGES:
            inputs[name] = indices(stage_rows.get(name, ()))

        def pick(node: int, processed_logits: Tensor, accepted_tokens: list[int]) -> int:
            mask_entries = []
            if self._masks is not None and tree.masks:
                mask_entries.append(self._masks.entries[row][node])
            inputs["mask_entries"] = indices(mask_entries)
            path = [tree.tokens[0], *accepted_tokens]
            position = self.settings.length(seq_slot) + len(accepted_tokens)
            return pick_token(processed_logits, path, seq_slot, position, inputs)

        answer = self.settings.answer(seq_slot)
        processors = self.settings.params(seq_slot).logits_processors or ()
        return verify_with_processors(tree, logits, answer, processors, pick)

    def _prompt_logprobs(self) -> Output:
        """Return the log-probability of each target token of a "score" call."""
        batch = self._call.batch
        logits = self.logits(0)
        top_logprobs = self.settings.params(batch.seq_slots[0]).prompt_logprobs or 0
        logprobs = logprobs_from_logits(logits, batch.targets, top_logprobs)
        finite = bool(logits.isfinite().all())
        return Output(cached=len(logprobs), finite=finite, tokens=[], logprobs=logprobs)

    def _likely(self) -> Likely | None:
        """Copy what token recycling learns from, since the next call overwrites it."""
        call = self._call
        if not call.batch.trees or "likely_tokens" not in call.readback:
            return None
        tokens = call.readback["likely_tokens"].copy()
        logits = call.readback["likely_logits"].copy()
        return Likely(tokens, logits, call.layout.first_logits)

    def _scores(self) -> Scores:
        """Copy a "score" call's logits and layer states to the host."""
        layer_states = self._last_tensors()["layer_states"]
        return Scores(self.logits(0).to("cpu", copy=True), layer_states.to("cpu", copy=True))

    def _last_tensors(self) -> Bindings:
        tensors, _ = self._bind(self._call.shape)
        return tensors


def _make_cache(manifest: Manifest, device: Device) -> KVCache:
    if not manifest.cache_blocks:
        return LinearCache(manifest, device)
    if old_engines.has_format_1_pools(manifest):
        return Format1PagedCache(manifest, device)
    return PagedCache(manifest, device)
