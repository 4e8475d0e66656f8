"""The batch's rows, the cache's room and the reuse of prefixes, as the scheduler sees them."""

from typing import Generic, TypeVar

from redraft.runtime.kv_manager.blocks import BlockManager
from redraft.runtime.kv_manager.prefixes import CacheHolder
from redraft.runtime.kv_manager.rows import RowManager
from redraft.runtime.kv_manager.snapshots import Snapshot, SnapshotManager
from redraft.runtime.worker.batch import (
    ClearBlocks,
    LoadSnapshot,
    Place,
    SaveSnapshot,
    SwapRows,
    Update,
)

HolderT = TypeVar("HolderT", bound=CacheHolder)


class KVManager(Generic[HolderT]):
    """It records what the worker must do, and `settle` hands that over before each call."""

    def __init__(
        self,
        rows: int,
        store: RowManager | BlockManager,
        lookahead: int = 0,
        snapshots: SnapshotManager | None = None,
    ) -> None:
        """A request holds room for its tokens, and for the `lookahead` that a step may write.

        With `snapshots`, the model is a hybrid.
        """
        self.store = store
        self._lookahead = lookahead
        self._snapshots = snapshots
        self._rows: list[HolderT | None] = [None] * rows
        self._updates: list[Update] = []
        self._to_load: dict[HolderT, Snapshot] = {}
        self._branch_points: dict[HolderT, list[int]] = {}  # those that its prompt has yet to reach

    def admit(self, request: HolderT, *, reuse: bool = True) -> int | None:
        """Give it a row and room, and return how many of its tokens are cached already.
        If there is too little room, give it nothing and return None."""
        store = self.store
        matched = store.match(request) if reuse else 0
        reused = matched
        snapshot = None
        if self._snapshots is not None:
            # A snapshot has its own copy of a block that it only partly fills.
            partial_block = store.block_size - 1 if isinstance(store, BlockManager) else 0
            snapshot = self._snapshots.longest(request, matched + partial_block) if reuse else None
            reused = snapshot.length if snapshot else 0

        if isinstance(store, RowManager):
            row, updates = store.allocate(request, reused)
            self._updates += updates
        elif store.allocate(request, len(request.tokens) + self._lookahead, reused):
            row = self._rows.index(None)
        else:
            return None
        self._rows[row] = request

        if self._snapshots is not None and reuse:
            self._branch_points[request] = self._snapshots.branch_points(request, reused, matched)
            if snapshot is not None:
                self._snapshots.touch(snapshot)
                self._to_load[request] = snapshot
        return reused

    def reserve_lookahead(self, requests: list[HolderT]) -> bool:
        """Give each request the room for its next step. Return whether there was enough."""
        blocks = self.store
        if not isinstance(blocks, BlockManager):
            return True
        for request in requests:
            slots = len(request.tokens) + self._lookahead
            if slots > len(request.blocks) * blocks.block_size and not blocks.grow(request, slots):
                return False
        return True

    def next_branch_point(self, request: HolderT) -> int | None:
        """Where its next chunk must end at the latest, so that a snapshot can be taken there."""
        points = self._branch_points.get(request)
        return points[0] if points else None

    def share(self, request: HolderT) -> None:
        """Offer its `shareable` tokens to later requests."""
        if isinstance(self.store, BlockManager):
            self.store.share(request)
        if self._branch_points and request.cached == self.next_branch_point(request):
            self._branch_points[request].pop(0)
            self._save_snapshot(request)

    def release(self, request: HolderT) -> None:
        """Free its row and its room. What it has cached stays until that room is needed."""
        self._save_snapshot(request)
        self._branch_points.pop(request, None)
        row = self._rows.index(request)
        self._rows[row] = None
        if isinstance(self.store, RowManager):
            self.store.release(request, row)
        else:
            self.store.release(request)

    def settle(self) -> tuple[list[HolderT], list[Update]]:
        """Close the gaps between the rows. Return their requests, and the worker's updates."""
        rows = self._rows
        running = len(rows) - rows.count(None)
        for row in range(running, len(rows)):
            if rows[row] is not None:
                self._swap(rows.index(None), row)
        updates = self._updates
        self._updates = []
        if isinstance(self.store, BlockManager) and (blocks := self.store.take_uncleared()):
            updates.append(ClearBlocks(blocks))
        for request, snapshot in self._to_load.items():
            place = Place(rows.index(request), request.blocks, snapshot.length)
            updates.append(LoadSnapshot(snapshot.number, place))
        self._to_load.clear()
        return [request for request in rows if request is not None], updates

    def _swap(self, first: int, second: int) -> None:
        self._rows[first], self._rows[second] = self._rows[second], self._rows[first]
        if isinstance(self.store, RowManager):
            self.store.swap(first, second)
        self._updates.append(SwapRows(first, second))

    def _save_snapshot(self, request: HolderT) -> None:
        if self._snapshots is None or request.shareable < request.cached:
            return
        number = self._snapshots.add(request)
        if number is not None:
            place = Place(self._rows.index(request), request.blocks, request.cached)
            self._updates.append(SaveSnapshot(number, place))
