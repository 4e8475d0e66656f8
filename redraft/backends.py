"""What each back end can do, and which of them this machine can build for and run."""

import os
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from redraft.errors import BackendError

# The modules of the two libraries that compile and run a plan: standard TensorRT and TensorRT-RTX.
STANDARD = "tensorrt"
RTX = "tensorrt_rtx"
INSTALL = {STANDARD: "pip install 'redraft[tensorrt]'", RTX: "pip install 'redraft[rtx]'"}
RTX_TARGETS = ["sm_80", "sm_86", "sm_89", "sm_120", "sm_121"]
# By the controller that /proc/self/cgroup names, which is empty in version 2.
_CGROUP_LIMIT_FILES = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


@dataclass(frozen=True, kw_only=True)
class BackendTraits:
    """What one back end can do. Other code reads these fields, and never compares names."""

    name: str  # as --backend takes it and a manifest stores it
    title: str  # as messages spell it

    needs_onnx: bool  # the step is traced to an ONNX graph, and not run as a torch module
    compiles_plan: bool  # the ONNX graph is compiled to a TensorRT plan
    compiles_cpu_kernels: bool  # a build prepares the C kernels that the graph calls
    runs_on_cpu: bool
    runs_on_gpu: bool
    has_collectives: bool  # so a model can be split over several ranks

    dtypes: tuple[str, ...]  # of the activations, as --dtype names them
    precisions: tuple[str, ...]  # of the quantized weights that it can run
    has_int8_kernels: bool  # int8 weights are fast, and are not first expanded to 16 bits
    has_8_bit_block_scales: bool  # an int8 or fp8 matrix may have a scale for each block
    needs_positive_scales: bool
    rounds_inputs_to_int8: bool  # in every product with quantized weights
    rounds_inputs_to_fp8: bool  # in a product with fp8 weights
    # A step copies as many experts as its tokens could choose, and not only those that they do.
    gathers_experts: bool
    prefers_int8_drafter: bool  # so the bundled drafter is quantized by default


TENSORRT = BackendTraits(
    name="tensorrt",
    title="TensorRT",
    needs_onnx=True,
    compiles_plan=True,
    compiles_cpu_kernels=False,
    runs_on_cpu=False,
    runs_on_gpu=True,
    has_collectives=True,
    dtypes=("fp32", "fp16", "bf16"),
    precisions=("int8", "int4", "fp8", "fp4"),
    has_int8_kernels=False,
    has_8_bit_block_scales=False,
    needs_positive_scales=True,
    rounds_inputs_to_int8=False,
    rounds_inputs_to_fp8=True,
    gathers_experts=True,
    prefers_int8_drafter=False,
)
ONNX_RUNTIME = BackendTraits(
    name="onnxruntime",
    title="ONNX Runtime",
    needs_onnx=True,
    compiles_plan=False,
    compiles_cpu_kernels=True,
    runs_on_cpu=True,
    runs_on_gpu=False,
    has_collectives=False,
    dtypes=("fp32", "fp16"),
    precisions=("int8", "int4"),
    has_int8_kernels=True,
    has_8_bit_block_scales=True,
    needs_positive_scales=False,
    rounds_inputs_to_int8=True,
    rounds_inputs_to_fp8=False,
    gathers_experts=False,
    prefers_int8_drafter=True,
)
TORCH = BackendTraits(
    name="torch",
    title="torch",
    needs_onnx=False,
    compiles_plan=False,
    compiles_cpu_kernels=False,
    runs_on_cpu=True,
    runs_on_gpu=True,
    has_collectives=True,
    dtypes=("fp32", "fp16", "bf16"),
    precisions=("int8", "int4", "fp8", "fp4"),
    has_int8_kernels=True,
    has_8_bit_block_scales=True,
    needs_positive_scales=False,
    rounds_inputs_to_int8=False,
    rounds_inputs_to_fp8=False,
    gathers_experts=False,
    prefers_int8_drafter=False,
)
TRAITS = {traits.name: traits for traits in (TENSORRT, ONNX_RUNTIME, TORCH)}


class BackendChoice(NamedTuple):
    """The back end that a build will use."""

    backend: str
    for_gpu: bool
    library: str | None  # the TensorRT module that compiles the plan
    reason: str  # completes the sentence "Back end: torch in bf16, ..."
    in_place: bool = True  # whether a plan may try to read its cache in place
    replicas: int = 1  # the copies of the engine that will run on this machine

    @property
    def traits(self) -> BackendTraits:
        return TRAITS[self.backend]


