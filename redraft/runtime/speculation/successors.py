"""A bounded table of what the model has lately thought likely after each short context.

It is the memory of token recycling (arXiv 2408.08696). It lives only in this process.
"""

from collections.abc import Sequence

import numpy as np

from redraft.runtime.worker.batch import Floats, Ints

CONTEXT = 3  # tokens. Every shorter context has an entry too
_SLOTS = 2**19  # 38 MB when it is full. A new entry takes the place of whichever is in its slot

# These four were tuned by replaying SmolLM2-135M's answers to 72 prompts that it wrote itself.
# Each list is for contexts of three tokens, of two and of one. A blend's weights add up to less
# than 1, since the next token is often none that the entry has seen.
_TEMPERATURE = 1.2  # which turns logits into the odds of being the model's pick
_NEW = np.array([[0.55], [0.5], [0.3]], np.float32)  # the weight of what the step has just found
_KEPT = np.array([0.4, 0.45, 0.6], np.float32)  # of what the entry held
_BORROWED = np.array([0.3, 0.45, 0], np.float32)  # of a shorter context's, if the entry is new

Context = tuple[int, ...]


class SuccessorTable:
    """A key is a hash of a salt and a context, so no request reads what another salt wrote."""

    def __init__(self, successors: int) -> None:
        self._keys = np.zeros(_SLOTS, np.int64)
        self._tokens = np.zeros((_SLOTS, successors), np.int32)
        self._odds = np.zeros((_SLOTS, successors), np.float32)

    def successors(self, salt: int, context: Context) -> dict[int, float]:
        """Tokens with their chances of coming next, after the longest context that is known."""
        for start in range(CONTEXT):
            key = hash((salt, context[start:]))
            slot = key % _SLOTS
            if self._keys.item(slot) == key:
                return dict(
                    zip(self._tokens[slot].tolist(), self._odds[slot].tolist(), strict=True)
                )
        return {}

    def learn(self, contexts: Sequence[tuple[int, Context]], tokens: Ints, logits: Floats) -> None:
        """Blend in the likeliest `tokens` [K, successors] after each of K salted contexts."""
        starts = range(CONTEXT)
        keys = np.array(
            [[hash((salt, context[start:])) for start in starts] for salt, context in contexts]
        )
        slots = keys % _SLOTS  # [K, CONTEXT]
        odds = np.exp((logits - logits[:, :1]) / _TEMPERATURE)
        odds /= odds.sum(1, keepdims=True)

        sources, weights = self._sources(keys, slots)
        blended_tokens, blended_odds = _blend(
            new_tokens=tokens.repeat(CONTEXT, axis=0),
            new_odds=(odds[:, None] * _NEW).reshape(slots.size, -1),
            old_tokens=self._tokens[sources],
            old_odds=self._odds[sources] * weights[:, None],
        )
        self._keys[slots] = keys
        self._tokens[slots.ravel()] = blended_tokens
        self._odds[slots.ravel()] = blended_odds

    def _sources(self, keys: Ints, slots: Ints) -> tuple[Ints, Floats]:
        """For each key, the slot whose odds it starts from, and their weight. Both are flat."""
        is_known = self._keys[slots] == keys
        longest_known = is_known.argmax(1)
        borrowed = slots[np.arange(len(slots)), longest_known][:, None]
        can_borrow = np.arange(CONTEXT) < longest_known[:, None]
        weights = np.where(is_known, _KEPT, _BORROWED * can_borrow)
        return np.where(is_known, slots, borrowed).ravel(), weights.ravel()


def _blend(
    new_tokens: Ints, new_odds: Floats, old_tokens: np.ndarray, old_odds: Floats
) -> tuple[Ints, Floats]:
    """Add two sets of odds, each [entries, successors], and keep as many of the likeliest."""
    is_same = new_tokens[:, :, None] == old_tokens[:, None]
    added = (is_same @ old_odds[:, :, None])[:, :, 0]
    # An old token that is also new gets odds below zero, so that no token is kept twice.
    odds = np.concatenate([new_odds + added, np.where(is_same.any(1), -1, old_odds)], axis=1)
    tokens = np.concatenate([new_tokens, old_tokens], axis=1)
    entries = np.arange(len(odds))[:, None]
    best = (-odds).argsort(kind="stable")[:, : new_tokens.shape[1]]
    return tokens[entries, best], odds[entries, best]
