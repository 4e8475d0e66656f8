"""The values that the host uploads for a batch, padded to the shape of its call."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from redraft.format.manifest import Manifest
from redraft.runtime.worker.batch import Batch, Chain
from redraft.runtime.worker.buffers import Uploads
from redraft.runtime.worker.sampling.masks import MaskTable
from redraft.runtime.worker.shapes import Shape, Stages

# The rows that need each optional stage, by the names in Stages. A stage that is missing is off.
StageRows = Mapping[str, Sequence[int]]


class InputBuilder:
    """Padding changes no result.

    A row that pads the batch runs one node, with the sampling settings of seq_slot 0. A row that
    pads a stage has settings under which that stage does nothing.
    """

    def __init__(self, manifest: Manifest, masks: MaskTable | None) -> None:
        self._masks = masks
        self._chains_per_row = manifest.chains
        tokens_per_row = manifest.chains * manifest.draft_len
        self._chain_padding = Chain([0] * tokens_per_row, [-math.inf] * tokens_per_row)
        self._reads_next_token = manifest.reads_next_token
        self._takes_embeddings = "embedded_nodes" in manifest.signature.tensors
        # The length of a row of `flat_tokens`, in the kinds of call that upload their tokens.
        self._token_widths = {
            "prefill": manifest.prompt_chunk,
            "score": manifest.prompt_chunk,
            "draft": manifest.max_nodes,
        }

    def build(self, batch: Batch, stage_rows: StageRows, shape: Shape) -> Uploads:
        """Return the flattened values of the call's inputs, apart from those of the KV cache."""
        padded_rows = shape.batch - len(batch.sizes)
        sizes = list(batch.sizes) + [1] * padded_rows
        inputs: dict[str, Sequence[float]] = {
            "slots": list(batch.seq_slots) + [0] * padded_rows,
            "tree_sizes": sizes,
        }
        if self._reads_next_token:
            inputs["next_tokens"] = batch.next_tokens or [-1] * shape.batch
        if self._takes_embeddings:
            if batch.embeddings is None:
                inputs["embedded_nodes"] = [0] * shape.batch
            else:
                inputs["embedded_nodes"] = [len(batch.embeddings)]

        # Which nodes reach the LM head: all of them, or only each row's last.
        if shape.kind in ("decode", "score"):
            scored_nodes = shape.nodes
            inputs["logit_rows"] = list(range(shape.nodes)) * shape.batch
        else:
            scored_nodes = 1
            inputs["logit_rows"] = [size - 1 for size in sizes]

        if shape.kind != "decode":
            inputs["flat_tokens"] = self._flat_tokens(batch, shape)

        # A stage that the shape has padded runs over every row.
        running_stages: dict[str, Sequence[int]] = {}
        for name, count in zip(Stages._fields, shape.stages, strict=True):
            if count:
                rows = stage_rows.get(name, ())
                running_stages[name] = rows if len(rows) == count else list(range(count))
        inputs.update(running_stages)

        if self._masks is not None and "mask_rows" in running_stages:
            mask_rows = running_stages["mask_rows"]
            inputs["mask_entries"] = self._masks.entries_of(mask_rows, scored_nodes)
        if "chain_rows" in running_stages:
            inputs.update(self._chain_inputs(batch, running_stages["chain_rows"], shape.nodes))
        return inputs

    def _flat_tokens(self, batch: Batch, shape: Shape) -> list[int]:
        """Return the tokens to feed, row after row, with zeros as padding."""
        width = self._token_widths[shape.kind]
        flat: list[int] = []
        for tokens in batch.tokens:
            flat += tokens
            flat += [0] * (width - len(tokens))
        padded_rows = shape.batch - len(batch.sizes)
        return flat + [0] * (width * padded_rows)

    def _chain_inputs(self, batch: Batch, rows: Sequence[int], nodes: int) -> Uploads:
        """Return the host's drafts for these rows, and the scores of the trees that they join."""
        chain_tokens: list[int] = []
        chain_scores: list[float] = []
        node_scores: list[float] = []
        for row in rows:
            row_chains = batch.chains.get(row)
            if row_chains:
                # If there are too few, a chain is given again, and merges with itself.
                for chain in islice(cycle(row_chains), self._chains_per_row):
                    chain_tokens += chain.tokens
                    chain_scores += chain.scores
            else:
                chain_tokens += self._chain_padding.tokens
                chain_scores += self._chain_padding.scores
            # A padded row's tree is only a root.
            tree_scores = batch.node_scores[row][:nodes] if row < len(batch.node_scores) else [0.0]
            node_scores += tree_scores
            node_scores += [-math.inf] * (nodes - len(tree_scores))
        return {
            "chain_tokens": chain_tokens,
            "chain_scores": chain_scores,
            "node_scores": node_scores,
        }
