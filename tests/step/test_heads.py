"""EAGLE-3 and DFlash draft what their authors' code drafts, however the text was reached."""

import json
from itertools import accumulate, cycle
from pathlib import Path
from unittest import mock

import pytest
import transformers

from redraft import SamplingParams
from redraft.runtime.request import Request
from redraft.runtime.speculation.host_drafter import Chain
from redraft.runtime.speculation.ngrams import NgramDrafter
from tests.support import engines, families
from tests.support.heads import drafts_of, ngrams_from

FIXTURES = Path(__file__).parents[1] / "fixtures" / "heads"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
DEPTH = 4
TREE = {"beams": 4, "draft_len": DEPTH, "max_nodes": 16, "max_seq_len": 72, "chunk": 16}
# A block holds 16 tokens of the 8 layers and of the head's one or two.
BLOCK_GB = {"eagle3": 16 * 9 * 64 * 4e-9, "dflash": 16 * 10 * 64 * 4e-9}


def engine_with(kind, folder, backend, **options):
    options = TREE | options
    engines.build(FIXTURES / "model", folder / "e", backend, FIXTURES / kind, **options)
    return engines.open_engine(folder / "e", backend)


def on_every_backend(quick_graph):
    """Run a test for both kinds of head. A trace takes twenty seconds, so `make test` runs the
    graph of at most one."""
    cases = []
    for kind in ("eagle3", "dflash"):
        marks = [] if kind == quick_graph else [pytest.mark.slow]
        cases.append((kind, "torch"))
        cases.append(pytest.param(kind, "onnxruntime", marks=marks))
        cases.append(pytest.param(kind, engines.DOUBLE, marks=marks))
        cases.append(pytest.param(kind, "tensorrt", marks=engines.needs_gpu))
    return pytest.mark.parametrize(("kind", "backend"), cases, scope="module")


chain_cases = on_every_backend(quick_graph=None)
tree_cases = on_every_backend(quick_graph="eagle3")


@pytest.fixture(scope="module")
def chain_engine(kind, backend, tmp_path_factory):
    """One beam, so that its draft is the authors' greedy chain."""
    paged = {"kv_cache": "paged", "cache_memory": 8.01 * BLOCK_GB[kind]}
    return engine_with(kind, tmp_path_factory.mktemp(kind), backend, beams=1, max_nodes=5, **paged)


def check_chains(kind, drafts):
    """Return the root positions at which the fixtures had a draft to compare with."""
    compared = []
    for text, paths, scores in drafts:
        for case in EXPECTED.values():
            steps = {step["root_position"]: step for step in case[kind]["steps"]}
            if text == (case["prompt"] + case["text"])[: len(text)] and len(text) - 1 in steps:
                step = steps[len(text) - 1]
                assert paths[DEPTH] == [text[-1], *step["drafts"]]
                assert scores == pytest.approx([0, *accumulate(step["logprobs"])], abs=5e-4)
                compared.append(len(text) - 1)
    return compared


def offer(monkeypatch, chains_for):
    """In place of the n-grams' chains."""
    monkeypatch.setattr(NgramDrafter, "propose", ngrams_from(chains_for))


def params_for(case, **changes):
    tokens = len(EXPECTED[case]["text"])
    return SamplingParams(**{"max_tokens": tokens, "ignore_eos": True, "tree_size": 5} | changes)


@chain_cases
@pytest.mark.parametrize("case", EXPECTED)
def test_every_step_matches_the_authors(chain_engine, kind, case, monkeypatch):
    offer(monkeypatch, lambda tokens: [])
    drafts, expected = drafts_of(chain_engine, monkeypatch), EXPECTED[case]
    (done,) = chain_engine.generate([expected["prompt"]], params_for(case))
    assert done.token_ids == expected["text"]
    assert check_chains(kind, drafts) == [step["root_position"] for step in expected[kind]["steps"]]


@chain_cases
def test_partial_acceptance_along_a_later_branch(chain_engine, kind, monkeypatch):
    whole, lengths = EXPECTED["unseen"]["prompt"] + EXPECTED["unseen"]["text"], cycle([1, 2, 3])

    def wrong_then_right(tokens):
        right = (whole[len(tokens) :] + [0] * DEPTH)[:DEPTH]
        kept = [-1e-3] * next(lengths)
        wrong = Chain([(right[0] + 1) % 300] * DEPTH, [-1e-4, *[-99.0] * 3])
        return [wrong, Chain(right, kept + [-99.0] * (DEPTH - len(kept)))]

    offer(monkeypatch, wrong_then_right)
    drafts = drafts_of(chain_engine, monkeypatch)
    (done,) = chain_engine.generate([EXPECTED["unseen"]["prompt"]], params_for("unseen"))
    assert done.token_ids == EXPECTED["unseen"]["text"] and done.stats.tokens_per_step > 2.5
    assert len(check_chains(kind, drafts)) > 10


