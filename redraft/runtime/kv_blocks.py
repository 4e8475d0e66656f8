"""Which request holds which blocks of a paged cache. Bookkeeping only."""

import hashlib
from array import array
from collections import OrderedDict
from typing import Protocol


class BlockHolder(Protocol):
    tokens: list[int]
    cached: int
    blocks: list[int]
    salt: bytes  # only requests with the same one share blocks


class BlockManager:
    """A full block is known by all the tokens up to its end. Requests that begin alike share such
    blocks, and one that nobody holds is kept until its room is needed, the oldest going first."""

    def __init__(self, blocks: int, block_size: int, reach: int = 0) -> None:
        """`reach` is how many tokens past a block's end shape what it holds."""
        self.size = blocks - 1  # block 0 pads the tables
        self.uncleared: list[int] = []  # handed out, and still to be zeroed by the caller
        self._block_size, self._reach = block_size, reach
        self._holders = [0] * blocks
        self._idle = OrderedDict.fromkeys(range(1, blocks))  # in the order that they are taken in
        self._by_prefix: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}
        self._prefixes: dict[BlockHolder, list[bytes]] = {}  # of each request's shared blocks

    @property
    def held(self) -> int:
        return self.size - len(self._idle)

    def allocate(self, request: BlockHolder, slots: int, *, reuse: bool = True) -> int | None:
        """Give it room for `slots` tokens, and return how many of its own are cached already.
        If there is too little room, give it nothing."""
        prefixes: list[bytes] = []
        # The last token is always run, for its logits.
        while reuse and (len(prefixes) + 1) * self._block_size < len(request.tokens):
            if (prefix := self._next_prefix(request, prefixes)) not in self._by_prefix:
                break
            prefixes.append(prefix)
        known = [self._by_prefix[prefix] for prefix in prefixes]
        shared = sum(block not in self._idle for block in known)
        if self._blocks_for(slots) - shared > len(self._idle):
            return None
        for block in known:
            self._idle.pop(block, None)
            self._holders[block] += 1
        self._prefixes[request] = prefixes
        request.blocks = list(known)
        self.grow(request, slots)
        return len(known) * self._block_size

    def grow(self, request: BlockHolder, slots: int) -> bool:
        missing = self._blocks_for(slots) - len(request.blocks)
        if missing > len(self._idle):
            return False
        for _ in range(missing):
            block, _ = self._idle.popitem(last=False)
            if block in self._prefix_of:
                del self._by_prefix[self._prefix_of.pop(block)]
            self._holders[block] = 1
            request.blocks.append(block)
            self.uncleared.append(block)
        return True

    def share(self, request: BlockHolder) -> None:
        """Offer its full blocks to later requests. Nothing writes to those again."""
        prefixes = self._prefixes[request]
        known = min(request.cached, len(request.tokens) - self._reach)
        while len(prefixes) < known // self._block_size:
            block, prefix = request.blocks[len(prefixes)], self._next_prefix(request, prefixes)
            prefixes.append(prefix)
            if prefix not in self._by_prefix:
                self._by_prefix[prefix], self._prefix_of[block] = block, prefix

    def release(self, request: BlockHolder) -> None:
        # From the end, since a block is of no use once the one before it is evicted.
        for block in reversed(request.blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                self._idle[block] = None
                self._idle.move_to_end(block, last=block in self._prefix_of)
        request.blocks = []
        del self._prefixes[request]

    def _blocks_for(self, slots: int) -> int:
        return -(-slots // self._block_size)

    def _next_prefix(self, request: BlockHolder, prefixes: list[bytes]) -> bytes:
        start = len(prefixes) * self._block_size
        tokens = array("q", request.tokens[start : start + self._block_size + self._reach])
        before = prefixes[-1] if prefixes else request.salt
        return hashlib.sha256(before + tokens.tobytes()).digest()


def salt_of(text: str | None) -> bytes:
    """It is longer than a prefix's hash, so no choice of text can make it pass for one."""
    return hashlib.sha512(text.encode(errors="surrogatepass")).digest() if text else b""
