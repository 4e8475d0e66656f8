"""Draft tokens that continue an earlier match in the prompt or the answer.

A GPU waits while the host looks these up, so each operation here serves the whole batch.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from redraft.runtime.request_state import RequestState
from redraft.runtime.worker.batch import Floats, Ints

# None of these is tuned. The first two bound a lookup's cost, and the policy's calibration
# corrects the third for each request.
_POSITIONS_KEPT = 4  # for each n-gram
_LONGEST_MATCH = 24
_EVEN_ODDS_AT = 3.0  # a match of m tokens goes on with probability near m / (m + this)

_WINDOW = _LONGEST_MATCH + 1
# The last four tokens, times these odd numbers, give a hash of the last four, two and one.
_HASH_FACTORS = np.array(
    [
        [0x5851F42D4C957F2D, 0, 0],
        [0x2545F4914F6CDD1D, 0, 0],
        [0x27BB2EE687B0B0FD, 0x369DEA0F31A53F85, 0],
        [0x61C8864680B583EB, 0x3C6EF372FE94F82B, 0x4F1BBCDCBFA53E0B],
    ]
)
_CANDIDATES = _HASH_FACTORS.shape[1] * _POSITIONS_KEPT
# A candidate's sort key has its match's length, its place and its number, from these bits up.
_LENGTH_BIT = 48
_PLACE_BIT = 4


class NgramDrafter:
    """All the texts lie in one array, each after some padding. A "place" is the index there of the
    window of tokens that precedes some token. Place 0 is all padding, and matches nothing.

    Each request has a hash table from an n-gram to a few places that end with it, the latest among
    them. So a lookup costs the same at any length.
    """

    def __init__(self, requests: int, longest_text: int, chains: int, draft_len: int) -> None:
        self._stride = _WINDOW + longest_text + draft_len
        self._texts = np.full(_WINDOW + draft_len + requests * self._stride, -1, np.int32)
        self._first_place = _WINDOW + draft_len
        self._texts[: self._first_place] = -2
        self._windows = sliding_window_view(self._texts, _WINDOW)
        self._hash_bits = max((2 * longest_text).bit_length(), 12)
        self._tables = np.zeros((requests, 2**self._hash_bits, _POSITIONS_KEPT), np.int32)

        # By seq_slot: the request's own list of tokens, how many are copied, and how many indexed.
        self._owners: list[list[int] | None] = [None] * requests
        self._copied = [0] * requests
        self._indexed = [0] * requests

        self._ranks = np.arange(min(chains, _CANDIDATES))
        self._depths = np.arange(draft_len)
        self._numbers = np.arange(_CANDIDATES)
        self._scores = _chain_scores(len(self._ranks), draft_len)

    def propose(self, requests: Sequence[RequestState], seq_slots: Ints) -> tuple[Ints, Floats]:
        """Return continuations' tokens and scores, each [requests, at most `chains`, D].

        Their first tokens differ. The longest match comes first, and then the latest.
        """
        ends = np.array(self._copy_new_tokens(requests))
        tails = self._windows[ends]
        places = self._tables[seq_slots[:, None], self._hashes(tails)].reshape(len(ends), -1)

        differs = self._windows[places] != tails[:, None]
        differs[:, :, 0] = True
        lengths = differs[:, :, ::-1].argmax(2)
        keys = (lengths << _LENGTH_BIT) + (places.astype(np.int64) << _PLACE_BIT) + self._numbers
        firsts = self._texts[places + _WINDOW]
        is_beaten = (firsts[:, :, None] == firsts[:, None]) & (keys[:, :, None] < keys[:, None])
        keys[is_beaten.any(2)] = 0
        keys.sort()

        best = keys[:, : -len(self._ranks) - 1 : -1]
        best_places = ((best & (2**_LENGTH_BIT - 1)) >> _PLACE_BIT)[:, :, None]
        # A continuation that runs into the end of the text repeats itself.
        periods = ends[:, None, None] - best_places
        tokens = self._texts[best_places + _WINDOW + self._depths % periods]
        return np.maximum(tokens, 0), self._scores[best >> _LENGTH_BIT, self._ranks]

    def index_new_tokens(self) -> None:
        """Let later lookups find the tokens that the last one copied. It need not wait for this."""
        seq_slots: list[int] = []
        places: list[int] = []
        for seq_slot, (start, end) in enumerate(zip(self._indexed, self._copied, strict=True)):
            if start < end:
                first = self._first_place + seq_slot * self._stride
                places += range(first + start, first + end)
                seq_slots += [seq_slot] * (end - start)
        self._indexed = list(self._copied)
        if places:
            column = np.array(places)[:, None]
            hashes = self._hashes(self._windows[column[:, 0], -len(_HASH_FACTORS) :])
            self._tables[np.array(seq_slots)[:, None], hashes, column % _POSITIONS_KEPT] = column

    def _copy_new_tokens(self, requests: Sequence[RequestState]) -> list[int]:
        """Bring the texts up to date, and return the place at the end of each."""
        ends = []
        has_new_request = False
        for request in requests:
            seq_slot = request.seq_slot
            tokens = request.tokens
            if self._owners[seq_slot] is not tokens:
                self._forget(seq_slot)
                self._owners[seq_slot] = tokens
                has_new_request = True
            start = self._copied[seq_slot]
            first = self._first_place + seq_slot * self._stride
            end = first + len(tokens)
            self._texts[first + _WINDOW + start : end + _WINDOW] = tokens[start:]
            self._copied[seq_slot] = len(tokens)
            ends.append(end)
        if has_new_request:
            self.index_new_tokens()
        return ends

    def _forget(self, seq_slot: int) -> None:
        if self._owners[seq_slot] is not None:
            self._tables[seq_slot] = 0
        self._copied[seq_slot] = 0
        self._indexed[seq_slot] = 0

    def _hashes(self, windows: np.ndarray) -> Ints:
        """[..., at least 4 tokens] -> [..., 3]: where the table has each n-gram that ends them."""
        mixed = windows[..., -len(_HASH_FACTORS) :] @ _HASH_FACTORS
        return (mixed >> (64 - self._hash_bits)) & (2**self._hash_bits - 1)


def _chain_scores(chains: int, draft_len: int) -> Floats:
    """The log-probability of each prefix of a continuation: [match's length, its rank, D]."""
    matched = np.arange(_WINDOW)[:, None] + np.arange(draft_len)
    with np.errstate(divide="ignore"):  # no match scores -inf
        scores = np.log(matched / (matched + _EVEN_ODDS_AT)).cumsum(1)
    return (scores[:, None] - np.log(1 + 2 * np.arange(chains))[:, None]).astype(np.float32)
