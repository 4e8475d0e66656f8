"""Specs: frozen records that say how to make a module, and that a manifest can store."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor, nn

from redraft.plugins.ops.int8_cache import SCALES

_KINDS: dict[str, type["Spec"]] = {}


class UnknownKind(LookupError):
    """A manifest names a spec that no imported module defines."""


@dataclass(frozen=True)
class Spec:
    """A subclass gives the `kind` that it is stored under: `class X(Spec, kind="x")`."""

    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            _KINDS[kind] = cls


class ModuleSpec(Spec):
    """The spec of a norm or an MLP."""

    def build(self, width: int) -> nn.Module:
        """The module, without weights, for inputs of this width."""
        raise NotImplementedError

    def split(self, ranks: int) -> "ModuleSpec":
        """One rank's part of an MLP."""
        raise NotImplementedError


class Indivisible(ValueError):
    """A model cannot be split over so many ranks. The message names the part at fault."""


def per_rank(count: int, ranks: int, what: str) -> int:
    """Divide `count` evenly among the ranks, or raise Indivisible, which names it as `what`."""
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
        """The elements that are stored for one head of one token. In int8 they include scales."""
        return self.head_size + SCALES if self.int8 else self.head_size

    def empty(self, like: Tensor, rows: int, capacity: int) -> Tensor:
        """A linear cache of zeros, with the dtype and the device of `like`."""
        return like.new_zeros(rows, self.heads, capacity, self.head_size)


@dataclass(frozen=True)
class QuantScheme(Spec, kind="form"):
    """How one matrix is quantized."""

    precision: str
    block: int = 0  # the weights that share a scale; 0 for a whole row
    offsets: bool = False  # each block has a zero point of its own
    ordered: bool = False  # the columns are stored in another order than the inputs'
    published: bool = False  # the codes come from the checkpoint, and not from our rounding


def to_json(value: Any) -> Any:
    """Turn specs into dicts that name their kind, and tuples into lists, at any depth."""
    if isinstance(value, Spec):
        stored = {field.name: to_json(getattr(value, field.name)) for field in fields(value)}
        return {"kind": value.kind, **stored}
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    return value


def from_json(value: Any) -> Any:
    """The inverse of `to_json`."""
    if isinstance(value, list):
        return tuple(from_json(item) for item in value)
    if not isinstance(value, dict):
        return value
    arguments = {name: from_json(item) for name, item in value.items()}
    kind = arguments.pop("kind")
    if kind not in _KINDS:
        raise UnknownKind(kind)
    return _KINDS[kind](**arguments)
