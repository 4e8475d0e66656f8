"""Compiling the C kernels for this processor, once, and making a graph call them."""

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

SOURCES = Path(__file__).parent
COMMON_FLAGS = (
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=fast",
    "-fPIC",
    "-fvisibility=hidden",
)
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw")
# The compiler's flags for each instruction set that the kernels support.
FLAGS = {
    "VNNI": (*_AVX512, "-mavx512vnni"),
    "AVX512": _AVX512,
    "AVX2": _AVX2,
    "DOTPROD": ("-march=armv8.2-a+dotprod",),
    "NEON": (),
}
_CPU_INFO = Path("/proc/cpuinfo")
# It goes into a library's name, so that releases which share a cache leave each other's alone.
_FILE_FORMAT = 2


class KernelsUnavailable(Exception):
    """The kernels cannot be compiled here. The message gives the cause and the remedy."""


def instruction_set() -> str:
    """The best one that this processor has. It may be none of those in FLAGS."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        # Apple's compiler needs no flag for the dot product, and its systems have no such file.
        has_dot_product = _CPU_INFO.exists() and "asimddp" in _CPU_INFO.read_text().split()
        return "DOTPROD" if has_dot_product else "NEON"
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and torch.cpu._is_vnni_supported():
        return "VNNI"
    return capability


def library() -> Path:
    """The kernels' shared library. It is compiled unless the cache has it."""
    instructions = instruction_set()
    if instructions not in FLAGS:
        raise KernelsUnavailable(f"this processor has none of {', '.join(FLAGS)}.")
    flags = (*COMMON_FLAGS, "-shared", *FLAGS[instructions])
    path = _cache_path(flags)
    if _is_intact(path):
        return path
    try:
        return _compile(path, flags)
    except OSError as cause:
        raise KernelsUnavailable(
            f"they cannot be written ({cause}). Name a folder in TMPDIR."
        ) from None


def _cache_path(flags: tuple[str, ...]) -> Path:
    """The library's name is a hash of the flags, the platform and the sources."""
    settings = (_FILE_FORMAT, flags, platform.machine(), platform.libc_ver())
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return cache_folder() / f"kernels-{digest.hexdigest()[:16]}.so"


def _compile(cache_path: Path, flags: tuple[str, ...]) -> Path:
    """Return `cache_path`, or the library's temporary path if the cache cannot be written."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    sources = [str(source) for source in sorted(SOURCES.glob("*.c"))]
    scratch_path = Path(_scratch().name) / cache_path.name
    command = [*compiler, *flags, *sources, "-o", str(scratch_path), "-lm"]
    try:
        process = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        remedy = "Install gcc or clang, or name one in CC."
        raise KernelsUnavailable(f"there is no C compiler ({compiler[0]}). {remedy}") from None
    if process.returncode:
        errors = [line for line in process.stderr.splitlines() if "error" in line]
        reason = errors[0] if errors else "no reason"
        raise KernelsUnavailable(f"{compiler[0]} failed ({reason}). Name another compiler in CC.")
    binary = scratch_path.read_bytes()
    is_cached = keep_in_cache(cache_path, binary + hashlib.sha256(binary).digest())
    return cache_path if is_cached else scratch_path


def _is_intact(path: Path) -> bool:
    """Loading a damaged library would end the process, so each ends with its own checksum."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    checksum_size = hashlib.sha256().digest_size
    return hashlib.sha256(content[:-checksum_size]).digest() == content[-checksum_size:]


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process, which may have to load the library from there."""
    return tempfile.TemporaryDirectory()


def has_kernels(model: Any) -> bool:
    """Whether an ONNX ModelProto has nodes that the kernels can run."""
    return any(function.domain == KERNEL_DOMAIN for function in model.functions)


def use_kernels(model: Any) -> None:
    """Make those nodes of an ONNX ModelProto call the kernels.

    As it is stored, each calls a fallback function of standard ops, named "<kernel>_<variant>".
    """
    del model.functions[:]
    for node in model.graph.node:
        if node.domain == KERNEL_DOMAIN:
            node.op_type = node.op_type.partition("_")[0]
