"""One matrix as another tool quantized it, and the same numbers in the layout of our kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from redraft.checkpoints.quantized_config import NVFP4_BLOCK
from redraft.models.spec import QuantScheme
from redraft.plugins.ops.quantized import BLOCK, pack_nibbles, unpack


@dataclass(frozen=True)
class Codes:
    """A quantized matrix, whatever tool wrote it.

    Weight [i, j] is (level[i, j] - zeros[i, g]) * scales[i, g], where g is groups[j], and a level
    is the signed number that a code stands for.
    """

    precision: str  # "int4", "int8", "fp4" or "fp8"
    read: Callable[[], Tensor]  # loads the codes, in the layout of plugins.ops.quantized
    scales: Tensor  # [out, groups], in fp32
    groups: Tensor  # [in]
    zeros: Tensor | None = None  # [out, groups], in levels

    @cached_property
    def order(self) -> Tensor:
        """The order of the columns that brings each group's together."""
        return self.groups.argsort(stable=True)

    @cached_property
    def scheme(self) -> QuantScheme | None:
        """The scheme in which our kernels can use these codes.

        It is None if the groups differ in size, or are of a size that no kernel has.
        """
        columns = len(self.groups)
        group_count = self.scales.shape[1]
        group_size = columns // group_count
        is_per_row = group_count == 1
        least_size = NVFP4_BLOCK if self.precision == "fp4" else BLOCK
        has_kernel = is_per_row or (group_size >= least_size and group_size.bit_count() == 1)
        if columns % BLOCK or not has_kernel:
            return None
        positions = torch.arange(columns)
        if not self.groups[self.order].equal(positions // group_size):
            return None
        return QuantScheme(
            self.precision,
            block=0 if is_per_row else group_size,
            offsets=self.zeros is not None and bool(self.zeros.any()),
            ordered=not self.order.equal(positions),
            published=True,
        )

    def expanded(self) -> Tensor:
        """Return the matrix in fp32."""
        return self._levels() * self.scales[:, self.groups]

    def in_scheme(self, scheme: QuantScheme) -> dict[str, Tensor]:
        """Return the tensors of a QuantizedLinear in `scheme` that has exactly these weights.

        The scheme may have shorter blocks than these codes, or be int8 where they have four bits.
        """
        scales = self.scales
        if scheme.precision != self.precision:
            factor = 2 if self.precision == "fp4" else 1  # fp4's levels are multiples of a half
            codes = (factor * self._levels()[:, self.order] + 128).to(torch.uint8)
            scales = scales / factor
        elif not scheme.ordered:
            codes = self.read()
        elif scheme.precision == "int4":
            codes = pack_nibbles(unpack(self.read(), "int4")[:, self.order] + 8)
        else:
            codes = self.read()[:, self.order]

        block_count = len(self.groups) // scheme.block if scheme.block else 1
        blocks_per_group = block_count // scales.shape[1]
        tensors = {"codes": codes, "scales": scales.repeat_interleave(blocks_per_group, dim=1)}
        if scheme.offsets:
            offsets = torch.zeros_like(scales) if self.zeros is None else scales * -self.zeros
            tensors["offsets"] = offsets.repeat_interleave(blocks_per_group, dim=1)
        return tensors

    def _levels(self) -> Tensor:
        """Return the levels less their zero points, [out, in]."""
        levels = unpack(self.read(), self.precision).float()
        return levels if self.zeros is None else levels - self.zeros[:, self.groups]
