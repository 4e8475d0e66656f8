"""The exported step on ONNX Runtime's CPU provider, with the cache updated in place."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from torch import Tensor

from redraft.format.manifest import GRAPH, GRAPH_DATA, Manifest
from redraft.plugins.cpu.empty_stages import skip_empty_stages
from redraft.plugins.cpu.fusion import fuse
from redraft.plugins.cpu.library import KernelsUnavailable, has_kernels, library, use_kernels
from redraft.runtime.worker.cores import limit_this_thread, usable_cores
from redraft.runtime.worker.device import Cpu, address
from redraft.runtime.worker.executors.onnx_files import is_mapped, read_model, read_weights

_VERSION = tuple(int(part) for part in ort.__version__.split(".")[:2])
NEEDS_MENDING = _VERSION < (1, 32)  # it has faults with empty tensors, so the graph is rewritten
_ERRORS_ONLY = 3  # a level of logging
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class _CpuBesideOnnxRuntime(Cpu):
    """A CPU on which torch keeps to one thread, and leaves the cores to ONNX Runtime."""

    def __init__(self) -> None:
        self.cores = usable_cores()  # within `scope` this would count torch's one thread

    @contextmanager
    def scope(self) -> Iterator[None]:
        # After a parallel op torch's idle threads spin, and take the cores from ONNX Runtime's.
        earlier_threads = limit_this_thread(1)
        try:
            with super().scope():
                yield
        finally:
            limit_this_thread(earlier_threads)


class OnnxRuntimeExecutor:
    graphs = None
    machine = None

    def __init__(
        self,
        manifest: Manifest,
        folder: Path,
        device: _CpuBesideOnnxRuntime,
        trace_prefix: Path | None = None,
    ) -> None:
        """With a `trace_prefix`, ONNX Runtime's profiler writes a file that begins with it."""
        self.device = device
        graph = folder / manifest.prefix / GRAPH
        try:
            self._load(graph, trace_prefix, prepacked_too=False)
            if is_mapped(graph.with_name(GRAPH_DATA)):
                # On this CPU it prepacks less than expected, and still uses the file. So load
                # again, with every weight in memory.
                del self.session, self._weights
                self._load(graph, trace_prefix, prepacked_too=True)
        except MemoryError:
            raise
        except Exception as cause:  # ONNX Runtime's error classes share no other base
            problem = f"ONNX Runtime {ort.__version__} cannot load {graph}: {cause}"
            raise manifest.refusal(folder, problem) from cause
        self._binding = self.session.io_binding()
        signature = manifest.signature
        self._bind_methods = {spec.name: self._binding.bind_input for spec in signature.inputs}
        self._bind_methods |= {spec.name: self._binding.bind_output for spec in signature.outputs}
        self._dtypes = {name: np.dtype(spec.dtype) for name, spec in signature.tensors.items()}
        self._bound: dict[str, Tensor] = {}

    @staticmethod
    def open_device(folder: Path) -> _CpuBesideOnnxRuntime:
        return _CpuBesideOnnxRuntime()

    def close(self) -> None:
        """There is nothing to save."""

    def launch(self, profile: str, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if self._bound.get(name) is not tensor:
                self._bound.pop(name, None)  # in case binding the new tensor fails
                bind = self._bind_methods[name]
                bind(name, "cpu", 0, self._dtypes[name], tensor.shape, address(tensor))
                self._bound[name] = tensor
        self.session.run_with_iobinding(self._binding)

    def _load(self, graph: Path, trace_prefix: Path | None, *, prepacked_too: bool) -> None:
        """Make the session. `prepacked_too` reads even the weights that it should copy itself."""
        ort.disable_telemetry_events()  # in case it was imported before redraft could ask for that
        options = ort.SessionOptions()
        if trace_prefix is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(trace_prefix)
        options.log_severity_level = _ERRORS_ONLY
        options.intra_op_num_threads = self.device.cores
        # Shapes change at every step, so there is no memory pattern to reuse.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        model = read_model(graph)
        # The session only borrows the weights, so they are kept here.
        self._weights = read_weights(model.graph, graph.parent, prepacked_too=prepacked_too)
        for name, weight in self._weights.items():
            options.add_initializer(name, weight)
        if NEEDS_MENDING:
            from redraft.runtime.worker.executors.old_onnxruntime import mend

            model.ParseFromString(mend(model.SerializeToString()))
        self.skips_padding = False
        if has_kernels(model) and _register_kernels(options):
            use_kernels(model)
            self.skips_padding = any(node.op_type.startswith("Attend") for node in model.graph.node)
            fuse(model.graph)
            skip_empty_stages(model.graph)
        elif has_kernels(model):
            from redraft.runtime.worker.executors.onnx_fallbacks import widen_weights

            widened = widen_weights(model.SerializeToString(), self._weights, self.device.cores)
            model.ParseFromString(widened.model)
            if widened.weights:
                options.add_external_initializers([*widened.weights], [*widened.weights.values()])
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(graph.parent))
        self.session = ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


def _register_kernels(options: ort.SessionOptions) -> bool:
    """Give the session redraft's CPU kernels, or else warn. Return whether it has them."""
    try:
        path = library()
        options.register_custom_ops_library(str(path))
    except KernelsUnavailable as cause:
        reason = str(cause)
    except Fail as cause:
        reason = f"they cannot be loaded ({cause}). Delete {path}."
    else:
        return True
    warnings.warn(
        f"redraft goes on without its CPU kernels, more slowly and in more memory, since {reason}",
        stacklevel=1,
    )
    return False
