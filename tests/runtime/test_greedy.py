"""Greedy text is transformers', whatever is drafted; and drafts are really accepted."""

import pytest
import torch

from redraft import SamplingParams
from tests.support import engines, reference, tiny
from tests.support.engines import DRAFT_LEN, MAX_NODES

PROMPTS = tiny.random_prompts([1, 5, 16, 17, 33, 48, 62, 63])


@pytest.fixture(scope="module")
def expected(model):
    return [reference.greedy(model, p, tiny.MAX_SEQ_LEN - len(p)) for p in PROMPTS]


@pytest.mark.parametrize("tree_size", [None, 1, 2, 5, MAX_NODES])
def test_alone_and_in_a_ragged_batch_to_the_end_of_the_context(engine, expected, tree_size):
    params = SamplingParams(ignore_eos=True, tree_size=tree_size)
    results = engine.generate(PROMPTS, params)
    assert [result.token_ids for result in results] == expected
    assert {result.finish_reason for result in results} == {"length"}

    (alone,) = engine.generate(PROMPTS[1:2], params)
    assert alone.token_ids == expected[1]
    if tree_size is not None:
        assert (alone.stats.tokens_per_step > 1.2) == (tree_size > 1)
        assert alone.stats.steps == results[1].stats.steps


def test_each_request_keeps_its_own_tree_size(engine, expected):
    sizes = [1, 8, 2, None, 5, 1, 3, 8]
    results = engine.generate(
        PROMPTS, [SamplingParams(ignore_eos=True, tree_size=n) for n in sizes]
    )
    assert [result.token_ids for result in results] == expected
    assert results[0].stats.drafted_tokens == 0
    assert results[2].stats.drafted_tokens == results[2].stats.steps


@pytest.mark.parametrize(("sharpness", "tokens_per_step"), [(50, DRAFT_LEN + 1), (-50, 1)])
def test_a_drafter_that_is_always_right_or_always_wrong(
    backend, tmp_path, sharpness, tokens_per_step
):
    with engines.engine_for(
        tiny.reciting_model(), tmp_path, backend, sharpness=sharpness
    ) as engine:
        (done,) = engine.generate([[10]], SamplingParams(max_tokens=41, tree_size=MAX_NODES))
    assert done.token_ids == list(range(11, 52))
    assert done.stats.tokens_per_step == tokens_per_step
    assert done.stats.steps == 40 // tokens_per_step
    assert done.stats.drafted_tokens == done.stats.steps * (MAX_NODES - 1)
    assert done.stats.accepted_tokens == 40 - done.stats.steps
    assert done.stats.acceptance_by_depth == [float(sharpness > 0)] * DRAFT_LEN


def test_a_repeated_passage_is_guessed_though_the_drafter_is_wrong(backend, tmp_path):
    with engines.engine_for(tiny.reciting_model(), tmp_path, backend, sharpness=-0.01) as engine:
        prompt = [*range(10, 40), 10]
        (done,) = engine.generate([prompt], SamplingParams(max_tokens=21, tree_size=MAX_NODES))
    assert done.token_ids == list(range(11, 32))
    assert done.stats.tokens_per_step == DRAFT_LEN + 1


def test_the_candidates_and_the_next_tree_are_outputs(engine, monkeypatch):
    executor, seen = engines.executor_of(engine), {}

    def launch(profile, tensors, launch=executor.launch):
        launch(profile, tensors)
        seen.update(
            {name: tensor[0].cpu().clone() for name, tensor in tensors.items() if len(tensor)}
        )

    monkeypatch.setattr(executor, "launch", launch)
    (done,) = engine.generate(PROMPTS[1:2], SamplingParams(max_tokens=1, tree_size=MAX_NODES))
    beams, cells = seen["next_draft_tokens"], seen["next_draft_indices"]
    assert beams[:, 0].tolist() == done.token_ids * engines.BEAMS
    assert (cells[:, 1] > 0).any() and (cells == -1).any()
    for beam, nodes in zip(beams, cells, strict=True):
        nodes = nodes[nodes >= 0]
        assert torch.equal(seen["next_flat_tokens"][nodes], beam[: len(nodes)])
        assert seen["next_spec_decoding_position_offsets"][nodes].tolist() == [*range(len(nodes))]
        assert torch.equal(seen["spec_decoding_mask"][nodes[-1]].nonzero()[:, 0], nodes)


@pytest.mark.parametrize(
    ("runner", "dtype"),
    [
        ("torch", "bf16"),
        ("torch", "fp16"),
        pytest.param("onnxruntime", "fp16", marks=pytest.mark.slow),
    ],
)
def test_16_bit_engines_are_right_within_rounding(model, tmp_path, runner, dtype):
    with engines.engine_for(model, tmp_path, runner, dtype=dtype) as engine:
        params = SamplingParams(max_tokens=30, ignore_eos=True, tree_size=MAX_NODES)
        (done,) = engine.generate(PROMPTS[3:4], params)
    logits = reference.raw_logits(model, PROMPTS[3] + done.token_ids[:-1])[-30:]
    assert (logits.amax(-1) - logits[range(30), done.token_ids]).max() < 0.2
    assert done.stats.tokens_per_step > 1.2
