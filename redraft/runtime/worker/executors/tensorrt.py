"""A plan on standard TensorRT or on TensorRT-RTX, whose runtime APIs are nearly the same."""

import ctypes
import importlib
import mmap
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redraft import backends
from redraft.errors import BackendError, EngineError
from redraft.format.manifest import PLAN, RUNTIME_CACHE, Manifest
from redraft.runtime.worker.device import Gpu, address
from redraft.runtime.worker.executors.graphs import CapturedGraph, GraphCache
from redraft.runtime.worker.shapes import Bindings

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|could not be allocated", re.IGNORECASE)
RTX_RUNS_TO_CAPTURE = 2  # by its documentation, it replays a shape from the third run on


class TensorRTExecutor:
    def __init__(self, manifest: Manifest, folder: Path, device: Gpu) -> None:
        self._is_rtx = backends.RTX in manifest.libraries
        library = backends.RTX if self._is_rtx else backends.STANDARD
        self.trt = _import_tensorrt(library, folder)
        library_version = f"{library} {self.trt.__version__}"
        self.device = device
        self._signature = manifest.signature
        self._communicator = None
        if device.group is not None and manifest.ranks > 1:  # a draft model is not split
            self._communicator = _nccl_capsule(device.group.nccl_address())
        self._log = _error_log(self.trt)
        self._runtime = self._start_runtime(library_version)
        self.graphs: GraphCache | None = None
        # Only attention that reads its cache in place has such outputs, and it skips dead tiles.
        self.skips_padding = any(spec.role == "scratch" for spec in manifest.signature.outputs)
        self.machine = f"{device.name} with {library_version}"

        plan = folder / manifest.prefix / PLAN
        # TensorRT-RTX compiles kernels as it runs, and keeps them in its runtime cache.
        self._runtime_cache: Any = None
        self._runtime_cache_config: Any = None
        self._runtime_cache_path = plan.with_name(RUNTIME_CACHE)
        try:
            self._load(plan)
        except EngineError as cause:
            problem = (
                f"{library_version} cannot load {plan}, which was made by "
                f"{manifest.libraries[library]} for {', '.join(manifest.gpu_targets)}. {cause}"
            )
            if self._is_rtx and not backends.rtx_runs_on(backends.gpu_capability()):
                problem += f" For this GPU, first run {backends.INSTALL[backends.STANDARD]}."
            raise manifest.refusal(folder, problem) from None

    @staticmethod
    def open_device(folder: Path) -> Gpu:
        if backends.gpu_capability() is None:
            raise BackendError(
                f"{folder} is a TensorRT engine, and torch {torch.__version__} finds no NVIDIA GPU "
                "here. Run it on a machine with one, or rebuild it with --backend onnxruntime."
            )
        return Gpu()

    def launch(self, profile: str, tensors: Bindings) -> None:
        assert self.graphs is not None
        self.graphs.launch(profile, tensors)

    def close(self) -> None:
        self._save_runtime_cache()
        self.graphs = None

    def new_context(self, profile: str, *, rtx_captures: bool = False) -> "ExecutionContext":
        """Make an execution context for one optimisation profile.

        With `rtx_captures`, TensorRT-RTX captures and replays that context's CUDA graph itself.
        """
        config = self._runtime_config(rtx_captures)
        context = _check(self._log, self.engine.create_execution_context(config))
        if self._communicator:  # this call waits for the other ranks to make the same context
            _check(self._log, context.set_communicator(self._communicator))
        # More detail would slow each launch.
        context.nvtx_verbosity = self.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        profile_index = list(self._signature.profiles).index(profile)
        stream = self.device.stream_handle
        _check(self._log, context.set_optimization_profile_async(profile_index, stream))
        # The contexts never run at the same time, so they share their scratch memory.
        context.set_device_memory(address(self._scratch), len(self._scratch))
        _check(self._log, not self._log.errors)  # that call reports a failure only in the log
        return ExecutionContext(
            context,
            keep_alive=(config, self._runtime_cache, self._runtime_cache_config),
            input_names={spec.name for spec in self._signature.inputs},
            stream=stream,
            log=self._log,
        )

    def _start_runtime(self, library_version: str) -> Any:
        self._log.errors.clear()
        runtime = self.trt.Runtime(self._log)
        if self._log.errors:
            # A runtime that failed raises nothing, and would crash at its first use. Destroying it
            # crashes too, so it is kept alive for good.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(runtime))
            raise BackendError(
                f"{library_version} cannot start: {self._log.errors[0]} "
                "Check that the NVIDIA driver is new enough for it."
            )
        return runtime

    def _runtime_config(self, rtx_captures: bool) -> Any:
        """Return the settings of a new execution context."""
        trt = self.trt
        config = _check(self._log, self.engine.create_runtime_config())
        user_managed = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(user_managed)
        if not self._is_rtx:
            return config
        _check(self._log, config.set_runtime_cache(self._runtime_cache))
        if rtx_captures:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        else:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.DISABLED
        # TensorRT-RTX captures a shape only once it has compiled kernels for that shape, which by
        # default it does in the background. A request should not wait for that, but a warm-up
        # must. And the ranks of a split plan must all change kernels, and capture, together.
        specialization = trt.DynamicShapesKernelSpecializationStrategy
        is_preparing = self.graphs is not None and self.graphs.is_preparing
        if rtx_captures and (is_preparing or self._communicator):
            config.dynamic_shapes_kernel_specialization_strategy = specialization.EAGER
        elif self._communicator:
            config.dynamic_shapes_kernel_specialization_strategy = specialization.NONE
        return config

    def _launch_without_graph(self, profile: str, tensors: Bindings) -> None:
        self.contexts[profile].launch(tensors)

    def _capture(self, profile: str, tensors: Bindings) -> CapturedGraph:
        """Run a step, and return its graph.

        A graph holds its context's state, so each gets a new context that keeps its shapes.
        """
        context = self.new_context(profile, rtx_captures=self._is_rtx)
        context.launch(tensors)  # the step itself, and the warm-up that a capture needs
        # TensorRT-RTX swaps in faster kernels as it runs, so only it can tell when to capture.
        replay = context.enqueue if self._is_rtx else self.device.capture(context.enqueue)
        return CapturedGraph(replay, keep_alive=context)

    def _load(self, plan: Path) -> None:
        with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            self.engine = _check(self._log, self._runtime.deserialize_cuda_engine(data))
        scratch_bytes = max(self.engine.device_memory_size_v2, 1)
        self.device.scratch_bytes += scratch_bytes
        self._scratch = self.device.zeros([scratch_bytes], torch.uint8)
        if self._is_rtx:
            self._load_runtime_cache()
        self.contexts = {profile: self.new_context(profile) for profile in self._signature.profiles}
        self._save_runtime_cache()
        self.graphs = GraphCache(
            self.device,
            launch=self._launch_without_graph,
            capture=self._capture,
            runs_to_settle=RTX_RUNS_TO_CAPTURE if self._is_rtx else 1,
        )
        # A split plan's new context waits for the other ranks while it holds the GIL.
        self.graphs.captures_in_service = self._communicator is None

    def _load_runtime_cache(self) -> None:
        """A cache from another GPU, driver or version is turned down, and later replaced."""
        self._runtime_cache_config = self.engine.create_runtime_config()
        self._runtime_cache = self._runtime_cache_config.create_runtime_cache()
        with suppress(OSError):
            self._runtime_cache.deserialize(self._runtime_cache_path.read_bytes())
        self._log.errors.clear()

    def _save_runtime_cache(self) -> None:
        if self._runtime_cache is None:
            return
        serialized = self._runtime_cache.serialize()
        if serialized is None:
            return
        temporary = self._runtime_cache_path.with_name(f"{RUNTIME_CACHE}.{os.getpid()}")
        with suppress(OSError):  # a folder that cannot be written only makes each load slower
            try:
                temporary.write_bytes(serialized)
                temporary.replace(self._runtime_cache_path)
            finally:
                temporary.unlink(missing_ok=True)


