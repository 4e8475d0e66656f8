"""Our own ops for ONNX Runtime, against torch, and the engines that use them."""

from tempfile import TemporaryDirectory

import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

import redraft
from redraft import SamplingParams
from redraft.format.manifest import Manifest
from redraft.format.sizes import memory_needed
from redraft.plugins import KERNEL_DOMAIN
from redraft.plugins.cpu import library
from redraft.plugins.lowering import cpu_matmul, cpu_matmul_int4
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.ops import int8_cache
from redraft.plugins.ops.attention import attend_to_cache
from redraft.plugins.ops.quantized import dequantize
from redraft.runtime.worker.executors import onnxruntime as executor
from tests.plugins.test_triton_attention import CASES, problem
from tests.support import engines, families, reference, tiny

HERE = library.instruction_set()
X86 = ["VNNI", "AVX512", "AVX2"]
SETS = X86[X86.index(HERE) :] if HERE in X86 else [HERE] * (HERE in library.FLAGS)
TYPES = {
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.float16: ir.DataType.FLOAT16,
    torch.int8: ir.DataType.INT8,
}
pytestmark = pytest.mark.skipif(not SETS, reason="there are no kernels for this processor")


@pytest.fixture(params=SETS)
def kernels(request, monkeypatch):
    monkeypatch.setattr(library, "instruction_set", lambda: request.param)
    return library.library()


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
    model, options = ir.to_proto(ir.Model(graph, ir_version=11)), ort.SessionOptions()
    options.register_custom_ops_library(str(kernels))
    options.intra_op_num_threads = 2
    library.use_kernels(model)
    run = ort.InferenceSession(model.SerializeToString(), options).run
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


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_prompt_that_is_too_large_for_the_cache_is_multiplied_in_slabs(kernels, dtype):
    """The values are small integers, so that no sum is rounded."""
    rng = torch.Generator().manual_seed(0)
    weight = torch.randint(-9, 10, (170, 2100), generator=rng).float()
    x = torch.randint(-1, 2, (130, 2100), generator=rng).float()
    weights = {"w": cpu_matmul.packed(weight.to(dtype), TYPES[dtype]), "s": torch.full([170], 2.0)}
    run = session(kernels, cpu_matmul.packed_product, x=ir.DataType.FLOAT, **weights)
    assert run(x=x).round().equal(2 * x @ weight.T)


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_tied_table_is_looked_up_in_the_packed_head(kernels, dtype):
    table = torch.randn(77, 20, generator=torch.Generator().manual_seed(0)).to(dtype)
    weights = {"w": cpu_matmul.packed(table, TYPES[dtype]), "s": torch.ones(77)}
    run = session(kernels, cpu_matmul.packed_lookup, **weights, tokens=ir.DataType.INT64)
    for tokens in (torch.arange(-1, 77).view(2, 3, -1), torch.zeros(0, 4, dtype=torch.long)):
        assert run(tokens=tokens).equal(table[tokens].float())
    with pytest.raises(Exception, match="outside the vocabulary"):
        run(tokens=torch.tensor([77]))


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_stay_so_and_run_with_or_without_a_compiler(dtype, tmp_path, monkeypatch):
    model = tiny.random_model(tie_word_embeddings=True).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(weight if "0.mlp.down" in name else weight.to(dtype))
    folder = engines.build(tiny.save(model, tmp_path / "model"), tmp_path / "e", drafter="none")
    nodes = onnx.load(folder / "model.onnx").graph.node
    assert sum(node.op_type == "Gemm" for node in nodes) == 1  # whose weights need 32 bits
    narrow = 288 * 64 + 2 * (64 * 128 + 64 * 64 + 64 * 192) + 96 * 64
    assert Manifest.read(folder).narrowed_bytes == 2 * narrow
    stored = (folder / "model.onnx.data").stat().st_size
    assert memory_needed(Manifest.read(folder))["weights"] == stored
    weights = onnx.load(folder / "model.onnx").graph.initializer
    assert [weight.name for weight in weights if "embedding" in weight.name] == [
        "decoder.embedding.weight.packed",
        "decoder.embedding.weight.scales",
    ]
    check_with_and_without_a_compiler(model, folder, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "drafting"),
    [
        pytest.param(torch.bfloat16, {}, id="bf16"),
        pytest.param(torch.float16, {}, id="fp16"),
        # Its drafts give the 16-bit experts no rows.
        pytest.param(
            torch.bfloat16, {"drafter": "self", "skip": "mlp.1"}, id="self", marks=pytest.mark.slow
        ),
    ],
)
def test_so_do_16_bit_experts(dtype, drafting, tmp_path, monkeypatch):
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 44}
    model = families.random_model("mixtral", **sizes).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(
            weight.to(dtype) if "experts" in name and "0.mlp.experts.down" not in name else weight
        )
    folder = engines.build(tiny.save(model, tmp_path / "model"), tmp_path / "e", **drafting)
    kinds = [node.op_type[:7] for node in onnx.load(folder / "model.onnx").graph.node]
    assert (kinds.count("MoE"), kinds.count("Experts")) == (1, 1)
    assert Manifest.read(folder).narrowed_bytes == 2 * 3 * (3 * 44 * 64)  # of the active ones
    check_with_and_without_a_compiler(model, folder, tmp_path, monkeypatch)


def check_with_and_without_a_compiler(model, folder, tmp_path, monkeypatch):
    def check():
        (text,) = tiny.random_prompts([40])
        with redraft.Engine(folder) as engine:
            (result,) = engine.generate([text], SamplingParams(max_tokens=9, ignore_eos=True))
            logits = engines.score(engine, text).logits
            options = engines.executor_of(engine).session.get_session_options()
        assert result.token_ids == reference.greedy(model, text, 9)
        torch.testing.assert_close(logits, reference.raw_logits(model, text), atol=1e-4, rtol=0)
        return options

    check()
    monkeypatch.setattr(executor, "_USUAL_LIMIT", 1)  # as if each weight were gigabytes
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for compiler, cause in (("nowhere", "no C compiler"), ("false", "false failed")):
        monkeypatch.setenv("CC", compiler)
        with pytest.warns(UserWarning, match=f"without its CPU kernels, more slowly.*{cause}"):
            limit = int(check().get_session_config_entry(executor.FOLDING_LIMIT))
        assert limit >= max(weight.nbytes for weight in model.parameters())


def test_with_nowhere_to_write_the_kernels_are_only_unavailable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_scratch", lambda: TemporaryDirectory(dir=tmp_path / "absent"))
    with pytest.raises(library.KernelsUnavailable, match="cannot be written.*TMPDIR"):
        library.library()
