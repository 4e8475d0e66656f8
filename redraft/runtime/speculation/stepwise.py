"""Drafting with a language model, one call a token, until the next draft token is not worth it.

The drafter's "pick" is the token that it chooses, and its "confidence" is the probability that it
gives a token.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Chain, Proposal
from redraft.runtime.worker.batch import Batch, Feed, Place, StepResult
from redraft.runtime.worker.worker import Worker

# Not tuned. Each tenth of confidence keeps its last hundred outcomes, after a prior worth four.
_BINS = 10
_DECAY = 0.99
_PRIOR_WEIGHT = 4.0
_FIRST_MEAN_ACCEPTANCE = 0.7
_TIE_BREAK = 1e-6  # taken off a runner-up's score, so that a pick that scores the same comes first


class DraftInput(NamedTuple):
    """Tokens to run in order, after the first `start` of a request's cache. There may be none."""

    request: RequestState
    start: int
    tokens: list[int]


class AcceptanceRates:
    """How often the model has accepted draft tokens of each confidence."""

    def __init__(self) -> None:
        self._accepted = [0.0] * _BINS
        self._drafted = [0.0] * _BINS

    def estimate(self, confidence: float) -> float:
        """The probability that such a token is accepted. With no evidence, it is the confidence."""
        index = _bin_of(confidence)
        accepted = self._accepted[index] + _PRIOR_WEIGHT * confidence
        drafted = self._drafted[index] + _PRIOR_WEIGHT
        return min(max(accepted / drafted, 1e-6), 1.0)

    def record(self, confidence: float, *, accepted: bool) -> None:
        index = _bin_of(confidence)
        self._drafted[index] = _DECAY * self._drafted[index] + 1
        self._accepted[index] *= _DECAY
        if accepted:
            self._accepted[index] += 1


@dataclass
class _RowDraft:
    request: RequestState
    position: int  # of the first draft token
    picks: list[TokenLogprobs] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)  # the log-probability of each prefix of picks


class StepwiseDrafter:
    """It runs the draft model, or else the model itself with its skippable sublayers off."""

    def __init__(self, worker: Worker, draft_len: int, *, draft_model: bool) -> None:
        self._worker = worker
        self._draft_len = draft_len
        self._uses_draft_model = draft_model
        self._pick_rates = AcceptanceRates()
        self._runner_up_rates = AcceptanceRates()
        self._mean_acceptance = _FIRST_MEAN_ACCEPTANCE  # what to expect of a pick not yet made
        self._last_drafts: list[_RowDraft] = []

    def draft(self, feeds: list[DraftInput], budgets: Mapping[int, Budget]) -> Proposal:
        """Draft for the rows that have a budget, starting from `feeds`, one for each row.

        `feeds` is changed in place. In the end, each starts after all that its row has run.
        """
        self._learn_from_last_drafts()
        drafts = {}
        for row in budgets:
            request = feeds[row].request
            drafts[row] = _RowDraft(request, position=len(request.tokens))

        started = time.perf_counter()
        calls = 0
        is_typical = True
        active_rows = list(budgets)
        while active_rows:
            result = self._run(feeds)
            calls += 1
            is_typical = is_typical and result.is_typical
            next_tokens = {}  # of the rows that go on
            for row in active_rows:
                logprobs = result.outputs[row].logprobs
                if not logprobs:  # its logits are not finite
                    continue
                self._add_pick(drafts[row], logprobs[0])
                if self._should_continue(drafts[row], budgets[row]):
                    next_tokens[row] = logprobs[0].token_id
            feeds[:] = [_next_feed(feed, next_tokens.get(row)) for row, feed in enumerate(feeds)]
            active_rows = list(next_tokens)

        self._last_drafts = list(drafts.values())
        chains = {row: self._chains(draft, budgets[row]) for row, draft in drafts.items()}
        seconds = time.perf_counter() - started
        return Proposal(chains, calls=calls, seconds=seconds, is_typical=is_typical)

    def _run(self, feeds: list[DraftInput]) -> StepResult:
        batch = Batch(
            kind="draft",
            places=[Place(row, feed.request.blocks, feed.start) for row, feed in enumerate(feeds)],
            seq_slots=[feed.request.seq_slot for feed in feeds],
            sizes=[len(feed.tokens) for feed in feeds],
            feeds={row: Feed(feed.tokens) for row, feed in enumerate(feeds) if feed.tokens},
            draft_model=self._uses_draft_model,
        )
        self._worker.submit(batch)
        return self._worker.collect()

    def _add_pick(self, draft: _RowDraft, pick: TokenLogprobs) -> None:
        acceptance = self._pick_rates.estimate(math.exp(pick.logprob))
        self._mean_acceptance += (1 - _DECAY) * (acceptance - self._mean_acceptance)
        parent_score = draft.scores[-1] if draft.scores else 0.0
        draft.picks.append(pick)
        draft.scores.append(parent_score + math.log(acceptance))

    def _should_continue(self, draft: _RowDraft, budget: Budget) -> bool:
        if len(draft.picks) >= budget.length:
            return False
        next_acceptance = math.exp(draft.scores[-1]) * self._mean_acceptance
        return next_acceptance >= (budget.threshold or 0)

    def _chains(self, draft: _RowDraft, budget: Budget) -> list[Chain]:
        """The chain of the picks, and then a branch to each pick's runner-up."""
        if not draft.picks:
            return []
        tokens = [pick.token_id for pick in draft.picks]
        # In a tree of a fixed size the picks come first, however unsure they are.
        scores = [0.0] * len(tokens) if budget.threshold is None else draft.scores
        chains = [self._padded_chain(tokens, scores)]
        for depth, pick in enumerate(draft.picks):
            runner_up, confidence = _runner_up(pick)
            parent_score = draft.scores[depth - 1] if depth > 0 else 0.0
            score = parent_score + math.log(self._runner_up_rates.estimate(confidence)) - _TIE_BREAK
            branch = self._padded_chain([*tokens[:depth], runner_up], [*scores[:depth], score])
            chains.append(branch)
        return chains

    def _padded_chain(self, tokens: list[int], scores: list[float]) -> Chain:
        missing = self._draft_len - len(tokens)
        return Chain(tokens + [0] * missing, scores + [-math.inf] * missing)

    def _learn_from_last_drafts(self) -> None:
        """Compare each draft with what has been written since, up to its first miss."""
        for draft in self._last_drafts:
            written = draft.request.tokens[draft.position :]
            for pick, token in zip(draft.picks, written, strict=False):
                runner_up, confidence = _runner_up(pick)
                self._pick_rates.record(math.exp(pick.logprob), accepted=token == pick.token_id)
                self._runner_up_rates.record(confidence, accepted=token == runner_up)
                if token != pick.token_id:
                    break
        self._last_drafts = []


def _next_feed(feed: DraftInput, next_token: int | None) -> DraftInput:
    """A row that has stopped drafting sits out the later calls."""
    tokens = [] if next_token is None else [next_token]
    return DraftInput(feed.request, feed.start + len(feed.tokens), tokens)


def _runner_up(pick: TokenLogprobs) -> tuple[int, float]:
    """The likeliest token other than the pick, and its confidence."""
    for token, logprob in pick.top.items():
        if token != pick.token_id:
            return token, math.exp(logprob)
    return pick.token_id, 0.0  # the drafter reported no other


def _bin_of(confidence: float) -> int:
    return min(int(confidence * _BINS), _BINS - 1)
