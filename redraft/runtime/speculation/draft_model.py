"""A smaller model as the drafter: a second graph in the engine folder, with a cache of its own.

It is cut or padded to the model's vocabulary, so the two share each request's settings and noise.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.speculation.stepwise import DraftInput, StepwiseDrafter
from redraft.runtime.worker.batch import Batch, ClearRow, Feed, Place, SwapRows
from redraft.runtime.worker.worker import Worker


class _CacheRow(NamedTuple):
    """What one row of the draft model's cache holds: some of a request's text, then a draft."""

    request: RequestState | None = None
    text_length: int = 0  # how many of the request's tokens
    draft: Sequence[int] = ()  # which the model may or may not have accepted since

    @property
    def length(self) -> int:
        return self.text_length + len(self.draft)

    def valid_length(self, tokens: Sequence[int]) -> int:
        """How many of the cached tokens agree with the request's tokens as they are now."""
        length = self.text_length
        for token in self.draft:
            if length >= len(tokens) or tokens[length] != token:
                break
            length += 1
        return length


class DraftModel:
    def __init__(self, manifest: Manifest, worker: Worker) -> None:
        assert manifest.draft_model is not None
        self._worker = worker
        self._max_feed = manifest.draft_model.max_nodes  # the tokens that one draft call can take
        self._prompt_chunk = manifest.draft_model.prompt_chunk
        self._drafter = StepwiseDrafter(worker, manifest.draft_len, draft_model=True)
        self._rows = [_CacheRow()] * manifest.max_batch_size

    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        self._align_rows(requests)
        ready_budgets = {}
        for row, budget in budgets.items():
            if self._catch_up(requests[row], row, budget):
                ready_budgets[row] = budget

        feeds = []
        for row, request in enumerate(requests):
            cached = self._rows[row].length
            tokens = request.tokens[cached:] if row in ready_budgets else []
            feeds.append(DraftInput(request, cached, tokens))
        proposal = self._drafter.draft(feeds, ready_budgets)

        for row, chains in proposal.chains.items():
            if not chains:  # its logits were not finite
                self._clear(row)
                continue
            # `draft` has left in `feeds` how many tokens the row has cached.
            text_length = len(requests[row].tokens)
            cached_draft = chains[0].tokens[: feeds[row].start - text_length]
            self._rows[row] = _CacheRow(requests[row], text_length, cached_draft)
        return proposal

    def reset(self) -> None:
        self._rows = [_CacheRow()] * len(self._rows)

    def _align_rows(self, requests: Sequence[RequestState]) -> None:
        """Requests change rows as others leave, and what is cached for one must follow it."""
        for row, request in enumerate(requests):
            if self._rows[row].request is not request:
                self._move_cache_to(row, request)

    def _move_cache_to(self, row: int, request: RequestState) -> None:
        """Clear the row, and move into it whatever another row has cached for the request."""
        self._clear(row)
        for source, cache_row in enumerate(self._rows):
            if cache_row.request is request:
                self._worker.apply(SwapRows(source, row, draft_model=True))
                self._rows[row] = cache_row
                self._rows[source] = _CacheRow()
                return

    def _catch_up(self, request: RequestState, row: int, budget: Budget) -> bool:
        """Prefill what the cache lacks. Return whether the first draft call can take the rest.

        It prefills one chunk a step, so as not to stall the other rows, unless the tree's size is
        fixed. Each token is run once in any case, so this time does not count as drafting.
        """
        tokens = request.tokens
        last = len(tokens) - 1  # which a draft call must run, for its logits
        cached = min(self._rows[row].valid_length(tokens), last)
        has_fixed_size = budget.threshold is None
        while len(tokens) - cached > self._max_feed:
            end = min(cached + self._prompt_chunk, last)
            self._prefill(request, row, start=cached, end=end)
            cached = end
            if not has_fixed_size:
                break
        self._rows[row] = _CacheRow(request, cached)
        return len(tokens) - cached <= self._max_feed

    def _prefill(self, request: RequestState, row: int, start: int, end: int) -> None:
        feed = Feed(request.tokens[start:end], next_token=request.tokens[end])
        batch = Batch.of_feed(Place(row, blocks=(), start=start), request.seq_slot, feed)
        self._worker.submit(batch._replace(draft_model=True))
        self._worker.collect()

    def _clear(self, row: int) -> None:
        self._worker.apply(ClearRow(row, draft_model=True))
        self._rows[row] = _CacheRow()
