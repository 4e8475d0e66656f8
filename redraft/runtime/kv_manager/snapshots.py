"""Which texts have a snapshot of a hybrid's recurrent states.

A state holds only the end of a text, so a request can reuse a prefix only up to a snapshot. They
are taken where later requests are likely to branch off.
"""

from collections.abc import Collection
from typing import NamedTuple

from redraft.runtime.kv_manager.prefixes import CacheHolder

# A snapshot ends a chunk early, and takes another's place. Fewer tokens are not worth that.
_LEAST_GAIN = 16


class Snapshot(NamedTuple):
    number: int  # its place in the worker's store
    length: int  # the tokens that the states have read
    tokens: list[int]  # those, and any that the cache's last slots depend on
    salt: bytes


class SnapshotManager:
    """The snapshot that was least recently used makes way for a new one."""

    def __init__(self, count: int, end_tokens: Collection[int], reach: int = 0) -> None:
        self._count = count
        self._end_tokens = frozenset(end_tokens)
        self._reach = reach
        self._snapshots: list[Snapshot] = []  # the least recently used first

    def longest(self, request: CacheHolder, limit: int) -> Snapshot | None:
        """The snapshot that covers most of the request's first `limit` tokens, if any does."""
        limit = min(limit, len(request.tokens) - 1)  # the last is always run, for its logits
        usable = [
            snapshot
            for snapshot in self._snapshots
            if snapshot.length <= limit
            and snapshot.salt == request.salt
            and snapshot.tokens == request.tokens[: len(snapshot.tokens)]
        ]
        return max(usable, key=lambda snapshot: snapshot.length, default=None)

    def touch(self, snapshot: Snapshot) -> None:
        self._snapshots.remove(snapshot)
        self._snapshots.append(snapshot)

    def branch_points(self, request: CacheHolder, reused: int, matched: int) -> list[int]:
        """Where to take snapshots as its prompt is read, from token `reused` on, in order.

        A chat branches after its first message, which is the system prompt and the tools, and
        after its last, since templates rewrite what follows. A template ends each message with one
        of the model's end tokens. `matched` is where it has just branched from a cached text.
        """
        tokens = request.tokens
        last = len(tokens) - 1
        message_ends = [end for end in range(1, last + 1) if tokens[end - 1] in self._end_tokens]
        likely = {message_ends[0], message_ends[-1]} if message_ends else {last}
        if matched - reused >= _LEAST_GAIN and all(
            abs(matched - end) >= _LEAST_GAIN for end in likely
        ):
            likely.add(matched)
        return sorted(point for point in likely if point - reused >= _LEAST_GAIN)

    def add(self, request: CacheHolder) -> int | None:
        """Return the number under which to save its states now, or None if that gains little."""
        length = request.cached
        earlier = self.longest(request, length)
        gain = length - earlier.length if earlier else length
        if gain < _LEAST_GAIN or length + self._reach > len(request.tokens):
            return None
        number = len(self._snapshots)
        if number == self._count:
            number = self._snapshots.pop(0).number
        tokens = request.tokens[: length + self._reach]
        self._snapshots.append(Snapshot(number, length, tokens, request.salt))
        return number
