"""A file's CRC-32, worked out on several threads."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_PART_BYTES, _BLOCK_BYTES = 1 << 26, 1 << 20
_MOST_THREADS = 16
# Polynomials over GF(2), with the lowest power in the highest bit, as zlib has them.
_MODULUS, _ONE, _X_TO_THE_8 = 0xEDB88320, 1 << 31, 1 << 23


def size_and_crc32(path: Path) -> tuple[int, int]:
    with (
        path.open("rb") as file,
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool,
    ):
        size = os.fstat(file.fileno()).st_size

        def of_part(start: int) -> int:
            checksum, end = 0, min(start + _PART_BYTES, size)
            for offset in range(start, end, _BLOCK_BYTES):
                block = os.pread(file.fileno(), min(_BLOCK_BYTES, end - offset), offset)
                checksum = zlib.crc32(block, checksum)
            return _shifted(checksum, size - end)

        checksum = 0
        for part in pool.map(of_part, range(0, size, _PART_BYTES)):
            checksum ^= part
        return size, checksum


def _shifted(checksum: int, later_bytes: int) -> int:
    """What a part adds to the whole file's checksum. Python's zlib lacks crc32_combine."""
    power = _X_TO_THE_8
    while later_bytes:
        if later_bytes & 1:
            checksum = _product(checksum, power)
        power = _product(power, power)
        later_bytes >>= 1
    return checksum


def _product(a: int, b: int) -> int:
    product = 0
    for power in range(32):
        if a & (_ONE >> power):
            product ^= b
        b = (b >> 1) ^ _MODULUS if b & 1 else b >> 1
    return product
