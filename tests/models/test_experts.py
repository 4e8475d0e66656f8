"""Mixtures of experts: the ways to compute them, their files, and what a tree of them costs."""

import pytest
import torch

import redraft
from redraft.format.manifest import Manifest
from redraft.plugins.ops import experts
from redraft.plugins.ops.quantized import quantize
from redraft.runtime.speculation.step_cost import Load, StepCost
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.shapes import Padding
from redraft.tools.bandwidth import step_bytes
from tests.models.test_other_families import assert_same_model
from tests.support import engines, families, tiny
from tests.support.cli import redraft_command
from tests.support.simulation import shape_of

COUNT, WIDTH, SIZE = 8, 64, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def matrices(rows, columns, precision, rng):
    weight, bias = (torch.randn(COUNT * rows, *s, generator=rng) / 8 for s in ([columns], []))
    parts = quantize(weight, precision, torch.float32, 32) if precision else (weight, None)
    on_device = (x if x is None else x.to(DEVICE) for x in (*parts, bias))
    return experts.ExpertMatrices(*on_device, precision).split(COUNT)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize(
    ("method", "precision"), [("grouped", ""), ("gathered", ""), ("gathered", "int4")]
)
def test_a_gpus_methods_agree_with_a_cpus_and_no_idle_expert_counts(method, precision, tokens):
    rng = torch.Generator().manual_seed(0)
    pair = matrices(2 * SIZE, WIDTH, precision, rng), matrices(WIDTH, SIZE, precision, rng)
    x, logits = (torch.randn(tokens, n, generator=rng).to(DEVICE) for n in (WIDTH, COUNT - 1))
    best, chosen = logits.topk(3)
    pair[0].bias[-1] = torch.nan
    given = (x, chosen, best.softmax(-1), *pair, experts.GatedActivation(1.7, 1.0, 0.9))
    torch.testing.assert_close(getattr(experts, method)(*given), experts.one_by_one(*given))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_that_are_stored_stacked_are_read(family, tmp_path):
    model = families.random_model(family)
    checkpoint = tiny.save(model, tmp_path / "model", save_original_format=False)
    assert b"experts.gate_up_proj" in (checkpoint / "model.safetensors").read_bytes()
    assert_same_model(checkpoint, model, tmp_path)


@pytest.mark.parametrize(
    ("backend", "quantize"),
    [
        pytest.param("onnxruntime", "int8", marks=pytest.mark.slow),
        (engines.DOUBLE, "int4"),
        pytest.param("onnxruntime", "int4", marks=pytest.mark.slow),
        pytest.param(engines.DOUBLE, "fp8", marks=pytest.mark.slow),
    ],
)
def test_quantized_experts_pass_verify(backend, quantize, tmp_path):
    # With every expert active, no rounding can change which are chosen.
    model = families.random_model("gpt_oss", num_experts_per_tok=6)
    checkpoint, options = tiny.save(model, tmp_path / "model"), {"max_seq_len": 256}
    folder = engines.build(checkpoint, tmp_path / "e", backend, quantize=quantize, **options)
    with engines.running_on(backend):
        ran = redraft_command("verify", folder, "--layers")
    assert ran.status == 0, ran


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    checkpoint = tiny.save(families.random_model("mixtral", num_local_experts=16), folder / "model")
    return Manifest.read(redraft.build(checkpoint, folder / "e", backend="torch", quiet=True))


def test_the_price_of_a_tree_follows_the_experts_that_it_wakes(manifest):
    def seconds(nodes):
        return 0.2 + 0.002 * nodes + 16 / 2 * (1 - (1 - 2 / 16) ** nodes)

    cost = StepCost(manifest, Padding(manifest, Cpu()))
    load = Load(rows=1, sampled=0, truncated=0)
    assert cost.prices(load, 0)[4] > 2 * cost.prices(load, 0)[1]  # before any step
    for nodes in [1, 2, 4, 16, 8] * 60:
        cost.record(shape_of([nodes]), seconds(nodes))
    prices = cost.prices(load, 0)
    for nodes in (2, 3, 6, 12, 16):
        wanted = seconds(nodes) / seconds(1)
        assert prices[nodes] / prices[1] == pytest.approx(wanted, rel=0.05)


def test_a_step_is_charged_only_for_the_active_experts(manifest):
    idle, tables = 2 * 14 * 3 * 64 * 96, manifest.step["capacity"] * 16 + 288 * 64
    assert step_bytes(manifest, 0) == manifest.weight_bytes - 4 * (idle + tables)
