"""A plan on standard TensorRT or on TensorRT-RTX, whose runtime APIs are the same."""

import ctypes
import importlib
import mmap
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from redraft import backends
from redraft.errors import BackendError, EngineError
from redraft.manifest import PLAN, Manifest
from redraft.runtime.device import Gpu, address


class TensorRTExecutor:
    def __init__(self, manifest: Manifest, folder: Path) -> None:
        library = backends.RTX if backends.RTX in manifest.libraries else backends.STANDARD
        trt = _import_tensorrt(library, folder)
        self.device = Gpu()
        self._inputs = {spec.name for spec in manifest.signature.inputs}
        self._log = _error_log(trt)
        self._log.errors.clear()
        with self.device.scope():
            self._runtime = trt.Runtime(self._log)
            if self._log.errors:  # it raises nothing, and would crash at its first use
                # Destroying it crashes too, so it is kept alive for good.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._runtime))
                raise BackendError(
                    f"{library} {trt.__version__} cannot start: {self._log.errors[0]} "
                    "Check that the NVIDIA driver is new enough for it."
                )
            try:
                self._load(trt, folder / PLAN, list(manifest.signature.profiles))
            except EngineError as cause:
                problem = (
                    f"{library} {trt.__version__} cannot load {folder / PLAN}, which was made by "
                    f"{manifest.libraries[library]} for {', '.join(manifest.gpu_targets)}. {cause}"
                )
                if library == backends.RTX and not backends.rtx_runs_on(backends.gpu_capability()):
                    problem += f" For this GPU, first run {backends.INSTALL[backends.STANDARD]}."
                raise manifest.refusal(folder, problem) from None
        self._bound: dict[str, dict[str, Tensor]] = {profile: {} for profile in self._contexts}

    def launch(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        context, bound = self._contexts[profile], self._bound[profile]
        for name, tensor in tensors.items():
            if bound.get(name) is not tensor:
                bound.pop(name, None)
                if name in self._inputs:
                    self._check(context.set_input_shape(name, tuple(tensor.shape)))
                self._check(context.set_tensor_address(name, address(tensor)))
                bound[name] = tensor
        self._check(context.execute_async_v3(self.device.stream_handle))

    def _load(self, trt: Any, plan: Path, profiles: list[str]) -> None:
        with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            self._engine = self._check(self._runtime.deserialize_cuda_engine(data))
        # The contexts never run at the same time, so they share their scratch memory.
        size = self._engine.device_memory_size_v2
        self._scratch = self.device.zeros([max(size, 1)], torch.uint8)
        self._contexts = {}
        for index, profile in enumerate(profiles):
            strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            context = self._check(self._engine.create_execution_context(strategy))
            self._check(context.set_optimization_profile_async(index, self.device.stream_handle))
            context.set_device_memory(address(self._scratch), size)
            self._check(not self._log.errors)  # that call returns nothing
            self._contexts[profile] = context

    def _check(self, result: Any) -> Any:
        """TensorRT reports a failure by returning None or False, and logs the cause."""
        errors, self._log.errors = self._log.errors, []
        if result is None or result is False:
            raise EngineError(f"TensorRT says: {errors[0] if errors else 'nothing more'}")
        return result


def _import_tensorrt(library: str, folder: Path) -> Any:
    if backends.gpu_capability() is None:
        raise BackendError(
            f"{folder} is a TensorRT engine, and torch {torch.__version__} finds no NVIDIA GPU "
            "here. Run it on a machine with one, or rebuild it with --backend onnxruntime."
        )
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
