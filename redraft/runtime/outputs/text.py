"""Turning tokens into text as they come, at a cost per token that does not grow with the text."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.outputs.stop_automaton import StopAutomaton

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_CHARACTER_BYTES = 4
_LONGEST_WINDOW = 32


class Detokenizer:
    """Decodes a short window of tokens, since a token's text depends on the one before it."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._restart(_context_of(prompt, tokenizer))

    def push(self, token: int) -> str:
        """Return the whole characters that `token` adds."""
        if token in self._tokenizer.special_tokens or token >= self._tokenizer.size:
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip(_UNFINISHED)
        if whole == text:
            new = text[self._shown :]
            self._restart(self._window[self._context :])
        elif len(self._window) < _LONGEST_WINDOW:
            new = whole[self._shown :]
            self._shown += len(new)
        else:  # A long run with no clean end. Only its last character can still be completed.
            new = text[self._shown : -1]
            self._restart(self._window[-_CHARACTER_BYTES:])
            self._shown -= 1
        return new

    def flush(self) -> str:
        return self._tokenizer.decode(self._window)[self._shown :]

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context = len(context)  # the window's first tokens, whose text has been shown
        self._shown = len(self._tokenizer.decode(context))  # characters of the window's text


def _context_of(prompt: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """The prompt's shortest tail that decodes to whole characters, less its special tokens."""
    ordinary = (token for token in reversed(prompt) if token not in tokenizer.special_tokens)
    tail: list[int] = []
    for token in islice(ordinary, _CHARACTER_BYTES):
        tail.insert(0, token)
        if _UNFINISHED not in tokenizer.decode(tail):
            return tail
    return []


class StopStrings:
    """Passes text through, holding back whatever may turn out to begin a stop string."""

    def __init__(self, automaton: StopAutomaton | None) -> None:
        self._automaton = automaton
        self._state = 0
        self._held: deque[str] = deque()  # what each character shows: nothing, in a special token
        self.found = False

    def push(self, piece: str, *, armed: bool, special: str = "") -> str:
        """Return the text that is safe to show. Unless `armed`, a stop that ends here is passed.

        `special` spells a special token that follows. It is never shown, and takes part in the
        search only if a stop string holds all of it, so that "|" does not stop at <|im_start|>.
        """
        if (automaton := self._automaton) is None:
            return piece
        special = special if special and automaton.mentions(special) else ""
        starts = []
        for index, letter in enumerate(piece + special):
            self._state = automaton.advance(self._state, letter)
            self._held.append(letter if index < len(piece) else "")
            if armed and (length := automaton.matched[self._state]):
                starts.append(len(self._held) - length)
        safe = min(starts, default=len(self._held) - automaton.begun[self._state])
        text = "".join(self._held.popleft() for _ in range(safe))
        if starts:
            self.found = True
            self._held.clear()
        return text

    def flush(self) -> str:
        return "".join(self._held)
