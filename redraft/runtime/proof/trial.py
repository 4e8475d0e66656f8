"""What a plan is tried on: prompts, plain decoding and a tree, for a batch of requests."""

import math
import random
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

from torch import Tensor

from redraft.errors import UnprovedError
from redraft.format.manifest import Manifest
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.batch import Admit, Batch, HostTree, Output, Place, Reset
from redraft.runtime.worker.worker import Worker

SEED = 0
SAMPLED = SamplingParams(temperature=1.0, top_k=40, top_p=0.9)
_GREEDY = SamplingParams(temperature=0.0)
# After a short prompt a wrong mask shows most. A long one crosses a tile of attention.
_PROMPT_LENGTHS = (3, 70, 21)
_DEPTH = 3  # of the tree
_NEW_TOKENS = _DEPTH + 3  # the root, the tree's drafts, the model's own token, and one more


class Observation(NamedTuple):
    part: str  # of the trial
    tokens: list[int]  # the text up to a node
    logits: Tensor  # [V], of that node
    pick: int | None = None  # if the plan gave a token there
    is_sampled: bool = False
    draft_model: bool = False


@dataclass
class _Row:
    index: int
    prompt: list[int]
    blocks: range
    params: SamplingParams
    tokens: list[int] = field(default_factory=list)

    @property
    def place(self) -> Place:
        return Place(self.index, self.blocks, len(self.tokens) - 1)


class WrongVerdict(Exception):
    pass


def run_trials(manifest: Manifest, worker: Worker) -> list[Observation]:
    """With one request, and with enough for the full batch's profile. Each has its own kernels."""
    most = manifest.max_batch_size
    sizes = {1, min(max(len(_PROMPT_LENGTHS), math.isqrt(most) + 1), most)}
    return [seen for size in sorted(sizes) for seen in _Trial(manifest, worker, size).run()]


class _Trial:
    def __init__(self, manifest: Manifest, worker: Worker, requests: int) -> None:
        self._manifest = manifest
        self._worker = worker
        self._rows = _rows(manifest, requests)
        self._seen: list[Observation] = []

    def run(self) -> list[Observation]:
        """The plain steps come first, since they tell which drafts the tree should accept."""
        depth = min(_DEPTH, self._manifest.draft_len, self._manifest.max_nodes - 1)
        self._prefill()
        for _ in range(max(depth, 1)):
            self._decode(
                "a plain step", [HostTree(row.tokens[-1:], [-1], []) for row in self._rows]
            )
        if depth:
            drafts = [row.tokens[len(row.prompt) + 1 :] for row in self._rows]
            self._prefill()
            self._decode("a tree", [*map(self._tree, self._rows, drafts)])
            roots = [HostTree(row.tokens[-1:], [-1], []) for row in self._rows]
            self._decode("the step after a tree", roots)
        if self._manifest.draft_model:
            row = self._rows[0]
            _, logits = prefill(
                self._worker, self._manifest.draft_model, row.prompt, draft_model=True
            )
            self._seen.append(Observation("the draft model", row.prompt, logits, draft_model=True))
        return self._seen

    def _prefill(self) -> None:
        self._worker.apply(Reset())
        for row in self._rows:
            length = len(row.prompt)
            self._worker.apply(Admit(row.index, row.params, SEED, row.prompt, length, _NEW_TOKENS))
            output, logits = prefill(
                self._worker, self._manifest, row.prompt, row.index, row.blocks
            )
            self._record("a prompt", row, row.prompt, logits, _tokens_of(output)[0])
            row.tokens = row.prompt + output.tokens

    def _tree(self, row: _Row, drafts: list[int]) -> HostTree:
        """A wrong sibling stands before each draft, so the accepted nodes must be moved."""
        tokens, parents = row.tokens[-1:], [-1]
        spare = self._manifest.max_nodes - 1 - len(drafts)
        for depth, token in enumerate(drafts):
            wrong = [(token + 1) % self._manifest.vocab_size] if depth < spare else []
            parents += [len(tokens) - 1] * (len(wrong) + 1)
            tokens += [*wrong, token]
        return HostTree(tokens, parents, [])

    def _decode(self, part: str, trees: list[HostTree]) -> None:
        indices = [row.index for row in self._rows]
        has_drafter = "draft_rows" in self._manifest.signature.tensors
        batch = Batch(
            "decode",
            places=[row.place for row in self._rows],
            seq_slots=indices,
            sizes=[len(tree.tokens) for tree in trees],
            draft_rows=indices if has_drafter else (),
            trees=dict(enumerate(trees)),
        )
        outputs, logits = _run(self._worker, batch)
        for row, tree, output in zip(self._rows, trees, outputs, strict=True):
            accepted = _tokens_of(output)
            paths: list[list[int]] = [[]]
            for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
                paths.append([*paths[parent], token])
            if accepted[:-1] not in paths or accepted in paths:
                raise WrongVerdict(f"in {part} it did not accept the drafts that it picked")
            for node, path in enumerate(paths):
                pick = accepted[len(path)] if path == accepted[: len(path)] else None
                self._record(part, row, row.tokens + path, logits[row.index, node], pick)
            row.tokens = row.tokens + accepted

    def _record(
        self, part: str, row: _Row, tokens: list[int], logits: Tensor, pick: int | None
    ) -> None:
        self._seen.append(Observation(part, tokens, logits, pick, row.params is SAMPLED))


