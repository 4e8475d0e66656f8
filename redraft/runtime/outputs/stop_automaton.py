"""Searching a stream for many stop strings at once, by Aho and Corasick's method."""

from array import array
from functools import cache, lru_cache

_START = 0  # the state in which no stop string is under way
_NO_CHARACTER = -1


class StopAutomaton:
    """A state is a node in the stop strings' trie: the longest end of the text that begins one.

    A character costs at most two look-ups on average, however many and long the strings are. The
    libraries for this do not tell how much of a match is under way, which a stream must know.
    """

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.is_within_a_stop = cache(lambda text: any(text in stop for stop in stops))

        # The trie is nearly all chains, so it is kept small: state s leads to s + 1 by the
        # character _chain[s], and _branches has the one other edge that each string may add.
        self._chain = array("i", [_NO_CHARACTER])
        self._branches: dict[tuple[int, str], int] = {}
        for stop in stops:
            self._insert(stop)

        # Each of these has an entry for each state.
        zeros = array("i", [0]) * len(self._chain)
        self._fallback = zeros[:]  # the state of the next longest end of the text
        self.match_length = zeros[:]  # of the longest stop string that ends here, or 0
        self.partial_length = zeros[:]  # of the longest end that more text could make a stop string
        self._stop_by_state: dict[int, str] = {}  # the states that spell a whole stop string
        self._fill_tables(stops)

    def advance(self, state: int, character: str) -> int:
        """The state after one more character."""
        child = self._child(state, character)
        while child is None:
            if state == _START:
                return _START
            state = self._fallback[state]
            child = self._child(state, character)
        return child

    def match(self, state: int) -> str:
        """The longest stop string that ends at a state whose `match_length` is above 0."""
        while state not in self._stop_by_state:
            state = self._fallback[state]
        return self._stop_by_state[state]

    def _child(self, state: int, character: str) -> int | None:
        if self._chain[state] == ord(character):
            return state + 1
        return self._branches.get((state, character))

    def _insert(self, stop: str) -> None:
        """Follow the trie as far as it has the string, and add the rest as one new chain."""
        state = _START
        for index, character in enumerate(stop):
            child = self._child(state, character)
            if child is None:
                self._branches[state, character] = len(self._chain)
                self._chain.extend([*map(ord, stop[index + 1 :]), _NO_CHARACTER])
                return
            state = child

    def _fill_tables(self, stops: tuple[str, ...]) -> None:
        """It goes a depth at a time, since a state's entries depend on its shallower fallback."""
        unfinished = [(stop, _START) for stop in stops]  # each with the state that it has reached
        depth = 0
        while unfinished:
            depth += 1
            deeper = []
            for stop, parent in unfinished:
                state = self._link_child(parent, stop[depth - 1])
                if depth == len(stop):
                    self.match_length[state] = depth
                    self._stop_by_state[state] = stop
                else:
                    self.partial_length[state] = depth
                    deeper.append((stop, state))
            unfinished = deeper

    def _link_child(self, parent: int, character: str) -> int:
        """Give a child its fallback, and that one's lengths where it has none. Return the child."""
        state = self.advance(parent, character)
        fallback = _START if parent == _START else self.advance(self._fallback[parent], character)
        self._fallback[state] = fallback
        self.match_length[state] = self.match_length[state] or self.match_length[fallback]
        self.partial_length[state] = self.partial_length[state] or self.partial_length[fallback]
        return state


# The prompts and samples of one call have the same stop strings, and share one automaton.
automaton_for = lru_cache(maxsize=8)(StopAutomaton)
