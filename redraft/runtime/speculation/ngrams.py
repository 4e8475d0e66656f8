"""Draft tokens that continue an earlier match in the prompt or the answer."""

import math
from collections.abc import Mapping, Sequence
from functools import cache

from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.host_drafter import Budget, Proposal
from redraft.runtime.worker.batch import Chain

# None of these is tuned. The first three bound a lookup's cost, and the policy's calibration
# corrects the fourth for each request.
_NGRAM_SIZES = (4, 2, 1)
_POSITIONS_KEPT = 4  # for each n-gram, the latest
_LONGEST_MATCH = 24
_EVEN_ODDS_AT = 3.0  # a match of m tokens goes on with probability near m / (m + this)


class NgramDrafter:
    def __init__(self, max_chains: int) -> None:
        self._max_chains = max_chains
        self._indexes: dict[int, NgramIndex] = {}  # by seq_slot

    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        chains = {}
        for row, budget in budgets.items():
            request = requests[row]
            index = self._indexes.get(request.seq_slot)
            if index is None or index.tokens is not request.tokens:  # the request is new here
                index = NgramIndex(request.tokens)
                self._indexes[request.seq_slot] = index
            count = self._max_chains if request.uses_ngrams else 0
            chains[row] = index.chains(count, budget.length)
        return Proposal(chains)

    def reset(self) -> None:
        """There is nothing to forget, since n-grams need no KV cache."""


class NgramIndex:
    """An index of a list of tokens that only grows. A lookup costs the same at any length."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        # For each n-gram, the positions of the tokens that have followed it, the latest first.
        self._followers: dict[tuple[int, ...], list[int]] = {}
        self._indexed_tokens = 0

    def chains(self, count: int, length: int) -> list[Chain]:
        """Up to `count` continuations with distinct first tokens: longest match, then latest."""
        self._index_new_tokens()
        tokens = self.tokens
        positions: set[int] = set()
        for ngram in self._ngrams_before(len(tokens)):
            positions.update(self._followers.get(ngram, ()))
        matches = [(self._match_length(position), position) for position in positions]

        by_first_token: dict[int, Chain] = {}
        for match_length, position in sorted(matches, reverse=True):
            if len(by_first_token) == count:
                break
            if tokens[position] in by_first_token:
                continue
            # A continuation that runs into the end of the text repeats itself.
            period = len(tokens) - position
            continuation = [tokens[position + offset % period] for offset in range(length)]
            scores = _chain_scores(match_length, length, rank=len(by_first_token))
            by_first_token[tokens[position]] = Chain(continuation, scores)
        return list(by_first_token.values())

    def _index_new_tokens(self) -> None:
        for position in range(self._indexed_tokens, len(self.tokens)):
            for ngram in self._ngrams_before(position):
                earlier = self._followers.get(ngram, ())
                self._followers[ngram] = [position, *earlier][:_POSITIONS_KEPT]
        self._indexed_tokens = len(self.tokens)

    def _ngrams_before(self, position: int) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[position - n : position]) for n in _NGRAM_SIZES if n <= position]

    def _match_length(self, position: int) -> int:
        """How many of the tokens before `position` are the same as the text's last ones."""
        tokens = self.tokens
        limit = min(position, _LONGEST_MATCH)
        length = 0
        while length < limit and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return length


@cache
def _chain_scores(match_length: int, length: int, rank: int) -> list[float]:
    """The log-probability of each prefix of a continuation. The best match has rank 0."""
    score = -math.log(1 + 2 * rank)
    scores = []
    for matched in range(match_length, match_length + length):
        score += math.log(matched / (matched + _EVEN_ODDS_AT))
        scores.append(score)
    return scores
