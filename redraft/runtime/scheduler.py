"""Which request holds which row, and what runs next. Bookkeeping only."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from redraft.runtime.kv_blocks import BlockHolder, BlockManager


class Scheduled(BlockHolder, Protocol):
    seq_slot: int

    @property
    def needs_every_logit(self) -> bool: ...

    @property
    def done(self) -> bool: ...


RequestT = TypeVar("RequestT", bound=Scheduled)


class Relocation(NamedTuple):
    source: int
    target: int
    cached: int  # the tokens to copy


class FreedRow(NamedTuple):
    """A row to clear, and the moves that then close the gap, in order."""

    row: int
    moves: list[Relocation]


@dataclass(frozen=True)
class Schedule(Generic[RequestT]):
    """What the core is to do in one step, in the order of these fields."""

    ended: Sequence[RequestT]  # to forget
    freed_rows: Sequence[FreedRow]  # of the requests that ended or were preempted
    admitted: RequestT | None
    new_blocks: Sequence[int]  # to zero
    # The call is a chunk of one request's prompt, or a decode step, or nothing.
    prefill: RequestT | None
    decode: Sequence[RequestT]


class Scheduler(Generic[RequestT]):
    """The decoding requests fill rows 0 to B-1, and one more may be prefilled in row B.

    A request's row can change. Its sequence slot, which indexes its settings, cannot. With
    `blocks`, each holds room for its tokens and for the `lookahead` that a step may write.
    """

    def __init__(self, max_batch_size: int, blocks: BlockManager | None = None, lookahead: int = 0):
        self.waiting: deque[RequestT] = deque()
        self.rows: list[RequestT] = []
        self.decoding = 0  # B
        self.blocks = blocks
        self._lookahead = lookahead
        self._free_seq_slots = list(reversed(range(max_batch_size)))
        self._by_age: list[RequestT] = []  # the requests in rows, the newest last
        self._is_prefills_turn = True
        self._queue_grew = False

    @property
    def prefill_row(self) -> int:
        return self.decoding

    def add(self, request: RequestT) -> None:
        self.waiting.append(request)
        self._queue_grew = True

    def schedule(self, *, may_admit: bool = True) -> Schedule[RequestT]:
        finished = [request for request in self.rows if request.done]
        freed_rows = [self._remove(request) for request in finished]
        abandoned = self._drop_abandoned()
        while not self._reserve_lookahead():
            freed_rows.append(self.preempt(self._by_age[-1]))
        admitted = self._admit() if may_admit else None
        prefill = self._next_prefill()
        return Schedule(
            ended=finished + abandoned,
            freed_rows=freed_rows,
            admitted=admitted,
            new_blocks=self.blocks.take_uncleared() if self.blocks else [],
            prefill=prefill,
            decode=[] if prefill else self.rows[: self.decoding],
        )

    def advance(self, request: RequestT, tokens: int, *, shareable: bool = True) -> None:
        """Record that a call has cached more of its tokens."""
        request.cached += tokens
        if self.blocks and shareable:
            self.blocks.share(request)

    def finish_prefill(self) -> None:
        self.decoding += 1

    def preempt(self, request: RequestT) -> FreedRow:
        """It will be prefilled again, which leaves its text as it would have been."""
        self.waiting.appendleft(request)
        return self._remove(request)

    def _drop_abandoned(self) -> list[RequestT]:
        """Take the requests that ended as they waited out of the queue."""
        abandoned = []
        if self._queue_grew:  # or they could pile up behind a head that waits for long
            self._queue_grew = False
            for request in [request for request in self.waiting if request.done]:
                self.waiting.remove(request)
                abandoned.append(request)
        while self.waiting and self.waiting[0].done:
            abandoned.append(self.waiting.popleft())
        return abandoned

    def _reserve_lookahead(self) -> bool:
        """Give each request the blocks for its next step. Return whether there were enough."""
        if self.blocks is None:
            return True
        return all(self.blocks.grow(request, self._room(request)) for request in self._by_age)

    def _admit(self) -> RequestT | None:
        """Give the next waiting request a row, if there is room and no prefill is under way."""
        if not self.waiting or not self._free_seq_slots or self._is_prefilling:
            return None
        request = self.waiting[0]
        prefix_hit: int | None = 0
        if self.blocks:
            reuse = not request.needs_every_logit
            prefix_hit = self.blocks.allocate(request, self._room(request), reuse=reuse)
        if prefix_hit is None:
            return None
        request.cached = prefix_hit
        request.seq_slot = self._free_seq_slots.pop()
        self.rows.append(self.waiting.popleft())
        self._by_age.append(request)
        return request

    @property
    def _is_prefilling(self) -> bool:
        return len(self.rows) > self.decoding

    def _next_prefill(self) -> RequestT | None:
        """The request whose prefill gets this step, or None for a decode step. They alternate."""
        prefills = self._is_prefilling and (self._is_prefills_turn or self.decoding == 0)
        self._is_prefills_turn = not prefills
        return self.rows[-1] if prefills else None

    def _remove(self, request: RequestT) -> FreedRow:
        freed = self.rows.index(request)
        self._free_seq_slots.append(request.seq_slot)
        self._by_age.remove(request)
        if self.blocks:
            self.blocks.release(request)

        # The last decoding row fills the gap, and then the row in prefill moves up behind it.
        sources = [len(self.rows) - 1]
        if freed < self.decoding:
            self.decoding -= 1
            sources.insert(0, self.decoding)
        moves = []
        gap = freed
        for source in sources:
            if source != gap:
                self.rows[gap] = self.rows[source]
                moves.append(Relocation(source, gap, self.rows[gap].cached))
                gap = source
        self.rows.pop()
        return FreedRow(freed, moves)

    def _room(self, request: RequestT) -> int:
        return len(request.tokens) + self._lookahead
