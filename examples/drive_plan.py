"""Greedy decoding of one request with TensorRT alone, as docs/engine.md describes it.

python examples/drive_plan.py ENGINE PROMPT, for a plan with a linear cache and no recurrent layers.
"""

import importlib
import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer


def zeros(shape, dtype):
    """An empty tensor needs an address too."""
    count = torch.Size(shape).numel()
    return torch.zeros(count + 1, dtype=dtype, device="cuda")[:count].view(shape)


def generate(folder, prompt, max_tokens=48):
    manifest = json.loads((folder / "manifest.json").read_text())
    inputs, outputs, profiles = map(manifest["signature"].get, ("inputs", "outputs", "profiles"))
    trt = importlib.import_module(
        "tensorrt_rtx" if "tensorrt_rtx" in manifest["libraries"] else "tensorrt"
    )
    runtime = trt.Runtime(trt.Logger())
    engine = runtime.deserialize_cuda_engine((folder / "model.plan").read_bytes())
    config = engine.create_runtime_config()
    config.set_execution_context_allocation_strategy(
        trt.ExecutionContextAllocationStrategy.USER_MANAGED
    )
    context = engine.create_execution_context(config)
    scratch = zeros([engine.device_memory_size_v2], torch.uint8)
    stream, caches = torch.cuda.current_stream(), {}

    def step(cached, size, tree=None, chunk=()):
        """Run `size` tokens: a `tree`'s first nodes, or else a `chunk` of the prompt.

        Every input that is not set here is zero, or has no rows.
        """
        profile = "generation" if tree else "prompt"
        scored = list(range(size)) if tree else [size - 1]
        axes = {axis: bounds[0] for axis, bounds in profiles[profile].items()}
        axes |= dict.fromkeys(("tokens", "width", "unskipped"), size)
        axes |= {"nodes": len(scored), "scored": len(scored), "drafted": 1}
        axes |= {"padded_width": max(size, 2), "context": max(cached + size, axes["context"])}
        tensors = allocate(axes)
        values = {"cache_lengths": cached, "query_lengths": size, "logit_rows": scored}
        values |= {"forced_position": -1, "next_tokens": -1}
        if tree:
            values |= {"tree_sizes": size, **tree}
        else:
            values |= {"input_ids": chunk, "next_tokens": [*chunk[1:], -1]}
        for name in values.keys() & tensors.keys():
            tensors[name].copy_(torch.as_tensor(values[name]))
        launch(profile, tensors)

        count = int(tensors["num_accepted_tokens"])
        tokens = tensors["accepted_tokens"][0, :count].tolist()
        next_tree = {
            spec["feeds"]: tensors[spec["name"]] for spec in outputs if spec["role"] == "tree"
        }
        return tokens, tensors["accepted_path"][0, :count], next_tree

    def allocate(axes):
        """New tensors for a call. Only the caches are kept from one call to the next."""
        tensors = {}
        for spec in inputs + outputs:
            name = spec["name"]
            shape = [axes.get(axis, axis) for axis in spec["axes"]]
            cache = (spec["feeds"] or name) if spec["role"] == "cache" else None
            if cache in caches:
                tensors[name] = caches[cache]
                continue
            tensors[name] = zeros(shape, getattr(torch, spec["dtype"]))
            if cache:
                caches[cache] = tensors[name]
            if spec["role"] == "range":
                tensors[name].copy_(torch.arange(shape[0]))
        return tensors

    def launch(profile, tensors):
        context.set_optimization_profile_async([*profiles].index(profile), stream.cuda_stream)
        context.set_device_memory(scratch.data_ptr(), len(scratch))
        for spec in inputs:
            context.set_input_shape(spec["name"], tuple(tensors[spec["name"]].shape))
        for name, tensor in tensors.items():
            context.set_tensor_address(name, tensor.untyped_storage().data_ptr())
        if not context.execute_async_v3(stream.cuda_stream):
            raise RuntimeError("TensorRT refused the step.")
        stream.synchronize()

    chunk_size = profiles["prompt"]["tokens"][2]
    nodes = profiles["generation"]["nodes"][2]
    if len(prompt) > chunk_size or len(prompt) + max_tokens > manifest["recipe"]["max_seq_len"]:
        raise ValueError("The prompt must fit one chunk, and the text must fit the engine.")
    text, _, tree = step(0, len(prompt), chunk=prompt)
    while len(text) < max_tokens:
        cached = len(prompt) + len(text) - 1
        tokens, path, tree = step(cached, nodes, tree=tree)
        for cache in caches.values():  # close the gaps that the rejected nodes left
            cache[:, :, cached : cached + len(path)] = cache[:, :, cached + path]
        text += tokens
    return text[:max_tokens]


if __name__ == "__main__":
    tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
    print(tokenizer.decode(generate(Path(sys.argv[1]), tokenizer.encode(sys.argv[2]).ids)))
