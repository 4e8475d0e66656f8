"""Self-speculation: the engine drafts for itself, in its own cache, with some sublayers off.

What a draft writes to the cache lies past the cached tokens, where the next step overwrites it.
"""

from collections.abc import Mapping, Sequence

from redraft.format.manifest import Manifest
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.speculation.stepwise import Feed, StepwiseDrafter
from redraft.runtime.worker.worker import Worker


class SelfDraft:
    def __init__(self, manifest: Manifest, worker: Worker) -> None:
        self._drafter = StepwiseDrafter(worker, manifest.draft_len, draft_model=False)

    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        return self._drafter.draft([Feed(r, r.cached, r.tokens[-1:]) for r in requests], budgets)

    def reset(self) -> None:
        """It keeps no record of the cache, which is the model's."""
