"""One matrix as another tool quantized it, and the same numbers in the layout of our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from redraft.models.spec import QuantScheme
from redraft.plugins.quantized import BLOCK, pack_nibbles, unpack


@dataclass(frozen=True)
class Codes:
    """Weight [i, j] is (level [i, j] - zeros[i, g]) * scales[i, g], where g is groups[j]."""

    precision: str
    read: Callable[[], Tensor]  # the codes, as plugins.quantized lays them out
    scales: Tensor  # [out, groups], in fp32
    groups: Tensor  # [in]
    zeros: Tensor | None = None  # as `scales`, in signed levels

    @cached_property
    def order(self) -> Tensor:
        """Of the columns, which brings each group's together."""
        return self.groups.argsort(stable=True)

    @cached_property
    def form(self) -> QuantScheme | None:
        """None if its groups are of a size that no kernel has, or of several."""
        columns, count = len(self.groups), self.scales.shape[1]
        block, places = columns // count, torch.arange(columns)
        is_usual = count == 1 or (block >= BLOCK and block & (block - 1) == 0)
        if columns % BLOCK or not is_usual or not self.groups[self.order].equal(places // block):
            return None
        offsets = self.zeros is not None and bool(self.zeros.any())
        ordered = not self.order.equal(places)
        return QuantScheme(self.precision, block * (count > 1), offsets, ordered, published=True)

    def expanded(self) -> Tensor:
        return self._levels() * self.scales[:, self.groups]

    def in_form(self, form: QuantScheme) -> dict[str, Tensor]:
        """A QuantizedLinear's tensors. The form may have shorter blocks, or be int8 where this has
        four bits. Neither changes a weight."""
        columns, scales = len(self.groups), self.scales
        if form.precision != self.precision:
            factor = 2 if self.precision == "fp4" else 1  # whose levels are halves
            codes = (factor * self._levels()[:, self.order] + 128).to(torch.uint8)
            scales = scales / factor
        elif form.ordered and form.precision == "int4":
            codes = pack_nibbles(unpack(self.read(), "int4")[:, self.order] + 8)
        else:
            codes = self.read()[:, self.order] if form.ordered else self.read()
        found = {"scales": scales}
        if form.offsets:
            found["offsets"] = scales * (0 if self.zeros is None else -self.zeros)
        repeats = columns // (form.block or columns) // scales.shape[1]
        return {"codes": codes} | {k: x.repeat_interleave(repeats, 1) for k, x in found.items()}

    def _levels(self) -> Tensor:
        levels = unpack(self.read(), self.precision).float()
        return levels if self.zeros is None else levels - self.zeros[:, self.groups]
