"""A smaller model as the drafter: a second graph in the engine folder, with a cache of its own.

It is cut or padded to the model's vocabulary, so the two share each request's settings and noise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.speculation.stepwise import Feed, StepwiseDrafter
from redraft.runtime.worker.batch import Batch, ClearRow, MoveRow, Place
from redraft.runtime.worker.worker import Worker


class _Held(NamedTuple):
    """What one row of the draft model's cache holds: some of a request's text, then a draft."""

    request: RequestState | None = None
    known: int = 0
    drafted: Sequence[int] = ()

    @property
    def length(self) -> int:
        return self.known + len(self.drafted)


class DraftModel:
    def __init__(self, manifest: Manifest, worker: Worker) -> None:
        own = manifest.draft_model
        assert own is not None
        self._worker, self._max_nodes, self._chunk = worker, own.max_nodes, own.prompt_chunk
        self._drafter = StepwiseDrafter(worker, manifest.draft_len, draft_model=True)
        self._rows = [_Held()] * manifest.max_batch_size

    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        for row, request in enumerate(requests):
            self._follow(request, row)
        for row in range(len(requests), len(self._rows)):
            if self._rows[row].request:  # or padding a call with it would take a longer context
                self._clear(row)
        # Every row runs. One that is not to draft runs past what it holds, and is not recorded.
        budgets = {
            row: budget
            for row, budget in budgets.items()
            if self._catch_up(requests[row], row, budget)
        }
        feeds = [
            Feed(r, held.length, r.tokens[held.length :] if row in budgets else [0])
            for row, (r, held) in enumerate(zip(requests, self._rows, strict=False))
        ]
        proposal = self._drafter.draft(feeds, budgets)
        for row, chains in proposal.chains.items():
            request, known = requests[row], len(requests[row].tokens)
            if chains:
                self._rows[row] = _Held(
                    request, known, chains[0].tokens[: feeds[row].start + 1 - known]
                )
            else:  # its logits were not finite
                self._clear(row)
        return proposal

    def reset(self) -> None:
        self._rows = [_Held()] * len(self._rows)

    def _follow(self, request: RequestState, row: int) -> None:
        """Requests change rows as others leave, and what is cached for one must follow it."""
        if self._rows[row].request is request:
            return
        self._clear(row)
        for source, held in enumerate(self._rows):
            if held.request is request:
                self._worker.apply(MoveRow(source, row, held.length, draft_model=True))
                self._rows[row], self._rows[source] = held, _Held()
                return

    def _catch_up(self, request: RequestState, row: int, budget: Budget) -> bool:
        """Prefill what the cache lacks. Return whether the first call can take the rest.

        One chunk a step, so as not to stall the others, unless the tree's size is fixed. Each token
        is run once in any case, so its time is no part of the cost of drafting now.
        """
        tokens, (_, cached, drafted) = request.tokens, self._rows[row]
        for token in drafted:
            if cached >= len(tokens) or tokens[cached] != token:
                break
            cached += 1
        cached = min(cached, len(tokens) - 1)
        while len(tokens) - cached > self._max_nodes:
            chunk = tokens[cached : min(cached + self._chunk, len(tokens) - 1)]
            fed = ([Place(row, (), cached)], [request.seq_slot], [len(chunk)], [chunk])
            self._worker.submit(Batch("prefill", *fed, picks=False, draft_model=True))
            self._worker.collect()
            cached += len(chunk)
            if budget.threshold is not None:
                break
        self._rows[row] = _Held(request, cached)
        return len(tokens) - cached <= self._max_nodes

    def _clear(self, row: int) -> None:
        self._worker.apply(ClearRow(row, draft_model=True))
        self._rows[row] = _Held()
