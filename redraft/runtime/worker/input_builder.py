"""Where a batch's rows lie in a call, and the values that the host uploads for it."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Batch
from redraft.runtime.worker.buffers import Uploads, Values
from redraft.runtime.worker.sampling.masks import MaskTable
from redraft.runtime.worker.sampling.settings import SamplingSettings
from redraft.runtime.worker.shapes import Shape, Stages

# The rows that need each optional stage, by the names in Stages. A stage that is missing is off.
StageRows = Mapping[str, Sequence[int]]


class Layout(NamedTuple):
    """Each list has an entry for each row of the batch."""

    starts: list[int]  # its first token, among the call's
    first_logits: list[int]  # its first row of the logits
    logit_counts: list[int]


class InputBuilder:
    """Padding changes no result.

    A row that pads the batch has no tokens, and a token that pads the call repeats the last one. A
    row that pads a stage has settings under which that stage does nothing.
    """

    def __init__(
        self, manifest: Manifest, settings: SamplingSettings, masks: MaskTable | None, exact: bool
    ) -> None:
        """Unless shapes are `exact`, it only matters of a stage whether any row needs it."""
        self._settings = settings
        self._masks = masks
        self._exact = exact
        self._input_names = {spec.name for spec in manifest.signature.inputs}
        self._profiles = manifest.signature.profiles
        self._chain_size = manifest.chains * manifest.draft_len
        most_rows = manifest.max_batch_size * manifest.max_nodes + manifest.prompt_chunk
        self._range = np.arange(most_rows)

    def stage_rows(self, batch: Batch, pick_counts: list[int]) -> StageRows:
        """Return what each stage must run over."""
        stage_rows = self._settings.request_stages(batch.seq_slots, pick_counts, batch.draft_rows)
        stage_rows["draft_rows"] = batch.draft_rows
        stage_rows["chain_rows"] = batch.chain_rows
        if batch.kind == "draft":
            stage_rows["logprob_rows"] = list(batch.feeds)
        if "noise_rows" not in self._input_names:
            stage_rows.pop("noise_rows", None)
        return stage_rows | self._sampler_rows(batch, pick_counts)

    def exact_shape(self, batch: Batch, pick_counts: list[int], stage_rows: StageRows) -> Shape:
        """Return the shape of the call, before any padding."""
        sizes = batch.sizes
        ends = [place.start + (size or 1) for place, size in zip(batch.places, sizes, strict=True)]
        return Shape(
            batch.kind,
            first_row=batch.places[0].row,
            batch=len(sizes),
            tokens=sum(sizes),
            width=max(sizes),
            nodes=max(batch.tree_sizes),
            scored=sum(sizes if batch.kind == "score" else pick_counts),
            context=max(ends),
            stages=Stages(**{name: len(rows) for name, rows in stage_rows.items()}),
        )

    def layout(self, batch: Batch, pick_counts: list[int], shape: Shape) -> Layout:
        logit_counts = list(batch.sizes) if batch.kind == "score" else pick_counts
        return Layout(_starts_of(batch.sizes), _starts_of(logit_counts), logit_counts)

    def build(self, batch: Batch, layout: Layout, stage_rows: StageRows, shape: Shape) -> Uploads:
        """Return the flattened values of the call's inputs, apart from those of the KV cache."""
        inputs = self._token_inputs(batch, layout, shape)
        inputs["slots"] = _padded(batch.seq_slots, shape.batch, 0)
        if "embedded_nodes" in self._input_names:
            embedded = 0 if batch.embeddings is None else len(batch.embeddings)
            inputs["embedded_nodes"] = _padded([embedded], shape.batch, 0)

        # A stage that the shape has padded runs over every row.
        for name, count in zip(Stages._fields, shape.stages, strict=True):
            if count:
                rows = stage_rows.get(name, ())
                inputs[name] = rows if self._exact and len(rows) == count else self._range[:count]
        if shape.stages.mask_rows:
            inputs["mask_entries"] = self._mask_entries(layout, inputs["mask_rows"], shape)
        if shape.stages.chain_rows:
            inputs.update(self._chain_inputs(batch, inputs["chain_rows"], shape))
        return inputs

    def _sampler_rows(self, batch: Batch, pick_counts: list[int]) -> dict[str, Sequence[int]]:
        """Return those of the tokens with logits that need each of the sampler's stages."""
        if not self._exact:
            pick_counts = [count and 1 for count in pick_counts]
        return self._stages_of_picks(batch, pick_counts)

    def _stages_of_picks(self, batch: Batch, pick_counts: list[int]) -> dict[str, Sequence[int]]:
        stage_rows = self._settings.sampler_stages(batch.seq_slots, pick_counts)
        if self._masks is not None and self._masks.entries:
            firsts = _starts_of(pick_counts)
            stage_rows["mask_rows"] = [
                firsts[row] + node
                for row in self._masks.entries
                for node in range(pick_counts[row])
            ]
        return stage_rows

    def _token_inputs(self, batch: Batch, layout: Layout, shape: Shape) -> dict[str, Values]:
        """Return the inputs that say what the call's tokens are, and which of them get logits."""
        sizes = batch.sizes
        real_tokens = layout.starts[-1] + sizes[-1]
        token_rows = np.empty(shape.tokens, np.int64)
        token_rows[:real_tokens] = self._range[: len(sizes)].repeat(sizes)
        token_rows[real_tokens:] = token_rows[real_tokens - 1]
        inputs: dict[str, Values] = {
            "token_rows": token_rows,
            "query_starts": _padded(layout.starts, shape.batch, real_tokens),
            "query_lengths": _padded(sizes, shape.batch, 0),
            "tree_sizes": _padded(batch.tree_sizes, shape.batch, 0),
        }

        logit_rows: Values = self._range[: shape.scored]  # as when every row has a tree
        root_logits = [
            first if count else -1
            for first, count in zip(layout.first_logits, layout.logit_counts, strict=True)
        ]
        next_tokens = np.full(shape.tokens, -1)
        if batch.feeds:
            input_ids = np.zeros(shape.tokens, np.int64)
            for row, (tokens, next_token) in batch.feeds.items():
                start = layout.starts[row]
                end = start + len(tokens)
                input_ids[start:end] = tokens
                next_tokens[start : end - 1] = input_ids[start + 1 : end]
                next_tokens[end - 1] = -1 if next_token is None else next_token
                root_logits[row] += max(layout.logit_counts[row] - 1, 0)  # its last token's
            for values in (input_ids, next_tokens):
                values[real_tokens:] = values[real_tokens - 1]
            inputs["input_ids"] = input_ids
            logit_rows = _padded(_last_tokens(sizes, layout), shape.scored, 0)
        if "next_tokens" in self._input_names:
            inputs["next_tokens"] = next_tokens
        inputs["logit_rows"] = logit_rows
        inputs["root_logits"] = _padded(root_logits, shape.batch, -1)
        return inputs

    def _mask_entries(self, layout: Layout, mask_rows: Values, shape: Shape) -> Values:
        """Return the entry in the table of masks for each of `mask_rows`."""
        assert self._masks is not None
        entries = np.zeros(shape.scored, np.int64)
        for row, row_entries in self._masks.entries.items():
            first = layout.first_logits[row]
            entries[first : first + len(row_entries)] = row_entries
        return entries[mask_rows]

    def _chain_inputs(self, batch: Batch, rows: Values, shape: Shape) -> Uploads:
        """Return the host's drafts for these rows, and the scores of the trees that they join.

        A row that only pads the stage gets chains that score -inf, and so keeps its tree.
        """
        tokens = np.zeros((shape.batch, self._chain_size), np.int64)
        scores = np.full(tokens.shape, -np.inf, np.float32)
        nodes = shape.nodes or shape.width  # the latter in a call that feeds an old graph
        node_scores = np.full((shape.batch, nodes), -np.inf, np.float32)
        node_scores[:, 0] = 0
        chains = batch.chains
        if chains is not None:
            count = len(chains.tokens)
            tokens[:count] = chains.tokens.reshape(count, -1)
            scores[:count] = chains.scores.reshape(count, -1)
            node_scores[:count] = chains.node_scores[:, :nodes]
        index = rows if len(rows) < shape.batch else slice(None)
        return {
            "chain_tokens": tokens[index].ravel(),
            "chain_scores": scores[index].ravel(),
            "node_scores": node_scores[index].ravel(),
        }


def _starts_of(counts: Sequence[int]) -> list[int]:
    """Where each run begins, if runs of these lengths lie end to end."""
    return list(accumulate(counts[:-1], initial=0))


def _last_tokens(sizes: Sequence[int], layout: Layout) -> list[int]:
    """The tokens that get logits, which are the last few of each row."""
    tokens: list[int] = []
    for start, size, count in zip(layout.starts, sizes, layout.logit_counts, strict=True):
        tokens += range(start + size - count, start + size)
    return tokens


def _padded(values: Sequence[int], length: int, filler: int) -> list[int]:
    return [*values, *[filler] * (length - len(values))]
