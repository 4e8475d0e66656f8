"""The Triton matmul against the reference: on a GPU, or else under Triton's interpreter."""

import pytest
import torch

from redraft import SamplingParams
from redraft.plugins.ops import quantized
from redraft.plugins.ops.quantized import dequantize, quantize
from tests.support import engines, tiny

kernels = pytest.importorskip("redraft.plugins.triton.quantized")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMS = [("int8", 32), ("fp8", 32), ("int4", 32), ("int4", 128)]
DTYPES = [
    torch.float32,
    torch.float16,
    pytest.param(torch.bfloat16, marks=engines.needs_gpu),  # the interpreter has no bf16 arithmetic
]
# Rows, inputs and outputs; and whether the inputs may be split among programs.
SHAPES = {
    "one row, split": ((1, 1024, 64), True),
    "off every tile": ((19, 384, 70), True),
    "a prompt": ((130, 128, 130), True),
    "several tiles, not split": ((3, 768, 70), False),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("precision", "block"), FORMS)
@pytest.mark.parametrize("case", SHAPES)
def test_it_matches_the_reference(case, precision, block, dtype, monkeypatch):
    (rows, inputs, outputs), may_split = SHAPES[case]
    if not may_split:
        monkeypatch.setattr(kernels, "_MOST_SPLITS", 1)
    rng = torch.Generator().manual_seed(0)
    # Every row and block has a size of its own, so a scale that is misplaced shows.
    sizes = (torch.rand(outputs, inputs // 32, generator=rng) + 0.2).repeat_interleave(32, dim=1)
    weight = torch.randn(outputs, inputs, generator=rng) * sizes
    codes, scales = quantize(weight, precision, dtype, block, signed=True)
    x = torch.randn(inputs, rows, generator=rng).to(dtype).T
    expected = x.double() @ dequantize(codes, scales.double(), precision).T
    found = kernels.multiply(x.to(DEVICE), codes.to(DEVICE), scales.to(DEVICE), precision)
    assert found.dtype == dtype
    share = max(torch.finfo(dtype).eps, 1e-6)
    tolerance = share * float(expected.abs().max())
    torch.testing.assert_close(found.double().cpu(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("precision", "blocks"), [("int8", 12), ("fp8", 3), ("int4", 1), ("fp4", 24)]
)
def test_it_takes_the_scales_of_published_checkpoints(precision, blocks):
    rng = torch.Generator().manual_seed(0)
    source = precision.replace("fp4", "int4")  # any nibble is an fp4 code too
    codes, _ = quantize(torch.randn(70, 384, generator=rng), source, torch.float32, 32)
    x, scales = torch.randn(3, 384, generator=rng), torch.rand(70, blocks, generator=rng) / 100
    found = kernels.multiply(x.to(DEVICE), codes.to(DEVICE), scales.to(DEVICE), precision)
    torch.testing.assert_close(found.cpu(), x @ dequantize(codes, scales, precision).T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("form", ["int8", "int4", "fp8", "fp8 by shifts"])
def test_every_code_is_expanded_exactly(form, dtype, monkeypatch):
    precision = form.split()[0]
    if form == "fp8 by shifts" or DEVICE == "cpu":
        monkeypatch.setattr(kernels, "has_fp8", lambda x: form == "fp8")
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32)
    if precision == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN, which `quantize` never gives
    scales = torch.ones(8, 2 if precision == "int4" else 1, dtype=dtype)
    expected = dequantize(codes, scales, precision)
    operands = (torch.eye(expected.shape[1], dtype=dtype), codes, scales)
    found = kernels.multiply(*(operand.to(DEVICE) for operand in operands), precision)
    assert torch.equal(found.cpu(), expected.T)


def test_a_stage_that_is_off_launches_nothing(monkeypatch):
    monkeypatch.setattr(kernels, "multiply_a_split", None)
    codes, scales = quantize(torch.ones(5, 32), "int8", torch.float32, 32)
    assert kernels.multiply(torch.empty(0, 32), codes, scales, "int8").shape == (0, 5)


def test_an_engine_writes_the_same_text_and_expands_no_weight(tmp_path, monkeypatch):
    model = tiny.random_model(num_hidden_layers=1)
    prompts, params = tiny.random_prompts([5]), SamplingParams(max_tokens=4, ignore_eos=True)
    texts = []
    for has_kernel in (False, True):
        monkeypatch.setattr("redraft.plugins.triton.has_kernels", lambda x, has=has_kernel: has)
        with engines.engine_for(model, tmp_path, "torch", quantize="int4") as engine:
            texts.append(engine.generate(prompts, params)[0].token_ids)
        monkeypatch.setattr(quantized, "dequantize", None)
    assert texts[0] == texts[1]
