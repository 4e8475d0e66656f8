"""One call of one graph: fill the inputs and launch, then read back and update the KV cache."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.runtime.outputs.results import Scores
from redraft.runtime.worker import old_engines
from redraft.runtime.worker.batch import Batch, Output, Place, StepResult
from redraft.runtime.worker.buffers import Arrays, StepBuffers
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.executors import Executor
from redraft.runtime.worker.input_builder import InputBuilder, StageRows
from redraft.runtime.worker.kv_cache.cache import KVCache, LinearCache, PagedCache
from redraft.runtime.worker.sampling.logprobs import logprobs_from_logits, logprobs_from_outputs
from redraft.runtime.worker.sampling.masks import MaskTable
from redraft.runtime.worker.sampling.processors import ProcessedPath, verify_with_processors
from redraft.runtime.worker.sampling.settings import SamplingSettings
from redraft.runtime.worker.shapes import Bindings, Padding, Shape, Stages

_MOST_BINDINGS = 512  # that are cached. They take a few kilobytes each
_DRAFT_ALTERNATIVES = 2  # a draft call reports its pick and the runner-up


class _LaunchedCall(NamedTuple):
    batch: Batch
    shape: Shape  # with its padding
    places: Sequence[Place]  # of the batch's rows, and then of the padded rows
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
        self._signature = manifest.signature
        self.buffers = StepBuffers(self._signature, device)
        self.cache = _make_cache(manifest, device)
        self._states = None
        if manifest.is_hybrid:
            # This import loads the models' code, which other engines do not need.
            from redraft.runtime.worker.kv_cache.states import RecurrentStates

            self._states = RecurrentStates(manifest, device)
        self.settings = settings or SamplingSettings(manifest, device)
        self._masks = None
        if "token_masks" in self.buffers.tables:
            self._masks = MaskTable(self.buffers.tables["token_masks"].view({}), device)
        self.padding = Padding(manifest, device)
        self._input_builder = InputBuilder(manifest, self._masks)
        self._stopwatch = device.stopwatch()
        self._group = device.group if manifest.ranks > 1 else None  # a draft model is not split
        self._bindings: dict[tuple[Shape, bool], tuple[Bindings, Arrays]] = {}

    def submit(self, batch: Batch) -> None:
        """Launch a call. On a GPU this does not wait for it."""
        stage_rows = self.settings.prepare(batch.seq_slots) if batch.picks else {}
        stage_rows["draft_rows"] = batch.draft_rows
        stage_rows["chain_rows"] = list(batch.chains)
        if batch.kind == "draft":
            stage_rows["logprob_rows"] = range(len(batch.seq_slots))
        stage_rows["mask_rows"] = self._upload_host_trees(batch)
        self._launch(batch, stage_rows, self._padded_shape(batch, stage_rows))

        # Prepare the next step while the device works on this one.
        if batch.kind == "decode":
            self.buffers.keep_trees()
            self.settings.prefetch_noise(batch.seq_slots)
        elif batch.kind == "prefill" and batch.picks:
            self.buffers.keep_prompt_tree(batch.places[0].row)
            self.settings.prefetch_noise(batch.seq_slots)

    def collect(self) -> StepResult:
        """Wait for the last call, keep its accepted nodes in the cache, and return its results."""
        batch, shape, places, readback, is_typical = self._call
        seconds = self._stopwatch.wait()
        rows = len(batch.places)  # those after them are padding

        # The nodes that each row keeps: the accepted path of a tree, or all the tokens it was fed.
        paths: list[Sequence[int]]
        if shape.kind == "decode":
            padded_paths = readback["accepted_path"].tolist()[:rows]
            paths = [[node for node in path if node >= 0] for path in padded_paths]
        else:
            paths = [range(size) for size in batch.sizes]
        finite = readback["logits_finite"].tolist()

        # For a row with logits processors, the host's path takes the place of the engine's.
        processed = self._run_processors(finite) if batch.trees else {}
        for row, host_path in processed.items():
            if not host_path.nodes:
                finite[row] = False
            elif shape.kind == "decode":
                paths[row] = host_path.nodes

        self.cache.keep(batch.places, paths, shape.nodes)
        if self._states is not None:
            self._states.keep(batch.places, paths, shape.nodes)
        for padded_row in range(rows, shape.batch):
            if not finite[padded_row]:  # its NaNs would spoil the next request in that row
                self.cache.clear_nodes(places[padded_row], shape.nodes)

        if batch.targets:
            return StepResult([self._prompt_logprobs()], shape, seconds)
        outputs = [
            self._output(row, len(path), finite[row], processed.get(row))
            for row, path in enumerate(paths)
        ]
        scores = self._scores() if shape.kind == "score" else None
        return StepResult(outputs, shape, seconds, scores, is_typical)

    def run_idle(self, shape: Shape) -> None:
        """Run a call in which every row is padding, so that its graph is captured."""
        no_requests = Batch(shape.kind, places=[], seq_slots=[], sizes=[])
        self._launch(no_requests, stage_rows={}, shape=shape)
        self.collect()

    def move_row(self, source: int, target: int, length: int) -> None:
        """Move a request's `length` cached tokens, its tree and its states to another row."""
        self.cache.move_row(source, target, length)
        self.buffers.move_row(source, target)
        if self._states is not None:
            self._states.move_row(source, target)

    def _upload_host_trees(self, batch: Batch) -> list[int]:
        """Upload the trees that the host made, and their masks. Return the rows that have masks."""
        masks = {}
        for row, tree in batch.trees.items():
            if batch.kind == "decode":
                self.buffers.write_tree(row, tree)
            if tree.masks:
                masks[row] = tree.masks
        # A call with no masks must still replace the entries of one that had some.
        if self._masks is not None and (masks or self._masks.entries):
            self._masks.upload(masks)
        return list(masks)

    def _padded_shape(self, batch: Batch, stage_rows: StageRows) -> Shape:
        """Return the shape to run a batch in. On a GPU, that may be a captured graph's."""
        places = batch.places
        cached = max([place.start for place in places])
        stages = Stages(**{name: len(rows) for name, rows in stage_rows.items()})
        shape = Shape(batch.kind, places[0].row, len(places), max(batch.sizes), cached, stages)
        if self.padding.exact or not shape.repeats:
            return self.padding.pad(shape)
        # Any later row may become padding, and one of them may hold part of a longer prompt.
        cached_in_later_rows = self.cache.longest_from(len(places))
        if cached_in_later_rows > cached:
            shape = shape._replace(context=cached_in_later_rows)
        shape = self.padding.pad(shape)
        graphs = self.executor.graphs
        return shape if graphs is None else graphs.choose(shape)

    def _launch(self, batch: Batch, stage_rows: StageRows, shape: Shape) -> None:
        """Queue the upload, the step and the read-back on the device."""
        device = self.executor.device
        if device.group is not None and device.group.is_aborted:
            # A plan must not run now, since its NCCL communicator has been destroyed.
            raise EngineError("The other ranks are gone.")
        tensors, readback = self._bind(shape)
        places = self.cache.reserve(batch.places, shape)
        if self._states is not None:
            self._states.reset_new_rows(batch.places)
        if batch.embeddings is not None:
            tensors["prompt_embeds"][: len(batch.embeddings)] = batch.embeddings
        uploads = {
            **self._input_builder.build(batch, stage_rows, shape),
            **self.cache.uploads(places, shape),
        }
        graphs = self.executor.graphs
        is_typical = graphs is None or graphs.is_warm(shape)
        self._call = _LaunchedCall(batch, shape, places, readback, is_typical)

        self._stopwatch.start()
        self.buffers.uploads.upload(uploads)
        with device.span("engine"):
            self.executor.launch(shape.profile(self._signature), tensors)
        if self._group is not None:
            # Each rank has picked and drafted for itself, and may have rounded differently.
            self._group.broadcast(self.buffers.decisions)
        self.buffers.readback.download()
        if batch.trees:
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
            tensors = self.buffers.bind(axes, fed=shape.kind != "decode")
            tensors |= self.settings.tables
            tensors |= self.cache.tensors(shape)
            if self._states is not None:
                tensors |= self._states.tensors(shape)
            self._bindings[key] = (Bindings(shape, tensors), self.buffers.readback.arrays(axes))
        return self._bindings[key]

    def _output(
        self, row: int, cached: int, finite: bool, host_path: ProcessedPath | None
    ) -> Output:
        """Return one request's result, and record its new tokens for the sampler."""
        batch = self._call.batch
        readback = self._call.readback
        if not finite or not batch.picks:
            return Output(cached, finite, tokens=[])
        tokens = [token for token in readback["accepted_tokens"][row].tolist() if token >= 0]
        if batch.kind == "draft":
            alternatives = logprobs_from_outputs(readback, row, tokens, _DRAFT_ALTERNATIVES)
            return Output(cached, finite, tokens, alternatives)
        if host_path is not None and host_path.error is not None:
            return Output(cached, finite, tokens=[], error=host_path.error)

        seq_slot = batch.seq_slots[row]
        top_logprobs = self.settings.params(seq_slot).logprobs
        logprobs = None
        if host_path is not None and host_path.tokens != tokens:
            # The engine has drafted for another text, so the next tree is only its root.
            tokens = host_path.tokens
            node_scores = [0.0]
            if top_logprobs is not None:
                logits = self._logits(row)[host_path.nodes]
                logprobs = logprobs_from_logits(logits, tokens, top_logprobs)
        else:
            padded_scores = readback["next_node_scores"][row].tolist()
            node_scores = [score for score in padded_scores if score > -math.inf]
            if top_logprobs is not None:
                logprobs = logprobs_from_outputs(readback, row, tokens, top_logprobs)
        self.settings.append_tokens(seq_slot, tokens)

        drafted = batch.sizes[row] - 1 if batch.kind == "decode" else 0
        node_paths = self.buffers.drafted_paths(row, len(node_scores)) if row in batch.trees else ()
        return Output(cached, finite, tokens, logprobs, drafted, node_scores, node_paths)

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
        logits = self._logits(row)

        def indices(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=logits.device)

        # The sampler's inputs for a batch that has only this request, as its row 0.
        stage_rows = self.settings.prepare([seq_slot])
        stage_rows["mask_rows"] = [0] if tree.masks else []
        inputs = dict(self._last_tensors())
        inputs["slots"] = indices([seq_slot])
        for name in Stages._fields:
            inputs[name] = indices(stage_rows.get(name, ()))

        def pick(node: int, processed_logits: Tensor, accepted_tokens: list[int]) -> int:
            mask_entries = []
            if self._masks is not None and tree.masks:
                mask_entries.append(self._masks.entries[row][node])
            inputs["mask_entries"] = indices(mask_entries)[:, None]
            path = [tree.tokens[0], *accepted_tokens]
            position = self.settings.length(seq_slot) + len(accepted_tokens)
            return pick_token(processed_logits, path, position, inputs)

        answer = self.settings.answer(seq_slot)
        processors = self.settings.params(seq_slot).logits_processors or ()
        return verify_with_processors(tree, logits, answer, processors, pick)

    def _prompt_logprobs(self) -> Output:
        """Return the log-probability of each target token of a "score" call."""
        batch = self._call.batch
        logits = self._logits(0)
        top_logprobs = self.settings.params(batch.seq_slots[0]).prompt_logprobs or 0
        logprobs = logprobs_from_logits(logits, batch.targets, top_logprobs)
        finite = bool(logits.isfinite().all())
        return Output(cached=len(logprobs), finite=finite, tokens=[], logprobs=logprobs)

    def _scores(self) -> Scores:
        """Copy a "score" call's logits and layer states to the host."""
        tensors = self._last_tensors()
        logits = tensors["logits"].to("cpu", copy=True)
        layer_states = tensors["layer_states"].to("cpu", copy=True)
        return Scores(logits[0], layer_states)

    def _logits(self, row: int) -> Tensor:
        """Return a row's logits from the last call, [scored nodes, V], on the device."""
        return self._last_tensors()["logits"][row]

    def _last_tensors(self) -> Bindings:
        tensors, _ = self._bind(self._call.shape)
        return tensors


def _make_cache(manifest: Manifest, device: Device) -> KVCache:
    if not manifest.cache_blocks:
        return LinearCache(manifest, device)
    if old_engines.has_format_1_pools(manifest):
        return old_engines.Format1PagedCache(manifest, device)
    return PagedCache(manifest, device)
