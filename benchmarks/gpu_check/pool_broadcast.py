"""Does TensorRT's attention broadcast one pool of keys over a batch of queries, and is that faster?

NVIDIA does not document it, so plans pack every request's queries into one row instead. With the
broadcast, each request would have its own table of tiles.
"""

import importlib
import time

import onnx
import torch
import torch.nn.functional as F

from benchmarks.gpu_check.part import HAS_GPU, NO_TENSORRT, lacks_tensorrt
from redraft import RedraftError, backends
from redraft.builder.tensorrt.plan import compile_plan
from redraft.format.recipe import Recipe
from redraft.format.tensors import Signature, TensorSpec

BATCH, NODES, CONTEXT, RUNS = 8, 16, 2048, 50
POOL = (1, 8, BATCH * CONTEXT, 128)


def run(scratch):
    if lacks_tensorrt() or not (HAS_GPU or backends.installed(backends.RTX)):
        yield NO_TENSORRT
        return
    library = backends.choose_backend("tensorrt").library
    for form, rows in (("packed", 1), ("broadcast", BATCH)):
        folder = scratch / form
        folder.mkdir()
        nodes = BATCH * NODES // rows
        queries = (rows, 32, nodes, 128)
        shapes = {
            "q": queries,
            "k": POOL,
            "v": POOL,
            "mask": (rows, 1, nodes, POOL[2]),
            "y": queries,
        }
        try:
            compile_attention(shapes, folder, library)
        except RedraftError as refusal:
            yield {form: {"refusal": str(refusal)}}
            continue
        yield {form: try_plan(shapes, folder, library) if HAS_GPU else {"compiled": True}}


def compile_attention(shapes, folder, library):
    dtypes = dict.fromkeys(shapes, "bfloat16") | {"mask": "bool"}
    *inputs, output = (f"{dtypes[name]}{[*shape]} {name}" for name, shape in shapes.items())
    graph = f"g ({', '.join(inputs)}) => ({output}) {{ y = Attention(q, k, v, mask) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 24]> {graph}')
    onnx.save(model, folder / "model.onnx")
    *inputs, output = (TensorSpec(name, dtypes[name], shapes[name], "result") for name in shapes)
    recipe = Recipe("attention", gpu_targets="current" if HAS_GPU else None)
    compile_plan(folder, Signature(tuple(inputs), (output,), {"prompt": {}}), library, recipe)


def try_plan(shapes, folder, library):
    tensors = {name: torch.randn(shape, device="cuda").bfloat16() for name, shape in shapes.items()}
    owner = torch.arange(BATCH * NODES, device="cuda")[:, None] // NODES
    tensors["mask"] = (torch.arange(POOL[2], device="cuda") // CONTEXT == owner).view(
        shapes["mask"]
    )
    trt = importlib.import_module(library)
    runtime = trt.Runtime(trt.Logger())
    engine = runtime.deserialize_cuda_engine((folder / "model.plan").read_bytes())
    config = engine.create_runtime_config()
    config.set_execution_context_allocation_strategy(
        trt.ExecutionContextAllocationStrategy.USER_MANAGED
    )
    context = engine.create_execution_context(config)
    memory = torch.empty(engine.device_memory_size_v2 + 1, dtype=torch.uint8, device="cuda")
    context.set_device_memory(memory.data_ptr(), len(memory))
    for name, tensor in tensors.items():
        context.set_tensor_address(name, tensor.data_ptr())
    for _ in range(2):  # the first round warms up
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(RUNS):
            context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        torch.cuda.synchronize()
    ms = 1000 * (time.perf_counter() - started) / RUNS
    keys, values = (tensors[name].expand(shapes["q"][0], -1, -1, -1) for name in "kv")
    expected = F.scaled_dot_product_attention(
        tensors["q"], keys, values, tensors["mask"], enable_gqa=True
    )
    return {"ms": ms, "relative_error": float((tensors["y"] - expected).norm() / expected.norm())}
