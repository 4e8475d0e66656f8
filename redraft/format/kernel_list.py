"""A plan's kernels and the tensors that each one moves, as its folder keeps them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

# A number, an axis's name, or an operation and its operands, such as ["*", "batch", "nodes"].
Size = int | str | list["Size"]

OPERATIONS: dict[str, Callable[..., int]] = {
    "+": lambda *terms: sum(terms),
    "*": lambda *factors: math.prod(factors),
    "-": lambda a, b: a - b,
    "MUL_ADD": lambda a, b, c: a * b + c,
    "MAX": max,
    "MIN": min,
    "FLOOR_DIV": lambda a, b: a // b,
    "CEIL_DIV": lambda a, b: math.ceil(a / b),
    "BROADCAST_SIZE": lambda a, b: b if a == 1 else a,
}


def evaluate(size: object, axes: Mapping[str, int]) -> int:
    if isinstance(size, list):
        return OPERATIONS[size[0]](*(evaluate(part, axes) for part in size[1:]))
    return size if isinstance(size, int) else axes[str(size)]


@dataclass(frozen=True)
class Access:
    tensor: str  # the name of an input or an output of the plan, or else empty
    item_bytes: int
    elements: object  # a Size: those that are touched, which may be fewer than the tensor has

    def bytes(self, axes: Mapping[str, int]) -> int:
        return self.item_bytes * evaluate(self.elements, axes)


@dataclass(frozen=True)
class Kernel:
    name: str
    stage: str
    layer: int | None  # of the model
    reads: list[Access]
    writes: list[Access]

    def bytes(self, axes: Mapping[str, int]) -> int:
        """Zero if it has nothing to write, as in a stage over no rows."""
        written = sum(access.bytes(axes) for access in self.writes)
        return written and written + sum(access.bytes(axes) for access in self.reads)


KernelList = dict[str, list[Kernel]]  # by profile, in the order in which they are launched


def write_kernels(kernels: KernelList, path: Path) -> None:
    path.write_bytes(TypeAdapter(KernelList).dump_json(kernels))


def read_kernels(path: Path) -> KernelList:
    return TypeAdapter(KernelList).validate_json(path.read_bytes())
