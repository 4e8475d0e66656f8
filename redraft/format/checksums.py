"""A file's CRC-32, worked out on several threads."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PART_BYTES = 1 << 26  # that one thread takes at a time
_BLOCK_BYTES = 1 << 20  # that are read at a time
_MOST_THREADS = 16
# A CRC is a polynomial over GF(2). As in zlib, its lowest power is in the highest bit.
_MODULUS = 0xEDB88320
_ONE = 1 << 31
_X_TO_THE_8 = 1 << 23


def size_and_crc32(path: Path) -> tuple[int, int]:
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
        size = os.fstat(file.fileno()).st_size

        def contribution_of_part(start: int) -> int:
            end = min(start + _PART_BYTES, size)
            checksum = 0
            for offset in range(start, end, _BLOCK_BYTES):
                block = os.pread(file.fileno(), min(_BLOCK_BYTES, end - offset), offset)
                checksum = zlib.crc32(block, checksum)
            return _shift(checksum, later_bytes=size - end)

        checksum = 0
        for contribution in pool.map(contribution_of_part, range(0, size, _PART_BYTES)):
            checksum ^= contribution
        return size, checksum


def _shift(checksum: int, later_bytes: int) -> int:
    """Multiply a part's CRC by x ** (8 * later_bytes). The XOR of these is the whole file's CRC.

    zlib's crc32_combine does this, but Python does not expose it.
    """
    power = _X_TO_THE_8
    while later_bytes:
        if later_bytes & 1:
            checksum = _multiply(checksum, power)
        power = _multiply(power, power)
        later_bytes >>= 1
    return checksum


def _multiply(a: int, b: int) -> int:
    """Return the product of two polynomials, modulo CRC-32's."""
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ _MODULUS if b & 1 else b >> 1  # times x
    return product
