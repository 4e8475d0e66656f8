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
from redraft.plugins.cpu.library import Unavailable, has_kernels, library, use_kernels
from redraft.runtime.worker.cores import limit_this_thread, usable_cores
from redraft.runtime.worker.device import Cpu, address
from redraft.runtime.worker.executors.onnx_file import read_model
from redraft.runtime.worker.executors.onnx_weights import is_mapped, read_weights

NEEDS_MENDING = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32)
_ERRORS_ONLY = 3
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
FOLDING_LIMIT, _USUAL_LIMIT = "optimization.constant_folding_max_output_size_in_bytes", 1 << 30


class _CpuBesideOnnxRuntime(Cpu):
    def __init__(self) -> None:
        self.cores = usable_cores()  # which counts torch's threads, so not within `scope`

    @contextmanager
    def scope(self) -> Iterator[None]:
        # After a parallel op torch's idle threads spin, and take the cores from ONNX Runtime's.
        threads = limit_this_thread(1)
        try:
            with super().scope():
                yield
        finally:
            limit_this_thread(threads)


class OnnxRuntimeExecutor:
    graphs = machine = None

    def __init__(
        self,
        manifest: Manifest,
        folder: Path,
        device: _CpuBesideOnnxRuntime,
        trace_prefix: Path | None = None,
    ) -> None:
        """With a `trace_prefix`, ONNX Runtime's profiler writes a file that begins with it."""
        self.device, graph = device, folder / manifest.prefix / GRAPH
        try:
            self._load(graph, trace_prefix, prepacked_too=False)
            if is_mapped(graph.with_name(GRAPH_DATA)):  # on a CPU for which it prepacks less
                del self.session, self._weights
                self._load(graph, trace_prefix, prepacked_too=True)
        except MemoryError:
            raise
        except Exception as cause:  # its error classes share no other base
            problem = f"ONNX Runtime {ort.__version__} cannot load {graph}: {cause}"
            raise manifest.refusal(folder, problem) from cause
        self._binding = self.session.io_binding()
        signature = manifest.signature
        self._binders = {spec.name: self._binding.bind_input for spec in signature.inputs}
        self._binders |= {spec.name: self._binding.bind_output for spec in signature.outputs}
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
                self._bound.pop(name, None)
                self._binders[name](
                    name, "cpu", 0, self._dtypes[name], tensor.shape, address(tensor)
                )
                self._bound[name] = tensor
        self.session.run_with_iobinding(self._binding)

    def _load(self, graph: Path, trace_prefix: Path | None, *, prepacked_too: bool) -> None:
        ort.disable_telemetry_events()  # in case it was imported before redraft could ask for that
        options = ort.SessionOptions()
        if trace_prefix is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(trace_prefix)
        options.log_severity_level = _ERRORS_ONLY
        options.intra_op_num_threads = self.device.cores
        # Shapes change at every step, so there is no memory pattern to reuse.
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.force_spinning_stop", "1")
        model = read_model(graph)
        # The session borrows them.
        self._weights = read_weights(model.graph, graph.parent, prepacked_too=prepacked_too)
        for name, weight in self._weights.items():
            options.add_initializer(name, weight)
        if NEEDS_MENDING:
            from redraft.runtime.worker.executors.old_onnxruntime import mend

            model.ParseFromString(mend(model.SerializeToString()))
        if has_kernels(model) and _register_kernels(options):
            use_kernels(model)
        else:  # narrow weights are widened as they load. One past the limit would be at every step
            largest = max(weight.tensor_size_in_bytes() for weight in self._weights.values())
            options.add_session_config_entry(FOLDING_LIMIT, str(max(4 * largest, _USUAL_LIMIT)))
        options.add_session_config_entry(_WEIGHTS_FOLDER, str(graph.parent))
        self.session = ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


def _register_kernels(options: ort.SessionOptions) -> bool:
    try:
        options.register_custom_ops_library(str(path := library()))
    except Unavailable as cause:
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