@chain_cases
def test_long_prompts_shared_prefixes_and_preemption(chain_engine, kind, monkeypatch):
    whole = EXPECTED["unseen"]["prompt"] + EXPECTED["unseen"]["text"]
    other = EXPECTED["learnt"]["prompt"]
    core = engines.core_of(chain_engine)
    drafts = drafts_of(chain_engine, monkeypatch)
    core.reset_prefix_cache()
    preempt = mock.Mock(wraps=core._scheduler.preempt)
    monkeypatch.setattr(core._scheduler, "preempt", preempt)
    # The first leaves two blocks whose tokens are right, but after which another token follows.
    chain_engine.generate(
        [[*whole[:32], (whole[32] + 1) % 300]], params_for("unseen", max_tokens=1)
    )
    prompts = [whole[:40], other, whole[:35], whole[:22]]
    results = chain_engine.generate(prompts, params_for("unseen", max_tokens=20))
    assert results[0].stats.cached_tokens == {"eagle3": 16, "dflash": 32}[kind]
    assert preempt.called and len(check_chains(kind, drafts)) > 50


@chain_cases
def test_the_cache_keeps_up_through_steps_that_draft_nothing(chain_engine, kind, monkeypatch):
    core, case = engines.core_of(chain_engine), EXPECTED["unseen"]
    stream = core.add(Request(case["prompt"], params_for("unseen", tree_size=1)))
    while stream.chunk_count < 20:
        core.step()
    (request,) = core._scheduler.running
    engines.resize_tree(chain_engine, request, 5)
    core.step()  # on a GPU a plain step is still under way
    drafts = drafts_of(chain_engine, monkeypatch)
    while core.stats().busy:
        core.step()
    assert len(check_chains(kind, drafts)) > 10


@pytest.fixture(scope="module")
def tree_engine(kind, backend, tmp_path_factory):
    return engine_with(kind, tmp_path_factory.mktemp(kind), backend)


@tree_cases
@pytest.mark.parametrize("case", EXPECTED)
def test_the_first_tree(tree_engine, kind, case, monkeypatch):
    drafts, expected = drafts_of(tree_engine, monkeypatch), EXPECTED[case][kind]
    tree_engine.generate([EXPECTED[case]["prompt"]], params_for(case, max_tokens=1, tree_size=16))
    ((text, paths, _),) = drafts
    if kind == "eagle3":
        assert sorted(paths) == expected["first_tree"]
    else:
        assert (
            len({*map(tuple, paths)}) == 16
            and [text[-1], expected["steps"][0]["drafts"][0]] in paths
        )


@pytest.fixture(scope="module")
def fixture_model():
    return transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "model", dtype="float32")


@tree_cases
def test_a_seed_gives_the_text_of_plain_decoding(tree_engine, fixture_model):
    controls = [{}, {"temperature": 0.7}, {"temperature": 1, "top_p": 0.9, "presence_penalty": 1}]
    params = [
        SamplingParams(max_tokens=25, ignore_eos=True, seed=3, tree_size=size, **settings)
        for settings, size in zip(controls * 2, [16, 16, 16, None, 1, 5], strict=True)
    ]
    prompts = [EXPECTED[case]["prompt"][:length] for case in EXPECTED for length in (21, 9, 17)]
    together = tree_engine.generate(prompts, params)
    for prompt, done, settings in zip(prompts, together, params, strict=True):
        families.assert_same_answer(fixture_model, prompt, done.token_ids, settings)
    (alone,) = tree_engine.generate(prompts[1:2], params[1])
    assert alone.token_ids == together[1].token_ids
    assert together[0].stats.accepted_tokens > 15  # the heads have learnt that one text


@tree_cases
def test_processors_give_plain_decodings_text(tree_engine):
    def shift_now_and_then(ids, logits):
        return logits.roll(1) if len(ids) % 5 == 4 else logits

    prompt, own = EXPECTED["learnt"]["prompt"], {"logits_processors": [shift_now_and_then]}
    tree, plain = tree_engine.generate(
        [prompt] * 2, [params_for("learnt", tree_size=size, **own) for size in (16, 1)]
    )
    assert tree.token_ids == plain.token_ids != EXPECTED["learnt"]["text"]
    assert tree.stats.accepted_tokens > 2
