"""Executors: each binds buffers by address and launches the step, and does nothing more."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from redraft.format.manifest import MANIFEST, Manifest
from redraft.format.staging import unchanged
from redraft.runtime.worker import old_engines
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.executors.graphs import GraphCache
from redraft.runtime.worker.shapes import Bindings

# Each back end's class. It is imported only when it is needed, since its library is slow to load.
_EXECUTORS = {
    "tensorrt": "redraft.runtime.worker.executors.tensorrt:TensorRTExecutor",
    "onnxruntime": "redraft.runtime.worker.executors.onnxruntime:OnnxRuntimeExecutor",
    "torch": "redraft.runtime.worker.executors.torch:TorchExecutor",
}


class Executor(Protocol):
    """Its class is called with a manifest, the engine's folder, and the device that the class's
    static method `open_device(folder)` has returned."""

    @property
    def device(self) -> Device: ...

    @property
    def graphs(self) -> GraphCache | None:
        """Its CUDA graphs, or None if it uses none."""

    @property
    def machine(self) -> str | None:
        """The GPU and the library, if the first load there needs a self-check. Otherwise None."""

    @property
    def skips_padding(self) -> bool:
        """Whether attention spends next to nothing on the rows that are shorter than the widest."""

    def launch(self, profile: str, tensors: Bindings) -> None:
        """Start the step over every input and output in `tensors`. It need not wait for it."""

    def close(self) -> None: ...


def read_manifest(folder: Path) -> Manifest:
    """Return a folder's manifest, with the inputs and outputs that its executor will bind."""
    manifest = Manifest.read(folder)
    if manifest.backend.needs_onnx:
        return manifest
    from redraft.runtime.worker.executors.torch import declare_signature

    return old_engines.with_todays_step(manifest, partial(declare_signature, manifest, folder))


@contextmanager
def opening(folder: Path, rank: int = 0) -> Iterator[Manifest]:
    """Yield one rank's manifest, with its files checked. Load them within the block.

    The block fails if the files change meanwhile, since what was loaded might then be part of one
    engine and part of another.
    """
    with unchanged(folder, [MANIFEST]):
        manifest = read_manifest(folder).of_rank(rank)
        with unchanged(folder, manifest.files):
            manifest.check_files(folder)
            yield manifest


def open_device(manifest: Manifest, folder: Path) -> Device:
    """Return the device that the engine's back end runs on."""
    return _executor_class(manifest).open_device(folder)


def open_executor(manifest: Manifest, folder: Path, device: Device) -> Executor:
    """Load one graph, with its weights, on the device."""
    with device.scope():
        executor_class = _executor_class(manifest)
        return executor_class(manifest, folder, device)


def _executor_class(manifest: Manifest) -> Any:
    return pkgutil.resolve_name(_EXECUTORS[manifest.recipe.backend])
