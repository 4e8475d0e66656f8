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
from redraft.runtime.worker.executors.graphs import Graph, GraphCache
from redraft.runtime.worker.shapes import Bindings

_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|could not be allocated", re.IGNORECASE)
RTX_RUNS_TO_CAPTURE = 2  # by its documentation, it replays a shape from the third run on


class TensorRTExecutor:
    def __init__(self, manifest: Manifest, folder: Path, device: Gpu) -> None:
        library = backends.RTX if backends.RTX in manifest.libraries else backends.STANDARD
        self.trt = trt = _import_tensorrt(library, folder)
        self.device, self._signature = device, manifest.signature
        group = device.group if manifest.ranks > 1 else None  # a draft model is not split
        self._communicator = _capsule(group.nccl_address()) if group else None
        self._log = _error_log(trt)
        self._log.errors.clear()
        self._runtime = trt.Runtime(self._log)
        if self._log.errors:  # it raises nothing, and would crash at its first use
            # Destroying it crashes too, so it is kept alive for good.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._runtime))
            raise BackendError(
                f"{library} {trt.__version__} cannot start: {self._log.errors[0]} "
                "Check that the NVIDIA driver is new enough for it."
            )
        plan = folder / manifest.prefix / PLAN
        self.graphs: GraphCache | None = None
        self.machine = f"{device.name} with {library} {trt.__version__}"
        self._kernels: Any = None  # TensorRT-RTX's runtime cache
        self._kernels_config: Any = None
        self._kernels_path = plan.with_name(RUNTIME_CACHE)
        try:
            self._load(plan, is_rtx=library == backends.RTX)
        except EngineError as cause:
            problem = (
                f"{library} {trt.__version__} cannot load {plan}, which was made by "
                f"{manifest.libraries[library]} for {', '.join(manifest.gpu_targets)}. {cause}"
            )
            if library == backends.RTX and not backends.rtx_runs_on(backends.gpu_capability()):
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
        self._save_kernels()
        self.graphs = None

    def new_context(self, profile: str, *, own_graphs: bool = False) -> "Context":
        """The contexts never run at the same time, so they share their scratch memory."""
        trt, config = self.trt, _check(self._log, self.engine.create_runtime_config())
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config.set_execution_context_allocation_strategy(strategy)
        if self._kernels is not None:
            _check(self._log, config.set_runtime_cache(self._kernels))
            graphs = trt.CudaGraphStrategy
            config.cuda_graph_strategy = (
                graphs.WHOLE_GRAPH_CAPTURE if own_graphs else graphs.DISABLED
            )
            # It captures a shape only once that shape's kernels are compiled, by default in the
            # background. A request should not wait for that, but a warm-up must.
            # Nor may ranks change kernels, or capture, each at a time of its own.
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            is_preparing = self.graphs is not None and self.graphs.is_preparing
            if own_graphs and (is_preparing or self._communicator):
                config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
            elif self._communicator:
                config.dynamic_shapes_kernel_specialization_strategy = strategies.NONE
        context = _check(self._log, self.engine.create_execution_context(config))
        if self._communicator:  # this call waits for the other ranks to make the same context
            _check(self._log, context.set_communicator(self._communicator))
        context.nvtx_verbosity = trt.ProfilingVerbosity.LAYER_NAMES_ONLY  # more slows each launch
        index, stream = list(self._signature.profiles).index(profile), self.device.stream_handle
        _check(self._log, context.set_optimization_profile_async(index, stream))
        context.set_device_memory(address(self._scratch), len(self._scratch))
        _check(self._log, not self._log.errors)  # that call returns nothing
        inputs = {spec.name for spec in self._signature.inputs}
        return Context(
            context, (config, self._kernels, self._kernels_config), inputs, stream, self._log
        )

    def _launch_without_graph(self, profile: str, tensors: Bindings) -> None:
        self.contexts[profile].launch(tensors)

    def _capture(self, profile: str, tensors: Bindings) -> Graph:
        """A graph holds its context's state, so that context must keep its shapes for good."""
        # TensorRT-RTX swaps in faster kernels as it runs, so only it can tell when to capture.
        is_rtx = self._kernels is not None
        context = self.new_context(profile, own_graphs=is_rtx)
        context.launch(tensors)  # the step itself, and the warm-up that a capture needs
        return Graph(context.enqueue if is_rtx else self.device.capture(context.enqueue), context)

    def _load(self, plan: Path, *, is_rtx: bool) -> None:
        with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            self.engine = _check(self._log, self._runtime.deserialize_cuda_engine(data))
        scratch_bytes = max(self.engine.device_memory_size_v2, 1)
        self.device.scratch_bytes += scratch_bytes
        self._scratch = self.device.zeros([scratch_bytes], torch.uint8)
        if is_rtx:
            self._load_kernels()
        self.contexts = {profile: self.new_context(profile) for profile in self._signature.profiles}
        self._save_kernels()
        runs = RTX_RUNS_TO_CAPTURE if is_rtx else 1
        self.graphs = GraphCache(self.device, self._launch_without_graph, self._capture, runs)
        # A split plan's new context waits for the other ranks with the interpreter's lock held.
        self.graphs.captures_in_service = self._communicator is None

    def _load_kernels(self) -> None:
        """A cache from another GPU, driver or version is turned down, and later replaced."""
        self._kernels_config = self.engine.create_runtime_config()
        self._kernels = self._kernels_config.create_runtime_cache()
        with suppress(OSError):
            self._kernels.deserialize(self._kernels_path.read_bytes())
        self._log.errors.clear()

    def _save_kernels(self) -> None:
        if self._kernels is None or (blob := self._kernels.serialize()) is None:
            return
        partial = self._kernels_path.with_name(f"{RUNTIME_CACHE}.{os.getpid()}")
        with suppress(OSError):  # a folder that cannot be written only makes each load slower
            try:
                partial.write_bytes(blob)
                partial.replace(self._kernels_path)
            finally:
                partial.unlink(missing_ok=True)


