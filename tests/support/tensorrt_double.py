"""A strict stand-in for TensorRT's runtime, which runs the very graph that TensorRT is given.

It refuses what the real one refuses, or would silently get wrong. Its public names are checked
against the real bindings, so the executor can use no name that they lack.
"""

import ctypes
import enum
import json
import math
import pickle
import weakref
from functools import partial

import numpy as np
import onnx
import onnxruntime as ort

from redraft.builder.tensorrt.plan import CompiledPlan
from redraft.runtime.worker.executors.old_onnxruntime import mend
from redraft.runtime.worker.executors.onnxruntime import NEEDS_MENDING
from tests.support import stand_in_gpu
from tests.support.collectives import Stretches
from tests.support.rounding import widened
from tests.support.stand_in_gpu import streams

__version__ = "0.double"
_SCRATCH_BYTES, _ALIGNMENT = 1024, 256


def compile_plan(folder, signature, library, recipe, show_progress=None):
    """In place of the compiler: the plan is the graph and the profiles."""
    model = onnx.load(folder / "model.onnx")
    for node in model.graph.node:
        kept = [attribute for attribute in node.attribute if attribute.name != "TRT_decomposable"]
        del node.attribute[:]
        node.attribute.extend(kept)
    profiles = [
        {s.name: s.bounds(p) for s in signature.inputs} for p in signature.profiles.values()
    ]
    (folder / "model.plan").write_bytes(pickle.dumps((model.SerializeToString(), profiles)))
    return CompiledPlan(__version__)


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING = range(3)

    def log(self, severity, message):
        raise NotImplementedError


class Logger(ILogger):
    def log(self, severity, message):
        print(message)


class ExecutionContextAllocationStrategy(enum.Enum):
    USER_MANAGED = 2


class CudaGraphStrategy(enum.Enum):
    DISABLED, WHOLE_GRAPH_CAPTURE = range(2)


class DynamicShapesKernelSpecializationStrategy(enum.Enum):
    LAZY, EAGER, NONE = range(3)


class LayerInformationFormat(enum.Enum):
    JSON = 1


class ProfilingVerbosity(enum.Enum):
    LAYER_NAMES_ONLY, DETAILED = range(2)


class IProfiler:
    def report_layer_time(self, layer_name, ms):
        raise NotImplementedError


class IRuntimeCache:
    """It counts the contexts that were made from it, as if each had compiled a kernel."""

    def __init__(self, logger):
        self._logger, self._kernels = logger, 0

    def deserialize(self, blob):
        version, _, kernels = bytes(blob).partition(b" ")
        if version != __version__.encode():
            self._logger.log(ILogger.ERROR, "The runtime cache is of another version.")
            return False
        self._kernels = int(kernels)
        return True

    def serialize(self):
        return memoryview(f"{__version__} {self._kernels}".encode())


class IRuntimeConfig:
    __slots__ = (
        "_cache",
        "_logger",
        "_strategy",
        "cuda_graph_strategy",
        "dynamic_shapes_kernel_specialization_strategy",
    )

    def __init__(self, logger):
        self._logger, self._strategy, self._cache = logger, None, None
        self.dynamic_shapes_kernel_specialization_strategy = (
            DynamicShapesKernelSpecializationStrategy.LAZY
        )

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache(self._logger)

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class EngineInspector:
    """Its layers have names that tell nothing, as fused ones do, and list their nodes."""

    execution_context = None

    def __init__(self, nodes):
        self._nodes = nodes

    def get_engine_information(self, format):
        assert format is LayerInformationFormat.JSON and self.execution_context is not None
        names = enumerate(self._nodes)
        layers = [{"Name": f"__myl_{i}", "Metadata": f"[ONNX Layer: {n}]"} for i, n in names]
        return json.dumps({"Layers": layers})


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            return ICudaEngine(*pickle.loads(bytes(serialized_engine)), self._logger)
        except (pickle.UnpicklingError, ValueError, KeyError):
            self._logger.log(ILogger.ERROR, "The plan is not compatible with this version.")
            self._logger.log(ILogger.ERROR, "A line about the driver.")
            return None


class ICudaEngine:
    device_memory_size_v2 = _SCRATCH_BYTES

    def __init__(self, graph, profiles, logger):
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        declared = onnx.load_from_string(graph)
        graph = widened(declared).SerializeToString()
        if NEEDS_MENDING:
            graph = mend(graph)
        open_session = partial(ort.InferenceSession, sess_options=options)
        self._stretches = Stretches(onnx.load_from_string(graph), open_session)
        self._session = None if self._stretches.collectives else open_session(graph)
        self._profiles, self._logger = profiles, logger
        graph = declared.graph
        self._dtypes = {
            value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            for value in (*graph.input, *graph.output)
        }
        self._inputs = {value.name: value.type.tensor_type for value in graph.input}
        self._outputs = [value.name for value in graph.output]
        self._nodes = [node.name for node in graph.node]
        self._aliases = {
            n.output[0]: n.input[0] for n in graph.node if n.op_type == "TensorScatter"
        }
        assert self._aliases.keys() <= {*self._outputs}, "A cache's update must be an output."
        assert {*self._aliases.values()} <= self._inputs.keys(), "A cache must be an input."

    def create_runtime_config(self):
        return IRuntimeConfig(self._logger)

    def create_engine_inspector(self):
        return EngineInspector(self._nodes)

    def create_execution_context(self, runtime_config):
        assert runtime_config._strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        if runtime_config._cache is not None:
            runtime_config._cache._kernels += 1
        return IExecutionContext(self)


