"""Draft tokens that continue an earlier match in the prompt or the answer."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.worker.batch import Chain

# None of these is tuned. The first three bound a lookup's cost, and the policy's calibration
# corrects the fourth for each request.
_ORDERS = (4, 2, 1)
_REMEMBERED = 4  # the latest places of each n-gram
_LONGEST_MATCH = 24
_EVEN_ODDS_AT = 3.0  # a match of m tokens goes on with probability near m / (m + this)


class NgramDrafter:
    def __init__(self, chains: int) -> None:
        self._chains = chains
        self._indexes: dict[int, NgramIndex] = {}  # by slot

    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        chains = {}
        for row, budget in budgets.items():
            slot, tokens = requests[row].seq_slot, requests[row].tokens
            if slot not in self._indexes or self._indexes[slot].tokens is not tokens:
                self._indexes[slot] = NgramIndex(tokens)
            count = self._chains if requests[row].request.uses_ngrams else 0
            chains[row] = self._indexes[slot].chains(count, budget.length)
        return Proposal(chains)

    def reset(self) -> None:
        """It reads no cache."""


class NgramIndex:
    """Over a list of tokens that only grows. A lookup costs the same at any length."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self._followers: dict[tuple[int, ...], list[int]] = {}  # where a token follows each n-gram
        self._indexed = 0

    def chains(self, count: int, length: int) -> list[Chain]:
        """Up to `count` continuations with distinct first tokens: longest match, then latest."""
        tokens = self.tokens
        for place in range(self._indexed, len(tokens)):
            for ngram in self._ngrams_before(place):
                self._followers[ngram] = [place, *self._followers.get(ngram, ())][:_REMEMBERED]
        self._indexed = len(tokens)

        places = {
            p for ngram in self._ngrams_before(len(tokens)) for p in self._followers.get(ngram, ())
        }
        chains: dict[int, Chain] = {}
        for matched, place in sorted(((self._matched(p), p) for p in places), reverse=True):
            if tokens[place] not in chains and len(chains) < count:
                # A continuation that runs into the present repeats itself.
                period = len(tokens) - place
                following = [tokens[place + i % period] for i in range(length)]
                chains[tokens[place]] = Chain(following, _scores(matched, length, rank=len(chains)))
        return list(chains.values())

    def _ngrams_before(self, place: int) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[place - n : place]) for n in _ORDERS if n <= place]

    def _matched(self, place: int) -> int:
        tokens, most, count = self.tokens, min(place, _LONGEST_MATCH), 0
        while count < most and tokens[place - 1 - count] == tokens[-1 - count]:
            count += 1
        return count


@cache
def _scores(matched: int, length: int, rank: int) -> list[float]:
    score, scores = -math.log(1 + 2 * rank), []
    for run in range(matched, matched + length):
        score += math.log(run / (run + _EVEN_ODDS_AT))
        scores.append(score)
    return scores
