"""Self-speculation: the engine drafts for itself, in its own cache, with some sublayers off.

What a draft writes to the cache lies past the cached tokens, where the next step overwrites it.
"""

from collections.abc import Mapping, Sequence

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.speculation.stepwise import DraftInput, StepwiseDrafter
from redraft.runtime.worker.worker import Worker


class SelfDraft:
    def __init__(self, manifest: Manifest, worker: Worker) -> None:
        self._drafter = StepwiseDrafter(worker, manifest.draft_len, draft_model=False)

    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        # The cache holds all of a request's tokens but the last.
        feeds = [
            DraftInput(request, request.cached, request.tokens[-1:] if row in budgets else [])
            for row, request in enumerate(requests)
        ]
        return self._drafter.draft(feeds, budgets)

    def reset(self) -> None:
        """There is nothing to forget, since the only cache is the model's."""
