"""A strict stand-in for TensorRT's runtime, which runs the very graph that TensorRT is given.

It refuses what the real one refuses, or would silently get wrong. Its public names are checked
against the real bindings, so the executor can use no name that they lack.
"""

import ctypes
import enum
import pickle

import numpy as np
import onnx
import onnxruntime as ort

from redraft.builder.plan import Compiled
from redraft.runtime.device import Cpu

__version__ = "0.double"
_STREAM, _SCRATCH_BYTES, _ALIGNMENT = 7, 1024, 256


class StandInGpu(Cpu):
    stream_handle = _STREAM
    synchronisations = 0

    def synchronize(self):
        self.synchronisations += 1


def compile_plan(folder, signature, library, gpu):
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
    return Compiled(__version__, ["sm_80"])


class ILogger:
    INTERNAL_ERROR, ERROR, WARNING = range(3)

    def log(self, severity, message):
        raise NotImplementedError


class ExecutionContextAllocationStrategy(enum.Enum):
    USER_MANAGED = 2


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
        options.intra_op_num_threads = 1
        self._session = ort.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._profiles, self._logger = profiles, logger
        graph = onnx.load_from_string(graph).graph
        self._inputs = {value.name: value.type.tensor_type for value in graph.input}
        self._outputs = [value.name for value in graph.output]
        self._aliases = {
            n.output[0]: n.input[0] for n in graph.node if n.op_type == "TensorScatter"
        }
        assert self._aliases.keys() <= {*self._outputs}, "A cache's update must be an output."
        assert {*self._aliases.values()} <= self._inputs.keys(), "A cache must be an input."

    def create_execution_context(self, strategy):
        assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._profile = engine, engine._profiles[0]
        self._shapes, self._addresses, self._scratch = {}, {}, 0

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._profile, self._shapes = self._engine._profiles[profile_index], {}
        return stream_handle == _STREAM or self._refuse("Unknown stream.")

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
        engine = self._engine
        feeds = {
            name: self._at(
                name, self._shapes[name], onnx.helper.tensor_dtype_to_np_dtype(t.elem_type)
            )
            for name, t in engine._inputs.items()
        }
        for name, result in zip(engine._outputs, engine._session.run(None, feeds), strict=True):
            self._at(name, result.shape, result.dtype)[...] = result
        return True

    def _problems(self, stream_handle):
        engine, addresses, sizes = self._engine, self._addresses, {}
        if stream_handle != _STREAM or self._scratch < _SCRATCH_BYTES:
            yield "The stream or the device memory is not set."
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

    def _at(self, name, shape, dtype):
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(
            self._addresses[name]
        )
        return np.frombuffer(memory, dtype).reshape(shape)

    def _refuse(self, message):
        self._engine._logger.log(ILogger.ERROR, message)
        return False
