"""Which request holds which blocks of a paged cache."""

import hashlib
import math
from array import array
from collections import OrderedDict

from redraft.runtime.kv_manager.prefixes import CacheHolder


class BlockManager:
    """A full block is known by a hash of all the tokens up to its end.

    Requests that begin alike share such blocks. One that nobody holds is kept until its room is
    needed, and the least recently used goes first.
    """

    def __init__(self, blocks: int, block_size: int, reach: int = 0) -> None:
        """`reach` is how many tokens past a block's end shape what it holds."""
        self.size = blocks - 1  # block 0 pads the tables
        self.block_size = block_size
        self._reach = reach
        self._ref_counts = [0] * blocks
        self._free = OrderedDict.fromkeys(range(1, blocks))  # in the order that they are taken in
        self._uncleared: list[int] = []
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self._hashes: dict[CacheHolder, list[bytes]] = {}  # of each request's full blocks

    @property
    def held(self) -> int:
        return self.size - len(self._free)

    def match(self, request: CacheHolder) -> int:
        """How many of its first tokens lie in blocks that it can share."""
        return len(self._cached_prefix(request)) * self.block_size

    def allocate(self, request: CacheHolder, slots: int, reused: int) -> bool:
        """Give it room for `slots` tokens, sharing the full blocks of its first `reused` ones.
        If there is too little room, give it nothing and return False."""
        hashes = self._cached_prefix(request)[: reused // self.block_size] if reused else []
        hits = [self._block_by_hash[block_hash] for block_hash in hashes]
        held_by_others = sum(block not in self._free for block in hits)
        if self._blocks_for(slots) - held_by_others > len(self._free):
            return False
        for block in hits:
            self._free.pop(block, None)
            self._ref_counts[block] += 1
        self._hashes[request] = hashes
        request.blocks = list(hits)
        return self.grow(request, slots)

    def grow(self, request: CacheHolder, slots: int) -> bool:
        """Add blocks until it has room for `slots` tokens. Return whether there were enough."""
        missing = self._blocks_for(slots) - len(request.blocks)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            block, _ = self._free.popitem(last=False)
            if block in self._hash_by_block:
                del self._block_by_hash[self._hash_by_block.pop(block)]
            self._ref_counts[block] = 1
            request.blocks.append(block)
            self._uncleared.append(block)
        return True

    def take_uncleared(self) -> list[int]:
        """The blocks handed out since the last call, which the caller must zero."""
        blocks = self._uncleared
        self._uncleared = []
        return blocks

    def share(self, request: CacheHolder) -> None:
        """Offer its full blocks to later requests. Nothing writes to those again."""
        hashes = self._hashes[request]
        settled_tokens = min(request.shareable, len(request.tokens) - self._reach)
        while len(hashes) < settled_tokens // self.block_size:
            block = request.blocks[len(hashes)]
            block_hash = self._next_hash(request, hashes)
            hashes.append(block_hash)
            if block_hash not in self._block_by_hash:
                self._block_by_hash[block_hash] = block
                self._hash_by_block[block] = block_hash

    def release(self, request: CacheHolder) -> None:
        # From the end, since a block is of no use once the one before it is evicted.
        for block in reversed(request.blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                self._free[block] = None
                is_reusable = block in self._hash_by_block
                self._free.move_to_end(block, last=is_reusable)
        request.blocks = []
        del self._hashes[request]

    def _cached_prefix(self, request: CacheHolder) -> list[bytes]:
        """The hashes of its first blocks, for as long as the pool has them."""
        hashes: list[bytes] = []
        # The last token is always run, for its logits.
        while (len(hashes) + 1) * self.block_size < len(request.tokens):
            block_hash = self._next_hash(request, hashes)
            if block_hash not in self._block_by_hash:
                break
            hashes.append(block_hash)
        return hashes

    def _blocks_for(self, slots: int) -> int:
        return math.ceil(slots / self.block_size)

    def _next_hash(self, request: CacheHolder, hashes: list[bytes]) -> bytes:
        start = len(hashes) * self.block_size
        tokens = array("q", request.tokens[start : start + self.block_size + self._reach])
        parent = hashes[-1] if hashes else request.salt
        return hashlib.sha256(parent + tokens.tobytes()).digest()
