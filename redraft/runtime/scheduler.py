"""Which request holds which row, and what runs next. Bookkeeping only."""

from collections import deque
from typing import Generic, NamedTuple, Protocol, TypeVar


class Seated(Protocol):
    slot: int


RequestT = TypeVar("RequestT", bound=Seated)


class Move(NamedTuple):
    source: int
    target: int


class Scheduler(Generic[RequestT]):
    """The decoding requests fill rows 0 to B-1, and one more may read its prompt in row B.

    A request's row can change. Its slot, which indexes its settings, cannot.
    """

    def __init__(self, max_batch_size: int) -> None:
        self.waiting: deque[RequestT] = deque()
        self.rows: list[RequestT] = []
        self.decoding = 0
        self._free_slots = list(reversed(range(max_batch_size)))
        self._prompts_turn = True

    def admit(self) -> RequestT | None:
        """Give the next waiting request a row, if one is free and no prompt is being read."""
        if not self.waiting or not self._free_slots or len(self.rows) > self.decoding:
            return None
        request = self.waiting.popleft()
        request.slot = self._free_slots.pop()
        self.rows.append(request)
        return request

    def next_prompt(self) -> RequestT | None:
        """The request whose prompt gets this step, or None for a decode step. They alternate."""
        reading = len(self.rows) > self.decoding and (self._prompts_turn or not self.decoding)
        self._prompts_turn = not reading
        return self.rows[-1] if reading else None

    def finish_prompt(self) -> None:
        self.decoding += 1

    def remove(self, row: int) -> list[Move]:
        """Free a row, and return the moves that close the gap, in order."""
        self._free_slots.append(self.rows[row].slot)
        sources = [len(self.rows) - 1]
        if row < self.decoding:
            self.decoding -= 1
            sources.insert(0, self.decoding)
        moves = []
        for source in sources:
            if source != row:
                moves.append(Move(source, row))
                self.rows[row], row = self.rows[source], source
        self.rows.pop()
        return moves
