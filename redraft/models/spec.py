"""Specs: frozen records that say how to make a module, and that a manifest can store."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor, nn

from redraft.plugins.int8_cache import SCALES

_KINDS: dict[str, type["Spec"]] = {}


class UnknownKind(LookupError):
    """A manifest names a spec that no imported module defines."""


@dataclass(frozen=True)
class Spec:
    """A subclass gives the `kind` that it is stored under: `class X(Spec, kind="x")`."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, _KINDS[kind] = kind, cls


class ModuleSpec(Spec):
    """Of a norm or an MLP."""

    def build(self, width: int) -> nn.Module:
        """The module, without weights, for inputs of this width."""
        raise NotImplementedError

    def split(self, ranks: int) -> "ModuleSpec":
        """One rank's part of an MLP."""
        raise NotImplementedError


class Indivisible(ValueError):
    """Names what cannot be split over so many ranks."""


def part_of(count: int, ranks: int, what: str) -> int:
    if count % ranks:
        raise Indivisible(f"its {count:,} {what}")
    return count // ranks


@dataclass(frozen=True)
class CacheSpec:
    """What a layer or a drafter stores for each token.

    A step writes a slot for every node. The runtime then moves the accepted path's slots up behind
    the cached tokens, so the module sees only the text, whatever was drafted.
    """

    heads: int  # the keys' and the values' together
    head_size: int
    int8: bool = False

    @property
    def slot_size(self) -> int:
        """What is stored for one head of one token."""
        return self.head_size + SCALES * self.int8

    def empty(self, like: Tensor, rows: int, capacity: int) -> Tensor:
        return like.new_zeros(rows, self.heads, capacity, self.head_size)


@dataclass(frozen=True)
class QuantScheme(Spec, kind="form"):
    """How one matrix is quantized."""

    precision: str
    block: int = 0  # the weights that share a scale; 0 for a whole row
    offsets: bool = False  # each block has a zero point of its own
    ordered: bool = False  # the columns are stored in another order than the inputs'
    published: bool = False  # the codes are the checkpoint's own


def to_json(value: Any) -> Any:
    if isinstance(value, Spec):
        own = {field.name: to_json(getattr(value, field.name)) for field in fields(value)}
        return {"kind": value.kind, **own}
    return [*map(to_json, value)] if isinstance(value, tuple) else value


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return tuple(map(from_json, value)) if isinstance(value, list) else value
    own = {name: from_json(item) for name, item in value.items()}
    if (kind := own.pop("kind")) not in _KINDS:
        raise UnknownKind(kind)
    return _KINDS[kind](**own)
