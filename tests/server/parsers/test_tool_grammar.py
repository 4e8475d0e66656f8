"""Each format is told from its template, and its grammar takes the right texts and no others."""

import json
import random
from functools import cache
from types import SimpleNamespace

import jsonschema
import pytest
from tokenizers import AddedToken

from redraft.checkpoints.tokenization.call_formats import FORMATS, Call
from redraft.errors import OptionError, PromptError
from redraft.runtime.constraints.branches import BranchFinder
from redraft.runtime.constraints.grammars import compile_constraint
from redraft.runtime.constraints.schemas import enforce
from redraft.server.parsers.delta import merge_deltas
from redraft.server.parsers.lark import Rules
from redraft.server.parsers.tool_formats import detect_tool_format
from redraft.server.parsers.tool_grammar import tool_grammar
from redraft.server.parsers.tool_parser import ToolParser
from redraft.server.parsers.xml_arguments import xml_rule
from tests.support import agents, tiny, walks
from tests.support.schemas import random_schema
from tests.support.text import CHATML, with_template

MANIFEST = SimpleNamespace(vocab_size=tiny.VOCAB_SIZE, end_tokens=[tiny.END])
NUMBER = {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"]}
TOOLS = {"f": NUMBER | {"$defs": {"n": {"type": "integer"}}}, "f2": {"type": "object"}}


TAGS = sorted({tag for form in FORMATS.values() for tag in form.tags if tag != "```"})
TEMPLATES = agents.TEMPLATES | {"openai": agents.HARMONY}
SYNTAXES = pytest.mark.parametrize("name", ["qwen3_xml", "gemma4"])


@pytest.fixture(scope="module", params=["tokens", pytest.param("text", marks=pytest.mark.slow)])
def tokenizer(request, tmp_path_factory):
    """Its tags are tokens of their own, or are spelt in letters."""
    tags = [*TAGS, "<|python_tag|>"] if request.param == "tokens" else []
    added = [AddedToken(tag, special="tool_call>" not in tag) for tag in tags]
    return with_template(tmp_path_factory.mktemp("tags"), CHATML, added)[0]


def written(form, *calls):
    return form.write(Call(*call) for call in calls)


@cache
def compiled(tokenizer, grammar):
    return compile_constraint("grammar", grammar, tokenizer, MANIFEST).matcher


def grammar_of(tokenizer, form, tools, required=True, parallel=False, answer=None):
    enforced = {name: enforce(schema) for name, schema in tools.items()}
    answer = answer and enforce(answer)
    return tool_grammar(
        form, tokenizer, enforced, required=required, parallel=parallel, answer=answer
    ).lark


def takes(tokenizer, form, text, required=False, parallel=True, answer=None, tools=TOOLS):
    grammar = grammar_of(tokenizer, form, tools, required, parallel, answer)
    matcher = compiled(tokenizer, grammar).deep_copy()
    tokens = tokenizer.encode(text) if isinstance(text, str) else text
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_and_its_grammar(tokenizer, name):
    tokenizer.use_template(TEMPLATES[name])
    form = detect_tool_format(tokenizer)
    assert form == FORMATS[name]
    good, other = ("f", {"a": 1}), ("f2", {"b": "<c"})
    one, two = written(form, good), written(form, other, good)
    for required in (True, False):
        assert takes(tokenizer, form, one, required)
        assert takes(tokenizer, form, two, required) == (form.separator is not None)
        assert not takes(tokenizer, form, two, required, parallel=False)
        for bad in (("f", {"a": "b"}), ("f", {}), ("g", {})):
            assert not takes(tokenizer, form, written(form, bad), required)
            assert not takes(tokenizer, form, [*written(form, bad).encode()], required)
        for prose in ("", "a < b [c] {d}\n", "<tool_cal"):
            assert takes(tokenizer, form, form.answer_header + prose, required) != required
    if form.opener:
        assert takes(tokenizer, form, f"Let me see. <{one}")
    answer = closed(name=STRING, age={"type": "integer"})
    answers = ('{"name": "f", "age": 3}', '{"name": "Ann", "age": 3}', '{"name": "f"}', "a")
    texts = [one, written(form, other), written(form, ("f", {"a": "b"}))]
    texts += [form.answer_header + text for text in answers]
    taken = [takes(tokenizer, form, text, answer=answer) for text in texts]
    assert taken == [True, True, False, True, True, False, False]


def closed(**properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": [*properties]}


STRING = {"type": "string"}
NODE = {"$ref": "#/$defs/node"}
# For each key: its schema, values that fit it, and values that do not.
CASES = {
    "text": (STRING, ["", " 3\n", '{"a', "a</parameter>b", "<|"], []),
    "size": (STRING | {"minLength": 2, "maxLength": 3}, ["é\n", "abc"], ["a", "abcd"]),
    "found": (STRING | {"pattern": r"^a\d$|[|/]x"}, ["a1", "b/xc"], ["ba1", "a11", "a\u0661"]),
    "when": (
        STRING | {"format": "date-time"},
        ["2024-02-29T10:00:00Z"],
        ["2023-02-29T10:00:00Z", "2024-04-31T10:00:00Z", "today"],
    ),
    "link": (STRING | {"format": "uri"}, ["https://a.b:80/c?d=%20#e", "urn:a:b"], ["a b", "a.b"]),
    "mode": ({"enum": ["", "a b", 2, None]}, ["", "a b", 2, None], ["a", 3, True]),
    "maybe": ({"anyOf": [STRING, {"type": "null"}]}, ["nullify", "12", None], []),
    "either": ({"type": ["string", "array"], "maxItems": 1}, ["a", [1], [{"b": []}]], [[1, 2]]),
    "count": ({"type": "integer", "maximum": 9}, [-3, 9], [10, 1.5, "a"]),
    "a key": ({"type": "boolean"}, [True], [None]),
    "tree": (NODE, [{"v": 1}, {"next": {"v": 2}, "v": 1}], [{}, {"next": {}, "v": 1}]),
}


@SYNTAXES
def test_a_syntax_that_is_not_json_keeps_to_the_schema(tokenizer, name):
    node = closed(next=NODE, v={"type": "integer"}) | {"required": ["v"]}
    properties = {key: schema for key, (schema, _, _) in CASES.items()}
    tools = {"f": closed(**properties) | {"required": [], "$defs": {"node": node}}}
    form = FORMATS[name]
    for key, (_, good, bad) in CASES.items():
        for value in good:
            assert takes(tokenizer, form, written(form, ("f", {key: value})), tools=tools), value
        for value in bad:
            assert not takes(tokenizer, form, written(form, ("f", {key: value})), tools=tools), (
                value
            )
    everything = {key: good[0] for key, (_, good, _) in CASES.items()}
    assert takes(tokenizer, form, written(form, ("f", everything)), tools=tools)
    assert not takes(tokenizer, form, written(form, ("f", {"other": 1})), tools=tools)


def test_a_string_cannot_hold_a_parameter_of_its_own(tokenizer):
    form = FORMATS["qwen3_xml"]
    text = written(form, ("f", {"a": "b</parameter> <parameter=c>d"}))
    assert not takes(tokenizer, form, text, tools={"f": closed(a=STRING)})


@SYNTAXES
@pytest.mark.parametrize("schemas", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_whatever_the_grammar_allows_is_parsed_into_valid_arguments(name, schemas):
    rng, form, finished = random.Random(schemas), FORMATS[name], 0
    for _ in range(schemas):
        schema = closed(a=random_schema(rng), b=random_schema(rng, depth=1))
        start = walks.start(grammar=grammar_of(walks.tokenizer(), form, {"f": schema}))
        for _ in range(4):
            text = walks.steered(start, "", rng, most=400)
            if text is not None:
                parser = ToolParser(form, {"f": schema}, calls_may_follow_text=True)
                _, arguments = merge_deltas(parser.read(text.lstrip()))
                jsonschema.validate(json.loads(arguments.text), schema)
                finished += 1
    assert finished > 2 * schemas


@SYNTAXES
@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (closed(a={"oneOf": [STRING, {"const": "a"}]}), "the keyword 'oneOf'"),
        (closed() | {"minProperties": 1}, "the keyword 'minProperties'"),
        (closed(a={"$ref": "#/properties/a"}), "references that are nested too deeply"),
        (closed(a={"$ref": "other.json"}), "the reference 'other.json'"),
        (closed(a={"const": 2**60 + 1}), "an integer constant"),
        (closed(a={"allOf": [{"anyOf": [{}, {}]}] * 40}), "too many alternatives"),
    ],
)
def test_what_a_syntax_cannot_enforce_is_refused(name, schema, cause):
    with pytest.raises(OptionError, match=f"^tools.f.parameters has {cause}"):
        grammar_of(walks.tokenizer(), FORMATS[name], {"f": schema})


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML, "would leave out the tools"),
        (CHATML + "{{ 'Some tools' if tools }}", r"would leave out tools\[0\]"),
        (agents.template("<function={{ f.name }}>"), "does not write calls in a format"),
    ],
)
def test_a_template_with_no_format_says_why(tokenizer, template, cause):
    tokenizer.use_template(template)
    with pytest.raises(PromptError, match=f"^tools cannot be used.*{cause}.*--chat-template"):
        detect_tool_format(tokenizer)


