"""The settings that keep stop strings and special tokens in the text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft import SamplingParams
from redraft.runtime.outputs.stop_automaton import automaton_for
from redraft.runtime.outputs.text import StopStrings
from tests.support import engines, tiny

KEEP_STOP = {"include_stop_str_in_output": True}
KEEP_SPECIAL = {"skip_special_tokens": False}


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """After "a" it writes "bc<turn>de<end>"."""
    model = tiny.reciting_model({ord("c"): tiny.TURN, tiny.TURN: ord("d"), ord("e"): tiny.END})
    with engines.engine_for(model, tmp_path_factory.mktemp("speaker"), "torch") as engine:
        yield engine


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "bcde"),
        (KEEP_SPECIAL, "bc<turn>de"),
        (KEEP_STOP, "bcde"),
        (KEEP_SPECIAL | KEEP_STOP, "bc<turn>de<end>"),
        (KEEP_STOP | {"stop": "cd"}, "bcd"),
        (KEEP_STOP | {"stop": "c<turn>"}, "bc"),
        (KEEP_STOP | {"stop_token_ids": [ord("d")]}, "bcd"),
        (KEEP_SPECIAL | {"stop": "urn"}, "bc<t"),
        (KEEP_SPECIAL | KEEP_STOP | {"stop": "urn"}, "bc<turn"),
    ],
)
def test_the_text_keeps_what_is_asked_for(speaker, settings, text):
    (done,) = speaker.generate(["a"], SamplingParams(**settings))
    assert (done.text, done.finish_reason) == (text, "stop")


@given(
    st.lists(st.text("ab", max_size=3), max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_a_kept_stop_string_is_the_one_that_starts_first(parts, stops):
    matcher = StopStrings(automaton_for(tuple(stops)), keeps_stop=True)
    shown = text = ""
    for part in parts:
        shown += matcher.push(part, armed=True)
        text += part
        found = [(text.index(stop), stop) for stop in stops if stop in text]
        if found:
            start, stop = min(found)
            assert (shown, matcher.matched) == (text[:start] + stop, stop)
            return
    assert shown + matcher.flush() == text and matcher.matched is None
