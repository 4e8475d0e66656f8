"""The fused sampler and the noise against the references, and whole engines on Triton's kernels."""

import warnings
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from redraft import SamplingParams
from redraft.plugins import triton as kernels
from redraft.runtime.worker.sampling.noise import gumbel_noise, write_noise
from redraft.step.sampling import ScoredNodes, pick_tokens
from tests.support import engines, families, tiny

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, NODES = 5000, 3


def use_kernels(monkeypatch, on):
    monkeypatch.setattr(kernels, "has_kernels", lambda x: on)


def picks(logits, settings):
    """The last row is greedy, and the slots are in another order than the rows."""
    rng, rows = torch.Generator().manual_seed(1), len(settings)
    tables = torch.tensor(settings).flip(0).T.contiguous()
    sampled, none = torch.arange((rows - 1) * NODES), torch.arange(0)
    inputs = dict(zip(("temperature", "top_k", "top_p", "min_p"), tables, strict=True)) | {
        "noise": -torch.empty(rows, 4, VOCABULARY).exponential_(generator=rng).log(),
        **dict.fromkeys(("sample_rows", "top_k_rows", "top_p_rows"), sampled),
        **dict.fromkeys(("control_rows", "mask_rows", "token_masks"), none),
        **dict.fromkeys(("forced_position", "forced_token"), torch.full([rows], -1)),
    }
    inputs = SimpleNamespace(**{name: x.to(DEVICE) for name, x in inputs.items()})
    positions = torch.arange(rows * NODES, device=DEVICE)
    nodes = ScoredNodes(rows - 1 - positions // NODES, positions, tree_tokens=None, drafted=None)
    return pick_tokens(logits.flatten(0, 1).to(DEVICE), nodes, inputs).view(rows, NODES).cpu()


@pytest.mark.parametrize("rounded", [False, True], ids=["fp32", "with bf16's ties"])
def test_the_sampler_draws_what_a_sort_draws(rounded, monkeypatch):
    settings = [*product([0.7, 1e6], [1, 40, VOCABULARY], [0.05, 0.9, 2.0], [0.0, 0.2])]
    settings = [row for row in settings if row[0] < 2 or row[2:] == (2.0, 0.0)] + [(1, 1, 1, 0)]
    logits = torch.randn(
        len(settings), NODES, VOCABULARY, generator=torch.Generator().manual_seed(0)
    )
    logits = logits.bfloat16().float() if rounded else logits
    logits[:, :, ::3] = -torch.inf
    use_kernels(monkeypatch, False)
    expected = picks(logits, settings)
    assert (expected != logits.argmax(-1)).float().mean() > 0.5
    use_kernels(monkeypatch, True)
    assert torch.equal(picks(logits, settings), expected)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_still_give_a_token(value, monkeypatch):
    use_kernels(monkeypatch, True)
    logits = torch.zeros(2, NODES, VOCABULARY).index_fill(2, torch.tensor([7]), value)
    found = picks(logits, [(1.0, 40, 0.9, 0.0)] * 2)
    assert ((found >= 0) & (found < VOCABULARY)).all()


def test_the_noise_is_the_references(monkeypatch):
    use_kernels(monkeypatch, True)
    table, draws = torch.zeros(3, VOCABULARY, device=DEVICE), [(-5, 9), (2**63, 0)]
    write_noise(table, torch.tensor([2, 0], device=DEVICE), draws)
    torch.testing.assert_close(table[[2, 0]], gumbel_noise(draws, VOCABULARY, table.device))
    assert not table[1].any()


def test_an_engine_writes_the_same_text_with_every_kernel(tmp_path, monkeypatch):
    model = families.random_model("mixtral", num_hidden_layers=1)
    options = {"kv_cache": "paged", "kv_dtype": "int8", "quantize": "int8"}
    params = SamplingParams(max_tokens=5, ignore_eos=True, temperature=1, top_p=0.9, seed=3)
    texts = []
    for on in (False, True):
        use_kernels(monkeypatch, on)
        with engines.engine_for(model, tmp_path, "torch", **options) as engine:
            texts.append(
                [out.token_ids for out in engine.generate(tiny.random_prompts([5, 18]), params)]
            )
        for slow in ("int8_cache.decode", "experts.one_by_one", "cutoff._cutoff_by_sorting"):
            monkeypatch.setattr(f"redraft.plugins.ops.{slow}", None)
    assert texts[0] == texts[1]


@pytest.mark.parametrize("missing", ["C compiler", "Python.h"])
def test_what_triton_lacks_is_named(missing, monkeypatch, tmp_path):
    with warnings.catch_warnings(action="error"):
        assert kernels.triton_works.__wrapped__()
    if missing == "C compiler":
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    else:
        monkeypatch.setattr(kernels.sysconfig, "get_path", lambda name: tmp_path)
    with pytest.warns(UserWarning, match=f"Triton needs (a )?{missing}"):
        assert not kernels.triton_works.__wrapped__()
