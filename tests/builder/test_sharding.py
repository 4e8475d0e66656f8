"""Each family's weights, split over ranks that are threads, give the whole model's logits."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from redraft import RedraftError
from redraft.format.manifest import Manifest
from redraft.format.sizes import cache_bytes
from redraft.models.forward_context import DecoderInputs
from redraft.models.spec import from_json
from redraft.plugins.ops.collectives import AllGather, Collective
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors.torch import TorchExecutor
from tests.support import engines, families, published, tiny
from tests.support.cli import redraft_command

WIDE = {"head_dim": 32, "intermediate_size": 128}


@torch.no_grad()
def logits_of(folder):
    """Every rank's."""
    manifest, text = Manifest.read(folder), torch.tensor(tiny.random_prompts([20])[0])
    barrier, parts = threading.Barrier(manifest.ranks, timeout=20), [None] * manifest.ranks

    def exchange(rank, join, x):
        parts[rank] = x
        barrier.wait()
        joined = join(parts)
        barrier.wait()
        return joined

    def run(rank, decoder):
        for module in (each for each in decoder.modules() if isinstance(each, Collective)):
            join = torch.cat if isinstance(module, AllGather) else sum
            module.exchange = partial(exchange, rank, join)
        caches = [c.empty(torch.zeros(()), 1, 20) for c in from_json(manifest.step).decoder.caches]
        return decoder.logits(decoder(DecoderInputs.of_text(text), caches).hidden)

    ranks = range(manifest.ranks)
    decoders = [TorchExecutor(manifest.of_rank(r), folder, Cpu()).step.decoder for r in ranks]
    with ThreadPoolExecutor(manifest.ranks) as pool:
        return list(pool.map(run, ranks, decoders))


def assert_splits(checkpoint, folder, ranks, **options):
    (whole,) = logits_of(engines.build(checkpoint, folder / "1", "torch", **options))
    split = logits_of(engines.build(checkpoint, folder / "n", "torch", tp_size=ranks, **options))
    torch.testing.assert_close(split, [whole] * ranks, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", sorted(families.CHANGES.keys() - {"olmo2"}))
def test_every_family(family, tmp_path):
    model = families.random_model(family, vocab_size=tiny.VOCAB_SIZE + 1)
    assert_splits(tiny.save(model, tmp_path / "model", tokenizer=False), tmp_path, ranks=2)


@pytest.mark.parametrize("quantize", [None, "int8", "int4", "fp8"])
def test_repeated_key_value_heads_biases_and_quantized_weights(quantize, tmp_path):
    traits = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    checkpoint = tiny.save(tiny.random_model(**WIDE, **traits), tmp_path / "m", tokenizer=False)
    assert_splits(checkpoint, tmp_path, ranks=4, quantize=quantize)


@pytest.mark.parametrize("desc_act", [False, True])
def test_published_codes_with_zero_points(desc_act, tmp_path):
    published.gptq(tiny.random_model(**WIDE), tmp_path / "m", sym=False, desc_act=desc_act)
    assert_splits(tmp_path / "m", tmp_path, ranks=2)
    kept = dict(from_json(Manifest.read(tmp_path / "n").step).decoder.layers[0].forms)
    assert "attention.qkv" in kept and ("mlp.down" in kept) != desc_act


def test_a_rank_holds_its_share_and_inspect_says_so(tmp_path):
    model = tiny.random_model(num_attention_heads=8, num_key_value_heads=4, **WIDE)
    checkpoint, sizes = tiny.save(model, tmp_path / "model"), {}
    for ranks in (1, 2, 4):
        folder = engines.build(checkpoint, tmp_path / str(ranks), "torch", tp_size=ranks)
        last = Manifest.read(folder).of_rank(ranks - 1)
        layers = TorchExecutor(last, folder, Cpu()).step.decoder.layers.parameters()
        sizes[ranks] = ranks * sum(weight.nbytes for weight in layers), ranks * cache_bytes(last)
    assert sizes[2] == pytest.approx(sizes[1], rel=0.01) == sizes[4]
    assert cache_bytes(last) == 2 * engines.BATCH * 2 * 256 * 32 * 4
    assert "on each of 4 ranks" in redraft_command("inspect", folder).out
    assert f'"cache": {cache_bytes(last)}' in redraft_command("inspect", folder, "--json").out
    assert "is split over 4 ranks" in redraft_command("profile", folder).err


def test_sizes_that_do_not_divide_are_refused(checkpoint, tmp_path):
    olmo = tiny.save(families.random_model("olmo2"), tmp_path / "olmo")
    for model, options, words in (
        (checkpoint, {"tp_size": 3}, "its 4 heads. Use one of 2, 4."),
        (checkpoint, {"tp_size": 2, "quantize": "int4"}, "blocks of 32, which would be cut in mlp"),
        (checkpoint, {"tp_size": 2, "backend": "onnxruntime"}, "ONNX Runtime has no collectives"),
        (olmo, {"tp_size": 2}, "over all heads at once. No size would"),
    ):
        with pytest.raises(RedraftError, match=words):
            engines.build(model, tmp_path / "engine", **{"backend": "torch"} | options)
