"""Drafting with a language model, one call a token, until the next draft token is not worth it."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.worker.batch import Batch, Chain, Place, StepResult
from redraft.runtime.worker.worker import Worker

# Not tuned. Each tenth of confidence keeps its last hundred outcomes, after a prior worth four.
_BINS, _PRIOR_WEIGHT, _MEMORY = 10, 4.0, 0.99


class Feed(NamedTuple):
    """Tokens to run in order, after the first `start` of a request's cache."""

    request: RequestState
    start: int
    tokens: list[int]


class Odds:
    """How often the model has agreed with draft tokens of each confidence."""

    def __init__(self) -> None:
        self._right, self._tried = [0.0] * _BINS, [0.0] * _BINS

    def of(self, confidence: float) -> float:
        i = self._bin(confidence)
        odds = (self._right[i] + _PRIOR_WEIGHT * confidence) / (self._tried[i] + _PRIOR_WEIGHT)
        return min(max(odds, 1e-6), 1.0)

    def record(self, confidence: float, right: bool) -> None:
        i = self._bin(confidence)
        self._right[i] = _MEMORY * self._right[i] + right
        self._tried[i] = _MEMORY * self._tried[i] + 1

    def _bin(self, confidence: float) -> int:
        return min(int(confidence * _BINS), _BINS - 1)


@dataclass
class _Draft:
    request: RequestState
    position: int  # of the first draft token
    picks: list[TokenLogprobs] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


class StepwiseDrafter:
    def __init__(self, worker: Worker, draft_len: int, *, draft_model: bool) -> None:
        self._worker, self._draft_len, self._draft_model = worker, draft_len, draft_model
        self._picks, self._runners_up = Odds(), Odds()
        self._typical = 0.7  # the odds of the next draft token: a running mean, from this start
        self._unchecked: list[_Draft] = []

    def draft(self, feeds: list[Feed], budgets: Mapping[int, Budget]) -> Proposal:
        """Start from `feeds`, one for each row. Each ends as the last that its row was given."""
        self._learn()
        drafts = {
            row: _Draft(feeds[row].request, len(feeds[row].request.tokens)) for row in budgets
        }
        rows, calls, started = list(budgets), 0, time.perf_counter()
        is_typical = True
        while rows:
            result = self._run(feeds)
            calls += 1
            is_typical &= result.is_typical
            # A row has no pick if its logits are not finite.
            picks = [output.logprobs[0] if output.logprobs else None for output in result.outputs]
            rows = [row for row in rows if self._add(drafts[row], picks[row], budgets[row])]
            for row, (request, start, tokens) in enumerate(feeds):
                end = start + len(tokens)
                # A row that has stopped runs its last token again, which changes nothing.
                feeds[row] = Feed(request, end - 1, tokens[-1:])
                if row in rows:
                    feeds[row] = Feed(request, end, [drafts[row].picks[-1].token_id])
        self._unchecked = list(drafts.values())
        chains = {row: self._chains(draft, budgets[row]) for row, draft in drafts.items()}
        return Proposal(chains, calls, time.perf_counter() - started, is_typical)

    def _run(self, feeds: list[Feed]) -> StepResult:
        places = [Place(row, feed.request.blocks, feed.start) for row, feed in enumerate(feeds)]
        slots, tokens = [feed.request.seq_slot for feed in feeds], [feed.tokens for feed in feeds]
        sizes = [*map(len, tokens)]
        self._worker.submit(
            Batch("draft", places, slots, sizes, tokens, draft_model=self._draft_model)
        )
        return self._worker.collect()

    def _add(self, draft: _Draft, pick: TokenLogprobs | None, budget: Budget) -> bool:
        """Return whether to draft on."""
        if pick is None:
            return False
        odds = self._picks.of(math.exp(pick.logprob))
        self._typical += (1 - _MEMORY) * (odds - self._typical)
        draft.picks.append(pick)
        draft.scores.append(math.log(odds) + (draft.scores[-1] if draft.scores else 0.0))
        worth_it = math.exp(draft.scores[-1]) * self._typical >= (budget.threshold or 0)
        return worth_it and len(draft.picks) < budget.length

    def _chains(self, draft: _Draft, budget: Budget) -> list[Chain]:
        """The picks, and then a branch for each one's runner-up."""
        tokens = [pick.token_id for pick in draft.picks]
        # In a tree of a fixed size the picks come first, however unsure they are.
        scores = [0.0] * len(tokens) if budget.threshold is None else draft.scores
        chains = [self._padded(tokens, scores)] if tokens else []
        for depth, pick in enumerate(draft.picks):
            token, confidence = _runner_up(pick)
            score = [0.0, *draft.scores][depth] + math.log(self._runners_up.of(confidence))
            chains.append(self._padded([*tokens[:depth], token], [*scores[:depth], score - 1e-6]))
        return chains

    def _padded(self, tokens: list[int], scores: Sequence[float]) -> Chain:
        missing = self._draft_len - len(tokens)
        return Chain(tokens + [0] * missing, [*scores, *[-math.inf] * missing])

    def _learn(self) -> None:
        """Compare the last drafts with what has been written since, up to the first miss."""
        for draft in self._unchecked:
            for pick, token in zip(
                draft.picks, draft.request.tokens[draft.position :], strict=False
            ):
                runner_up, confidence = _runner_up(pick)
                self._picks.record(math.exp(pick.logprob), token == pick.token_id)
                self._runners_up.record(confidence, token == runner_up)
                if token != pick.token_id:
                    break
        self._unchecked = []


def _runner_up(pick: TokenLogprobs) -> tuple[int, float]:
    others = ((token, math.exp(x)) for token, x in pick.top.items() if token != pick.token_id)
    return next(others, (pick.token_id, 0.0))
