"""Compiling the kernels for this processor, once, and putting them into a graph that has them."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch

from redraft.format.paths import cache_folder, keep_in_cache
from redraft.plugins import KERNEL_DOMAIN

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw")
FLAGS = {"VNNI": (*_AVX512, "-mavx512vnni"), "AVX512": _AVX512, "AVX2": _AVX2, "NEON": ()}
_FILE_FORMAT = 2  # in a file's name, so that releases which share a cache leave each other's alone
_COMMON = (
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fPIC",
    "-fvisibility=hidden",
    "-shared",
)
SOURCES = Path(__file__).parent


class Unavailable(Exception):
    """Says why, and what would mend it."""


def instruction_set() -> str:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "NEON"
    found = torch.backends.cpu.get_cpu_capability()
    return "VNNI" if found == "AVX512" and torch.cpu._is_vnni_supported() else found


def library() -> Path:
    if (instructions := instruction_set()) not in FLAGS:
        raise Unavailable(f"this processor has none of {', '.join(FLAGS)}.")
    flags = (*_COMMON, *FLAGS[instructions])
    digest = hashlib.sha256(
        repr((_FILE_FORMAT, flags, platform.machine(), platform.libc_ver())).encode()
    )
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    path = cache_folder() / f"kernels-{digest.hexdigest()[:16]}.so"
    if _is_whole(path):
        return path
    try:
        return _compiled(path, flags)
    except OSError as cause:
        raise Unavailable(f"they cannot be written ({cause}). Name a folder in TMPDIR.") from None


def _compiled(path: Path, flags: tuple[str, ...]) -> Path:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    partial = Path(_scratch().name) / path.name
    command = [*compiler, *flags, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(partial), "-lm"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        remedy = "Install gcc or clang, or name one in CC."
        raise Unavailable(f"there is no C compiler ({compiler[0]}). {remedy}") from None
    if done.returncode:
        reason = next((line for line in done.stderr.splitlines() if "error" in line), "no reason")
        raise Unavailable(f"{compiler[0]} failed ({reason}). Name another compiler in CC.")
    code = partial.read_bytes()
    return path if keep_in_cache(path, code + hashlib.sha256(code).digest()) else partial


def _is_whole(path: Path) -> bool:
    """Loading a damaged library would end the process, so each ends with its own checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    checksum_size = hashlib.sha256().digest_size
    return hashlib.sha256(content[:-checksum_size]).digest() == content[-checksum_size:]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process, which may have to load the library from there."""
    return tempfile.TemporaryDirectory()


def has_kernels(model: Any) -> bool:
    return any(function.domain == KERNEL_DOMAIN for function in model.functions)


def use_kernels(model: Any) -> None:
    """Each such node calls a function of standard ops, whose name begins with its kernel's."""
    del model.functions[:]
    for node in model.graph.node:
        if node.domain == KERNEL_DOMAIN:
            node.op_type = node.op_type.partition("_")[0]
