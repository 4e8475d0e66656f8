"""Compile Triton kernels at real shapes, with no GPU at hand, and report what each one takes."""

import json
import os
import re
import subprocess
import sys
import tempfile
from itertools import product
from typing import Any, NamedTuple


class Case(NamedTuple):
    kernel: Any
    types: dict[str, str]  # of the arguments that are neither constants nor int32
    constants: dict[str, Any]  # with the launch options
    aligned: tuple[str, ...] = ()  # the integers that are multiples of 16


def report(capability, cache, names=()):
    """Compile the named cases, or else all of them.

    That is done in a child, since a process that has the interpreter on cannot compile.
    """
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", __name__, str(capability), *names]
    return json.loads(subprocess.check_output(command, env=environment))


def _compile(case, capability):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    constants = dict(case.constants)
    options = {name: constants.pop(name) for name in case.constants if name.startswith("num_")}
    types = {
        name: "constexpr" if name in constants else case.types.get(name, "i32")
        for name in case.kernel.arg_names
    }
    # torch's tensors are aligned, and Triton pipelines its loads only when it knows that.
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, name in enumerate(types)
        if "*" in types[name] or name in case.aligned
    }
    source = ASTSource(case.kernel, types, constants, hints)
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


def _attention_cases():
    """Llama 3.1 8B's heads, and then gpt-oss's, Gemma 2's and Gemma 4's."""
    from redraft.plugins.triton.attention import attend_to_a_split, join_splits, tiles

    types = dict.fromkeys(("query", "cache", "sinks", "attended"), "*bf16")
    types |= dict.fromkeys(("partial", "log_weights"), "*fp32")
    types |= dict.fromkeys(("lengths", "slots", "starts", "sizes", "requests", "offsets"), "*i64")
    types |= {"mask": "*u8", "scale": "fp32"}
    forms = [("linear", 128), ("paged", 128), ("int8", 128), ("paged", 64), ("capped", 256)]
    forms += [("linear", 512), ("paged", 512), ("int8", 512)]
    for rows, (kind, head_size) in product((4, 128), forms):
        constants = {
            "KV_HEADS": 8,
            "GROUP": 4,
            "HEAD_SIZE": head_size,
            "CAPACITY": 33552,
            "PAGED": kind != "linear",
            "INT8": kind == "int8",
            "SOFT_CAP": 72.0 if kind == "capped" else 0,
            **tiles(rows, head_size, element_size=2, int8=kind == "int8"),
        }
        if kind == "linear":
            constants["slots"] = None
        cache_type = "*i8" if kind == "int8" else "*bf16"
        case = Case(attend_to_a_split, types | {"cache": cache_type}, constants, aligned=("width",))
        yield f"attention: {kind}, {rows} rows of {head_size}", case

    constants = {"HEADS": 32, "HEAD_SIZE": 128, "SPLIT_TILE": 32, "HEAD_TILE": 128}
    yield "join: sinks", Case(join_splits, types, constants | {"SINKS": True})
    wide = constants | {"HEAD_SIZE": 512, "HEAD_TILE": 512, "SINKS": False, "sinks": None}
    yield "join: heads of 512", Case(join_splits, types, wide)
    yield "join: no sinks", Case(join_splits, types, constants | {"SINKS": False, "sinks": None})


def _product_cases(capability):
    """Llama 3.1 8B's queries, keys and values."""
    from redraft.plugins.triton.quantized import add_splits, count_splits, multiply_a_split, tiles

    inputs = 4096
    outputs = 6144
    forms = [("int8", inputs), ("fp8", inputs), ("int4", 32), ("int4", 64), ("int4", 128)]
    forms.append(("fp4", 16))  # NVFP4
    shapes = [(1, "bf16"), (32, "fp16"), (64, "bf16"), (512, "bf16"), (64, "fp32")]
    for (precision, block), (rows, dtype) in product(forms, shapes):
        tiling = tiles(rows, inputs, precision, element_size=4 if dtype == "fp32" else 2)
        splits = count_splits(rows, inputs, outputs, tiling)
        partial = "*fp32" if splits > 1 else f"*{dtype}"
        types = {"x": f"*{dtype}", "scales": f"*{dtype}", "codes": "*u8", "partial": partial}
        constants = {"INPUTS": inputs, "OUTPUTS": outputs, "BLOCK": block, "PRECISION": precision}
        constants |= {"HAS_FP8": capability >= 89, "SPLITS": splits, **tiling}
        name = f"product: {precision} by {block}, {rows} rows of {dtype}"
        yield name, Case(multiply_a_split, types, constants)

    constants = {"OUTPUTS": outputs, "SPLITS": 4, "TILE": 1024}
    yield "sum", Case(add_splits, {"partial": "*fp32", "product": "*bf16"}, constants)


def _expert_cases():
    """The first matrices of gpt-oss-20b, Qwen3-30B-A3B in int4 and NVFP4, and Mixtral."""
    from redraft.plugins.triton.experts import multiply_a_tile, tiles

    models = [
        ("fp4", 32, 2880, 5760, 32),
        ("int4", 128, 2048, 1536, 128),
        ("fp4", 128, 2048, 1536, 16),
        ("", 8, 4096, 28672, 4096),
    ]
    for (precision, experts, inputs, outputs, block), pairs in product(models, (4, 4096)):
        has_bias = experts == 32  # gpt-oss
        types = dict.fromkeys(("x", "scales", "bias", "product"), "*bf16")
        types |= {"codes": "*u8" if precision else "*bf16", "order": "*i64", "ends": "*i32"}
        constants = {"EXPERTS": experts, "INPUTS": inputs, "OUTPUTS": outputs, "BLOCK": block}
        constants |= {"PRECISION": precision, "HAS_FP8": False, "HAS_BIAS": has_bias}
        constants |= tiles(pairs, experts, inputs, precision, item_size=2)
        if not precision:
            constants["scales"] = None
        if not has_bias:
            constants["bias"] = None
        name = f"experts: {precision or 'bf16'} by {block}, {pairs} pairs"
        yield name, Case(multiply_a_tile, types, constants)


def _sampling_cases():
    from redraft.plugins.triton import noise, sampling

    types = dict.fromkeys(("picks", "positions", "rows", "seq_slots", "keys"), "*i64")
    floats = ("logits", "temperatures", "top_ks", "top_ps", "min_ps", "noise", "table")
    types |= dict.fromkeys(floats, "*fp32")
    sizes = {"VOCABULARY": 151936, "RING": 16, "TILE": sampling._TILE, "num_warps": sampling._WARPS}
    yield "draw", Case(sampling.draw_a_token, types, sizes)
    yield "noise", Case(noise.write_a_tile, types, {"VOCABULARY": 151936, "TILE": noise._TILE})


def _main(capability, names):
    cases = dict(_attention_cases())
    cases.update(_product_cases(capability))
    cases.update(_expert_cases())
    cases.update(_sampling_cases())
    print(json.dumps({name: _compile(cases[name], capability) for name in names or cases}))


if __name__ == "__main__":
    _main(capability=int(sys.argv[1]), names=sys.argv[2:])
