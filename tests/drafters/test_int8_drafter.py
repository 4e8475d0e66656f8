"""`--draft-quantize` for a drafter inside the engine."""

import pytest

from redraft import RedraftError, SamplingParams
from redraft.format.manifest import Manifest
from tests.support import engines, reference, tiny
from tests.support.slow_backends import backend_params


@pytest.mark.parametrize("backend", backend_params(quick=["torch"]))
def test_the_drafter_shrinks_and_the_text_stays(model, checkpoint, drafter, backend, tmp_path):
    whole = engines.build(checkpoint, tmp_path / "whole", "torch", drafter)
    folder = engines.build(checkpoint, tmp_path / "e", backend, drafter, draft_quantize="int8")
    (prompt,) = tiny.random_prompts([9])
    with engines.open_engine(folder, backend) as engine:
        params = SamplingParams(max_tokens=40, ignore_eos=True, tree_size=8)
        (done,) = engine.generate([prompt], params)
    assert done.token_ids == reference.greedy(model, prompt, 40)
    assert done.stats.tokens_per_step > 1.3
    saved = Manifest.read(whole).weight_bytes - Manifest.read(folder).weight_bytes
    assert saved > 3 * tiny.VOCAB_SIZE * tiny.HIDDEN


def test_fewer_bits_are_refused(checkpoint, drafter, tmp_path):
    with pytest.raises(RedraftError, match="A ReDrafter or a head takes int8"):
        engines.build(checkpoint, tmp_path / "e", "torch", drafter, draft_quantize="int4")


def test_a_width_that_no_block_divides_is_refused(tmp_path):
    model = tiny.random_model(hidden_size=24, head_dim=8)
    sources = tiny.save(model, tmp_path / "m"), tiny.save_bigram_drafter(model, tmp_path / "d")
    with pytest.raises(RedraftError, match="width is a multiple of 32"):
        engines.build(sources[0], tmp_path / "e", "torch", sources[1], draft_quantize="int8")
