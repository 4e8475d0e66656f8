"""Our own ops for ONNX Runtime, against torch, on each instruction set."""

import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F

from redraft.format.recipe import DTYPES
from redraft.plugins import KERNEL_DOMAIN
from redraft.plugins.cpu import library
from redraft.plugins.lowering import cpu_experts, cpu_matmul, cpu_matmul_bf12, cpu_matmul_int4
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.ops import int8_cache
from redraft.plugins.ops.attention import attend_to_cache
from redraft.plugins.ops.quantized import dequantize, quantize
from redraft.plugins.ops.rotary import rotate
from tests.plugins.test_triton_attention import CASES, problem
from tests.support import emulator

HERE = library.instruction_set()
X86 = ["VNNI", "AVX512", "AVX2"]
SETS = X86[X86.index(HERE) :] if HERE in X86 else [HERE] * (HERE in library.FLAGS)
EMULATED = [pytest.param(target, marks=pytest.mark.slow) for target in emulator.TARGETS]
TYPES = {
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float16: ir.DataType.FLOAT16,
    torch.int8: ir.DataType.INT8,
}
pytestmark = pytest.mark.skipif(not SETS, reason="there are no kernels for this processor")


@pytest.fixture(scope="module", params=[*SETS, *EMULATED])
def kernels(request, tmp_path_factory):
    """A function that makes a session for a model."""
    if request.param in emulator.TARGETS:
        return emulator.Emulator(request.param, tmp_path_factory.mktemp("emulated")).session
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "instruction_set", lambda: request.param)
        options.register_custom_ops_library(str(library.library()))
    return lambda model: ort.InferenceSession(model.SerializeToString(), options)


def session(kernels, write, **inputs):
    """A function that runs the one node which `write` makes. It takes the inputs given as types."""
    op, values = Emitter(), [ir.Value(name=name, const_value=None) for name in inputs]
    for value, given in zip(values, inputs.values(), strict=True):
        if isinstance(given, torch.Tensor):
            value.const_value = given = ir.tensor(given.contiguous(), name=value.name)
            value.shape, given = given.shape, given.dtype
        value.dtype = given
    result = write(op, *values)
    result.dtype = ir.DataType.FLOAT
    fed, weights = ([v for v in values if (v.const_value is None) == x] for x in (True, False))
    opsets = {"": 24, KERNEL_DOMAIN: 1}
    graph = ir.Graph(fed, [result], nodes=op.tape.nodes, initializers=weights, opset_imports=opsets)
    model = ir.to_proto(ir.Model(graph, ir_version=11))
    library.use_kernels(model)
    run = kernels(model).run
    return lambda **given: torch.tensor(run(None, {k: x.numpy() for k, x in given.items()})[0])


def rounded(x, size, level):
    """As a kernel rounds it: in blocks of `size`, whose largest value becomes `level`."""
    blocks = [(block, block.abs().amax(1, keepdim=True)) for block in x.double().split(size, 1)]
    factors = [((level / most).float(), (most / level).float()) for _, most in blocks]
    pairs = zip(blocks, factors, strict=True)
    return torch.cat([(block * up).round() * down for (block, _), (up, down) in pairs], 1)


def check_that_an_overflow_stays_in_its_row(run, x):
    x[0, 0], x[1, -1], x[2] = torch.nan, torch.inf, 0
    found = run(x=x)
    assert not found[:2].isfinite().any() and found[3:].isfinite().all() and not found[2].any()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 96), (77, 20), (3, 4), (5, 300)])
