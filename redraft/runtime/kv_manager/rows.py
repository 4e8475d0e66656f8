"""What the rows of a linear cache hold. A row keeps its text after its request has left."""

from dataclasses import dataclass, field
from itertools import count

from redraft.runtime.kv_manager.prefixes import CacheHolder, common_prefix
from redraft.runtime.worker.batch import ClearRow, CopyRow, Update

# A chat's next turn may rewrite the end of the last prompt, such as its generation prompt.
_REWRITTEN_TOKENS = 16


@dataclass(eq=False)
class _LeftText:
    """What a request left in its row."""

    tokens: list[int] = field(default_factory=list)
    shareable: int = 0
    prompt_length: int = 0
    salt: bytes = b""
    last_used: int = 0


class RowManager:
    """A new request starts from the row, free or not, that shares most with it.

    If it continues that row's text, it takes the row. Otherwise it gets a copy of the shared
    tokens, in the free row that was least recently used.
    """

    def __init__(self, rows: int, reach: int = 0) -> None:
        """`reach` is how many tokens past a slot shape what it holds."""
        self._reach = reach
        self._rows: list[CacheHolder | _LeftText] = [_LeftText() for _ in range(rows)]
        self._clock = count(1)
        self._last_matches: list[int] = []

    def match(self, request: CacheHolder) -> int:
        """How many of its first tokens some row holds."""
        self._last_matches = self._matches(request)
        return max(self._last_matches)

    def allocate(self, request: CacheHolder, reused: int) -> tuple[int, list[Update]]:
        """Return a free row for it, and the updates that leave its first `reused` tokens there.

        Unless those are none, `match` must have been called for it just before.
        """
        matches = self._last_matches if reused else [0] * len(self._rows)
        free = {row: text for row, text in enumerate(self._rows) if isinstance(text, _LeftText)}
        continued = [
            row
            for row, text in free.items()
            if matches[row] >= max(reused, text.prompt_length - _REWRITTEN_TOKENS, 1)
            and 2 * matches[row] > text.prompt_length
        ]
        row = min(continued or free, key=lambda row: free[row].last_used)
        self._rows[row] = request
        if matches[row] >= reused:
            return row, [ClearRow(row, kept=reused)]
        return row, [ClearRow(row), CopyRow(matches.index(max(matches)), row, reused)]

    def release(self, request: CacheHolder, row: int) -> None:
        tokens = request.tokens[: request.shareable + self._reach]
        last_used = next(self._clock) if request.shareable else 0
        self._rows[row] = _LeftText(
            tokens, request.shareable, request.prompt_length, request.salt, last_used
        )

    def swap(self, first: int, second: int) -> None:
        self._rows[first], self._rows[second] = self._rows[second], self._rows[first]

    def _matches(self, request: CacheHolder) -> list[int]:
        """How many of its first tokens each row holds. The last is always run, for its logits."""
        matches = []
        for text in self._rows:
            common = common_prefix(text.tokens, request.tokens) if text.salt == request.salt else 0
            matches.append(
                max(min(common - self._reach, text.shareable, len(request.tokens) - 1), 0)
            )
        return matches
