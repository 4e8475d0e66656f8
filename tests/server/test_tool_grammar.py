"""Each format is told from its template, and its grammar takes the right texts and no others."""

import json
from functools import cache
from types import SimpleNamespace

import pytest

from redraft.errors import PromptError
from redraft.runtime.constraints.grammars import compile_constraint
from redraft.runtime.constraints.schemas import enforce
from redraft.server.parsers.tool_formats import ARGUMENTS, FORMATS, ID, NAME, detect_tool_format
from redraft.server.parsers.tool_grammar import tool_grammar
from tests.support import agents, tiny
from tests.support.text import CHATML, with_template

MANIFEST = SimpleNamespace(vocab_size=tiny.VOCAB_SIZE, end_tokens=[tiny.END])
NUMBER = {"type": "object", "properties": {"a": {"$ref": "#/$defs/n"}}, "required": ["a"]}
TOOLS = {"f": NUMBER | {"$defs": {"n": {"type": "integer"}}}, "f2": {"type": "object"}}


@pytest.fixture(scope="module", params=[agents.TAGS, []], ids=["tokens", "text"])
def tokenizer(request, tmp_path_factory):
    """Its tags are tokens of their own, or are spelt in letters."""
    return with_template(tmp_path_factory.mktemp("tags"), CHATML, request.param)[0]


def written(form, *calls):
    texts = [
        form.call.replace(NAME, name).replace(ID, "abc123XYZ").replace(ARGUMENTS, json.dumps(given))
        for name, given in calls
    ]
    return form.opener + form.start + (form.separator or "").join(texts) + form.end


@cache
def compiled(tokenizer, grammar):
    return compile_constraint("grammar", grammar, tokenizer, MANIFEST).matcher


def takes(tokenizer, form, text, required=False, parallel=True, answer=None):
    grammar = tool_grammar(
        form,
        tokenizer,
        {name: enforce(schema).schema for name, schema in TOOLS.items()},
        required=required,
        parallel=parallel,
        answer=answer and enforce(answer).schema,
    )
    matcher = compiled(tokenizer, grammar).deep_copy()
    tokens = tokenizer.encode(text) if isinstance(text, str) else text
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_and_its_grammar(tokenizer, name):
    tokenizer.use_template(agents.TEMPLATES[name])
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
            assert takes(tokenizer, form, prose, required) != required
    if form.opener:
        assert takes(tokenizer, form, f"Let me see. <{one}")
        answer = {"type": "array"}
        taken = [takes(tokenizer, form, text, answer=answer) for text in (one, "[1, 2]", "a")]
        assert taken == [True, True, False]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CHATML, "would leave out the tools"),
        (CHATML + "{{ 'Some tools' if tools }}", r"would leave out tools\[0\]"),
        (agents.template("<function={{ f.name }}>"), "does not write calls as"),
    ],
)
def test_a_template_with_no_format_says_why(tokenizer, template, cause):
    tokenizer.use_template(template)
    with pytest.raises(PromptError, match=f"^tools cannot be used.*{cause}.*--chat-template"):
        detect_tool_format(tokenizer)
