"""One call of one graph: fill the inputs and launch, then read back and tidy the cache."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.errors import EngineError
from redraft.format.manifest import Manifest
from redraft.runtime.outputs.results import Scores
from redraft.runtime.params import LogitsProcessor
from redraft.runtime.worker.batch import Batch, Output, Place, StepResult
from redraft.runtime.worker.buffers import Arrays, StepBuffers
from redraft.runtime.worker.executors import Executor
from redraft.runtime.worker.kv_cache.cache import Cache, LinearCache, PagedCache
from redraft.runtime.worker.kv_cache.format1_cache import Format1PagedCache
from redraft.runtime.worker.sampling.logprobs import from_logits, reported
from redraft.runtime.worker.sampling.masks import MaskTable
from redraft.runtime.worker.sampling.processing import Walk, walk_down
from redraft.runtime.worker.sampling.settings import Settings
from redraft.runtime.worker.shapes import Bindings, Padding, Shape, Stages
from redraft.runtime.worker.uploader import StageRows, Uploader

_MOST_BINDINGS = 512  # a few kilobytes each
_DRAFT_ALTERNATIVES = 2  # a draft call reports its pick and the runner-up


class _Call(NamedTuple):
    batch: Batch
    shape: Shape
    places: Sequence[Place]  # the batch's, and then the padded rows'
    results: Arrays  # once the device is done
    is_typical: bool  # it neither compiles nor captures


class Runner:
    _call: _Call  # the last that was launched

    def __init__(self, manifest: Manifest, executor: Executor, settings: Settings | None = None):
        self.executor, self._signature, device = executor, manifest.signature, executor.device
        self.buffers = StepBuffers(self._signature, device)
        self.cache = _make_cache(manifest, executor)
        self._states = None
        if manifest.is_hybrid:
            from redraft.runtime.worker.kv_cache.states import (
                States,  # which loads the model's code
            )

            self._states = States(manifest, device)
        self.settings = settings or Settings(manifest, device)
        table = self.buffers.tables.get("token_masks")
        self._masks = MaskTable(table.view({}), device) if table else None
        self.padding, self._uploader = Padding(manifest, device), Uploader(manifest, self._masks)
        self._stopwatch = device.stopwatch()
        self._ranks = device.group if manifest.ranks > 1 else None
        self._bindings: dict[tuple[Shape, bool], tuple[Bindings, Arrays]] = {}

    def submit(self, batch: Batch) -> None:
        stage_rows = self.settings.prepare(batch.seq_slots) if batch.picks else {}
        stage_rows |= {"draft_rows": batch.draft_rows, "chain_rows": [*batch.chains]}
        if batch.kind == "draft":
            stage_rows["logprob_rows"] = range(len(batch.seq_slots))
        stage_rows["mask_rows"] = self._send_trees(batch)
        self._launch(batch, stage_rows, self._shape_for(batch, stage_rows))
        if batch.kind == "decode":
            self.buffers.keep_trees()
        elif batch.kind == "prefill" and batch.picks:
            self.buffers.keep_prompt_tree(batch.places[0].row)
        else:
            return
        self.settings.prefetch(batch.seq_slots)

    def collect(self) -> StepResult:
        batch, shape, places, results, is_typical = self._call
        seconds = self._stopwatch.wait()
        count = len(batch.places)
        paths: list[Sequence[int]]
        if shape.kind == "decode":
            accepted = results["accepted_path"].tolist()[:count]
            paths = [[node for node in path if node >= 0] for path in accepted]
        else:
            paths = [range(size) for size in batch.sizes]
        finite = results["logits_finite"].tolist()
        walks = self._walks([row for row in batch.trees if finite[row] and self._processors(row)])
        for row, (path, _, _) in walks.items():
            finite[row] = bool(path)
            paths[row] = path if path and shape.kind == "decode" else paths[row]
        self.cache.keep(batch.places, paths, shape.nodes)
        if self._states:
            self._states.keep(batch.places, paths, shape.nodes)
        for place, is_finite in zip(places[count:], finite[count:], strict=True):
            if not is_finite:
                self.cache.clear_nodes(place, shape.nodes)
        if batch.targets:
            return StepResult([self._prompt_logprobs()], shape, seconds)
        outputs = [
            self._output(row, len(path), finite[row], walks.get(row))
            for row, path in enumerate(paths)
        ]
        scores = self._scores() if shape.kind == "score" else None
        return StepResult(outputs, shape, seconds, scores, is_typical)

    def run_idle(self, shape: Shape) -> None:
        """Run a call in which every row is padding, so that its graph is captured."""
        self._launch(Batch(shape.kind, [], [], []), {}, shape)
        self.collect()

    def move_row(self, source: int, target: int, length: int) -> None:
        self.cache.move_row(source, target, length)
        self.buffers.move_row(source, target)
        if self._states:
            self._states.move_row(source, target)

    def _send_trees(self, batch: Batch) -> list[int]:
        """Return the rows that have masks."""
        for row, tree in batch.trees.items() if batch.kind == "decode" else ():
            self.buffers.write_tree(row, tree)
        masks = {row: tree.masks for row, tree in batch.trees.items() if tree.masks}
        if self._masks is not None and (masks or self._masks.entries):
            self._masks.upload(masks)
        return [*masks]

    def _shape_for(self, batch: Batch, stage_rows: StageRows) -> Shape:
        places, graphs = batch.places, self.executor.graphs
        cached = max([place.start for place in places])
        stages = Stages(**{name: len(rows) for name, rows in stage_rows.items()})
        shape = Shape(batch.kind, places[0].row, len(places), max(batch.sizes), cached, stages)
        if self.padding.exact or not shape.repeats:
            return self.padding.pad(shape)
        # Any later row may become padding, and one of them may hold part of a prompt.
        if (longest := self.cache.longest_from(len(places))) > cached:
            shape = shape._replace(context=longest)
        return self.padding.pad(shape) if graphs is None else graphs.choose(self.padding.pad(shape))

    def _launch(self, batch: Batch, stage_rows: StageRows, shape: Shape) -> None:
        if (group := self.executor.device.group) and group.is_aborted:
            raise EngineError("The other ranks are gone.")  # and so is a plan's communicator
        tensors, results = self._bind(shape)
        places = self.cache.reserve(batch.places, shape)
        if self._states:
            self._states.begin(batch.places)
        if (given := batch.embeddings) is not None:
            tensors["prompt_embeds"][: len(given)] = given
        values = self._uploader.values(batch, stage_rows, shape)
        values = {**values, **self.cache.uploads(places, shape)}
        graphs = self.executor.graphs
        self._call = _Call(batch, shape, places, results, graphs is None or graphs.is_warm(shape))
        self._stopwatch.start()
        self.buffers.uploads.upload(values)
        with self.executor.device.span("engine"):
            self.executor.launch(shape.profile(self._signature), tensors)
        if self._ranks:  # each has picked and drafted for itself, and may have rounded differently
            self._ranks.broadcast(self.buffers.decisions)
        self.buffers.readback.download()
        if batch.trees:
            self.buffers.download_trees()
        self._stopwatch.stop()

    def _bind(self, shape: Shape) -> tuple[Bindings, Arrays]:
        """A call's tensors, and the host's side of those that are read back."""
        if (key := (shape, self.padding.empty_stages)) not in self._bindings:
            if len(self._bindings) == _MOST_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            axes = self.padding.axes(shape)
            tensors = self.buffers.bind(axes, fed=shape.kind != "decode")
            tensors |= self.settings.tables | self.cache.tensors(shape)
            tensors |= self._states.tensors(shape) if self._states else {}
            self._bindings[key] = (Bindings(shape, tensors), self.buffers.readback.arrays(axes))
        return self._bindings[key]

    def _output(self, row: int, cached: int, finite: bool, walk: Walk | None) -> Output:
        batch, results = self._call.batch, self._call.results
        if not (finite and batch.picks):
            return Output(cached, finite, [])
        tokens = [token for token in results["accepted_tokens"][row].tolist() if token >= 0]
        if batch.kind == "draft":
            return Output(cached, True, tokens, reported(results, row, tokens, _DRAFT_ALTERNATIVES))
        if walk and walk.error:
            return Output(cached, True, [], error=walk.error)
        scores = [score for score in results["next_node_scores"][row].tolist() if score > -math.inf]
        wanted, logprobs = self.settings.params(batch.seq_slots[row]).logprobs, None
        if walk and walk.tokens != tokens:  # so the engine has drafted for another text
            tokens, scores = walk.tokens, [0.0]
            if wanted is not None:
                logprobs = from_logits(self._logits(row)[walk.path], tokens, wanted)
        elif wanted is not None:
            logprobs = reported(results, row, tokens, wanted)
        self.settings.extend(batch.seq_slots[row], tokens)
        drafted = batch.sizes[row] - 1 if batch.kind == "decode" else 0
        paths = self.buffers.drafted_paths(row, len(scores)) if row in batch.trees else ()
        return Output(cached, True, tokens, logprobs, drafted, scores, paths)

    def _processors(self, row: int) -> Sequence[LogitsProcessor]:
        return self.settings.params(self._call.batch.seq_slots[row]).logits_processors or ()

    def _walks(self, rows: list[int]) -> dict[int, Walk]:
        """Only the first rank has the processors. The others are told where each row went."""
        group = self.executor.device.group if rows else None
        if group and group.rank:
            return group.share()
        walks = {row: self._walk(row) for row in rows}
        if group:  # a user's exception may not be picklable
            group.share({r: w._replace(error=w.error and Exception()) for r, w in walks.items()})
        return walks

    def _walk(self, row: int) -> Walk:
        from redraft.runtime.worker.executors.torch import pick_token

        slot, tree, logits = (
            self._call.batch.seq_slots[row],
            self._call.batch.trees[row],
            self._logits(row),
        )
        listed = dict.fromkeys(Stages._fields, ()) | self.settings.prepare([slot])
        listed |= {"slots": [slot], "mask_rows": [0] * bool(tree.masks)}
        as_tensor = partial(torch.tensor, dtype=torch.long, device=logits.device)
        tensors = self._bind(self._call.shape)[0] | {n: as_tensor(v) for n, v in listed.items()}

        def pick(node: int, processed: Tensor, way: list[int]) -> int:
            entries = [self._masks.entries[row][node]] if self._masks and tree.masks else []
            own = tensors | {"mask_entries": as_tensor(entries)[:, None]}
            position = self.settings.length(slot) + len(way)
            return pick_token(processed, [tree.tokens[0], *way], position, own)

        return walk_down(tree, logits, self.settings.answer(slot), self._processors(row), pick)

    def _prompt_logprobs(self) -> Output:
        batch, logits = self._call.batch, self._logits(0)
        wanted = self.settings.params(batch.seq_slots[0]).prompt_logprobs or 0
        logprobs = from_logits(logits, batch.targets, wanted)
        return Output(len(logprobs), bool(logits.isfinite().all()), [], logprobs)

    def _logits(self, row: int) -> Tensor:
        return self._bind(self._call.shape)[0]["logits"][row]

    def _scores(self) -> Scores:
        tensors, _ = self._bind(self._call.shape)
        logits, states = (tensors[name].to("cpu", copy=True) for name in Scores._fields)
        return Scores(logits[0], states)


def _make_cache(manifest: Manifest, executor: Executor) -> Cache:
    if not manifest.cache_blocks:
        return LinearCache(manifest, executor.device)
    kind = Format1PagedCache if manifest.format_version == 1 else PagedCache
    return kind(manifest, executor.device)
