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
    """Return the value of a `Size`, given the length of each named axis."""
    if isinstance(size, int):
        return size
    if isinstance(size, list):
        operation, *operands = size
        return OPERATIONS[operation](*(evaluate(operand, axes) for operand in operands))
    return axes[str(size)]


@dataclass(frozen=True)
class Access:
    """One kernel's read or write of one tensor."""

    tensor: str  # the name of an input or an output of the plan, or else empty
    item_bytes: int
    elements: object  # a Size. A kernel may touch fewer elements than the tensor has

    def bytes(self, axes: Mapping[str, int]) -> int:
        return self.item_bytes * evaluate(self.elements, axes)


@dataclass(frozen=True)
class Kernel:
    name: str
    stage: str
    layer: int | None  # the index of the model's layer that it belongs to
    reads: list[Access]
    writes: list[Access]

    def bytes(self, axes: Mapping[str, int]) -> int:
        """Return the bytes read and written. A kernel with nothing to write reads nothing."""
        written = sum(access.bytes(axes) for access in self.writes)
        if not written:  # as in a stage over no rows
            return 0
        return written + sum(access.bytes(axes) for access in self.reads)


KernelList = dict[str, list[Kernel]]  # by profile, in the order in which they are launched


def write_kernels(kernels: KernelList, path: Path) -> None:
    path.write_bytes(TypeAdapter(KernelList).dump_json(kernels))


def read_kernels(path: Path) -> KernelList:
    return TypeAdapter(KernelList).validate_json(path.read_bytes())
