"""Turning tokens into text as they come, at a cost per token that does not grow with the text."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.outputs.stop_automaton import StopAutomaton

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_MAX_CHARACTER_TOKENS = 4  # one for each byte of the longest character
_LONGEST_WINDOW = 32


class Detokenizer:
    """Decodes a short window of tokens, since a token's text depends on the one before it.

    The window begins with a context, whose text has been emitted, and goes on with the new tokens.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._restart_window(_context_of(prompt, tokenizer))

    def push(self, token: int) -> str:
        """Return the whole characters that `token` adds."""
        if token in self._tokenizer.special_tokens or token >= self._tokenizer.size:
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        finished_text = text.rstrip(_UNFINISHED)
        if finished_text == text:
            new_text = text[self._emitted_characters :]
            self._restart_window(self._window[self._context_tokens :])
        elif len(self._window) < _LONGEST_WINDOW:
            new_text = finished_text[self._emitted_characters :]
            self._emitted_characters += len(new_text)
        else:  # A long run with no clean end. Only its last character can still be completed.
            new_text = text[self._emitted_characters : -1]
            self._restart_window(self._window[-_MAX_CHARACTER_TOKENS:])
            self._emitted_characters -= 1
        return new_text

    def flush(self) -> str:
        """Return the unfinished characters that are left at the end of the text."""
        return self._tokenizer.decode(self._window)[self._emitted_characters :]

    def _restart_window(self, context: list[int]) -> None:
        self._window = context
        self._context_tokens = len(context)
        self._emitted_characters = len(self._tokenizer.decode(context))  # of the window's text


def _context_of(prompt: Sequence[int], tokenizer: Tokenizer) -> list[int]:
    """The prompt's shortest tail that decodes to whole characters, less its special tokens."""
    ordinary = (token for token in reversed(prompt) if token not in tokenizer.special_tokens)
    tail: list[int] = []
    for token in islice(ordinary, _MAX_CHARACTER_TOKENS):
        tail.insert(0, token)
        if _UNFINISHED not in tokenizer.decode(tail):
            return tail
    return []


class StopStrings:
    """Passes text through, holding back whatever may turn out to begin a stop string."""

    def __init__(self, automaton: StopAutomaton | None, *, keeps_stop: bool = False) -> None:
        self._automaton = automaton  # None if there are no stop strings
        self._keeps_stop = keeps_stop  # the text ends after the stop string, not before it
        self._state = 0
        # An entry for each character that is held back. Those of a special token are empty.
        self._held: deque[str] = deque()
        self.matched: str | None = None  # the stop string that has ended the text

    @property
    def has_stopped(self) -> bool:
        return self.matched is not None

    def push(self, text: str, *, armed: bool, special: str = "") -> str:
        """Return the text that is safe to show. Unless `armed`, a stop that ends here is ignored.

        `special` spells a special token that follows. It is never shown, and takes part in the
        search only if a stop string holds all of it, so that "|" does not stop at <|im_start|>.
        """
        automaton = self._automaton
        if automaton is None:
            return text
        searched = text + special if special and automaton.is_within_a_stop(special) else text
        matches = []  # each as its start, which is an index into `_held`, and its last state
        for index, character in enumerate(searched):
            self._state = automaton.advance(self._state, character)
            self._held.append(character if index < len(text) else "")
            match_length = automaton.match_length[self._state]
            if armed and match_length > 0:
                matches.append((len(self._held) - match_length, self._state))

        if not matches:
            return self._release(len(self._held) - automaton.partial_length[self._state])
        start, state = min(matches, key=lambda match: match[0])
        self.matched = automaton.match(state)
        last_text = self._release(start + len(self.matched) if self._keeps_stop else start)
        self._held.clear()
        return last_text

    def flush(self) -> str:
        """Return what is still held back at the end of the text."""
        return "".join(self._held)

    def _release(self, count: int) -> str:
        return "".join([self._held.popleft() for _ in range(count)])
