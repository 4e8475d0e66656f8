"""thinking_token_budget, on a model that thinks "abc..." without end, and then answers "XYZ"."""

import pytest

from redraft import RedraftError, SamplingParams
from redraft.runtime.inputs.prompts import make_request
from tests.support import engines, tiny
from tests.support.text import say

TEMPLATE = "{# </think> #}{{ messages[-1].content }}"
CLOSER = "</think>"


@pytest.fixture(scope="module", params=["one token", "several"])
def thinker(request, tmp_path_factory):
    """After "?" it opens a thought. Its markers are one token each, or the closer has several."""
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer = tiny.byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens(["<think>", CLOSER] if request.param == "one token" else ["<think>"])
    (opener,) = tokenizer.encode("<think>")
    closer = tokenizer.encode(CLOSER)
    successors = {ord("?"): opener, opener: ord("a"), ord("z"): ord("a"), closer[-1]: ord("X")}
    successors |= {ord("Y"): tiny.TURN, tiny.TURN: ord("Z"), ord("Z"): tiny.END}
    model = tiny.reciting_model(successors)
    tokenizer.save_pretrained(tiny.save(model, folder / "model", tokenizer=False))
    drafter = tiny.save_bigram_drafter(model, folder / "drafter", sharpness=50)
    built = engines.build(folder / "model", folder / "e", "torch", drafter)
    with engines.open_engine(built, "torch") as engine:
        yield engine


def answer(engine, prompt="?", **settings):
    params = SamplingParams(**{"max_tokens": 40} | settings)
    return engine.generate([[say("user", prompt)]], params)[0]


@pytest.mark.parametrize("tree_size", [1, engines.MAX_NODES])
def test_the_thought_ends_at_every_offset_of_an_accepted_run(thinker, tree_size):
    for budget in range(7):
        done = answer(thinker, thinking_token_budget=budget, tree_size=tree_size)
        assert done.text == f"<think>{'abcdefg'[:budget]}{CLOSER}XYZ"
        assert done.token_ids[-3:] == [tiny.TURN, ord("Z"), tiny.END]  # the answer is free
        assert (done.stats.accepted_tokens > budget // 2) == (tree_size > 1)


def test_a_thought_after_a_raw_prompt_is_counted_whoever_opens_it(thinker):
    results = thinker.generate(["<think>", "?"], SamplingParams(thinking_token_budget=2))
    assert [done.text for done in results] == [f"ab{CLOSER}XYZ", f"<think>ab{CLOSER}XYZ"]


def test_a_constraint_begins_after_the_forced_end(thinker):
    done = answer(thinker, thinking_token_budget=2, choice=["no"])
    assert done.text == f"<think>ab{CLOSER}no"


def test_an_answer_without_a_thought_is_unchanged(thinker):
    for seed in range(3):
        settings = {"temperature": 30.0, "seed": seed, "max_tokens": 12}
        budgeted = answer(thinker, "A", thinking_token_budget=0, **settings)
        assert budgeted.token_ids == answer(thinker, "A", **settings).token_ids


@pytest.mark.parametrize("budget", [-1, 40])
def test_a_budget_that_cannot_run_out_costs_no_masks(thinker, budget):
    core = engines.core_of(thinker)
    params = SamplingParams(max_tokens=40, thinking_token_budget=budget)
    request = make_request([say("user", "?")], params, core.manifest, core.tokenizer)
    assert request.constraint is None


def test_force_eos_is_refused_beside_it():
    with pytest.raises(RedraftError, match="force_eos cannot be used with thinking_token_budget"):
        SamplingParams(thinking_token_budget=3, force_eos=True)
