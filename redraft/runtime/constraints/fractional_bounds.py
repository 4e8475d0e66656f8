"""Two faults of llguidance's at the bounds of a number, and the rewrites that avoid them."""

from decimal import Decimal
from typing import Any

from redraft.runtime.constraints.schema_parts import (
    LOWER,
    UPPER,
    BoundSide,
    GeneratedSchema,
    Schema,
    is_number,
)

_DIGITS = 14  # that a double holds, with one to spare


def rewrite_fractional_bounds(schema: Schema) -> None:
    """Rewrite in place the bounds of a subschema that may be a number with a fraction."""
    if schema.get("type") == "integer":
        return
    for side in (LOWER, UPPER):
        # In draft 4, the exclusive keyword is a flag on the inclusive one.
        if schema.get(side.exclusive) is True and side.inclusive in schema:
            schema[side.exclusive] = schema.pop(side.inclusive)
        _make_inner_bound_inclusive(schema, side)
        for keyword in side.keywords:
            _allow_shorter_numbers(schema, keyword, side)


def _make_inner_bound_inclusive(schema: Schema, side: BoundSide) -> None:
    """llguidance lets 0 through between an exclusive 0 and 0.5.

    So a whole, exclusive bound on the side nearer to zero becomes an inclusive one, which lies
    within it by one in the 14th digit.
    """
    bound = _as_decimal(schema.get(side.exclusive))
    if bound is None or _faces_away_from_zero(bound, side):
        return
    has_spare_digits = bound.adjusted() <= _DIGITS - 2
    if not has_spare_digits or bound % 1 != 0:
        return
    whole_digits = len(str(abs(int(bound))))
    moved = bound - side.outward * Decimal(10) ** (whole_digits - _DIGITS)
    del schema[side.exclusive]
    inclusive = _as_decimal(schema.get(side.inclusive))
    is_tighter = inclusive is None or side.outward * moved < side.outward * inclusive
    if is_tighter:
        schema[side.inclusive] = float(moved)


def _allow_shorter_numbers(schema: Schema, keyword: str, side: BoundSide) -> None:
    """Under a maximum of 0.75, llguidance does not let a number end at 0.7.

    So the bound becomes a choice between itself and each of its shorter forms.
    """
    bound = _as_decimal(schema.get(keyword))
    if bound is None or not _faces_away_from_zero(bound, side):
        return
    if not isinstance(schema.get("allOf", []), list):
        return  # llguidance will refuse it
    whole, _, fraction = f"{bound:f}".partition(".")
    if not 2 <= len(fraction) <= _DIGITS:
        return
    shorter_bounds = {float(f"{whole}.{fraction[:digits]}") for digits in range(1, len(fraction))}
    options = [GeneratedSchema({keyword: schema.pop(keyword)})]
    options += [GeneratedSchema({side.inclusive: shorter}) for shorter in sorted(shorter_bounds)]
    schema.setdefault("allOf", []).append({"anyOf": options})


def _faces_away_from_zero(bound: Decimal, side: BoundSide) -> bool:
    """Whether it is a positive maximum or a negative minimum."""
    return bound * side.outward > 0


def _as_decimal(value: Any) -> Decimal | None:
    """None for a value that is no number."""
    return Decimal(str(value)) if is_number(value) else None