def prefill(
    worker: Worker,
    graph: Manifest,
    tokens: list[int],
    row: int = 0,
    blocks: range = range(0),
    *,
    draft_model: bool = False,
) -> tuple[Output, Tensor]:
    """The last chunk's output, and the logits after the last token."""
    for start in range(0, len(tokens), graph.prompt_chunk):
        end = min(start + graph.prompt_chunk, len(tokens))
        batch = Batch(
            "prefill",
            places=[Place(row, blocks, start)],
            seq_slots=[row],
            sizes=[end - start],
            tokens=[tokens[start:end]],
            picks=end == len(tokens) and not draft_model,
            next_tokens=tokens[end : end + 1],
            draft_model=draft_model,
        )
        outputs, logits = _run(worker, batch)
    return outputs[0], logits[0, 0]


def blocks_needed(manifest: Manifest) -> int:
    """For one request of the trial."""
    longest = min(max(_PROMPT_LENGTHS) + _NEW_TOKENS, manifest.max_seq_len)
    return math.ceil((longest + manifest.lookahead) / manifest.block_size)


def _run(worker: Worker, batch: Batch) -> tuple[list[Output], Tensor]:
    worker.submit(batch)
    result = worker.collect()
    runner = worker.runners[-1] if batch.draft_model else worker.runners[0]
    with worker.device.scope():
        logits = runner.buffers.results["logits"].view(runner.padding.axes(result.shape))
        return result.outputs, logits.to("cpu", copy=True)


def _tokens_of(output: Output) -> list[int]:
    if not output.tokens:
        raise WrongVerdict("its logits are not finite")
    return output.tokens


def _rows(manifest: Manifest, count: int) -> list[_Row]:
    room = manifest.max_seq_len - _NEW_TOKENS
    if room < 1:
        raise UnprovedError(f"Its context is shorter than the {_NEW_TOKENS + 1} tokens of a trial.")
    blocks = blocks_needed(manifest)
    if manifest.cache_blocks:  # block 0 is no request's
        count = min(count, (manifest.cache_blocks - 1) // blocks)
    rng = random.Random(SEED)
    return [
        _Row(
            index,
            prompt=rng.choices(range(manifest.vocab_size), k=min(length, room)),
            blocks=range(1 + index * blocks, 1 + (index + 1) * blocks),
            params=SAMPLED if index == count - 1 else _GREEDY,
        )
        for index, length in enumerate(islice(cycle(_PROMPT_LENGTHS), count))
    ]