def choose_backend(wanted: str) -> BackendChoice:
    """Resolve `auto` to what can run here. A back end that is named is taken or refused."""
    gpu = gpu_capability()
    if wanted == "auto":
        return _fastest_backend(gpu)
    traits = TRAITS[wanted]
    if not traits.compiles_plan:
        for_gpu = traits.runs_on_gpu and gpu is not None
        return BackendChoice(wanted, for_gpu=for_gpu, library=None, reason="as asked")
    library = _compiling_library(has_gpu=gpu is not None)
    reason = f"as asked, compiled by {library}"
    if library == RTX and gpu is not None and not rtx_runs_on(gpu):
        reason += f", whose plans are not made for this GPU. For it, run {INSTALL[STANDARD]}"
    return BackendChoice(wanted, for_gpu=True, library=library, reason=reason)


def _fastest_backend(gpu: tuple[int, int] | None) -> BackendChoice:
    if gpu is None:
        reason = "since torch finds no NVIDIA GPU"
        return BackendChoice(ONNX_RUNTIME.name, for_gpu=False, library=None, reason=reason)
    libraries = (STANDARD, RTX) if rtx_runs_on(gpu) else (STANDARD,)
    for library in libraries:
        if installed(library):
            reason = f"since there is a GPU, and {library} for it"
            return BackendChoice(TENSORRT.name, for_gpu=True, library=library, reason=reason)
    reason = "since there is a GPU, but no TensorRT for it"
    return BackendChoice(TORCH.name, for_gpu=True, library=None, reason=reason)


def _compiling_library(*, has_gpu: bool) -> str:
    """The installed TensorRT that can compile a plan on this machine."""
    if has_gpu and installed(STANDARD):
        return STANDARD
    if installed(RTX):
        return RTX
    if installed(STANDARD):
        raise BackendError(
            "Standard TensorRT compiles only on a GPU, and torch finds none. "
            f"TensorRT-RTX needs none: {INSTALL[RTX]}"
        )
    raise BackendError(
        f"TensorRT is not installed. Run {INSTALL[STANDARD]} for a data-centre GPU, or "
        f"{INSTALL[RTX]} for an RTX card or none; or use --backend onnxruntime."
    )


def gpu_capability() -> tuple[int, int] | None:
    """The compute capability of this machine's GPU, such as (8, 9), or None if it has no GPU."""
    import torch  # here, so that the traits can be read without loading torch

    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def gpu_target() -> str | None:
    """This machine's GPU, as --gpu-targets would name it."""
    gpu = gpu_capability()
    return _target_name(gpu) if gpu else None


def gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def gpu_memory(count: int = 1) -> int | None:
    """The bytes of the smallest of this machine's first `count` GPUs, or None if it has no GPU."""
    import torch

    devices = range(min(count, torch.cuda.device_count())) if torch.cuda.is_available() else ()
    sizes = [torch.cuda.get_device_properties(device).total_memory for device in devices]
    return min(sizes, default=None)


def gpu_lacks_bf16() -> bool:
    """Whether this machine has a GPU from before Ampere."""
    gpu = gpu_capability()
    return gpu is not None and gpu < (8, 0)


def rtx_runs_on(gpu: tuple[int, int] | None) -> bool:
    return gpu is not None and _target_name(gpu) in RTX_TARGETS


def _target_name(gpu: tuple[int, int]) -> str:
    major, minor = gpu
    return f"sm_{major}{minor}"


def host_memory() -> int:
    """This machine's physical memory in bytes, or its container's limit if that is less."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *cgroup_memory_limits()])


def cgroup_memory_limits(root: Path = Path("/")) -> list[int]:
    """The limits of this process's control group and of those above it, in cgroups v1 or v2."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    limits = []
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers not in _CGROUP_LIMIT_FILES:
            continue
        mount, name = _CGROUP_LIMIT_FILES[controllers]
        group = Path(path.lstrip("/"))
        # A container may see only its own group, mounted as the topmost.
        for ancestor in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or a limit of "max"
                limits.append(int((root / mount / ancestor / name).read_text()))
    return limits


def installed(module: str) -> bool:
    return find_spec(module) is not None