def tool_with(properties, shared):
    return {"type": "object", "properties": properties, "$defs": {"shared": shared}}


SHARED = {"$ref": "#/$defs/shared"}
LONG_CHOICE = {"type": "string", "enum": [f"{index:0200}" for index in range(200)]}
MANY_KEYS = {f"key{index}": dict(SHARED) for index in range(200)}


@pytest.mark.parametrize(
    "schema",
    [
        tool_with({"a": LONG_CHOICE | {"anyOf": [{}] * 200}}, True),
        tool_with({"a": {"anyOf": [SHARED] * 200}}, LONG_CHOICE),
        tool_with(MANY_KEYS, {"type": "array", "items": LONG_CHOICE}),
    ],
    ids=["alternatives", "references", "copies"],
)
def test_a_schema_is_not_read_over_without_limit(schema):
    with pytest.raises(OptionError, match="too many alternatives or references for its size"):
        xml_rule(BranchFinder(enforce(schema).schema, "parameters"), Rules({}))


def test_many_arguments_may_share_a_long_choice():
    countries = {"type": "string", "enum": [f"Country {index}" for index in range(250)]}
    optional = {f"key{index}": {"anyOf": [SHARED, {"type": "null"}]} for index in range(40)}
    rules = Rules({})
    xml_rule(BranchFinder(enforce(tool_with(optional, countries)).schema, "parameters"), rules)
    assert "key39" in str(rules)
