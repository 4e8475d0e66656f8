"""Executors: each binds buffers by address and launches the step, and does nothing more."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from torch import Tensor

from redraft.manifest import Manifest
from redraft.runtime.device import Device


class Executor(Protocol):
    @property
    def device(self) -> Device: ...

    def launch(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        """Start the step over every input and output in `tensors`. It need not wait for it."""


def open_executor(manifest: Manifest, folder: Path) -> Executor:
    if manifest.recipe.backend == "tensorrt":
        from redraft.runtime.executors.tensorrt import TensorRTExecutor

        return TensorRTExecutor(manifest, folder)
    if manifest.recipe.backend == "onnxruntime":
        from redraft.runtime.executors.onnxruntime import OnnxRuntimeExecutor

        return OnnxRuntimeExecutor(manifest, folder)
    from redraft.runtime.executors.torch import TorchExecutor

    return TorchExecutor(manifest, folder)
