"""What a plan is tried on: prompts, plain decoding, a tree and a packed step, for a whole batch."""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from redraft.errors import UnprovedError
from redraft.format.manifest import Manifest
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.batch import Admit, Batch, Feed, HostTree, Output, Place, Reset
from redraft.runtime.worker.worker import Worker

SEED = 0
SAMPLED = SamplingParams(temperature=1.0, top_k=40, top_p=0.9)
_GREEDY = SamplingParams(temperature=0.0)
# After a short prompt a wrong mask shows most. A long one crosses a tile of attention.
_PROMPT_LENGTHS = (3, 70, 21)
_TREE_DEPTH = 3
_NEW_TOKENS = _TREE_DEPTH + 4  # the root, the tree's drafts, the model's own token, and two more


class Observation(NamedTuple):
    """What the plan computed at one node."""

    part: str  # which part of the trial this was, as an error would name it
    tokens: list[int]  # the text up to and including the node
    logits: Tensor  # [V]
    pick: int | None = None  # the token that the plan gave there, if the node was accepted
    is_sampled: bool = False
    draft_model: bool = False


class PrefillResult(NamedTuple):
    output: Output  # of the last chunk
    logits: Tensor  # [V], after the last token


class WrongVerdict(Exception):
    """A plan's outputs are wrong in a way that needs no reference to tell."""


@dataclass
class _TrialRequest:
    row: int  # of the batch. It is the request's seq_slot too
    prompt: list[int]
    blocks: range
    params: SamplingParams
    tokens: list[int] = field(default_factory=list)  # the prompt and the answer so far

    @property
    def place(self) -> Place:
        """Where its next tree goes. The last token is that tree's root, and is not cached yet."""
        return Place(self.row, self.blocks, start=len(self.tokens) - 1)


def run_trials(manifest: Manifest, worker: Worker) -> list[Observation]:
    """Try the plan with one request, and with enough to use the profile of a full batch.

    Each profile has kernels of its own.
    """
    # That profile is used once the batch is larger than the square root of a full one.
    large_batch = max(math.isqrt(manifest.max_batch_size) + 1, len(_PROMPT_LENGTHS))
    batch_sizes = {1, min(large_batch, manifest.max_batch_size)}
    observations = []
    for batch_size in sorted(batch_sizes):
        observations += _PlanTrial(manifest, worker, batch_size).run()
    return observations


class _PlanTrial:
    """One batch of requests, taken through each kind of step."""

    def __init__(self, manifest: Manifest, worker: Worker, batch_size: int) -> None:
        self._manifest = manifest
        self._worker = worker
        self._requests = _make_requests(manifest, batch_size)
        self._observations: list[Observation] = []

    def run(self) -> list[Observation]:
        # The plain steps come first, since they tell which drafts a tree should accept.
        depth = min(_TREE_DEPTH, self._manifest.draft_len, self._manifest.max_nodes - 1)
        self._prefill()
        for _ in range(max(depth, 1)):
            self._decode_plainly("a plain step")
        if depth > 0:
            # The first new token came from the prefill, and will be the tree's root.
            drafts = [request.tokens[len(request.prompt) + 1 :] for request in self._requests]
            self._prefill()
            trees = [
                self._tree(root=request.tokens[-1], drafts=request_drafts)
                for request, request_drafts in zip(self._requests, drafts, strict=True)
            ]
            self._decode("a tree", trees)
            self._decode_plainly("the step after a tree")
        if len(self._requests) > 1:
            self._pack_prompt_beside_roots()
        draft_model = self._manifest.draft_model
        if draft_model is not None:
            prompt = self._requests[0].prompt
            logits = prefill(self._worker, draft_model, prompt, draft_model=True).logits
            observation = Observation("the draft model", prompt, logits, draft_model=True)
            self._observations.append(observation)
        return self._observations

    def _prefill(self) -> None:
        """Start every request again from its prompt."""
        self._worker.apply(Reset())
        for request in self._requests:
            prompt = request.prompt
            admit = Admit(
                seq_slot=request.row,
                params=request.params,
                seed=SEED,
                tokens=prompt,
                prompt_length=len(prompt),
                max_tokens=_NEW_TOKENS,
            )
            self._worker.apply(admit)
            result = prefill(self._worker, self._manifest, prompt, request.row, request.blocks)
            new_tokens = _tokens_of(result.output)
            self._observe("a prompt", request, prompt, result.logits, pick=new_tokens[0])
            request.tokens = prompt + new_tokens

    def _tree(self, root: int, drafts: list[int]) -> HostTree:
        """Return a tree in which `drafts` is a path from the root.

        As far as there is room, a wrong sibling stands before each draft, so that the accepted
        nodes have to be moved in the cache.
        """
        tokens = [root]
        parents = [-1]
        spare_nodes = self._manifest.max_nodes - 1 - len(drafts)
        for depth, token in enumerate(drafts):
            parent = len(tokens) - 1
            if depth < spare_nodes:
                tokens.append((token + 1) % self._manifest.vocab_size)
                parents.append(parent)
            tokens.append(token)
            parents.append(parent)
        return HostTree(tokens, parents, masks=[])

    def _decode_plainly(self, part: str) -> None:
        """Run a step in which each request's tree is only its root."""
        roots = [self._tree(request.tokens[-1], drafts=[]) for request in self._requests]
        self._decode(part, roots)

    def _decode(self, part: str, trees: list[HostTree]) -> None:
        """Verify a tree for each request, and note what the plan computed at every node."""
        rows = [request.row for request in self._requests]
        has_drafter = "draft_rows" in self._manifest.signature.tensors
        batch = Batch(
            places=[request.place for request in self._requests],
            seq_slots=rows,
            sizes=[len(tree.tokens) for tree in trees],
            draft_rows=rows if has_drafter else (),
            trees=dict(enumerate(trees)),
        )
        outputs, logits = _run(self._worker, batch)
        for request, tree, output in zip(self._requests, trees, outputs, strict=True):
            new_tokens = _tokens_of(output)
            paths = _paths_of(tree)
            # All but the last new token must be a path of the tree, and that path must end there.
            if new_tokens[:-1] not in paths or new_tokens in paths:
                raise WrongVerdict(f"in {part} it did not accept the drafts that it picked")
            for node, path in enumerate(paths):
                was_accepted = path == new_tokens[: len(path)]
                pick = new_tokens[len(path)] if was_accepted else None
                self._observe(part, request, request.tokens + path, logits[request.row][node], pick)
            request.tokens = request.tokens + new_tokens

    def _pack_prompt_beside_roots(self) -> None:
        """Run one call in which the second request reads its prompt anew, and the others decode."""
        reader = self._requests[1]
        prompt = reader.prompt[: self._worker.padding.shared_chunk]
        others = [request for request in self._requests if request is not reader]
        places = [request.place for request in self._requests]
        places[reader.row] = reader.place._replace(start=0)
        sizes = [1] * len(places)
        sizes[reader.row] = len(prompt)
        batch = Batch(
            places,
            seq_slots=range(len(places)),
            sizes=sizes,
            feeds={reader.row: Feed(prompt)},
            trees={other.row: self._tree(other.tokens[-1], drafts=[]) for other in others},
        )
        outputs, logits = _run(self._worker, batch)
        for request, output in zip(self._requests, outputs, strict=True):
            (pick,) = _tokens_of(output)
            if request is reader:  # its noise is for later positions, so its pick is not judged
                self._observe("a packed step", request, prompt, logits[request.row][0], pick=None)
            else:
                self._observe(
                    "a packed step", request, request.tokens, logits[request.row][0], pick
                )

    def _observe(
        self, part: str, request: _TrialRequest, tokens: list[int], logits: Tensor, pick: int | None
    ) -> None:
        is_sampled = request.params is SAMPLED
        self._observations.append(Observation(part, tokens, logits, pick, is_sampled))


