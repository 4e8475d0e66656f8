"""Engines that use our own ops for ONNX Runtime, and what they do without a compiler."""

from collections import Counter
from tempfile import TemporaryDirectory

import onnx
import pytest
import torch

import redraft
from redraft import SamplingParams
from redraft.format.manifest import Manifest
from redraft.format.sizes import memory_needed
from redraft.plugins.cpu import library
from redraft.runtime.worker.executors.onnx_fallbacks import widen_weights
from redraft.runtime.worker.executors.onnx_files import read_model, read_weights
from redraft.tools.verify import rounding_limit
from tests.support import engines, families, reference, tiny

pytestmark = pytest.mark.skipif(
    library.instruction_set() not in library.FLAGS, reason="there are no kernels for this processor"
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_stay_so_and_run_with_or_without_a_compiler(dtype, tmp_path, monkeypatch):
    model = tiny.random_model(tie_word_embeddings=True).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "1.mlp.down" in name:  # whose values then span too many exponents for bf12
            weight *= torch.logspace(0, -30, weight.shape[1], base=2)
        if "embed" in name or "o_proj" in name:
            weight[3, 5] = 2**-23  # an outlier in bf12
        weight.copy_(weight if "0.mlp.down" in name else weight.to(dtype))
    folder = engines.build(tiny.save(model, tmp_path / "model"), tmp_path / "e", drafter="none")
    graph = onnx.load(folder / "model.onnx").graph
    kinds = Counter(node.op_type for node in graph.node)
    assert kinds["Gemm"] == 1  # whose weights need 32 bits
    products = [kinds[f"MatMul{form}_"] for form in ("Bf12", "Bf16", "Fp16")]
    assert products == ([7, 1, 0] if dtype == torch.bfloat16 else [0, 0, 8])

    narrow = 288 * 64 + 2 * (64 * 128 + 64 * 64 + 64 * 192) + 96 * 64
    bytes_of_a_weight = 4 - Manifest.read(folder).narrowed_bytes / narrow
    assert round(bytes_of_a_weight, 1) == (1.6 if dtype == torch.bfloat16 else 2.1)
    stored = (folder / "model.onnx.data").stat().st_size
    assert memory_needed(Manifest.read(folder))["weights"] == stored
    tables = [weight for weight in graph.initializer if "embedding" in weight.name]
    assert sum(len(weight.raw_data) for weight in tables) < 2.1 * 288 * 64  # it is stored once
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
        assert result.token_ids == reference.greedy(model, text, 9)
        torch.testing.assert_close(logits, reference.raw_logits(model, text), atol=1e-4, rtol=0)

    check()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for compiler, cause in (("nowhere", "no C compiler"), ("false", "false failed")):
        monkeypatch.setenv("CC", compiler)
        with pytest.warns(UserWarning, match=f"without its CPU kernels, more slowly.*{cause}"):
            check()

    # Nothing is left to widen, either in constant folding or at every step.
    stored = read_model(folder / "model.onnx")
    weights = read_weights(stored.graph, folder, prepacked_too=False)
    widened = widen_weights(stored.SerializeToString(), weights, threads=1)
    graph = onnx.ModelProto.FromString(widened.model).graph
    constants = {tensor.name for tensor in graph.initializer}
    readers = [node for node in graph.node if not weights.keys().isdisjoint(node.input)]
    assert widened.weights
    assert [node.op_type for node in readers if constants.issuperset(node.input)] == []


def test_with_nowhere_to_write_the_kernels_are_only_unavailable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_scratch", lambda: TemporaryDirectory(dir=tmp_path / "absent"))
    with pytest.raises(library.KernelsUnavailable, match="cannot be written.*TMPDIR"):
        library.library()


@pytest.mark.parametrize(
    "options", [{"quantize": "int4"}, {"kv_cache": "paged", "kv_dtype": "int8"}]
)
def test_a_quantized_engines_kernels_agree_with_their_fallbacks(options, tmp_path, monkeypatch):
    folder = engines.build(
        tiny.save(tiny.random_model(), tmp_path / "m"), tmp_path / "e", **options
    )
    kinds = {node.op_type.partition("_")[0] for node in onnx.load(folder / "model.onnx").graph.node}
    assert ("MatMulInt4Fp16" if "quantize" in options else "AttendPackedInt8") in kinds
    (text,) = tiny.random_prompts([40])
    with redraft.Engine(folder) as engine:
        with_kernels = engines.score(engine, text).logits
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", "nowhere")
    with (
        pytest.warns(UserWarning, match="without its CPU kernels"),
        redraft.Engine(folder) as engine,
    ):
        without = engines.score(engine, text).logits
    limit = rounding_limit(Manifest.read(folder)) * without.abs().max()
    assert (with_kernels - without).abs().max() < limit