def test_the_product_at_every_number_of_rows(kernels, dtype, outputs, inputs):
    rng = torch.Generator().manual_seed(0)
    weight = (torch.randn(outputs, inputs, generator=rng) * 40).clamp(-128, 127).to(dtype)
    scales, panels = (
        torch.rand(outputs, generator=rng) / 40,
        cpu_matmul.packed(weight, TYPES[dtype]),
    )
    run = session(kernels, cpu_matmul.packed_product, x=ir.DataType.FLOAT, w=panels, s=scales)
    for rows in (*range(15), 25, 130):
        x = torch.randn(rows, inputs, generator=rng)
        seen = rounded(x, 128, 32767) if dtype == torch.int8 else x
        expected = seen.double() @ weight.double().T * scales
        torch.testing.assert_close(run(x=x), expected.float(), atol=2e-5, rtol=1e-6)
    check_that_an_overflow_stays_in_its_row(run, x)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs", "block"), [(64, 96, 32), (77, 256, 128), (3, 32, 32)]
)
def test_the_int4_product_at_every_number_of_rows(kernels, scale_type, outputs, inputs, block):
    rng = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (outputs, inputs // 2), generator=rng, dtype=torch.uint8)
    codes[0] = 255  # which with equal inputs gives the largest sums
    scales = (torch.randn(outputs, inputs // block, generator=rng) / 8).to(scale_type)
    weights = {
        "codes": cpu_matmul_int4.packed_codes(codes),
        "ones": torch.ones(outputs),
        "scales": cpu_matmul_int4.packed_scales(scales),
    }
    run = session(kernels, cpu_matmul_int4.int4_product, x=ir.DataType.FLOAT, **weights)
    for rows in (*range(10), 130):
        x = torch.randn(rows, inputs, generator=rng)
        x[:1] = -1
        expected = rounded(x, 32, 127) @ dequantize(codes, scales.double(), "int4").T
        torch.testing.assert_close(run(x=x), expected.float(), atol=2e-5, rtol=1e-6)
    check_that_an_overflow_stays_in_its_row(run, x)


def weight_with_outliers(outputs, inputs):
    """A bf16 matrix that uses every code of bf12. It has zeros, and outliers in its corners."""
    rng = torch.Generator().manual_seed(0)
    exponents = torch.randint(-13, 2, (outputs, inputs), generator=rng)
    signs = torch.randint(2, (outputs, inputs), generator=rng) * 2 - 1
    signs[exponents == 1] = 1
    weight = signs * (1 + 0.99 * torch.rand(outputs, inputs, generator=rng)) * 2.0**exponents
    weight[1, ::2] = 0
    weight[0, 0], weight[0, -1], weight[-1, 0], weight[-1, -1] = 1e-39, 3e-20, -0.0, -300
    return weight.bfloat16()


@pytest.mark.parametrize(("outputs", "inputs"), [(64, 96), (77, 100), (5, 1200)])
def test_the_bf12_product_at_every_number_of_rows(kernels, outputs, inputs):
    weight = weight_with_outliers(outputs, inputs)
    bf12 = cpu_matmul_bf12.encode(weight)
    assert bf12.values.abs().max() > 100  # an outlier that no tolerance could hide
    run = session(kernels, cpu_matmul_bf12.bf12_product, x=ir.DataType.FLOAT, **bf12._asdict())
    for rows in (*range(15), 25, 130):
        x = torch.randn(rows, inputs, generator=torch.Generator().manual_seed(rows))
        error = run(x=x) - x.double() @ weight.double().T
        assert (error.abs() <= 1e-6 * (x.abs() @ weight.float().abs().T)).all()
    check_that_an_overflow_stays_in_its_row(run, x)


def check_lookups(run, table):
    for tokens in (torch.arange(-1, len(table)), torch.zeros(0, dtype=torch.long)):
        assert run(tokens=tokens).equal(table[tokens].float())
    with pytest.raises(Exception, match="outside the vocabulary"):
        run(tokens=torch.tensor([len(table)]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_tied_table_is_looked_up_in_the_packed_head(kernels, dtype):
    table = torch.randn(77, 20, generator=torch.Generator().manual_seed(0)).to(dtype)
    weights = {"w": cpu_matmul.packed(table, TYPES[dtype]), "s": torch.ones(77)}
    check_lookups(
        session(kernels, cpu_matmul.packed_lookup, tokens=ir.DataType.INT64, **weights), table
    )


def test_bf12_changes_no_weight(kernels, monkeypatch):
    monkeypatch.setattr(cpu_matmul_bf12, "_WEIGHTS_AT_ONCE", 1)
    table = weight_with_outliers(77, 100)
    table[40, 7] = torch.inf
    bf12 = cpu_matmul_bf12.encode(table)._asdict()
    assert bf12["packed"].nbytes == 96 * 100 * 12 // 8
    check_lookups(
        session(kernels, cpu_matmul_bf12.bf12_lookup, tokens=ir.DataType.INT64, **bf12), table
    )


def attend_with(kernels, name, query, cache, mask, *indices):
    inputs = {"query": query, "cache": cache, "mask": mask}
    inputs |= {f"indices_{i}": x for i, x in enumerate(indices) if x is not None}
    types = {name: ir.tensor(x.cpu()).dtype for name, x in inputs.items()}
    run = session(kernels, lambda op, *given: op(name, *given, domain=KERNEL_DOMAIN), **types)
    return run(**{name: x.cpu().contiguous() for name, x in inputs.items()})


def packed_attention(kernels, kind, query, cache, context):
    others = (context.mask, context.lengths, *context.packing, context.slots)
    return attend_with(kernels, f"AttendPacked{kind}", query, cache, *others)


def attention_of_format_2(kernels, kind, query, cache, context):
    packing = context.packing
    padded = (packing.to_grid(query), cache, packing.to_grid(context.mask), context.slots)
    return packing.from_grid(attend_with(kernels, f"Attend{kind}", *padded).to(query.device)).cpu()


@pytest.mark.parametrize("attention", [packed_attention, attention_of_format_2])
@pytest.mark.parametrize("kind", ["Linear", "Paged"])
def test_attention_matches_the_reference(kernels, kind, attention):
    cases = [case for case in CASES.values() if case.keys() <= {"lengths", "nodes", "window"}]
    cases += [
        {"lengths": [700], "nodes": 2, "size": 72},
        {"lengths": [600], "nodes": 1, "window": 9},
        {"lengths": [300, 5], "nodes": 1, "size": 80},
        {"lengths": [333], "nodes": 9, "size": 64},
    ]
    for case in cases:
        query, cache, context = problem(paged=kind == "Paged", **case)
        query[:, 0] *= 40  # so that some weights underflow
        found = attention(kernels, kind, query, cache, context)
        expected = attend_to_cache(query.double(), cache.double(), context).float().cpu()
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(found[:, 1:], expected[:, 1:], atol=2e-6, rtol=0)


@pytest.mark.parametrize(("lengths", "nodes"), [([300, 0, 62], 1), ([60, 129], 9)])
def test_attention_reads_an_int8_cache_in_place(kernels, lengths, nodes):
    query, cache, context = problem(paged=True, lengths=lengths, nodes=nodes, size=32)
    pool = int8_cache.encode(cache * torch.logspace(-2, 0, 32, device=cache.device))
    expected = attend_to_cache(query.double(), int8_cache.decode(pool, torch.double), context)
    rows = context.packing.rows
    new_slots = context.slots[rows, context.lengths[rows] + context.packing.offsets]
    codes = pool[0, :, new_slots].transpose(0, 1)
    pool[0, :, new_slots] = 0  # the call's own tokens are not stored until they are accepted
    others = (context.mask, context.lengths, *context.packing, context.slots, codes)
    found = attend_with(kernels, "AttendPackedInt8", query, pool, *others)
    torch.testing.assert_close(found, expected.float().cpu(), atol=2e-6, rtol=0)


def run_op(kernels, name, *inputs, outputs=1, wanted=0):
    """The `wanted` output of one node, all of whose inputs are constants or None."""

    def write(op, *values):
        given = iter(values)
        operands = [None if x is None else next(given) for x in inputs]
        results = op.tape.op_multi_out(name, operands, domain=KERNEL_DOMAIN, num_outputs=outputs)
        return results[wanted]

    constants = {f"in{index}": x for index, x in enumerate(inputs) if x is not None}
    return session(kernels, write, **constants)()


@pytest.mark.parametrize("rows", [1, 14])
def test_a_product_takes_a_norm_or_swiglu_before_it_and_a_sum_after(kernels, rows):
    torch.manual_seed(0)
    weight, norm, bias = torch.randn(45, 36).bfloat16(), torch.randn(36), torch.randn(45)
    x, up, residual = torch.randn(rows, 36), torch.randn(rows, 36), torch.randn(rows, 45)
    weights = (cpu_matmul.packed(weight, ir.DataType.BFLOAT16), torch.ones(45))
    found = run_op(kernels, "MatMulBf16", x, *weights, norm, torch.tensor(0.5), bias)
    torch.testing.assert_close(found, F.rms_norm(x, [36], norm, 0.5) @ weight.float().T + bias)

    x[0, :2], up[0, :2] = torch.tensor([-200, 200]), 0.01  # gates whose exponential would overflow
    found = run_op(kernels, "MatMulBf16", torch.cat([x, up], 1), *weights, None, None, residual)
    torch.testing.assert_close(found, (F.silu(x) * up) @ weight.float().T + residual)


@pytest.mark.parametrize("paged", [False, True])
def test_heads_are_normed_rotated_and_stored(kernels, paged):
    torch.manual_seed(0)
    qkv, cache = torch.randn(20, 7, 24), torch.randn(1 if paged else 2, 4, 30, 24)
    (cos, sin), norms = torch.randn(2, 20, 8), torch.randn(2, 24)
    rows, slots = torch.arange(20) % len(cache), torch.arange(20) + (0 if paged else 9)
    places = torch.stack(torch.broadcast_tensors(rows[:, None], torch.arange(4), slots[:, None]), 2)
    inputs = [qkv.flatten(1), cos[:, None], sin[:, None], cache, None if paged else places]
    inputs += [*norms, torch.tensor(0.5)]
    found = [run_op(kernels, "RotateAndStore", *inputs, outputs=2, wanted=i) for i in (0, 1)]

    query, key, value = qkv.split([3, 2, 2], dim=1)
    query = rotate(F.rms_norm(query, [24], norms[0], 0.5), cos, sin)
    key = rotate(F.rms_norm(key, [24], norms[1], 0.5), cos, sin)
    cache[rows, :, slots] = torch.cat([key, value], dim=1)
    torch.testing.assert_close(found, [query, cache])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_experts_are_mixed_by_their_routers_shares(kernels, dtype):
    torch.manual_seed(0)
    first, second = (torch.randn(4, 24, 20) / 4).to(dtype), (torch.randn(4, 20, 12) / 4).to(dtype)
    x, logits = torch.randn(5, 20), torch.randn(5, 4)
    stacks = [cpu_experts.packed_experts(stack, TYPES[dtype]) for stack in (first, second)]
    name = "ExpertsBf16" if dtype == torch.bfloat16 else "ExpertsFp16"
    found = run_op(kernels, name, x, logits, *stacks, torch.tensor(2))

    best, chosen = logits.topk(2)
    middle = torch.einsum("ti,tkoi->tko", x, first.float()[chosen])
    activated = F.silu(middle[..., ::2]) * middle[..., 1::2]
    results = torch.einsum("tki,tkoi->tko", activated, second.float()[chosen])
    torch.testing.assert_close(found, (best.softmax(1)[..., None] * results).sum(1))


@pytest.mark.parametrize("form", ["Fp32", "Bf16", "Fp16", "Int8", "Int4"])
def test_each_token_is_multiplied_by_its_own_experts(kernels, form):
    torch.manual_seed(0)
    weight, x, chosen = torch.randn(3, 70, 64) / 4, torch.randn(4, 2, 64), torch.randint(3, (4, 2))
    if form.startswith("Int"):
        codes, scales = quantize(weight.flatten(0, 1), form.lower(), torch.float32, block=32)
        stored = [codes.unflatten(0, (3, 70)), scales.unflatten(0, (3, 70))]
        weight = dequantize(codes, scales, form.lower()).view(weight.shape)
    else:
        stored = [weight.to(getattr(torch, DTYPES[form.lower()]))]
        weight = stored[0].float()
    found = run_op(kernels, f"ExpertProduct{form}", x, chosen, *stored)
    torch.testing.assert_close(found, torch.einsum("tki,tkoi->tko", x, weight[chosen]))
