"""The n-gram drafter, against a plain search of each text."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from redraft.runtime.speculation.ngrams import NgramDrafter


def propose(drafter, requests):
    """Each request's chains, as pairs of tokens and scores."""
    tokens, scores = drafter.propose(requests, np.array([each.seq_slot for each in requests]))
    drafter.index_new_tokens()
    return [
        [chain for chain in zip(*row, strict=True) if chain[1][0] > -np.inf]
        for row in zip(tokens.tolist(), scores.tolist(), strict=True)
    ]


def request_with(tokens, seq_slot=0):
    return SimpleNamespace(tokens=tokens, seq_slot=seq_slot)


def test_they_continue_the_longest_match_then_the_latest():
    drafter = NgramDrafter(requests=1, longest_text=20, chains=3, draft_len=2)
    request = request_with([1, 2, 3, 4, 9, 3, 6, 7, 8, 9, 9, 3, 0, 1, 2])
    assert [tokens for tokens, _ in propose(drafter, [request])[0]] == [[3, 4]]
    request.tokens.append(3)
    (chains,) = propose(drafter, [request])
    assert [tokens for tokens, _ in chains] == [[4, 9], [0, 1], [6, 7]]
    (_, best), (_, second), _ = chains
    assert best[0] > second[0] > second[1]


def test_they_repeat_a_short_period_and_offer_nothing_for_a_new_token():
    drafter = NgramDrafter(requests=2, longest_text=20, chains=2, draft_len=5)
    periodic, new = propose(drafter, [request_with([7, 1, 2, 1]), request_with([7, 1, 2], 1)])
    assert periodic[0][0] == [2, 1, 2, 1, 2]
    assert new == []


TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=30)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_a_chain_comes_from_its_own_requests_text_alone(rounds):
    """Nor from that of the last request in its seq_slot, which may have had another salt."""
    drafter = NgramDrafter(requests=2, longest_text=30, chains=3, draft_len=3)
    for texts in rounds:
        requests = [request_with(list(text), slot) for slot, text in enumerate(texts)]
        for text, chains in zip(texts, propose(drafter, requests), strict=True):
            continuations = [
                (text[start:] * 3)[:3]
                for start in range(1, len(text))
                if text[start - 1] == text[-1]
            ]
            assert bool(chains) == bool(continuations)
            assert all(tokens in continuations for tokens, _ in chains)
            assert len({tokens[0] for tokens, _ in chains}) == len(chains)
