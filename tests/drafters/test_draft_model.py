import copy
import math

import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.format.manifest import Manifest
from redraft.runtime.speculation import payoffs
from tests.support import engines, reference, tiny
from tests.support.cli import redraft_command
from tests.support.engines import DRAFT_LEN
from tests.support.slow_backends import backend_params

PROMPTS = tiny.random_prompts([3, 20, 7, 14, 11, 2])
WHOLE = DRAFT_LEN + 1
SAMPLING = [{}, {"temperature": 1.3, "top_k": 30, "top_p": 0.95, "seed": 4}]


@pytest.fixture(scope="module", params=backend_params(quick=["onnxruntime", engines.DOUBLE]))
def twin(request, checkpoint, tmp_path_factory):
    """An engine whose draft model is the model itself."""
    backend = request.param
    out = tmp_path_factory.mktemp("twin") / "e"
    return engines.open_engine(
        engines.build(checkpoint, out, backend, checkpoint, chunk=16), backend
    )


def params_for(steps, tree_size=WHOLE, **sampling):
    tokens = 1 + steps * WHOLE
    return SamplingParams(max_tokens=tokens, ignore_eos=True, tree_size=tree_size, **sampling)


@pytest.mark.parametrize("sampling", SAMPLING, ids=["greedy", "sampled"])
def test_the_model_itself_is_always_right_in_rows_that_others_have_used(twin, sampling):
    steps = [9, 2, 5, 7, 3, 10]
    sizes = [WHOLE, engines.MAX_NODES] * 3
    params = [params_for(n, size, **sampling) for n, size in zip(steps, sizes, strict=True)]
    assert [result.stats.steps for result in twin.generate(PROMPTS, params)] == steps


@pytest.mark.parametrize(("spell", "sampling"), list(zip([1, 2, 3, 20], SAMPLING * 2, strict=True)))
def test_and_after_a_spell_of_plain_decoding(twin, sampling, spell):
    neighbour = twin.stream(PROMPTS[2], params_for(13, **sampling))
    stream = twin.stream(PROMPTS[0], params_for(14, **sampling))
    next(neighbour), next(stream)
    request = engines.core_of(twin)._scheduler.running[1]
    # Where the loop runs ahead, a step is already launched when the size changes.
    ahead = int(engines.executor_of(twin).device.asynchronous)
    for tree_size, steps in ((WHOLE, 2 - ahead), (1, spell), (WHOLE, 3)):
        engines.resize_tree(twin, request, tree_size)
        for _ in range(steps):
            engines.core_of(twin).step()
    drafted = [next(stream).drafted for _ in range(5 * WHOLE + spell)]
    run = [True] * DRAFT_LEN + [False]
    assert drafted == run * 2 + [False] * spell + run * 3
    assert [*neighbour][-1].stats.steps == 13


def watch_batches(engine, monkeypatch):
    worker, batches = engines.core_of(engine)._worker, []
    submit = worker.submit
    monkeypatch.setattr(worker, "submit", lambda batch: batches.append(batch) or submit(batch))
    return batches


def test_a_row_that_moves_takes_its_cache_along(twin, monkeypatch):
    engines.core_of(twin).reset_prefix_cache()
    batches = watch_batches(twin, monkeypatch)
    twin.generate([PROMPTS[2], PROMPTS[3]], [params_for(3), params_for(9)])
    prefills = [b.sizes for b in batches if b.draft_model and b.kind == "step"]
    assert sorted(prefills) == [[7], [14]]


def test_a_long_prompt_is_prefilled_a_chunk_a_step(twin, monkeypatch):
    batches = watch_batches(twin, monkeypatch)
    monkeypatch.setattr(payoffs.DraftingPayoff, "should_draft", True)
    twin.generate([range(100, 150)], SamplingParams(max_tokens=8, ignore_eos=True))
    steps = [b for b in batches if b.kind == "step" and (b.draft_model or not b.feeds)]
    assert [b.draft_model for b in steps[:6]] == [True, False] * 3


@pytest.mark.parametrize("vocab_size", [tiny.TURN + 1, tiny.VOCAB_SIZE + 32])
def test_padding_may_differ(model, checkpoint, tmp_path, vocab_size):
    draft = copy.deepcopy(model)
    draft.resize_token_embeddings(vocab_size, mean_resizing=False)
    folder = engines.build(
        checkpoint, tmp_path / "e", "torch", tiny.save(draft, tmp_path / "draft")
    )
    (done,) = engines.open_engine(folder, "torch").generate([[280]], params_for(12))
    assert done.token_ids == reference.greedy(model, [280], 49)
    assert done.stats.tokens_per_step > 2


def test_another_family_and_a_quantized_one_can_draft(model, checkpoint, tmp_path):
    other = tiny.save(tiny.random_model("qwen3", hidden_size=32, head_dim=8), tmp_path / "other")
    for draft, least in ((other, 1), (checkpoint, 3)):
        folder = engines.build(checkpoint, tmp_path / "e", "torch", draft, draft_quantize="int8")
        (done,) = engines.open_engine(folder, "torch").generate(PROMPTS[:1], params_for(10))
        assert done.token_ids == reference.greedy(model, PROMPTS[0], 41)
        assert done.stats.tokens_per_step >= least
    manifest = Manifest.read(folder)
    assert (manifest.step["quantize"], manifest.draft_model.step["quantize"]) == (None, "int8")


def test_a_draft_model_with_no_finite_logit_only_costs_time(model, checkpoint, tmp_path):
    draft = copy.deepcopy(model)
    with torch.no_grad():
        draft.model.embed_tokens.weight[PROMPTS[0][1]] = math.nan
    folder = engines.build(checkpoint, tmp_path / "e", drafter=tiny.save(draft, tmp_path / "draft"))
    engine = engines.open_engine(folder, "onnxruntime")
    spoilt, later = (engine.generate([p], params_for(3))[0] for p in (PROMPTS[0], PROMPTS[5]))
    assert spoilt.token_ids == reference.greedy(model, PROMPTS[0], 13)
    assert later.stats.steps == 3


def test_another_vocabulary_is_refused(model, checkpoint, tmp_path):
    draft = tiny.save(model, tmp_path / "draft", tokenizer=False)
    with pytest.raises(RedraftError, match="only one of them has a tokenizer"):
        engines.build(checkpoint, tmp_path / "engine", drafter=draft)
    tiny.save(model, draft)
    path = draft / "tokenizer.json"
    path.write_text(path.read_text().replace('"hello"', '"howdy"'))
    with pytest.raises(RedraftError, match="token 256 is 'howdy'.*'hello'.*same tokenizer"):
        engines.build(checkpoint, tmp_path / "engine", drafter=draft)


def test_its_files_are_part_of_the_engine(checkpoint, tmp_path):
    folder = engines.build(checkpoint, tmp_path / "engine", drafter=checkpoint)
    assert "draft/model.onnx" in redraft_command("inspect", folder).out
    (folder / "draft" / "model.onnx.data").write_bytes(b"short")
    with pytest.raises(RedraftError, match=f"(?s)is damaged.*--out {folder} .*--drafter /"):
        engines.open_engine(folder, "onnxruntime")
    assert engines.build(checkpoint, folder, drafter=checkpoint) == folder