class IExecutionContext:
    profiler = nvtx_verbosity = None

    def __init__(self, engine):
        self._engine, self._profile = engine, engine._profiles[0]
        self._shapes, self._addresses, self._scratch = {}, {}, 0
        self._last_run = self._group = None

    def set_communicator(self, communicator):
        """In place of NCCL's, the address is that of redraft's own group."""
        read = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = read(("PyCapsule_GetPointer", ctypes.pythonapi))(communicator, b"ncclComm_t")
        self._group = ctypes.cast(address, ctypes.py_object).value
        self._group.barrier(60)  # the real call waits for every rank too
        return True

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = self._engine._profiles[profile_index], {}
        return stream_handle in streams or self._refuse("Unknown stream.")

    def set_device_memory(self, memory, size):
        self._scratch = size if memory and memory % _ALIGNMENT == 0 else 0

    def set_input_shape(self, name, shape):
        if name not in self._profile:
            return self._refuse(f"{name} is not an input.")
        low, _, high = self._profile[name]
        if len(shape) != len(low) or not all(map(lambda a, n, b: a <= n <= b, low, shape, high)):
            return self._refuse(f"{name} has shape {shape}, outside the profile.")
        self._shapes[name] = shape
        return True

    def set_tensor_address(self, name, memory):
        if name not in self._engine._inputs and name not in self._engine._outputs:
            return self._refuse(f"There is no tensor {name}.")
        if not memory or memory % _ALIGNMENT:
            return self._refuse(f"The address of {name} is null or misaligned.")
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        if problem := next(self._problems(stream_handle), None):
            return self._refuse(problem)
        stream, bindings = streams[stream_handle], self._bindings()
        if stream.captured is None:
            self._last_run = bindings
            stream.enqueue(partial(self._run, *bindings))
        elif self._last_run != bindings:
            return self._refuse("New shapes must be run once before they are captured.")
        else:
            stream.captured.append(partial(_replay, weakref.ref(self), bindings, stream))
        return True

    def _empty_inputs(self):
        return [name for name, shape in self._shapes.items() if 0 in shape]

    def _bindings(self):
        return dict(self._shapes), dict(self._addresses)

    def _run(self, shapes, addresses):
        engine = self._engine

        def at(name, shape):
            dtype = engine._dtypes[name]
            memory = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
            return np.frombuffer(memory.from_address(addresses[name]), dtype).reshape(shape)

        feeds = {name: at(name, shapes[name]) for name in engine._inputs}
        feeds |= {name: x.astype(np.float32) for name, x in feeds.items() if x.itemsize == 2}
        if engine._session:
            results = engine._session.run(None, feeds)
        else:
            results = engine._stretches.run(feeds, self._group)
        for name, result in zip(engine._outputs, results, strict=True):
            at(name, result.shape)[...] = result
        if "misread empty tensors" in stand_in_gpu.faults and any(
            0 in shape for shape in shapes.values()
        ):
            at("accepted_tokens", (1,))[0] ^= 1
        for index in range(len(engine._nodes)) if self.profiler else ():
            self.profiler.report_layer_time(f"__myl_{index}", 1.0)

    def _problems(self, stream_handle):
        engine, addresses, sizes = self._engine, self._addresses, {}
        if stream_handle not in streams or self._scratch < _SCRATCH_BYTES:
            yield "The stream or the device memory is not set."
        if engine._stretches.collectives and self._group is None:
            yield "The communicator is not set."
        if (
            "refuse empty layers" in stand_in_gpu.faults
            and "skippable_rows" in self._empty_inputs()
        ):
            yield "A matrix has no rows."
        if "refuse empty tensors" in stand_in_gpu.faults:
            yield from (f"{name} is empty." for name in self._empty_inputs())
        for name in (*engine._inputs, *engine._outputs):
            if name not in addresses:
                yield f"The address of {name} is not set."
        for name, declared in engine._inputs.items():
            if name not in self._shapes:
                yield f"The shape of {name} is not set."
            for axis, size in zip(declared.shape.dim, self._shapes[name], strict=True):
                if axis.dim_param and sizes.setdefault(axis.dim_param, size) != size:
                    yield f"{name} disagrees with another input on the axis {axis.dim_param}."
        for name in engine._outputs:
            sharing = {other for other in engine._inputs if addresses[other] == addresses[name]}
            if name in engine._aliases and sharing != {engine._aliases[name]}:
                yield f"{name} is not bound to its input."
            if name not in engine._aliases and sharing:
                yield f"{name} would overwrite an input."

    def _refuse(self, message):
        self._engine._logger.log(ILogger.ERROR, message)
        return False


def _replay(reference, bindings, stream):
    context = reference()
    if context is None or context._bindings() != bindings:
        raise RuntimeError("A shape or an address has changed since the capture.")
    stream.enqueue(partial(context._run, *bindings))
