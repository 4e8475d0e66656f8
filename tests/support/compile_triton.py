"""Compile Triton kernels at real shapes, with no GPU at hand, and report what each one takes."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest

RTX_SHARED_BYTES = 99 * 1024
each_gpu = pytest.mark.parametrize("capability", [80, 90])


def report(group, capability, cache):
    """In a child, since a process that has the interpreter on cannot compile."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", __name__, group, str(capability)]
    kernels = json.loads(subprocess.check_output(command, env=environment))
    assert kernels and {name: k["spilled"] for name, k in kernels.items() if k["spilled"]} == {}
    assert max(kernel["shared"] for kernel in kernels.values()) <= RTX_SHARED_BYTES
    return kernels


def _compile(capability, kernel, types, constants, aligned=()):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    options = {name: constants.pop(name) for name in list(constants) if name.startswith("num_")}
    types = {n: "constexpr" if n in constants else types.get(n, "i32") for n in kernel.arg_names}
    # torch's tensors are aligned, and Triton pipelines its loads only when it knows that.
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(types)
        if "*" in types[name] or name in aligned
    }
    source = ASTSource(kernel, types, constants, hints)
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": binary.metadata.shared,
        "tensor_cores": "mma" in binary.asm["ptx"],
        "prefetches": "cp.async" in binary.asm["ptx"],
    }


def _attention(capability):
    """Llama 3.1 8B's heads, and then gpt-oss's and Gemma 2's."""
    from redraft.plugins.triton.attention import attend_to_a_split, join_splits, tiles

    types = dict.fromkeys(("query", "cache", "sinks", "attended"), "*bf16")
    types |= dict.fromkeys(("partial", "log_weights"), "*fp32")
    types |= {"mask": "*u8", "lengths": "*i64", "slots": "*i64", "scale": "fp32"}
    for rows in (4, 128):
        for kind, head in (
            ("linear", 128),
            ("paged", 128),
            ("int8", 128),
            ("paged", 64),
            ("capped", 256),
        ):
            constants = {
                "KV_HEADS": 8,
                "HEAD": head,
                "CAPACITY": 33552,
                **tiles(rows, head, 2, int8=kind == "int8"),
            }
            constants |= {"PAGED": kind != "linear", "INT8": kind == "int8"}
            constants |= {"SOFT_CAP": 72.0 if kind == "capped" else 0}
            cache = {"cache": "*i8"} if kind == "int8" else {}
            name = f"{kind}, {rows} rows of {head}"
            yield name, attend_to_a_split, types | cache, constants, ["width"]
    yield "join", join_splits, types, {"HEAD": 128, "SINKS": 32, "SPLIT_TILE": 32, "HEAD_TILE": 128}


def _products(capability, cases):
    """Llama 3.1 8B's queries, keys and values."""
    from redraft.plugins.triton.quantized import multiply_a_split, tiles

    for precision, block, rows, dtype in cases:
        sizes = tiles(rows, 4096, 6144, precision, 4 if dtype == "fp32" else 2)
        partial = "*fp32" if sizes["SPLITS"] > 1 else f"*{dtype}"
        types = {"x": f"*{dtype}", "scales": f"*{dtype}", "codes": "*u8", "partial": partial}
        constants = {"INPUTS": 4096, "OUTPUTS": 6144, "BLOCK": block, "PRECISION": precision}
        constants |= {"HAS_FP8": capability >= 89, **sizes}
        yield f"{precision} by {block}, {rows} rows of {dtype}", multiply_a_split, types, constants


def _some_products(capability):
    from redraft.plugins.triton.quantized import add_splits

    cases = [("int8", 4096, 1, "bf16"), ("fp8", 4096, 512, "bf16"), ("int4", 32, 64, "bf16")]
    yield from _products(capability, cases)
    sums = {"OUTPUTS": 6144, "SPLITS": 4, "TILE": 1024}
    yield "sum", add_splits, {"partial": "*fp32", "product": "*bf16"}, sums


def _every_product(capability):
    forms = [("int8", 4096), ("fp8", 4096), ("int4", 32), ("int4", 64), ("int4", 128)]
    shapes = [(1, "bf16"), (32, "fp16"), (64, "bf16"), (512, "bf16"), (64, "fp32")]
    return _products(capability, [(*form, *shape) for form in forms for shape in shapes])


def _experts(capability):
    """The first matrices of gpt-oss-20b, Qwen3-30B-A3B in int4, and Mixtral."""
    from redraft.plugins.triton.experts import multiply_a_tile, tiles

    models = [
        ("fp4", 32, 2880, 5760, 32),
        ("int4", 128, 2048, 1536, 128),
        ("", 8, 4096, 28672, 4096),
    ]
    for precision, experts, inputs, outputs, block in models:
        for pairs in (4, 4096):
            types = dict.fromkeys(("x", "scales", "bias", "product"), "*bf16")
            types |= {"codes": "*u8" if precision else "*bf16", "order": "*i64", "ends": "*i32"}
            constants = {"EXPERTS": experts, "INPUTS": inputs, "OUTPUTS": outputs, "BLOCK": block}
            constants |= {"PRECISION": precision, "HAS_FP8": False, "HAS_BIAS": precision == "fp4"}
            constants |= tiles(pairs, experts, inputs, precision, 2)
            yield f"{precision or 'bf16'}, {pairs} pairs", multiply_a_tile, types, constants


def _sampling(capability):
    from redraft.plugins.triton import noise, sampling

    types = dict.fromkeys(("picks", "positions", "rows", "slots", "keys"), "*i64")
    floats = ("logits", "temperatures", "top_ks", "top_ps", "min_ps", "noise", "table")
    types |= dict.fromkeys(floats, "*fp32")
    sizes = {"VOCABULARY": 151936, "RING": 16, "TILE": sampling._TILE, "num_warps": sampling._WARPS}
    yield "draw", sampling.draw_a_token, types, sizes
    yield "noise", noise.write_a_tile, types, {"VOCABULARY": 151936, "TILE": noise._TILE}


_GROUPS = {
    "attention": _attention,
    "some products": _some_products,
    "every product": _every_product,
    "experts": _experts,
    "sampling": _sampling,
}

if __name__ == "__main__":
    capability = int(sys.argv[2])
    cases = _GROUPS[sys.argv[1]](capability)
    print(json.dumps({name: _compile(capability, *case) for name, *case in cases}))
