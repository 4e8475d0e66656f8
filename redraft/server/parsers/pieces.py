"""What the parsers of an answer make of it, and how they wait for a marker."""

from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call", "arguments"]
LONGEST_WAIT = 256  # characters that are held for a marker, so that each costs a bounded time


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, the tool's name. The arguments that follow are that call's


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """With no empty piece, and no two of a kind in a row, unless they are calls."""
    whole: list[Piece] = []
    for kind, run in groupby((piece for piece in pieces if piece.text), lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        whole += [Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return whole


class UpTo:
    """Passes text on up to a marker, holding back what may begin one and the space before that."""

    def __init__(self, *markers: str) -> None:
        self._markers = markers
        self._held = ""

    def read(self, text: str) -> tuple[str, str | None]:
        """The text that is now certain, and once a marker has come, the text after it."""
        text = self._held + text
        parts = (text.partition(marker) for marker in self._markers)
        before, found, after = min(parts, key=lambda part: len(part[0]))
        starts = (marker[:size] for marker in self._markers for size in range(len(marker)))
        begun = 0 if found else max(len(start) for start in starts if before.endswith(start))
        end = len(before) - begun
        certain = before[: max(len(before[:end].rstrip()), end - LONGEST_WAIT)]
        self._held = before[len(certain) :] + found
        return certain, after if found else None

    def release(self) -> str:
        held, self._held = self._held, ""
        return held
