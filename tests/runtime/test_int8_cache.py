"""The paged cache in 8 bits."""

import itertools
from pathlib import Path

import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.format.manifest import Manifest
from redraft.format.sizes import cache_bytes
from redraft.plugins.ops.int8_cache import decode, encode
from tests.support import engines, families, reference, tiny

INT8 = {"kv_cache": "paged", "kv_dtype": "int8"}


def test_each_quarter_of_a_head_is_rounded_by_its_own_size():
    sizes = torch.tensor([1e-3, 1.0, 300.0, 6e4]).repeat_interleave(16)
    x = (torch.rand(50, 64, generator=torch.Generator().manual_seed(0)) * 2 - 1) * sizes
    assert ((decode(encode(x), x.dtype) - x).abs() <= sizes / 127 / 2 * 2 ** (1 / 8)).all()
    assert not decode(encode(0 * x), x.dtype).any()


def test_the_text_is_the_same_at_every_tree_size(model, backend, tmp_path):
    """There is room for few blocks, so some requests are preempted."""
    prompts, texts = tiny.random_prompts([3, 17, 40, 33]), []
    options = INT8 | {"cache_memory": 10 * 16 * 2 * 4 * 20e-9 * 1.001, "chunk": 16}
    with engines.engine_for(model, tmp_path, backend, **options) as engine:
        for size in (1, 3, engines.MAX_NODES):
            params = [
                SamplingParams(
                    max_tokens=20, ignore_eos=True, tree_size=size, temperature=t, seed=1
                )
                for t, _ in zip(itertools.cycle([0, 0.8]), prompts, strict=False)
            ]
            results = engine.generate(prompts, params)
            texts.append([result.token_ids for result in results])
        assert texts[0] == texts[1] == texts[2]
        assert sum(result.stats.accepted_tokens for result in results) > 10
        assert engine.generate(prompts[3:], params[3])[0].stats.cached_tokens == 32
        logits = engines.score(engine, prompts[2]).logits
    assert 1e-4 < (logits - reference.raw_logits(model, prompts[2])).abs().max() < 0.03


@pytest.mark.parametrize("family", ["bloom", "gemma2", "gpt_oss", "qwen3_5_text"])
def test_it_serves_every_kind_of_attention(family, tmp_path):
    model, (text,) = families.random_model(family), tiny.random_prompts([40])
    with engines.engine_for(model, tmp_path, "torch", "none", chunk=16, **INT8) as engine:
        logits = engines.score(engine, text).logits
    errors = (logits - reference.raw_logits(model, text)).abs().amax(1)
    assert 1e-4 < errors.median() < 0.05


def test_a_heads_own_cache_lies_beside_it(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures" / "heads"
    folder = engines.build(fixtures / "model", tmp_path / "e", "torch", fixtures / "eagle3", **INT8)
    params = [SamplingParams(max_tokens=20, ignore_eos=True, tree_size=size) for size in (8, 1)]
    with engines.open_engine(folder, "torch") as engine:
        tree, plain = engine.generate([[5, 6, 7]] * 2, params)
    assert tree.token_ids == plain.token_ids


def test_it_takes_little_over_half_of_16_bits(tmp_path):
    checkpoint, sizes = tiny.save(tiny.random_model(head_dim=64), tmp_path / "model"), []
    for options in (INT8, {"kv_cache": "paged"}):
        folder = engines.build(checkpoint, tmp_path / "e", "torch", dtype="bf16", **options)
        sizes.append(cache_bytes(Manifest.read(folder)))
    assert sizes[0] / sizes[1] == 68 / 128


def test_it_is_refused_for_a_linear_cache(checkpoint, tmp_path):
    with pytest.raises(RedraftError, match="--kv-dtype is for --kv-cache paged"):
        engines.build(checkpoint, tmp_path / "e", "torch", kv_cache="linear", kv_dtype="int8")