class Context:
    """An execution context, which is told only of the bindings that change."""

    def __init__(
        self, inner: Any, needs: tuple[Any, ...], inputs: set[str], stream: int, log: Any
    ) -> None:
        self.inner, self._needs = inner, needs  # which must outlive it
        self._inputs, self._stream, self._log = inputs, stream, log
        self._bound: dict[str, Tensor] = {}

    def launch(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if self._bound.get(name) is not tensor:
                self._bound.pop(name, None)
                if name in self._inputs:
                    _check(self._log, self.inner.set_input_shape(name, tuple(tensor.shape)))
                _check(self._log, self.inner.set_tensor_address(name, address(tensor)))
                self._bound[name] = tensor
        self.enqueue()

    def enqueue(self) -> None:
        _check(self._log, self.inner.execute_async_v3(self._stream))


def _check(log: Any, result: Any) -> Any:
    """TensorRT reports a failure by returning None or False, and logs the cause."""
    errors, log.errors = log.errors, []
    if result is None or result is False:
        if any(map(_OUT_OF_MEMORY.search, errors)):
            raise MemoryError(errors[0])
        raise EngineError(f"TensorRT says: {errors[0] if errors else 'nothing more'}")
    return result


def _capsule(communicator: int) -> object:
    types = (ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    new = ctypes.PYFUNCTYPE(*types)(("PyCapsule_New", ctypes.pythonapi))
    return new(communicator, b"ncclComm_t", None)


def _import_tensorrt(library: str, folder: Path) -> Any:
    try:
        return importlib.import_module(library)
    except ImportError as cause:
        raise BackendError(
            f"{folder} needs {library}, which is not installed. Run {backends.INSTALL[library]}"
        ) from cause


@cache
def _error_log(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, so there is one, which lives for good."""

    class ErrorLog(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                self.errors.append(" ".join(message.split()))

    return ErrorLog()
