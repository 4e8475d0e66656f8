"""The deltas that the parsers make of an answer's text, and how they wait for a marker."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

DeltaKind = Literal["reasoning", "content", "call", "arguments"]
# At most this many characters are held back for a marker, so that each costs a bounded time.
MAX_HELD_CHARS = 256


class Delta(NamedTuple):
    """New text in one part of an answer.

    A "call" begins a tool call, and its text is the tool's name. The "arguments" that follow are
    that call's.
    """

    kind: DeltaKind
    text: str


def merge_deltas(deltas: Iterable[Delta]) -> list[Delta]:
    """Drop the empty deltas, and join neighbours of one kind. Two calls stay apart."""
    merged: list[Delta] = []
    not_empty = (delta for delta in deltas if delta.text)
    for kind, neighbours in groupby(not_empty, key=lambda delta: delta.kind):
        if kind == "call":
            merged.extend(neighbours)
        else:
            merged.append(Delta(kind, "".join(delta.text for delta in neighbours)))
    return merged


class MarkerScanner:
    """Passes a stream of text through, up to the first of some markers.

    It holds back an ending that may be the start of a marker, and the white space before that.
    """

    def __init__(self, *markers: str) -> None:
        self._markers = markers
        self._prefixes = [marker[:length] for marker in markers for length in range(len(marker))]
        self._held = ""

    def read(self, text: str) -> tuple[str, str | None]:
        """Return the text that is now certain to precede any marker, and the text after the marker.

        The second is None until a marker has come. The marker itself is then held for `release`.
        """
        text = self._held + text
        splits = (text.partition(marker) for marker in self._markers)
        before, marker, after = min(splits, key=lambda split: len(split[0]))
        marker_start = len(before)
        if not marker:
            marker_start -= max(len(prefix) for prefix in self._prefixes if before.endswith(prefix))
        space_start = len(before[:marker_start].rstrip())
        hold_from = max(space_start, marker_start - MAX_HELD_CHARS)
        self._held = before[hold_from:] + marker
        return before[:hold_from], after if marker else None

    def release(self) -> str:
        """Return what has been held back, and forget it."""
        held = self._held
        self._held = ""
        return held
