"""What the cache's managers know of a request, and how much two requests have in common."""

import hashlib
from typing import Protocol

_STRIDE = 128  # tokens that are compared at once, which Python does far faster than one by one


class CacheHolder(Protocol):
    tokens: list[int]
    prompt_length: int
    cached: int
    shareable: int  # how many of its cached tokens later requests may reuse
    blocks: list[int]
    salt: bytes  # only requests with the same one share anything


def common_prefix(first: list[int], second: list[int]) -> int:
    """How many tokens both begin with."""
    most = min(len(first), len(second))
    length = 0
    while length < most and first[length : length + _STRIDE] == second[length : length + _STRIDE]:
        length += _STRIDE
    while length < most and first[length] == second[length]:
        length += 1
    return min(length, most)


def salt_of(text: str | None) -> bytes:
    """It is longer than a block's hash, so no choice of text can make it pass for one."""
    return hashlib.sha512(text.encode(errors="surrogatepass")).digest() if text else b""
