"""How much to speculate in each step, so as to write the most tokens a second.

The choices here change the speed alone: whatever is guessed, the model picks the same tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from redraft.manifest import Manifest
from redraft.runtime.ngrams import Chain, NgramIndex
from redraft.runtime.params import is_sampled
from redraft.runtime.request import Request, Run
from redraft.runtime.step_cost import Load, StepCost

_MEMORY = 12.0  # of a request's record, in tokens of foretold acceptance
_TRUST = 1.0  # how many accepted tokens the scores are taken at their word for
_PROBE_EVERY = 32  # steps between drafts for a request that has backed off
_EXPLORE_EVERY = 16  # steps between trees of another size, whose cost would else stay unknown


class Plan(NamedTuple):
    tree_sizes: list[int]
    draft_rows: list[int]
    chains: dict[int, list[Chain]]  # by row


@dataclass
class _Record:
    """How one request's guesses have fared of late."""

    ngrams: NgramIndex
    promised: float = 0.0  # the acceptance that the scores of the checked nodes foretold
    accepted: float = 0.0
    drafting_gain: float = 0.3  # tokens a step that drafting adds, less what its time would yield
    steps_undrafted: int = 0
    probing: bool = False  # its tree is the first after a pause, and is checked to get news
    offer: list[float] = field(default_factory=list)  # the foretold acceptance of 1, 2, ... nodes

    @property
    def calibration(self) -> float:
        return 1.0 if self.probing else (self.accepted + _TRUST) / (self.promised + _TRUST)


class Speculator:
    def __init__(self, manifest: Manifest, device_type: str) -> None:
        self._max_nodes, self._draft_len = manifest.max_nodes, manifest.draft_len
        self._has_drafter = "draft_rows" in manifest.signature.tensors
        self._chains = manifest.chains
        self._cost = StepCost(device_type)
        self._steps = 0
        self._records: dict[int, _Record] = {}  # by slot

    def seat(self, request: Request) -> None:
        self._records[request.slot] = _Record(NgramIndex(request.tokens))

    def wants_draft(self, request: Request) -> bool:
        if not self._has_drafter or self._max_nodes == 1:
            return False
        if request.tree_size is not None:
            return request.tree_size > 1
        record = self._records[request.slot]
        return record.drafting_gain > 0 or record.steps_undrafted >= _PROBE_EVERY

    def plan(self, requests: Sequence[Request]) -> Plan:
        records = [self._records[request.slot] for request in requests]
        chains = {}
        for row, (request, record) in enumerate(zip(requests, records, strict=True)):
            found = []
            if self._chains and request.tree_size != 1:
                found = record.ngrams.chains(self._chains, self._draft_len)
            chains[row] = found
            record.offer = self._offer(
                [*request.node_scores[1:], *(s for c in found for s in c.scores)]
            )

        draft_rows = [row for row, request in enumerate(requests) if self.wants_draft(request)]
        least = max(
            min(r.tree_size or 1, len(x.offer)) for r, x in zip(requests, records, strict=True)
        )
        free = [x for r, x in zip(requests, records, strict=True) if r.tree_size is None]
        most = max([least, *(len(record.offer) for record in free)])
        base, per_node = self._line(requests, len(draft_rows))

        def rate(nodes: int) -> float:
            gain = sum(x.calibration * x.offer[min(nodes, len(x.offer)) - 1] for x in free)
            cost = base + per_node * nodes if nodes > 1 else self._plain(requests, len(draft_rows))
            return (len(requests) + gain) / cost

        nodes = max(range(least, most + 1), key=rate)
        self._steps += 1
        if self._steps % _EXPLORE_EVERY == 4:
            nodes = max(least, nodes // 2)
        sizes = [
            min(r.tree_size or nodes, len(x.offer)) for r, x in zip(requests, records, strict=True)
        ]
        return Plan(
            sizes, draft_rows, {row: c for row, c in chains.items() if c and sizes[row] > 1}
        )

    def learn(
        self, requests: Sequence[Request], plan: Plan, runs: Sequence[Run | None], seconds: float
    ) -> None:
        self._cost.record(_load(requests, max(plan.tree_sizes), len(plan.draft_rows)), seconds)
        base, per_node = self._line(requests, len(requests))
        plain = self._plain(requests, 0)
        for row, (request, run) in enumerate(zip(requests, runs, strict=True)):
            record = self._records[request.slot]
            if run is None or request.tree_size is not None:
                continue
            promised = record.offer[plan.tree_sizes[row] - 1]
            kept = math.exp(-promised / _MEMORY)
            record.promised = kept * record.promised + promised
            record.accepted = kept * record.accepted + len(run.tokens) - 1
            probed, record.probing = record.probing, False
            if row not in plan.draft_rows:
                record.steps_undrafted += 1
                continue
            # Were the whole batch drafted as this row was, would it beat plain decoding?
            gain = max(
                1 + record.calibration * offered - (base + per_node * nodes) / plain
                for nodes, offered in enumerate(self._offer(request.node_scores[1:]), start=1)
            )
            # A probe is all the news that there is, so it counts for more.
            record.drafting_gain += (0.6 if probed else 0.2) * (gain - record.drafting_gain)
            record.probing, record.steps_undrafted = record.steps_undrafted > 0, 0

    def _offer(self, scores: list[float]) -> list[float]:
        best = sorted(scores, reverse=True)[: self._max_nodes - 1]
        return list(accumulate(map(math.exp, best), initial=0.0))

    def _plain(self, requests: Sequence[Request], drafted: int) -> float:
        return self._cost.of(_load(requests, 1, drafted))

    def _line(self, requests: Sequence[Request], drafted: int) -> tuple[float, float]:
        """The cost of a step with two nodes or more, as an intercept and a slope."""
        two, three = (self._cost.of(_load(requests, nodes, drafted)) for nodes in (2, 3))
        return 3 * two - 2 * three, three - two


def _load(requests: Sequence[Request], nodes: int, drafted: int) -> Load:
    sampled = [request.params for request in requests if is_sampled(request.params)]
    cuts = sum((params.top_k > 0) + (params.top_p < 1) for params in sampled)
    total = nodes * len(requests)
    return Load(1, total > 1, total, drafted, nodes * len(sampled), nodes * cuts)
