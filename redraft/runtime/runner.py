"""One call of the engine: fill the inputs, launch, read back, and tidy the cache."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy.typing as npt
from torch import Tensor

from redraft.manifest import Manifest
from redraft.runtime.buffers import StepBuffers, Uploads
from redraft.runtime.cache import LinearCache
from redraft.runtime.executors import Executor
from redraft.runtime.request import Request, Run
from redraft.runtime.results import TokenLogprobs
from redraft.runtime.settings import Settings
from redraft.runtime.speculation import Plan

_CONTEXT_BUCKET = {"cpu": 16, "cuda": 256}


class Runner:
    def __init__(self, manifest: Manifest, executor: Executor) -> None:
        self.executor, self._signature = executor, manifest.signature
        self._buffers = StepBuffers(self._signature, executor.device)
        self._cache = LinearCache(self._signature, executor.device)
        self.settings = Settings(manifest, executor.device)
        self.prompt_chunk = self._signature.profiles["prompt"]["width"].max
        self._stages = {
            spec.name: str(spec.axes[0])
            for spec in self._signature.inputs
            if spec.role == "upload" and len(spec.axes) == 1 and spec.axes != ("batch",)
        }
        self._chains = manifest.chains

    def read_prompt(self, request: Request, row: int, *, draft: bool) -> Run | None:
        """Run the next chunk of a prompt. The last gives a token; None means non-finite logits."""
        tokens = request.tokens[request.cached : request.cached + self.prompt_chunk]
        last = request.cached + len(tokens) == len(request.tokens)
        values = {
            "flat_tokens": tokens,
            "tree_sizes": [len(tokens)],
            "logit_rows": [len(tokens) - 1],
        }
        if last:
            values |= self.settings.prepare([request]) | {"draft_rows": [0] if draft else []}
        results = self._call("prompt", [request], row, values)
        request.cached += len(tokens)
        if not last:
            return Run([])
        self._buffers.keep_prompt_tree(row)
        return _run(results, 0, request, drafted=0)

    def decode(self, requests: Sequence[Request], plan: Plan) -> list[Run | None]:
        """Run a step for the requests in rows 0 to B-1."""
        tree_sizes, nodes = plan.tree_sizes, max(plan.tree_sizes)
        values: Uploads = {
            "tree_sizes": tree_sizes,
            "logit_rows": [*range(nodes)] * len(requests),
            "draft_rows": plan.draft_rows,
            **self.settings.prepare(requests),
            **self._chain_inputs(requests, plan),
        }
        results = self._call("generation", requests, 0, values)
        self._buffers.swap_trees()
        moves = []
        for row, request in enumerate(requests):
            start, path = request.cached, results["accepted_path"][row].tolist()
            moves += [(row, start + n, start + depth) for depth, n in enumerate(path) if n > depth]
            request.cached += int(results["num_accepted_tokens"][row])
        self._cache.compact(moves)
        return [_run(results, row, r, tree_sizes[row] - 1) for row, r in enumerate(requests)]

    def score(self, request: Request, row: int) -> Tensor:
        """Run a few more of the request's tokens, and return the logits after each, [tokens, V]."""
        most = self._signature.profiles["prompt"]["scored"].max
        tokens = request.tokens[request.cached : request.cached + most]
        rows = [*range(len(tokens))]
        self._call(
            "prompt",
            [request],
            row,
            {"flat_tokens": tokens, "tree_sizes": [len(rows)], "logit_rows": rows},
        )
        request.cached += len(tokens)
        logits = self._buffers.results["logits"].view({"batch": 1, "scored": len(rows)})
        return logits[0].to("cpu", copy=True)

    def move_row(self, source: int, target: int, length: int) -> None:
        self._cache.move_row(source, target, length)
        self._buffers.move_row(source, target)

    def clear_row(self, row: int) -> None:
        self._cache.clear_row(row)

    def _chain_inputs(self, requests: Sequence[Request], plan: Plan) -> Uploads:
        tokens: list[int] = []
        scores: list[float] = []
        node_scores: list[float] = []
        for row, chains in plan.chains.items():
            # Where there are too few, a chain is given again, and merges with itself.
            for chain in islice(cycle(chains), self._chains):
                tokens, scores = tokens + chain.tokens, scores + chain.scores
            padding = [-math.inf] * max(plan.tree_sizes)
            node_scores += (requests[row].node_scores + padding)[: len(padding)]
        return {
            "chain_rows": list(plan.chains),
            "chain_tokens": tokens,
            "chain_scores": scores,
            "node_scores": node_scores,
        }

    def _call(
        self,
        profile: str,
        requests: Sequence[Request],
        first_row: int,
        values: Uploads,
    ) -> dict[str, npt.NDArray[Any]]:
        device, buffers, bounds = (
            self.executor.device,
            self._buffers,
            self._signature.profiles[profile],
        )
        lengths, nodes = [request.cached for request in requests], int(max(values["tree_sizes"]))
        bucket = _CONTEXT_BUCKET[device.torch_device.type]
        sizes = {
            "batch": len(requests),
            "width": bounds["width"].max,
            "nodes": nodes,
            "scored": len(values["logit_rows"]) // len(requests),
            "context": min(
                math.ceil((max(lengths) + nodes) / bucket) * bucket, bounds["context"].max
            ),
            **{axis: len(values.get(name, ())) for name, axis in self._stages.items()},
        }
        slots = [request.slot for request in requests]
        buffers.uploads.upload({"cache_lengths": lengths, "slots": slots, **values})
        tensors = buffers.bind(sizes, prompt=profile == "prompt") | self.settings.tables
        tensors |= self._cache.bind(range(first_row, first_row + len(requests)), sizes["context"])
        self.executor.launch(profile, tensors)
        buffers.readback.download()
        device.synchronize()
        return {name: buffers.readback.array(name, sizes) for name in buffers.readback.buffers}


def _run(
    results: Mapping[str, npt.NDArray[Any]], row: int, request: Request, drafted: int
) -> Run | None:
    if not results["logits_finite"][row]:
        return None
    request.node_scores = [s for s in results["next_node_scores"][row].tolist() if s > -math.inf]
    tokens = results["accepted_tokens"][row, : results["num_accepted_tokens"][row]].tolist()
    if (wanted := request.params.logprobs) is None:
        return Run(tokens, None, drafted)
    chosen = results["token_logprobs"][row].tolist()
    ids, top = (results[name][row, :, :wanted].tolist() for name in ("top_tokens", "top_logprobs"))
    logprobs = [
        TokenLogprobs(token, chosen[i], dict(zip(ids[i], top[i], strict=True)))
        for i, token in enumerate(tokens)
    ]
    return Run(tokens, logprobs, drafted)
