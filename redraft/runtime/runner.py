"""One call of the engine: fill the inputs, launch, read back, and tidy the cache."""

import math
import time
from collections.abc import Collection, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from torch import Tensor

from redraft.manifest import Manifest
from redraft.runtime.buffers import Arrays, StepBuffers, Uploads
from redraft.runtime.cache import LinearCache, PagedCache, Place
from redraft.runtime.executors import Executor
from redraft.runtime.request import Request, Run
from redraft.runtime.results import TokenLogprobs
from redraft.runtime.settings import Settings
from redraft.runtime.speculation import Plan
from redraft.tensors import BLOCK_SIZE


class Feed(NamedTuple):
    """Tokens to run in order, after the first `start` of a request's cache."""

    request: Request
    start: int
    tokens: list[int]


class Scores(NamedTuple):
    logits: Tensor  # [tokens, V]
    layer_states: Tensor  # [layers + 1, tokens, H]


class Runner:
    def __init__(self, manifest: Manifest, executor: Executor, settings: Settings | None = None):
        self.executor, self._signature = executor, manifest.signature
        self._buffers = StepBuffers(self._signature, executor.device)
        kind = PagedCache if manifest.cache_blocks else LinearCache
        self.cache: LinearCache | PagedCache = kind(self._signature, executor.device)
        self.settings = settings or Settings(manifest, executor.device)
        self.prompt_chunk = self._signature.profiles["prompt"]["width"].max
        self.max_nodes, self._chains = manifest.max_nodes, manifest.chains
        self._stages = {
            spec.name: str(spec.axes[0])
            for spec in self._signature.inputs
            if spec.role == "upload" and len(spec.axes) == 1 and spec.axes != ("batch",)
        }

    def read_prompt(self, request: Request, row: int, *, draft: bool) -> Run | None:
        """Run the next chunk of a prompt. The last gives a token; None means non-finite logits."""
        feed = _next_chunk(request, self.prompt_chunk)
        if feed.start + len(feed.tokens) < len(request.tokens):
            run = Run([]) if self.read(feed, row) else None
        else:
            values = self.settings.prepare([request]) | {"draft_rows": [0] if draft else []}
            run = _run(self._feed("prompt", [feed], row, values), 0, request, drafted=0)
            self._buffers.keep_prompt_tree(row)
        request.cached += len(feed.tokens)
        return run

    def read(self, feed: Feed, row: int) -> bool:
        """Put a chunk in the cache. Return whether its logits were finite."""
        return bool(self._feed("prompt", [feed], row, {})["logits_finite"][0])

    def decode(self, requests: Sequence[Request], plan: Plan) -> list[Run | None]:
        """Run a step for the requests in rows 0 to B-1."""
        nodes = min(self.executor.device.node_bucket(max(plan.tree_sizes)), self.max_nodes)
        values: Uploads = {
            "tree_sizes": plan.tree_sizes,
            "logit_rows": [*range(nodes)] * len(requests),
            "draft_rows": plan.draft_rows,
            **self.settings.prepare(requests),
            **self._chain_inputs(requests, plan, nodes),
        }
        places = [Place(row, r.blocks, r.cached) for row, r in enumerate(requests)]
        results = self._call("generation", requests, places, values, nodes=nodes)
        self._buffers.swap_trees()
        paths = [[node for node in path if node >= 0] for path in results["accepted_path"].tolist()]
        self.cache.keep(places, paths, nodes)
        for request, path in zip(requests, paths, strict=True):
            request.cached += len(path)
        return [_run(results, row, r, plan.tree_sizes[row] - 1) for row, r in enumerate(requests)]

    def guess(
        self, feeds: Sequence[Feed], rows: Collection[int], alternatives: int
    ) -> dict[int, TokenLogprobs | None]:
        """Feed rows 0 to B-1 with the skippable sublayers off. Return the picks in `rows`."""
        values = self.settings.prepare([feed.request for feed in feeds])
        results = self._feed(
            "generation", feeds, 0, values | {"logprob_rows": [*rows]}, unskipped=0
        )
        return {
            row: _logprobs(results, row, alternatives)[0] if results["logits_finite"][row] else None
            for row in rows
        }

    def score(self, request: Request) -> Scores:
        """Run a few more of the tokens of the request in row 0, and report on each."""
        feed = _next_chunk(request, self._signature.profiles["prompt"]["scored"].max)
        count = len(feed.tokens)
        self._feed("prompt", [feed], 0, {"logit_rows": [*range(count)]}, watched=count)
        request.cached += count
        sizes = {"batch": 1, "scored": count, "watched": count}
        logits, states = (
            self._buffers.results[name].view(sizes).to("cpu", copy=True) for name in Scores._fields
        )
        return Scores(logits[0], states)

    def move_row(self, source: int, target: int, length: int) -> None:
        self.cache.move_row(source, target, length)
        self._buffers.move_row(source, target)

    def _chain_inputs(self, requests: Sequence[Request], plan: Plan, nodes: int) -> Uploads:
        tokens: list[int] = []
        scores: list[float] = []
        node_scores: list[float] = []
        for row, chains in plan.chains.items():
            # Where there are too few, a chain is given again, and merges with itself.
            for chain in islice(cycle(chains), self._chains):
                tokens, scores = tokens + chain.tokens, scores + chain.scores
            node_scores += (requests[row].node_scores + [-math.inf] * nodes)[:nodes]
        return {
            "chain_rows": list(plan.chains),
            "chain_tokens": tokens,
            "chain_scores": scores,
            "node_scores": node_scores,
        }

    def _feed(
        self, profile: str, feeds: Sequence[Feed], first_row: int, values: Uploads, **sizes: int
    ) -> Arrays:
        width = self._signature.profiles[profile]["width"].max
        counts = [len(feed.tokens) for feed in feeds]
        values = {
            "flat_tokens": [t for feed in feeds for t in (feed.tokens + [0] * width)[:width]],
            "tree_sizes": counts,
            "logit_rows": [count - 1 for count in counts],
            **values,
        }
        places = [Place(row, f.request.blocks, f.start) for row, f in enumerate(feeds, first_row)]
        requests = [feed.request for feed in feeds]
        results = self._call(profile, requests, places, values, nodes=max(counts), **sizes)
        self.cache.keep(places, [range(count) for count in counts], max(counts))
        return results

    def _call(
        self,
        profile: str,
        requests: Sequence[Request],
        places: Sequence[Place],
        values: Uploads,
        **given: int,
    ) -> Arrays:
        device, buffers = self.executor.device, self._buffers
        bounds, lengths = self._signature.profiles[profile], [place.start for place in places]
        buckets = math.ceil((max(lengths) + given["nodes"]) / device.context_bucket)
        context = min(buckets * device.context_bucket, bounds["context"].max)
        sizes = {
            "batch": len(requests),
            "width": bounds["width"].max,
            "scored": len(values["logit_rows"]) // len(requests),
            "context": context,
            "blocks": context // BLOCK_SIZE,
            "unskipped": len(requests) * given["nodes"],
            "watched": 0,
            **{axis: len(values.get(name, ())) for name, axis in self._stages.items()},
            **given,
        }
        rows = {"cache_lengths": lengths, "slots": [request.slot for request in requests]}
        buffers.uploads.upload({**rows, **self.cache.uploads(places, sizes), **values})
        tensors = buffers.bind(sizes, fed="flat_tokens" in values) | self.settings.tables
        tensors |= self.cache.bind(places, sizes)
        started = time.perf_counter()
        with device.span("engine"):
            self.executor.launch(profile, tensors)
            buffers.readback.download()
            device.synchronize()
        device.decode_seconds += time.perf_counter() - started if requests[0].generated else 0
        return buffers.readback.arrays(sizes)


def _next_chunk(request: Request, most: int) -> Feed:
    return Feed(request, request.cached, request.tokens[request.cached : request.cached + most])


def _run(results: Arrays, row: int, request: Request, drafted: int) -> Run | None:
    if not results["logits_finite"][row]:
        return None
    request.node_scores = [s for s in results["next_node_scores"][row].tolist() if s > -math.inf]
    wanted = request.params.logprobs
    logprobs = None if wanted is None else _logprobs(results, row, wanted)
    return Run(_tokens(results, row), logprobs, drafted)


def _tokens(results: Arrays, row: int) -> list[int]:
    return results["accepted_tokens"][row, : results["num_accepted_tokens"][row]].tolist()


def _logprobs(results: Arrays, row: int, alternatives: int) -> list[TokenLogprobs]:
    chosen = results["token_logprobs"][row].tolist()
    ids, top = (results[n][row, :, :alternatives].tolist() for n in ("top_tokens", "top_logprobs"))
    return [
        TokenLogprobs(token, chosen[i], dict(zip(ids[i], top[i], strict=True)))
        for i, token in enumerate(_tokens(results, row))
    ]
