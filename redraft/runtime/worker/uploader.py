"""The values that a batch uploads, padded to the shape of its call."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Batch, Chain
from redraft.runtime.worker.buffers import Uploads
from redraft.runtime.worker.sampling.masks import MaskTable
from redraft.runtime.worker.shapes import Shape, Stages

StageRows = Mapping[str, Sequence[int]]  # by the names in Stages; the others are off


class Uploader:
    """A padded row runs one node with the settings of slot 0, and a row
    that a stage is padded with has settings under which that stage changes nothing."""

    def __init__(self, manifest: Manifest, masks: MaskTable | None) -> None:
        self._masks = masks
        self._chains, cells = manifest.chains, manifest.chains * manifest.draft_len
        self._no_chains = Chain([0] * cells, [-math.inf] * cells)
        self._reads_next_token = manifest.reads_next_token
        self._takes_embeddings = "embedded_nodes" in manifest.signature.tensors
        self._widths = {"draft": manifest.max_nodes}
        self._widths |= dict.fromkeys(("prefill", "score"), manifest.prompt_chunk)

    def values(self, batch: Batch, stage_rows: StageRows, shape: Shape) -> Uploads:
        missing = shape.batch - len(batch.sizes)
        sizes = [*batch.sizes, *[1] * missing]
        values: dict[str, Sequence[float]] = {
            "slots": [*batch.seq_slots, *[0] * missing],
            "tree_sizes": sizes,
        }
        if self._reads_next_token:
            values["next_tokens"] = batch.next_tokens or [-1] * shape.batch
        if self._takes_embeddings:
            given = batch.embeddings
            values["embedded_nodes"] = [0] * shape.batch if given is None else [len(given)]
        if shape.kind in ("decode", "score"):
            values["logit_rows"] = [*range(shape.nodes)] * shape.batch
        else:
            values["logit_rows"] = [size - 1 for size in sizes]
        if width := self._widths.get(shape.kind):
            rows = [*batch.tokens, *[()] * missing]
            values["flat_tokens"] = [t for row in rows for t in (*row, *[0] * (width - len(row)))]
        listed: dict[str, Sequence[int]] = {}
        for name, count in zip(Stages._fields, shape.stages, strict=True):
            if count:
                wanted = stage_rows.get(name, ())
                listed[name] = wanted if len(wanted) == count else [*range(count)]
        if self._masks is not None and "mask_rows" in listed:
            scored = len(values["logit_rows"]) // shape.batch
            values["mask_entries"] = self._masks.entries_of(listed["mask_rows"], scored)
        if "chain_rows" in listed:
            values |= self._chain_values(batch, listed["chain_rows"], shape.nodes)
        return {**values, **listed}

    def _chain_values(self, batch: Batch, rows: Sequence[int], nodes: int) -> Uploads:
        tokens: list[int] = []
        scores: list[float] = []
        node_scores: list[float] = []
        for row in rows:
            own = batch.chains.get(row)
            # Where there are too few, a chain is given again, and merges with itself.
            for chain in islice(cycle(own), self._chains) if own else [self._no_chains]:
                tokens += chain.tokens
                scores += chain.scores
            known = batch.node_scores[row][:nodes] if row < len(batch.node_scores) else [0.0]
            node_scores += [*known, *[-math.inf] * (nodes - len(known))]
        return {"chain_tokens": tokens, "chain_scores": scores, "node_scores": node_scores}
