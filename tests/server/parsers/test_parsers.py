"""Thoughts and calls are read alike however their text is cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redraft.checkpoints.tokenization.call_formats import FORMATS, Call
from redraft.checkpoints.tokenization.thought_formats import THOUGHT_FORMATS
from redraft.runtime.thinking import Phase, Thinking
from redraft.server.parsers.delta import MAX_HELD_CHARS, Delta, merge_deltas
from redraft.server.parsers.harmony_parser import HarmonyParser
from redraft.server.parsers.thought_parser import ThoughtParser
from redraft.server.parsers.tool_parser import ToolParser
from tests.support.agents import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEP

TRICKY = r'{"a": "}</tool_call>\"{\\", "b": [{"c": "é"}]}'
F, G = [("call", "f"), ("arguments", TRICKY)], [("call", "g"), ("arguments", "{}")]
CALL_F, CALL_G = f'{{"name": "f", "arguments": {TRICKY}}}', '{"name":"g","arguments":{}}'
FREE = {"calls_may_follow_text": True}


def cuts(text):
    yield list(text)
    yield from ([text[:place], text[place:]] for place in range(len(text) + 1))


def parsed(parser, parts):
    deltas = [delta for part in parts for delta in parser.read(part)]
    return merge_deltas([*deltas, *parser.finish()])


def calls_in(name, parts, calls_may_follow_text=True, schema=None):
    tools = {"f": schema or {}, "g": {}}
    parser = ToolParser(FORMATS[name], tools, calls_may_follow_text=calls_may_follow_text)
    return parsed(parser, parts)


def xml(value, key="a"):
    parameter = f"<parameter={key}>\n{value}\n</parameter>\n"
    return f"<tool_call>\n<function=f>\n{parameter}</function>\n</tool_call>"


XML_G = "<tool_call>\n<function=g>\n</function>\n</tool_call>"
A_IS_3 = [("call", "f"), ("arguments", '{"a": 3}')]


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
        ("llama3_json", f" {CALL_F.replace('arguments', 'parameters')}; {CALL_G}", F + G),
        ("llama3_json", '{"type": "function", "name": "g", "parameters": {}}', G),
        ("llama3_json", f"<|python_tag|>{CALL_G}", G),
        ("mistral_v3", f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "a"}}, {CALL_G}]', F + G),
        (
            "mistral_tekken",
            f"So[TOOL_CALLS][{CALL_G}] a",
            [("content", "So"), *G, ("content", " a")],
        ),
        ("mistral_v11", f"[TOOL_CALLS]f[CALL_ID]abc123XYZ[ARGS]{TRICKY}", F),
        ("mistral_v13", f"[TOOL_CALLS]f[ARGS]{TRICKY}[TOOL_CALLS]g[ARGS]{{}}", F + G),
        ("granite", f"<|tool_call|>[{CALL_F}, {CALL_G}]", F + G),
        ("granite", f"<tool_call>[{CALL_G}]", G),
        (
            "deepseek_v3",
            f"So{CALLS_BEGIN}{CALL_BEGIN}function{SEP}f\n```json\n{TRICKY}\n```{CALL_END}\n"
            f"{CALL_BEGIN}function{SEP}g\n```json\n{{}}\n```{CALL_END}{CALLS_END}",
            [("content", "So"), *F, *G],
        ),
        (
            "deepseek_v31",
            f"{CALLS_BEGIN}{CALL_BEGIN}f{SEP}{TRICKY}{CALL_END}{CALL_BEGIN}g{SEP}{{}}{CALL_END}"
            f"{CALLS_END}",
            F + G,
        ),
        ("qwen3_xml", f"So\n\n{xml(3)}\n{XML_G}", [("content", "So"), *A_IS_3, *G]),
        ("qwen3_xml", xml(3).replace("\n", ""), A_IS_3),
        ("qwen3_xml", xml(3).replace("\n<", "\n  <").replace("3\n  ", "3\n"), A_IS_3),
        ("qwen3_xml", "So " + xml(3).removeprefix("<tool_call>"), [("content", "So"), *A_IS_3]),
        ("qwen3_xml", xml(3).removesuffix("</tool_call>"), A_IS_3),
        ("qwen3_xml", xml(3).replace("</function>", ""), A_IS_3),
        ("qwen3_xml", xml(3).partition("\n</")[0], [("call", "f"), ("arguments", '{"a": 3')]),
        ("qwen3_xml", tagged(CALL_F), F),
        (
            "gemma4",
            "<|tool_call>call:f{a:3}<tool_call|><|tool_call>call:g{}<tool_call|>",
            A_IS_3 + G,
        ),
        (
            "gemma4",
            '<|tool_call>call:f{ <|"|>a:<|"|>: [None, 1:2] }<tool_call|>',
            [("call", "f"), ("arguments", '{"a:": [null, "1:2"]}')],
        ),
        (
            "gemma4",
            "<|tool_call>call:f{a:3<tool_call|>So",
            [("call", "f"), ("arguments", '{"a": 3'), ("content", "So")],
        ),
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
        *(("llama3_json", text) for text in (f"Use {CALL_G}", '{"name": "Ann", "parameters": {}}')),
        ("llama3_json", '{"name": "f", "age": 3}'),
        ("llama3_json", "<|python_tag|> print(1)"),
        ("mistral_v3", "[TOOL_CALLS] [1]"),
        ("qwen3_xml", XML_G.replace("=g", "=h")),
        ("gemma4", "<|tool_call>call:h{}<tool_call|>"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_is_content(name, text):
    for parts in cuts(text):
        assert calls_in(name, parts) == [("content", text)]


STRING, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("3", "null", '"a"', "", " a \n", "\n\n", "[1]")),
        (STRING, "a</parameter>b\n</parameter>\n</function>c", None),
        (STRING, "<tool_call>\n<function=g>\n<parameter=b>\n&amp;\n</tool_call>", None),
        ({"type": "integer"}, " 12345678901234567890123 ", 12345678901234567890123),
        ({"type": "integer"}, "three", "three"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["</parameter>", 1]', ["</parameter>", 1]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, r"['\ud83d']", None),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"anyOf": [STRING, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [STRING, {"type": "array"}]}, " [1]", " [1]"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"anyOf": [{"enum": ["auto", "1"]}, NUMBER]}, "2", 2),
        ({"anyOf": [{"enum": ["auto", "1"]}, NUMBER]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "7", "7"),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"$ref": "other.json"}, "7", 7),
        ({}, "007", "007"),
        (STRING | {"format": {"type": "date"}}, "7", "7"),
    ],
)
def test_xml_is_typed_by_the_tools_schema(schema, text, value):
    root = {"properties": {"a": schema}, "$defs": {"code": {"allOf": [STRING]}}}
    for parts in cuts(xml(text)):
        (_, arguments) = calls_in("qwen3_xml", parts, schema=root)
        assert json.loads(arguments.text) == {"a": text if value is None else value}


@pytest.mark.parametrize("name", ["qwen3_xml", "gemma4"])
def test_a_string_is_streamed(name):
    parser = ToolParser(FORMATS[name], {"f": {"additionalProperties": STRING}}, **FREE)
    text = FORMATS[name].write([Call("f", {"a": 'b"c!'})]).partition("!")[0]
    assert merge_deltas(parser.read(text))[-1] == ("arguments", '{"a": "b\\"c')


MARKUP = ["</parameter>", "<tool_call|>", "</tool_call>", "<|", "```", *' \n"\\{}[],:1é']
TEXTS = st.lists(st.sampled_from(MARKUP), max_size=5).map(lambda parts: "a".join(parts))
VALUES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=4,
)


@given(st.sampled_from([name for name in FORMATS if name != "openai"]), TEXTS, st.lists(VALUES))
def test_a_value_is_never_changed(name, text, values):
    arguments = {"a": text, "b": values}
    schema = {"properties": {"a": STRING, "b": {"type": "array"}}}
    written = FORMATS[name].write([Call("f", arguments)])
    call, found = calls_in(name, written, schema=schema)
    assert (call.text, json.loads(found.text)) == ("f", arguments)


THOUGHT = "<|channel|>analysis<|message|>Clouds.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
CLOUDS = ("reasoning", "Clouds.")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", [CLOUDS, ("content", " Yes.\n")]),
        (f"{FINAL}Write <|end|> there.<|end|>", [("content", "Write <|end|> there.")]),
        (
            THOUGHT.replace("Clouds.", "Not <|end|> yet.") + f"{FINAL}Yes.",
            [("reasoning", "Not <|end|> yet."), ("content", "Yes.")],
        ),
        ("<|channel|>final <|constrain|>json<|message|>{}", [("content", "{}")]),
        (THOUGHT * 2 + "<|channel|>fi", [("reasoning", "Clouds.\nClouds.")]),
        (" tomorrow", [("content", " tomorrow")]),
        (f"{THOUGHT} to=functions.f<|channel|>commentary json<|message|>{TRICKY}", [CLOUDS, *F]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary "
            f"to=functions.f<|constrain|>json<|message|>{TRICKY}<|call|><|start|>assistant"
            "<|channel|>analysis to=functions.g<|message|> {}<|call|>",
            [("content", "Wait."), *F, *G],
        ),
        ("<|channel|>analysis to=python code<|message|>f()", [("reasoning", "f()")]),
        ("<|channel|>commentary to=functions.h<|message|>{}", [("content", "{}")]),
    ],
)
def test_harmony(text, expected):
    for parts in cuts(text):
        parser = HarmonyParser(Phase.UNDECIDED, {"f", "g"}, is_free_text=True)
        assert parsed(parser, parts) == expected
        assert parser.has_whole_calls == (expected[-1][0] == "arguments")


def test_an_answer_in_json_may_quote_a_call():
    text = f'["{tagged(CALL_G)}"]'
    assert calls_in("hermes", [text], calls_may_follow_text=False) == [("content", text)]


def test_endless_space_is_not_held_for_ever():
    tools = ToolParser(FORMATS["hermes"], {"f": {}}, **FREE)
    assert len(merge_deltas(tools.read(" " * 1000))[0].text) == 1000 - MAX_HELD_CHARS
    assert (
        ThoughtParser(Thinking(Phase.UNDECIDED, "<think>", "</think>")).read(" " * 1000)[1]
        == " " * 1000
    )


def test_arguments_come_before_the_call_ends():
    parser = ToolParser(FORMATS["hermes"], {"f": {}}, **FREE)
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
        parser = ThoughtParser(Thinking(phase, "<think>", "</think>"))
        thoughts, answers = zip(*map(parser.read, parts), parser.finish(), strict=True)
        assert ("".join(thoughts), "".join(answers)) == (thought, answer)


@pytest.mark.parametrize(
    ("name", "text", "answer"),
    [
        ("gemma4", "<|channel>thought\nClouds.\n<channel|>Yes.", "Yes."),
        ("granite", "Here is my thought process:\nClouds. Here is my response:\nYes.", "Yes."),
        (
            "granite_v33",
            "<think>Clouds.</think><response>a</response>b</response>",
            "a</response>b",
        ),
        ("granite_v33", "<think>Clouds.</think><b>a</response>", "<b>a</response>"),
        ("granite_v33", "<think>Clouds.</think>\n<response>a</res", "a</res"),
    ],
)
def test_other_formats_of_thought(name, text, answer):
    for parts in cuts(text):
        parser = ThoughtParser(Thinking(Phase.UNDECIDED, **THOUGHT_FORMATS[name]._asdict()))
        thoughts, answers = zip(*map(parser.read, parts), parser.finish(), strict=True)
        assert ("".join(thoughts), "".join(answers)) == ("Clouds.", answer)
