"""The requests of one call, as the speculation policy sees them."""

from collections.abc import Sequence

import numpy as np

from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.step_cost import Load

# Requests gain unevenly, and one that ends early may leave its row empty while the others still pay
# for whole steps. So in a large batch a draft token is worth this much less. Without the discount,
# `python -m benchmarks.worst_cases` lost a tenth on a CPU where a batch of 8 is compute-bound.
_BATCH_DISCOUNT = 0.3


class Lineup:
    """A call's requests, sorted by what they need. It serves until one comes, goes or moves."""

    def __init__(self, requests: Sequence[RequestState], tree_sizes: list[int]) -> None:
        self.requests = list(requests)
        self.tree_sizes = tree_sizes  # 1 for a generating request, and 0 for a prompt
        self.seq_slots = np.array([request.seq_slot for request in requests])
        generating = {row: requests[row] for row, size in enumerate(tree_sizes) if size}
        self.load = Load.of(list(generating.values()))

        self.speculating = [row for row, request in generating.items() if request.tree_size != 1]
        self.with_host_tree = [row for row, request in generating.items() if request.has_host_tree]
        self.with_ngrams = [row for row in self.speculating if requests[row].uses_ngrams]
        self.fixed = [row for row in self.speculating if requests[row].tree_size]
        self.fixed_sizes = np.array([requests[row].tree_size for row in self.fixed])
        self.adaptive = [row for row in self.speculating if not requests[row].tree_size]
        self.worth = np.zeros(len(requests))  # of a draft token that the policy adds to each row
        self.worth[self.adaptive] = 1 - _BATCH_DISCOUNT * (1 - 1 / self.load.rows)
