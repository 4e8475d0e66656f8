"""Searching a stream for many stop strings at once, by Aho and Corasick's method."""

from array import array
from functools import cache, lru_cache


class StopAutomaton:
    """A state is the longest end of the text so far that begins a stop string, and 0 is none.

    A character costs at most two look-ups on average, however many and long the strings are. The
    libraries for this do not tell how much of a match is under way, which a stream must know.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.mentions = cache(lambda text: any(text in stop for stop in stops))
        # The trie is nearly all chains, so it is kept small: state s leads to s + 1 by the
        # character _chain[s], and _branches has the one other edge that each string may add.
        self._chain = array("i", [-1])
        self._branches: dict[tuple[int, str], int] = {}
        for stop in stops:
            self._insert(stop)
        zeros = array("i", [0]) * len(self._chain)
        self._fallback = zeros[:]  # the state of the next longest end
        self.matched = zeros[:]  # the length of the longest stop string that ends here
        self.begun = zeros[:]  # the length of the longest end that more text could complete
        self._link(stops)

    def advance(self, state: int, letter: str) -> int:
        while not (child := self._child(state, letter)) and state:
            state = self._fallback[state]
        return child

    def _child(self, state: int, letter: str) -> int:
        if self._chain[state] == ord(letter):
            return state + 1
        return self._branches.get((state, letter), 0)

    def _insert(self, stop: str) -> None:
        state = 0
        for index, letter in enumerate(stop):
            if not (child := self._child(state, letter)):
                self._branches[state, letter] = len(self._chain)
                self._chain.extend([*map(ord, stop[index + 1 :]), -1])
                return
            state = child

    def _link(self, stops: tuple[str, ...]) -> None:
        """Fill the tables a depth at a time, since a state's fallback is shallower than it."""
        walks = [(stop, 0) for stop in stops]
        for depth in range(1, max(map(len, stops)) + 1):
            parents, walks = walks, []
            for stop, parent in parents:
                letter = stop[depth - 1]
                state = self._child(parent, letter)
                fallback = self.advance(self._fallback[parent], letter) if parent else 0
                self._fallback[state] = fallback
                self.matched[state] = self.matched[state] or self.matched[fallback]
                self.begun[state] = self.begun[state] or self.begun[fallback]
                if depth == len(stop):
                    self.matched[state] = depth
                else:
                    self.begun[state] = depth
                    walks.append((stop, state))


# The prompts and samples of one call have the same stop strings, and share one automaton.
automaton_for = lru_cache(maxsize=8)(StopAutomaton)
