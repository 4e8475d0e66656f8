"""Text on its way into an engine and out of it: its length, a reply's first space, and stops."""

from unittest import mock

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, normalizers

import redraft
from redraft import SamplingParams
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import ContextError, PromptError
from redraft.runtime.outputs.stop_automaton import StopAutomaton, automaton_for
from redraft.runtime.outputs.text import StopStrings
from tests.support import engines, text, tiny
from tests.support.text import say

ONE = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def skipper(tmp_path_factory):
    """It skips spaces, and its template cuts reasoning. After "a" it writes "bc<turn>xyz..."."""
    folder = tmp_path_factory.mktemp("skipper")
    model = tiny.reciting_model({ord("c"): tiny.TURN, tiny.TURN: ord("x"), ord("A"): tiny.END})
    tokenizer = tiny.byte_tokenizer(tiny.TEMPLATE.replace("content", "content.split('!')[-1]"))
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(Regex(" +"), "")
    tokenizer.save_pretrained(tiny.save(model, folder / "model", tokenizer=False))
    return redraft.Engine(engines.build(folder / "model", folder / "engine", "torch"))


def test_a_reply_has_no_leading_space_and_a_continuation_keeps_it(tmp_path):
    greeter, params = text.greeter(tmp_path), SamplingParams(max_tokens=2)
    reply, more = greeter.generate([[say("user", "a")], "[a]"], params)
    assert (reply.text, more.text) == ("Hi Hi", " Hi Hi") and reply.token_ids == more.token_ids
    assert [chunk.text for chunk in greeter.stream([say("user", "a")], params)] == ["Hi", " Hi"]


@pytest.mark.parametrize(
    ("prompt", "settings", "count", "written", "reason"),
    [
        ("a", {"stop": "<turn>"}, 3, "bc", "stop"),
        ("a", {"stop": "c<turn>x"}, 4, "b", "stop"),
        ("a", {"stop": "<turn>q"}, 5, "bcxy", "length"),
        ("a", {"stop": "c<turn>xyq"}, 5, "bcxy", "length"),
        ("a", {"stop": ["turn", "<"]}, 5, "bcxy", "length"),
        ("a", {"stop": "cx"}, 4, "b", "stop"),
        ("a", {"stop": "<turn>", "min_tokens": 3}, 5, "bcxy", "length"),
        ("?", {"stop": "A<end>"}, 3, "@", "stop"),
        ("?", {"stop": "<end>", "ignore_eos": True}, 3, "@A", "stop"),
    ],
)
def test_a_stop_string_with_a_special_token(skipper, prompt, settings, count, written, reason):
    (done,) = skipper.generate(prompt, SamplingParams(max_tokens=5, **settings))
    assert (len(done.token_ids), done.text, done.finish_reason) == (count, written, reason)


@given(
    st.lists(st.tuples(st.text("ab", max_size=3), st.booleans()), max_size=15),
    st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=6),
)
def test_stops_that_are_passed_over_hide_no_later_one(parts, stops):
    matcher, shown, whole = StopStrings(automaton_for(tuple(stops)) if stops else None), "", ""
    for part, armed in parts:
        shown += matcher.push(part, armed=armed)
        starts = [(whole + part).find(s, max(0, len(whole) - len(s) + 1)) for s in stops if armed]
        whole += part
        if found := [start for start in starts if start >= 0]:
            assert matcher.has_stopped and shown == whole[: min(found)]
            return
    assert not matcher.has_stopped and shown + matcher.flush() == whole


@pytest.mark.parametrize("written", ["a" * 3000, ("a" * 900 + "b") * 3, "ab" * 1500], ids=len)
def test_the_cost_of_a_token_does_not_grow_with_the_stop_strings(written):
    stops = [f"{start * 990}{index:02}"[-1000:] for index in range(32) for start in ("a", "ab")]
    matcher = StopStrings(automaton_for(tuple(stops)) if stops else None)
    with mock.patch.object(
        StopAutomaton, "_child", autospec=True, side_effect=StopAutomaton._child
    ) as look_up:
        StopStrings(automaton_for(tuple(stops)) if stops else None)  # as for another sample
        shown = "".join(matcher.push(letter, armed=True) for letter in written)
    assert shown + matcher.flush() == written
    assert len(written) <= look_up.call_count <= 2 * len(written)


@pytest.mark.parametrize("spaces", [2000, 200_000])
def test_a_prompt_is_measured_in_tokens(skipper, spaces):
    words = f"a{' ' * spaces}b"
    prompts = [words, [say("user", words)], [say("assistant", "?" * spaces + "!a")]]
    assert [done.stats.prompt_tokens for done in skipper.generate(prompts, ONE)] == [2, 4, 3]


def endless():
    items = []
    items += [items] * 1000
    return items


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (lambda: "a" * 3_000_000, "3,000,000 characters.*max_seq_len"),
        (lambda: " " * 5_000_000, "5,000,000 characters.*limit is 4,000,000"),
        (lambda: [say("user", "<end>" * 500_000)], "characters.*max_seq_len"),
        (lambda: [say("user", "a")] * 1_000_000, "1,000,000 messages"),
        (lambda: [say("user", "a" * 1_000_000)] * 60, "over 4,000,000 characters"),
        (lambda: [say("user", "a", name="a" * 5_000_000)], "over 4,000,000 characters"),
        (lambda: [say("user", "a", extra=endless())], "over 4,000,000 characters"),
        (lambda: np.broadcast_to(1, 10**7), "10,000,000 tokens"),
    ],
)
def test_a_huge_prompt_is_refused_after_little_work(skipper, prompt, cause):
    inner = transformers.PreTrainedTokenizerFast
    with (
        mock.patch.object(inner, "encode", autospec=True, side_effect=inner.encode) as encode,
        mock.patch.object(
            Tokenizer, "render_chat", autospec=True, side_effect=Tokenizer.render_chat
        ) as render,
        pytest.raises(ContextError, match=cause),
    ):
        skipper.generate([prompt()], ONE)
    assert sum(len(call.args[1]) for call in encode.call_args_list) < 20_000
    assert render.call_count == cause.startswith("characters")


def test_bad_unicode_is_placed_in_the_whole_of_a_long_prompt(skipper):
    with pytest.raises(PromptError, match="at character 20000"):
        skipper.generate(" " * 20_000 + "\ud800" + " " * 20_000)
