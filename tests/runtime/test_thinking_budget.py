"""thinking_token_budget, on a model that thinks "abc..." without end, and then answers "XYZ"."""

import pytest

from benchmarks.chat_templates import FORECAST, QUESTION, Trial
from redraft import RedraftError, SamplingParams
from redraft.checkpoints.tokenization.thought_formats import THOUGHT_FORMATS
from redraft.runtime.inputs.prompts import make_request, request_for
from tests.support import agents, engines, tiny
from tests.support.text import CHATML, say
from tests.support.walks import allowed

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


@pytest.mark.parametrize("constraint", [{}, {"regex": "XY"}])
def test_a_stop_token_may_be_the_closer(thinker, constraint):
    closer = engines.core_of(thinker).tokenizer.encode(CLOSER)
    done = answer(thinker, thinking_token_budget=2, stop_token_ids=closer[-1:], **constraint)
    assert done.finish_reason == "stop" and done.token_ids[1:] == [*b"ab", *closer]


def test_a_stop_token_ends_a_thought_that_has_a_budget(thinker):
    done = answer(thinker, thinking_token_budget=5, stop_token_ids=[ord("c")])
    assert (done.text, done.finish_reason) == ("<think>ab", "stop")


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


def budgeted(trial, prepared, **settings):
    params = SamplingParams(thinking_token_budget=3, **settings)
    return request_for(prepared.prompt, params, trial.manifest, trial.tokenizer).constraint


def write(state, tokens):
    for token in tokens:
        assert token in allowed(state)
        state = state.take(token)
    return state


@pytest.mark.parametrize("settings", [{}, {"choice": ["Yes"]}])
@pytest.mark.parametrize("name", THOUGHT_FORMATS)
def test_each_format_of_thoughts_is_closed_by_its_own_marker(name, settings):
    thought = THOUGHT_FORMATS[name]
    markers = [thought.opener, thought.closer, thought.next_message, thought.answer_header]
    trial = Trial(f"{{# {' '.join(markers)} #}}{CHATML}")
    state = budgeted(trial, trial.prepare([QUESTION]), **settings)
    state = write(state, trial.encode(f"{thought.opener}abc"))
    for token in trial.encode(thought.closer):
        assert allowed(state) == [token]
        state = state.take(token)
    rest = trial.encode(f"{thought.next_message}{thought.answer_header}Yes")
    write(state, [*rest, trial.tokenizer.end_token])


def test_a_call_ends_a_thought_and_its_count():
    trial = Trial(agents.TEMPLATES["hermes"].replace("<end>", "</s>"))
    state = budgeted(trial, trial.prepare([QUESTION], tools=[FORECAST]))
    call = '<tool_call>{"name": "forecast", "arguments": {}}</tool_call>'
    write(state, [*trial.encode(f"<think>a{call}"), trial.tokenizer.end_token])


@pytest.mark.parametrize("budget", [-1, 40])
def test_a_budget_that_cannot_run_out_costs_no_masks(thinker, budget):
    core = engines.core_of(thinker)
    params = SamplingParams(max_tokens=40, thinking_token_budget=budget)
    request = make_request([say("user", "?")], params, core.manifest, core.tokenizer)
    assert request.constraint is None


def test_force_eos_is_refused_beside_it():
    with pytest.raises(RedraftError, match="force_eos cannot be used with thinking_token_budget"):
        SamplingParams(thinking_token_budget=3, force_eos=True)