def prefill(
    worker: Worker,
    graph: Manifest,
    tokens: list[int],
    row: int = 0,
    blocks: range = range(0),
    *,
    draft_model: bool = False,
) -> PrefillResult:
    """Read `tokens` into an empty row, chunk by chunk. `graph` is the manifest of what runs."""
    for start in range(0, len(tokens), graph.prompt_chunk):
        end = min(start + graph.prompt_chunk, len(tokens))
        feed = Feed(tokens[start:end], next_token=tokens[end] if end < len(tokens) else None)
        batch = Batch.of_feed(Place(row, blocks, start), seq_slot=row, feed=feed)
        outputs, logits = _run(worker, batch._replace(draft_model=draft_model))
    return PrefillResult(outputs[0], logits[0][0])


def blocks_needed(manifest: Manifest) -> int:
    """Return how many blocks of a paged cache one request of the trial needs."""
    longest = min(max(_PROMPT_LENGTHS) + _NEW_TOKENS, manifest.max_seq_len)
    return math.ceil((longest + manifest.lookahead) / manifest.block_size)


def _run(worker: Worker, batch: Batch) -> tuple[list[Output], list[Tensor]]:
    """Run one call. Return each request's output, and a copy of its logits, [its nodes, V]."""
    worker.submit(batch)
    outputs = worker.collect().outputs
    runner = worker.runner_for(batch.draft_model)
    with worker.device.scope():
        return outputs, [runner.logits(row).to("cpu", copy=True) for row in range(len(outputs))]


def _tokens_of(output: Output) -> list[int]:
    """Return a request's new tokens. A call gives none only if its logits are not finite."""
    if not output.tokens:
        raise WrongVerdict("its logits are not finite")
    return output.tokens


def _paths_of(tree: HostTree) -> list[list[int]]:
    """Return the tokens on the way to each node, without the root's."""
    paths: list[list[int]] = [[]]
    for token, parent in zip(tree.tokens[1:], tree.parents[1:], strict=True):
        paths.append([*paths[parent], token])
    return paths


def _make_requests(manifest: Manifest, count: int) -> list[_TrialRequest]:
    """Return `count` requests with random prompts, or as many as fit. Only the last is sampled."""
    longest_prompt = manifest.max_seq_len - _NEW_TOKENS
    if longest_prompt < 1:
        raise UnprovedError(f"Its context is shorter than the {_NEW_TOKENS + 1} tokens of a trial.")
    blocks_per_request = blocks_needed(manifest)
    if manifest.cache_blocks:  # block 0 is never a request's
        count = min(count, (manifest.cache_blocks - 1) // blocks_per_request)
    rng = random.Random(SEED)
    requests = []
    for row in range(count):
        length = min(_PROMPT_LENGTHS[row % len(_PROMPT_LENGTHS)], longest_prompt)
        first_block = 1 + row * blocks_per_request
        request = _TrialRequest(
            row,
            prompt=rng.choices(range(manifest.vocab_size), k=length),
            blocks=range(first_block, first_block + blocks_per_request),
            params=SAMPLED if row == count - 1 else _GREEDY,
        )
        requests.append(request)
    return requests
