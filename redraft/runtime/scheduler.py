"""Which request holds which row, and what runs next. Bookkeeping only."""

from collections import deque
from typing import Generic, NamedTuple, Protocol, TypeVar

from redraft.runtime.kv_blocks import BlockHolder, BlockManager


class Scheduled(BlockHolder, Protocol):
    seq_slot: int
    prefix_hit: int | None

    @property
    def needs_every_logit(self) -> bool: ...


RequestT = TypeVar("RequestT", bound=Scheduled)


class Move(NamedTuple):
    source: int
    target: int


class Scheduler(Generic[RequestT]):
    """The decoding requests fill rows 0 to B-1, and one more may be prefilled in row B.

    A request's row can change. Its slot, which indexes its settings, cannot. With `blocks`, each
    holds room for its tokens and for the `lookahead` that a step may write after them.
    """

    def __init__(self, max_batch_size: int, blocks: BlockManager | None = None, lookahead: int = 0):
        self.waiting: deque[RequestT] = deque()
        self.rows: list[RequestT] = []
        self.decoding = 0
        self.blocks, self._lookahead = blocks, lookahead
        self._free_slots = list(reversed(range(max_batch_size)))
        self._by_age: list[RequestT] = []  # the requests in rows, the newest last
        self._prefills_turn = True

    def to_preempt(self) -> RequestT | None:
        """Find each request room for its next step. If there is too little, name the newest."""
        if self.blocks and not all(self.blocks.grow(r, self._room(r)) for r in self._by_age):
            return self._by_age[-1]
        return None

    def admit(self) -> RequestT | None:
        """Give the next waiting request a row, if there is room and no prefill is under way."""
        if not self.waiting or not self._free_slots or len(self.rows) > self.decoding:
            return None
        request, cached = self.waiting[0], 0
        if self.blocks:
            reuse = not request.needs_every_logit
            hit = self.blocks.allocate(request, self._room(request), reuse=reuse)
            if hit is None:
                return None
            cached = hit
        request.cached = cached
        if request.prefix_hit is None:
            request.prefix_hit = cached
        request.seq_slot = self._free_slots.pop()
        self.rows.append(self.waiting.popleft())
        self._by_age.append(request)
        return request

    def next_prefill(self) -> RequestT | None:
        """The request whose prefill gets this step, or None for a decode step. They alternate."""
        prefills = len(self.rows) > self.decoding and (self._prefills_turn or not self.decoding)
        self._prefills_turn = not prefills
        return self.rows[-1] if prefills else None

    def advance(self, request: RequestT, tokens: int, *, shareable: bool = True) -> None:
        """Record that a call has cached more of its tokens."""
        request.cached += tokens
        if self.blocks and shareable:
            self.blocks.share(request)

    def finish_prefill(self) -> None:
        self.decoding += 1

    def remove(self, row: int) -> list[Move]:
        """Free a row, and return the moves that close the gap, in order."""
        request = self.rows[row]
        self._free_slots.append(request.seq_slot)
        self._by_age.remove(request)
        if self.blocks:
            self.blocks.release(request)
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

    def _room(self, request: RequestT) -> int:
        return len(request.tokens) + self._lookahead
