"""Reading the matrices of GPTQ, AWQ, compressed-tensors, ModelOpt, FP8 and MXFP4 checkpoints."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from redraft.checkpoints.codes import Codes
from redraft.checkpoints.quantized_config import NVFP4_BLOCK, Quantization
from redraft.checkpoints.tensor_files import TensorFiles
from redraft.errors import CheckpointError
from redraft.plugins.ops.quantized import pack_nibbles

# The tensors that may stand for a module's matrix, by the last part of their names.
_PACKED_PARTS = ("qweight", "weight_packed", "weight_blocks")
_PARTS = (
    *_PACKED_PARTS,
    "weight",
    "qzeros",
    "scales",
    "g_idx",
    "weight_scales",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_g_idx",
    "weight_shape",
)
# The precision of a `weight` that has a byte for each code, by safetensors' or torch's dtype.
_BYTE_PRECISIONS = {
    "I8": "int8",
    "torch.int8": "int8",
    "F8_E4M3": "fp8",
    "torch.float8_e4m3fn": "fp8",
}
# The endings of the tensors that quantize activations and the cache. redraft does not use them.
_ACTIVATIONS = ("input", "output", "activation", "q", "k", "v", "kv")
ACTIVATION_SCALES = (
    *(f".{name}_{part}" for name in _ACTIVATIONS for part in ("scale", "zero_point")),
    ".k_bias",
    ".v_bias",
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # which nibble of a word holds each of its eight outputs
_MXFP4_BLOCK = 32  # weights, in 16 bytes
_MXFP4_EXPONENT_BIAS = 127

# A shape that a tensor must have. None allows any size, and a fraction matches no size.
_Shape = tuple[float | None, ...]


class QuantizedMatrix:
    """The stored tensors of one module, whose matrix is [rows, columns], or [out, in]."""

    def __init__(
        self, files: TensorFiles, module: str, shape: tuple[int, ...], config: Quantization
    ) -> None:
        self._files = files
        self._module = module
        self._config = config
        self._rows, self._columns = shape
        # The full name of each part that is stored.
        self.names = {
            part: f"{module}.{part}" for part in _PARTS if f"{module}.{part}" in files.stored
        }

    @staticmethod
    def is_in(files: TensorFiles, module: str) -> bool:
        """Whether the files hold this module's matrix as codes, and not as floats."""
        weight = files.stored.get(f"{module}.weight")
        if weight is not None:
            return weight.dtype in _BYTE_PRECISIONS or f"{module}.weight_scale_2" in files.stored
        return any(f"{module}.{part}" in files.stored for part in _PACKED_PARTS)

    def codes(self) -> Codes:
        """Check every shape, and read the scales and zero points. The codes are read on demand."""
        if "qweight" in self.names:
            return self._from_awq() if self._config.method == "awq" else self._from_gptq()
        if "weight_blocks" in self.names:
            return self._from_mxfp4()
        if "weight_packed" in self.names:
            return self._from_packed()
        if "weight_scale_2" in self.names:
            return self._from_nvfp4()
        return self._from_bytes()

    def _from_gptq(self) -> Codes:
        """qweight is [words of inputs, rows], and qzeros is [groups, words of rows]."""
        bits = self._detect_bits("qweight", lambda bits: (_words(self._columns, bits), self._rows))
        scales = self._read("scales", (None, self._rows)).t()
        zero_words = self._read("qzeros", (scales.shape[1], _words(self._rows, bits)))
        if self._stores_zero_minus_one(zero_words, bits):
            # One is added to whole words, because a zero point of 0 has borrowed from the next.
            zero_words = zero_words + (0x11111111 if bits == 4 else 0x01010101)
        zeros = _unpack_words(zero_words, bits)[:, : self._rows].t()

        def read() -> Tensor:
            return _unpack_words(self._read("qweight").t(), bits)[:, : self._columns]

        return self._integer_codes(bits, read, scales, zeros, group_index="g_idx")

    def _stores_zero_minus_one(self, zero_words: Tensor, bits: int) -> bool:
        """GPTQ v1 stores each zero point minus one, and v2 stores it as it is."""
        # Qwen3.5's official files claim v1, but follow v2.
        midpoint = 2 ** (bits - 1)
        if self._config.symmetric and (_unpack_words(zero_words, bits) == midpoint).all():
            return False
        return self._config.zeros_less_one

    def _from_awq(self) -> Codes:
        """qweight is [columns, words of rows], and qzeros is [groups, words of rows]."""
        self._check("qweight", (self._columns, self._rows / 8))
        scales = self._read("scales", (None, self._rows)).t()
        zeros = _unpack_awq(self._read("qzeros", (scales.shape[1], self._rows / 8)))

        def read() -> Tensor:
            return _unpack_awq(self._read("qweight"))

        return self._integer_codes(4, read, scales, zeros, group_index="g_idx")

    def _from_packed(self) -> Codes:
        """compressed-tensors' weight_packed is [rows, words of inputs]."""
        bits = self._detect_bits(
            "weight_packed", lambda bits: (self._rows, _words(self._columns, bits))
        )
        scales = self._read_per_row("weight_scale")
        zeros = None
        if "weight_zero_point" in self.names:
            shape = (_words(self._rows, bits), scales.shape[1])
            zero_words = self._read("weight_zero_point", shape)
            zeros = _unpack_words(zero_words.t(), bits).t()[: self._rows]

        def read() -> Tensor:
            return _unpack_words(self._read("weight_packed"), bits)[:, : self._columns]

        return self._integer_codes(bits, read, scales, zeros, group_index="weight_g_idx")

    def _from_bytes(self) -> Codes:
        """`weight` is [rows, columns], in int8 or fp8."""
        self._check("weight", (self._rows, self._columns))
        precision = _BYTE_PRECISIONS[self._files.stored[self.names["weight"]].dtype]
        # In spite of its name, the "inverse" scale is a factor too.
        scale_part = "weight_scale_inv" if "weight_scale_inv" in self.names else "weight_scale"
        scales = self._read_per_row(scale_part)
        zeros = None
        if "weight_zero_point" in self.names:
            zeros = self._read_per_row("weight_zero_point")

        def read() -> Tensor:
            codes = self._read("weight").view(torch.uint8)
            return codes ^ 0x80 if precision == "int8" else codes  # our int8 code is level + 128

        return Codes(precision, read, scales, self._groups(scales, "weight_g_idx"), zeros)

    def _from_mxfp4(self) -> Codes:
        """Each block of a row has its fp4 codes, and a power of two as its scale."""
        blocks = self._columns / _MXFP4_BLOCK
        self._check("weight_blocks", (self._rows, blocks, _MXFP4_BLOCK // 2))
        exponents = self._read("weight_scales", (self._rows, blocks))
        scales = torch.exp2(exponents.float() - _MXFP4_EXPONENT_BIAS)
        groups = torch.arange(self._columns) // _MXFP4_BLOCK
        return Codes("fp4", lambda: self._read("weight_blocks").flatten(1), scales, groups)

    def _from_nvfp4(self) -> Codes:
        """`weight` has fp4 codes. A block's scale is an fp8 number times the matrix's own scale."""
        self._check("weight", (self._rows, self._columns / 2))
        block_scales = self._read("weight_scale", (self._rows, self._columns / NVFP4_BLOCK))
        matrix_scale = self._read("weight_scale_2")
        if matrix_scale.numel() != 1:
            raise self._fault(f"has more than one value in {self.names['weight_scale_2']}")
        scales = block_scales.float() * matrix_scale.item()
        groups = torch.arange(self._columns) // NVFP4_BLOCK
        return Codes("fp4", lambda: self._read("weight").view(torch.uint8), scales, groups)

    def _integer_codes(
        self,
        bits: int,
        read: Callable[[], Tensor],
        scales: Tensor,
        zeros: Tensor | None,
        group_index: str,
    ) -> Codes:
        """Make Codes of unsigned integers. `read` gives [rows, columns], with a byte for each."""
        if self._columns % 2:
            raise self._fault(f"has an odd number of inputs in {self._module}")
        return Codes(
            precision=f"int{bits}",
            read=read if bits == 8 else lambda: pack_nibbles(read()),
            scales=scales.float(),
            groups=self._groups(scales, group_index),
            zeros=None if zeros is None else zeros.float() - 2 ** (bits - 1),
        )

    def _groups(self, scales: Tensor, group_index: str) -> Tensor:
        """Return each column's group: from the part `group_index`, or else in runs of one size."""
        group_count = scales.shape[1]
        if group_index in self.names:
            groups = self._read(group_index, (self._columns,)).long()
            if groups.max() >= 0:  # an index that is all negative was never filled in
                if groups.min() < 0 or groups.max() >= group_count:
                    name = self.names[group_index]
                    raise self._fault(f"has a group in {name} for which there is no scale")
                return groups
        return torch.arange(self._columns) // self._block_size(axis=1, count=group_count)

    def _read_per_row(self, part: str) -> Tensor:
        """Return [rows, groups], from one value for the tensor, or for each row, group or block."""
        values = self._read(part).float()
        block_rows = len(values) if values.dim() > 0 else 1
        rows_per_block = self._block_size(axis=0, count=block_rows)
        return values.reshape(block_rows, -1).repeat_interleave(rows_per_block, 0)[: self._rows]

    def _block_size(self, axis: int, count: int) -> int:
        """Return the size of a block, if `count` of them cover an axis. The last may be short."""
        length = self._rows if axis == 0 else self._columns
        candidates = [block[axis] for block in self._config.blocks]
        candidates.append(length // max(count, 1))
        for size in candidates:
            if size and math.ceil(length / size) == count:
                return size
        raise self._fault(f"has {count} scales for {length} weights in {self._module}")

    def _detect_bits(self, part: str, shape_for: Callable[[int], tuple[int, int]]) -> int:
        """Tell 8 bits from 4 by the part's shape, since a config may give some modules others."""
        stored_shape = self._files.stored[self.names[part]].shape
        bits = 8 if stored_shape == shape_for(8) else 4
        self._check(part, shape_for(bits))
        return bits

    def _read(self, part: str, shape: _Shape | None = None) -> Tensor:
        self._check(part, shape)
        return self._files.read(self.names[part])

    def _check(self, part: str, shape: _Shape | None) -> None:
        """Require that the part is stored, and that it has `shape` if one is given."""
        if part not in self.names:
            raise self._fault(f"lacks the tensor {self._module}.{part}")
        stored_shape = self._files.stored[self.names[part]].shape
        if shape is not None and not _matches(stored_shape, shape):
            raise self._fault(
                f"has {self.names[part]} of shape {list(stored_shape)}, which does not suit a "
                f"matrix of {[self._rows, self._columns]}"
            )

    def _fault(self, fault: str) -> CheckpointError:
        return CheckpointError(
            f"This {self._config.method} checkpoint {fault}. Check that config.json belongs to "
            "these weights, or download them again."
        )


def _matches(shape: tuple[int, ...], expected: _Shape) -> bool:
    if len(shape) != len(expected):
        return False
    return all(wanted in (size, None) for size, wanted in zip(shape, expected, strict=True))


def _words(values: int, bits: int) -> int:
    """Return the number of 32-bit words that hold so many values."""
    return math.ceil(values * bits / 32)


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    """[rows, words] of int32 -> [rows, values] of uint8. A word's lowest bits come first."""
    octets = words.int().contiguous().view(-1).view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return octets
    return torch.stack([octets & 0xF, octets >> 4], dim=-1).flatten(1)


def _unpack_awq(words: Tensor) -> Tensor:
    """[n, outputs / 8] of int32 -> [outputs, n] of uint8."""
    nibbles = _unpack_words(words, 4).unflatten(1, (-1, 8))
    return nibbles[:, :, _AWQ_ORDER].flatten(1).t()
