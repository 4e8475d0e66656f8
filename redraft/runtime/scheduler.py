"""Which requests run, and which tokens each has in the next call. Bookkeeping only."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Generic, NamedTuple, Protocol, TypeVar

from redraft.runtime.kv_manager.manager import KVManager
from redraft.runtime.kv_manager.prefixes import CacheHolder, common_prefix
from redraft.runtime.virtual_tokens import VirtualTokens
from redraft.runtime.worker.batch import Place, Update, WritePrefix

_OLDEST_SHARE = 4  # the oldest prompt gets one in this many prompt tokens, or calls of its own
_LEAST_AWAITED = 16  # a request waits for another's prompt only if that spares it so many tokens


class Scheduled(CacheHolder, Protocol):
    seq_slot: int
    virtual: VirtualTokens

    @property
    def needs_every_logit(self) -> bool: ...

    @property
    def prefill_end(self) -> int: ...

    @property
    def done(self) -> bool: ...


RequestT = TypeVar("RequestT", bound=Scheduled)


class TokenBudget(NamedTuple):
    tokens: int  # of prompts and roots in one call. The policy adds the draft nodes that pay
    shared_chunk: int  # of one prompt, in a call that has other requests. 0 if none can
    scored_chunk: int  # of a prompt that needs the logits at every token


class Schedule(NamedTuple, Generic[RequestT]):
    """What the core is to do in one step, in the order of these fields."""

    ended: Sequence[RequestT]  # to forget
    admitted: Mapping[RequestT, int]  # each with the tokens that it reuses from the cache
    updates: Sequence[Update]  # for the worker's caches
    # The call runs over consecutive rows, if there is anything to run.
    first_row: int
    requests: Sequence[RequestT]
    # By index in `requests`, how many tokens each prompt reads, which may be none. Every other
    # request is generating, and gets its root.
    chunks: Mapping[int, int]


class Scheduler(Generic[RequestT]):
    """A call's budget goes first to the root of each generating request, and then to the prompts.

    The running requests fill rows 0 to B-1. A request's row can change. Its sequence slot, which
    indexes its settings, cannot.
    """

    def __init__(self, max_batch_size: int, budget: TokenBudget, kv: KVManager[RequestT]) -> None:
        self.budget = budget
        self.kv = kv
        self.waiting: deque[RequestT] = deque()
        self.running: list[RequestT] = []  # the newest last
        self._prefilling: list[RequestT] = []  # those of them whose prompts are being read
        self._free_seq_slots = list(reversed(range(max_batch_size)))
        # For a waiting request: the prompt that it begins like, and how far the two agree.
        self._awaited: dict[RequestT, tuple[RequestT, int]] = {}
        self._solo_calls = 0  # in which one prompt had a call of its own
        self._last_call_was_solo = False
        self._queue_grew = False

    def add(self, request: RequestT) -> None:
        self.waiting.append(request)
        self._queue_grew = True

    def schedule(self, *, most_admitted: int | None = None) -> Schedule[RequestT]:
        finished = [request for request in self.running if request.done]
        for request in finished:
            self._remove(request)
        abandoned = self._drop_abandoned()
        while not self.kv.reserve_lookahead(self.running):
            self.preempt(self.running[-1])
        admitted = self._admit(most_admitted)
        rows, updates = self.kv.settle()
        for request in admitted:
            updates += self._tuned_prefix(request, rows.index(request))
        return Schedule(finished + abandoned, admitted, updates, *self._next_call(rows))

    def advance(self, request: RequestT, tokens: int, *, shareable: bool = True) -> None:
        """Record that a call has cached more of its tokens."""
        was_shareable = request.shareable == request.cached
        request.cached += tokens
        if shareable and was_shareable:
            request.shareable = request.cached
        self.kv.share(request)

    def finish_prefill(self, request: RequestT) -> None:
        self._prefilling.remove(request)

    def preempt(self, request: RequestT) -> None:
        """It will be prefilled again, which leaves its text as it would have been."""
        self._remove(request)
        self.waiting.appendleft(request)

    def _remove(self, request: RequestT) -> None:
        self.running.remove(request)
        if request in self._prefilling:
            self.finish_prefill(request)
        self._free_seq_slots.append(request.seq_slot)
        self.kv.release(request)

    def _drop_abandoned(self) -> list[RequestT]:
        """Take the requests that ended as they waited out of the queue."""
        # It is searched after an arrival too, or they could pile up behind a head that waits long.
        if not (self._queue_grew or (self.waiting and self.waiting[0].done)):
            return []
        self._queue_grew = False
        abandoned = [request for request in self.waiting if request.done]
        for request in abandoned:
            self.waiting.remove(request)
            self._awaited.pop(request, None)
        return abandoned

    def _admit(self, most_admitted: int | None) -> dict[RequestT, int]:
        """Give rows to the first waiting requests, for as long as there is room.

        One that is about to find its prefix cached waits for that, and a row is kept for it.
        """
        places = len(self._free_seq_slots)
        if most_admitted is not None:
            places = min(places, most_admitted)
        if not self.budget.shared_chunk:  # the row of each prompt would pad every decode step
            places = 0 if self._prefilling else min(places, 1)
        admitted = {}
        for request in list(islice(self.waiting, places)):
            if request.done or self._awaits_prefix(request):
                continue
            reused = self.kv.admit(request, reuse=not request.needs_every_logit)
            if reused is None:
                break
            request.cached = reused
            request.shareable = reused
            request.seq_slot = self._free_seq_slots.pop()
            self.waiting.remove(request)
            self._awaited.pop(request, None)
            self.running.append(request)
            self._prefilling.append(request)
            admitted[request] = reused
        return admitted

    def _awaits_prefix(self, request: RequestT) -> bool:
        """Whether a prompt that is being read has yet to reach the end of what the two share.

        A request waits for one prompt only, since the cache may not keep all that they share.
        """
        if request not in self._awaited:
            shared = {other: _unread_prefix(other, request) for other in self._prefilling}
            if not any(shared.values()):
                return False
            self._awaited[request] = max(shared.items(), key=itemgetter(1))
        other, end = self._awaited[request]
        return other in self._prefilling and other.shareable == other.cached < end

    def _tuned_prefix(self, request: RequestT, row: int) -> list[Update]:
        """The update that caches a request's tuned prefix, except for what it has reused."""
        layers = request.virtual.layers
        if layers is None or request.cached >= request.virtual.cached:
            return []
        rest = layers[:, :, request.cached :]
        update = WritePrefix(Place(row, request.blocks, request.cached), rest)
        self.advance(request, rest.shape[2])
        return [update]

    def _next_call(self, rows: list[RequestT]) -> tuple[int, list[RequestT], dict[int, int]]:
        """Return a Schedule's `first_row`, `requests` and `chunks`."""
        if not self._prefilling:
            return 0, rows, {}
        generating = len(rows) - len(self._prefilling)
        # A running stream waits for a whole call, so while there is one, prompts get half as much.
        tokens = self.budget.tokens
        if generating:
            tokens = max(tokens // 2, 1)
        sharing = [request for request in self._prefilling if self._can_share(request, len(rows))]
        solo = [request for request in self._prefilling if request not in sharing]

        # Calls that one prompt has to itself alternate with those that the others share.
        is_shared_turn = self._last_call_was_solo and bool(generating or sharing)
        self._last_call_was_solo = bool(solo) and not is_shared_turn
        if self._last_call_was_solo:
            self._solo_calls += 1
            is_oldests_turn = self._solo_calls % _OLDEST_SHARE == 0
            alone = solo[0] if is_oldests_turn else min(solo, key=self._tokens_to_go)
            longest = self.budget.scored_chunk if alone.needs_every_logit else self.budget.tokens
            return rows.index(alone), [alone], {0: min(self._unread(alone), longest)}

        sizes = self._divide(tokens, sharing)
        while rows[-1] in self._prefilling and not sizes.get(rows[-1]):
            rows = rows[:-1]
        prompts = [row for row, request in enumerate(rows) if request in self._prefilling]
        return 0, rows, {row: sizes.get(rows[row], 0) for row in prompts}

    def _can_share(self, request: RequestT, running: int) -> bool:
        """Whether its next chunk can lie in one call with other requests, and lose little by it."""
        has_embeddings = request.cached < request.virtual.length
        if running == 1 or request.needs_every_logit or has_embeddings:
            return False
        shared_chunk = self.budget.shared_chunk
        return self._unread(request) <= shared_chunk or 2 * shared_chunk >= self.budget.tokens

    def _divide(self, tokens: int, prompts: list[RequestT]) -> dict[RequestT, int]:
        """Share out a call's tokens: some to the oldest prompt, and the rest to the shortest."""
        sizes = dict.fromkeys(prompts, 0)
        offers = [(request, tokens) for request in sorted(prompts, key=self._tokens_to_go)]
        if prompts:
            offers.insert(0, (prompts[0], max(tokens // _OLDEST_SHARE, 1)))
        for request, most in offers:
            wanted = min(self._unread(request), self.budget.shared_chunk) - sizes[request]
            granted = min(wanted, most, tokens)
            sizes[request] += granted
            tokens -= granted
        return sizes

    def _tokens_to_go(self, request: RequestT) -> int:
        """How many it must read before it, or a request that waits for its prefix, can go on."""
        ends = [end for other, end in self._awaited.values() if other is request]
        return min([request.prefill_end, *ends]) - request.cached

    def _unread(self, request: RequestT) -> int:
        """The most tokens that its next chunk may have, if the budget allows."""
        end = self.kv.next_branch_point(request) or request.prefill_end
        return end - request.cached


def _unread_prefix(reader: Scheduled, request: Scheduled) -> int:
    """Where the prefix ends that `reader` is about to cache for `request`. 0 if it is too short."""
    if request.needs_every_logit or reader.salt != request.salt:
        return 0
    ahead = slice(reader.cached, reader.cached + _LEAST_AWAITED)
    if ahead.stop >= len(request.tokens) or reader.tokens[ahead] != request.tokens[ahead]:
        return 0  # which spares most pairs the comparison of their whole texts
    end = min(common_prefix(reader.tokens, request.tokens), len(request.tokens) - 1)
    return end if end >= ahead.stop else 0
