"""Thoughts and calls are read alike however their text is cut."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft.runtime.thinking import Phase
from redraft.server.parsers.delta import MAX_HELD_CHARS, Delta, merge_deltas
from redraft.server.parsers.thought_parser import ThoughtParser
from redraft.server.parsers.tool_formats import FORMATS
from redraft.server.parsers.tool_parser import ToolParser

TRICKY = r'{"a": "}</tool_call>\"{\\", "b": [{"c": "é"}]}'
F, G = [("call", "f"), ("arguments", TRICKY)], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{}}'


def cuts(text):
    yield list(text)
    yield from ([text[:place], text[place:]] for place in range(len(text) + 1))


def calls_in(name, parts, calls_may_follow_text=True):
    parser = ToolParser(FORMATS[name], {"f", "g"}, calls_may_follow_text=calls_may_follow_text)
    return merge_deltas(
        [*(delta for part in parts for delta in parser.read(part)), *parser.finish()]
    )


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f"{tagged(CALL_F)}\n{tagged(CALL_G)}\n", F + G),
        ("hermes", f"a <b\n\n{tagged(CALL_G)} c", [("content", "a <b"), *G, ("content", " c")]),
        ("hermes", f"<{tagged(CALL_G)}", [("content", "<"), *G]),
        ("hermes", f"<tool_call> so: {tagged(CALL_G)}", [("content", "<tool_call> so: "), *G]),
        ("hermes", tagged(f'{{"arguments": {TRICKY}, "name": "f"}}'), F),
        ("hermes", tagged('{"name": "g"}') + tagged('{"name": "g", "arguments": "{}"}'), G + G),
        ("hermes", tagged(CALL_F[:-1]) + tagged(CALL_G), F + G),
        ("hermes", f"<tool_call>{CALL_G}", G),
        ("hermes", '<tool_call>{"name": "g", "arguments": {"a', [G[0], ("arguments", '{"a')]),
        ("llama3", f" {CALL_F.replace('arguments', 'parameters')}; {CALL_G}", F + G),
        ("llama3", '{"type": "function", "name": "g", "parameters": {}}', G),
        ("mistral-v3", f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "a"}}, {CALL_G}]', F + G),
        (
            "mistral-tekken",
            f"So[TOOL_CALLS][{CALL_G}] a",
            [("content", "So"), *G, ("content", " a")],
        ),
        ("mistral-v11", f"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{TRICKY}", F),
        ("mistral-v13", f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[ARGS]{{}}", F + G),
    ],
)
def test_calls(name, text, expected):
    for parts in cuts(text):
        assert calls_in(name, parts) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("hermes", text) for text in (" a \n", "a <tool_c", CALL_G, '<tool_call>{"name": "f')),
        *(("hermes", tagged(text)) for text in ("{no}", '{"name": 1}', "f{}", "a" * 300)),
        *(("llama3", text) for text in (f"Use {CALL_G}", '{"name": "Ann", "parameters": {}}')),
        ("llama3", '{"name": "f", "age": 3}'),
        ("mistral-v3", "[TOOL_CALLS] [1]"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_is_content(name, text):
    for parts in cuts(text):
        assert calls_in(name, parts) == [("content", text)]


def test_an_answer_in_json_may_quote_a_call():
    text = f'["{tagged(CALL_G)}"]'
    assert calls_in("hermes", [text], calls_may_follow_text=False) == [("content", text)]


def test_endless_space_is_not_held_for_ever():
    tools = ToolParser(FORMATS["hermes"], {"f"}, calls_may_follow_text=True)
    assert len(merge_deltas(tools.read(" " * 1000))[0].text) == 1000 - MAX_HELD_CHARS
    assert ThoughtParser(Phase.UNDECIDED, "<think>", "</think>").read(" " * 1000)[1] == " " * 1000


def test_arguments_come_before_the_call_ends():
    parser = ToolParser(FORMATS["hermes"], {"f"}, calls_may_follow_text=True)
    found = merge_deltas(parser.read('<tool_call>\n{"name": "f", "arguments": {"a": 1'))
    assert found == [("call", "f"), ("arguments", '{"a": 1')] and not parser.has_whole_calls
    assert merge_deltas(parser.read("}")) == [("arguments", "}")] and parser.has_whole_calls


BITS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", CALL_G, *'<[]{}",\\ f']


@given(st.sampled_from([*FORMATS]), st.lists(st.sampled_from(BITS), max_size=12))
def test_a_text_with_no_call_loses_nothing(name, parts):
    found = calls_in(name, parts)
    if not any(kind == "call" for kind, _ in found):
        assert found == merge_deltas([Delta("content", "".join(parts))])
    assert [kind for kind, _ in found].count("arguments") == [k for k, _ in found].count("call")


@pytest.mark.parametrize(
    ("phase", "text", "thought", "answer"),
    [
        (
            Phase.UNDECIDED,
            "\n<think>\na </t\n\nb\n</think>\n\nc </think>\n",
            "a </t\n\nb",
            "c </think>\n",
        ),
        (Phase.UNDECIDED, "<think>\n\n</think>\n\n c", "", " c"),
        (Phase.UNDECIDED, "<think>a </thi", "a </thi", ""),
        (Phase.UNDECIDED, " <thin", "", " <thin"),
        (Phase.UNDECIDED, "\n<b><think>a</think>", "", "\n<b><think>a</think>"),
        (Phase.THINKING, "a<think></think>b", "a<think>", "b"),
        (Phase.ANSWERING, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_thoughts(phase, text, thought, answer):
    for parts in cuts(text):
        parser = ThoughtParser(phase, "<think>", "</think>")
        thoughts, answers = zip(*map(parser.read, parts), parser.finish(), strict=True)
        assert ("".join(thoughts), "".join(answers)) == (thought, answer)