class ExecutionContext:
    """Wraps TensorRT's execution context, and tells it only of the bindings that change."""

    def __init__(
        self, inner: Any, keep_alive: tuple[Any, ...], input_names: set[str], stream: int, log: Any
    ) -> None:
        """`keep_alive` has the objects that must outlive the context `inner`."""
        self.inner = inner
        self._keep_alive = keep_alive
        self._input_names = input_names
        self._stream = stream
        self._log = log
        self._bound: dict[str, Tensor] = {}

    def launch(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if self._bound.get(name) is not tensor:
                self._bound.pop(name, None)  # in case binding the new tensor fails half way
                if name in self._input_names:
                    _check(self._log, self.inner.set_input_shape(name, tuple(tensor.shape)))
                _check(self._log, self.inner.set_tensor_address(name, address(tensor)))
                self._bound[name] = tensor
        self.enqueue()

    def enqueue(self) -> None:
        """Launch the step with the tensors that were bound last."""
        _check(self._log, self.inner.execute_async_v3(self._stream))


def _check(log: Any, result: Any) -> Any:
    """Return the result of a call of TensorRT, or raise the error that it logged.

    TensorRT reports a failure by returning None or False.
    """
    errors = log.errors
    log.errors = []
    if result is None or result is False:
        if any(_OUT_OF_MEMORY.search(error) for error in errors):
            raise MemoryError(errors[0])
        raise EngineError(f"TensorRT says: {errors[0] if errors else 'nothing more'}")
    return result


def _nccl_capsule(communicator: int) -> object:
    """Wrap an NCCL communicator's address in the PyCapsule that TensorRT's bindings take."""
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
    )
    new_capsule = prototype(("PyCapsule_New", ctypes.pythonapi))
    return new_capsule(communicator, b"ncclComm_t", None)


def _import_tensorrt(library: str, folder: Path) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as cause:
        raise BackendError(
            f"{folder} needs {library}, which is not installed. Run {backends.INSTALL[library]}"
        ) from cause


@cache
def _error_log(trt: Any) -> Any:
    """Return the logger that collects TensorRT's errors in its list `errors`.

    TensorRT keeps the first logger that it is given, so there is only one, which lives for good.
    """

    class ErrorLog(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                self.errors.append(" ".join(message.split()))

    return ErrorLog()
