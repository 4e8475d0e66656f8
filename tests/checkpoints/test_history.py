"""A history is rewritten for a template that would refuse or cut it, and for no other."""

import pytest

from redraft.checkpoints.tokenization.chat import ChatOptions
from redraft.runtime.inputs.messages import read_message
from tests.support.text import say, with_template

TURN = (
    "[{{ m.role[0] }}{{ m.tool_call_id }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    "({{ c.id }}{{ c.function.name }}{{ c.function.arguments }}){% endfor %}]"
)


def refusing(condition):
    refusal = f"{{{{ raise_exception('No') if {condition} }}}}"
    return f"{{% for m in messages %}}{refusal}{TURN}{{% endfor %}}"


def dropping(condition):
    return f"{{% for m in messages %}}{{% if not ({condition}) %}}{TURN}{{% endif %}}{{% endfor %}}"


def calls(*ids, content="", arguments="{}", **more):
    made = [{"id": id_, "function": {"name": "f", "arguments": arguments}} for id_ in ids]
    return say("assistant", content, tool_calls=made, **more)


def result(id_):
    return say("tool", "R", tool_call_id=id_)


S, D, U, A = say("system", "S"), say("developer", "D"), say("user", "U"), say("assistant", "A")
ANYTHING = refusing("false")
ONE_SYSTEM = "m.role == 'system' and not loop.first"
ALTERNATING = refusing("(m.role == 'user') != (loop.index0 % 2 == 0)")
AFTER_RESULT = "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
EMPTY = "not m.content and not m.tool_calls"
THINKER = "{# </think> #}"


@pytest.mark.parametrize(
    ("template", "history", "expected"),
    [
        (ANYTHING, [S, D, A, A, S, U, U], "[s:S][s:D][a:A][a:A][s:S][u:U][u:U]"),
        (ANYTHING, [U, calls(1, 2), result(2), result(1)], "[u:U][a:(1f{})(2f{})][t1:R][t2:R]"),
        (refusing(ONE_SYSTEM), [S, D, U], "[s:S\n\nD][u:U]"),
        (dropping(ONE_SYSTEM), [S, U, A, D, U], "[s:S\n\nD][u:U][a:A][u:U]"),
        (ALTERNATING, [S, D, U, U, A, A, U], "[u:S\n\nD\n\nU\n\nU][a:A\n\nA][u:U]"),
        (ALTERNATING, [A, U], "[u: ][a:A][u:U]"),
        (
            dropping("m.role == 'system' and messages[-1].role != 'user'"),
            [S, U, A, U, calls(1), result(1)],
            "[u:U][a:A][u:S\n\nU][a:(1f{})][t1:R]",
        ),
        (
            refusing(f"({AFTER_RESULT}) or ({EMPTY})"),
            [U, calls(1), result(1), U],
            "[u:U][a:(1f{})][t1:R][a: ][u:U]",
        ),
        (
            refusing("m.tool_calls and m.tool_calls | length > 1"),
            [U, calls(1, 2, content="A"), result(2), result(1)],
            "[u:U][a:A(1f{})][t1:R][a:(2f{})][t2:R]",
        ),
        (
            refusing("m.tool_calls and m.content"),
            [U, calls(1, content="A"), result(1)],
            "[u:U][a:A][a:(1f{})][t1:R]",
        ),
        (
            refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
            [U, calls("abc", "123456789"), result("abc"), result("123456789")],
            "[u:U][a:(ba7816bf8f{})(123456789f{})][tba7816bf8:R][t123456789:R]",
        ),
        (
            refusing("m.tool_calls and m.tool_calls[0].function.arguments is string"),
            [U, calls(1, arguments="{no"), result(1)],
            "[u:U][a:(1f{'invalid_json': '{no'})][t1:R]",
        ),
        (
            THINKER + ANYTHING,
            [U, calls(1, reasoning="Old"), result(1), U, calls(2, reasoning="New"), result(2)],
            "[u:U][a:(1f{})][t1:R][u:U][a:<think>New</think>(2f{})][t2:R]",
        ),
        (
            "</think>" + ANYTHING,
            [U, calls(1, reasoning="New"), result(1)],
            "</think>[u:U][a:<think>New</think>(1f{})][t1:R]",
        ),
        (
            ANYTHING.replace("{{ m.content }}", "{{ '</think>' if m.tool_calls }}{{ m.content }}"),
            [U, calls(1, reasoning="New"), result(1)],
            "[u:U][a:</think>(1f{})][t1:R]",
        ),
        (
            "{# <|tool_call|> #}" + dropping("m.role == 'tool' or m.tool_calls"),
            [U, calls(1), result(1)],
            '[u:U][a:<|tool_call|>[{"name": "f", "arguments": {}}]][t1:R]',
        ),
        (
            "{# <|tool_call|> #}" + refusing("m.role not in ('user', 'assistant') or m.tool_calls"),
            [U, calls(1), result(1), U],
            '[u:U][a:<|tool_call|>[{"name": "f", "arguments": {}}]][u:The tool returned:\nR\n\nU]',
        ),
    ],
    ids=range(17),
)
def test_a_history_is_adapted(tmp_path, template, history, expected):
    tokenizer, _ = with_template(tmp_path, template)
    assert tokenizer.render_chat([read_message(message) for message in history]) == expected


def test_a_users_tag_stays_text_when_it_is_joined_to_a_system_message(tmp_path):
    tokenizer, _ = with_template(tmp_path, ALTERNATING, ["<tag>"])
    tokens = tokenizer.encode_turns([say("system", "<tag>"), say("user", "<tag>")])
    assert tokens == [*b"[u:", tokenizer.added_ids["<tag>"], *b"\n\n<tag>]"]


@pytest.mark.parametrize(
    ("shown", "expected"),
    [("'=' + p.default if p.enum else p.default + 1", "=null;=b;4;"), ("p.default", "None;b;3;")],
)
def test_the_default_of_a_choice_is_text_where_the_template_needs_that(tmp_path, shown, expected):
    listing = (
        "{% for t in tools %}{{ t.function.name }}:"
        "{% for p in t.function.parameters.properties.values() %}{{ SHOWN }};{% endfor %}"
        "{% endfor %}"
    )
    tokenizer, _ = with_template(tmp_path, listing.replace("SHOWN", shown) + ANYTHING)
    properties = {
        "a": {"enum": [1, None], "default": None},
        "b": {"enum": ["b"], "default": "b"},
        "c": {"default": 3},
    }
    tool = {"function": {"name": "f", "parameters": {"properties": properties}}}
    assert tokenizer.render_chat([U], ChatOptions([tool])) == f"f:{expected}[u:U]"
