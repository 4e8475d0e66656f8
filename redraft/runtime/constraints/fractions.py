"""Two faults of llguidance's at the bounds of a number, and the rewrites that avoid them."""

from decimal import Decimal
from typing import Any

_DIGITS = 14  # that a double holds with one to spare
_MADE_HERE = "a bound that needs no second look"
_BOUNDS = (("minimum", "exclusiveMinimum", -1), ("maximum", "exclusiveMaximum", 1))


def rewrite_fractional_bounds(part: dict[str, Any]) -> None:
    if part.get("type") == "integer" or part.get("title") is _MADE_HERE:
        return
    for closed, open_, outwards in _BOUNDS:
        if part.get(open_) is True and closed in part:  # as in draft 4
            part[open_] = part.pop(closed)
        _close_the_inner_bound(part, closed, open_, outwards)
        for keyword in (closed, open_):
            _allow_shorter_numbers(part, keyword, closed, outwards)


def _close_the_inner_bound(part: dict[str, Any], closed: str, open_: str, outwards: int) -> None:
    """It lets 0 through between an exclusive 0 and 0.5. So the bound moves in its 14th digit."""
    bound = _decimal(part.get(open_))
    if bound is None or bound * outwards > 0 or bound.adjusted() > _DIGITS - 2 or bound % 1:
        return
    moved = bound - outwards * Decimal(10) ** (len(str(abs(int(bound)))) - _DIGITS)
    other = _decimal(part.get(closed))
    del part[open_]
    if other is None or outwards * moved < outwards * other:
        part[closed] = float(moved)


def _allow_shorter_numbers(part: dict[str, Any], keyword: str, closed: str, outwards: int) -> None:
    """Under a maximum of 0.75 it does not let a number end at 0.7. So that is offered too."""
    bound = _decimal(part.get(keyword))
    if bound is None or bound * outwards <= 0 or not isinstance(part.get("allOf", []), list):
        return
    whole, _, fraction = f"{bound:f}".partition(".")
    shorter = {float(f"{whole}.{fraction[:digits]}") for digits in range(1, len(fraction))}
    if shorter and len(fraction) <= _DIGITS:
        options = [{keyword: part.pop(keyword)}, *({closed: value} for value in sorted(shorter))]
        marked = [option | {"title": _MADE_HERE} for option in options]
        part.setdefault("allOf", []).append({"anyOf": marked})


def _decimal(value: Any) -> Decimal | None:
    return Decimal(str(value)) if type(value) in (int, float) else None
