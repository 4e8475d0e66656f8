"""Which back ends this machine can build for, and which it can run."""

import os
from importlib.util import find_spec
from typing import NamedTuple

import torch

from redraft.errors import BackendError

STANDARD, RTX = "tensorrt", "tensorrt_rtx"
INSTALL = {STANDARD: "pip install 'redraft[tensorrt]'", RTX: "pip install 'redraft[rtx]'"}
RTX_TARGETS = ["sm_80", "sm_86", "sm_89", "sm_120", "sm_121"]


class BackendChoice(NamedTuple):
    backend: str
    for_gpu: bool
    library: str | None  # the TensorRT module that compiles the plan
    reason: str
    in_place: bool = True  # whether a plan may try to read its cache in place


def gpu_capability() -> tuple[int, int] | None:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def gpu_target() -> str | None:
    """This machine's GPU, as --gpu-targets would name it."""
    gpu = gpu_capability()
    return f"sm_{gpu[0]}{gpu[1]}" if gpu else None


def gpu_lacks_bf16() -> bool:
    gpu = gpu_capability()
    return gpu is not None and gpu < (8, 0)


def rtx_runs_on(gpu: tuple[int, int] | None) -> bool:
    return gpu is not None and f"sm_{gpu[0]}{gpu[1]}" in RTX_TARGETS


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def installed(module: str) -> bool:
    return find_spec(module) is not None


def choose_backend(wanted: str) -> BackendChoice:
    """Resolve `auto` to what can run here. A back end that is named is taken or refused."""
    gpu = gpu_capability()
    if wanted == "tensorrt":
        library = _compiling_library(gpu is not None)
        reason = f"as asked, compiled by {library}"
        if library == RTX and gpu is not None and not rtx_runs_on(gpu):
            reason += f", whose plans are not made for this GPU. For it, run {INSTALL[STANDARD]}"
        return BackendChoice(wanted, True, library, reason)
    if wanted != "auto":
        return BackendChoice(wanted, wanted == "torch" and gpu is not None, None, "as asked")
    if gpu is None:
        return BackendChoice("onnxruntime", False, None, "since torch finds no NVIDIA GPU")
    for library, runs in ((STANDARD, True), (RTX, rtx_runs_on(gpu))):
        if runs and installed(library):
            return BackendChoice(
                "tensorrt", True, library, f"since there is a GPU, and {library} for it"
            )
    return BackendChoice("torch", True, None, "since there is a GPU, but no TensorRT for it")


def _compiling_library(has_gpu: bool) -> str:
    for library in (STANDARD, RTX) if has_gpu else (RTX,):
        if installed(library):
            return library
    if installed(STANDARD):
        raise BackendError(
            "Standard TensorRT compiles only on a GPU, and torch finds none. "
            f"TensorRT-RTX needs none: {INSTALL[RTX]}"
        )
    raise BackendError(
        f"TensorRT is not installed. Run {INSTALL[STANDARD]} for a data-centre GPU, or "
        f"{INSTALL[RTX]} for an RTX card or none; or use --backend onnxruntime."
    )
