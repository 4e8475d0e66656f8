"""No field that clients send is left undecided: each is honoured, harmless, or refused by name."""

import json
from typing import get_args

import pytest

from tests.support import engines, tiny
from tests.support import request_fields as known
from tests.support.request_fields import CHAT, HELLO, TEXT, objects_in
from tests.support.server import NAME, serving
from tests.support.text import say

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{{ m.name }}{{ m.reasoning_content }}"
    "{{ '!' if m.role == 'developer' }}:{{ m.content }};{% endfor %}"
)
PLAIN = {"max_tokens": 3, "seed": 1, "ignore_eos": True, "return_token_ids": True}
both_routes = pytest.mark.parametrize("route", [CHAT, TEXT])


@pytest.fixture(scope="module")
def server(model, drafter, tmp_path_factory):
    checkpoint = tiny.save(model, tmp_path_factory.mktemp("checkpoint"), tokenizer=False)
    tiny.byte_tokenizer(TEMPLATE).save_pretrained(checkpoint)
    folder = engines.build(checkpoint, tmp_path_factory.mktemp("built") / "e", "torch", drafter)
    with engines.open_engine(folder, "torch") as engine, serving(engine) as server:
        yield server


def post(server, route=CHAT, **fields):
    return server.http.post(route, json=known.NEEDED[route] | PLAIN | fields)


def events(server, route, **fields):
    lines = post(server, route, stream=True, **fields).raise_for_status().iter_lines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]


def prompt_of(server, *messages):
    return bytes(post(server, messages=messages).json()["prompt_token_ids"]).decode()


def refusal(response):
    assert response.status_code == 400
    return response.json()["error"]


@both_routes
def test_every_field_of_the_openai_package_is_decided(route):
    (body,) = objects_in(known.OPENAI_TYPES[route])
    decided = known.HONOURED | known.HONOURED_BY[route] | known.HARMLESS | known.REFUSED
    assert len(body) > 15 and body.keys() - decided.keys() == set()
    (options,) = objects_in(body["stream_options"])
    assert options.keys() - known.STREAM_OPTIONS.keys() == set()


def test_so_is_every_role_and_part_and_each_of_their_fields():
    (body,) = objects_in(known.OPENAI_TYPES[CHAT])
    messages = {get_args(each["role"])[0]: each for each in objects_in(body["messages"])}
    assert messages.keys() == {"tool", *known.ROLES, *known.REFUSED_ROLES}
    fields = {name for message in messages.values() for name in message}
    assert fields - {"tool_call_id", *HELLO, *known.MESSAGE, *known.REFUSED_IN_MESSAGE} == set()
    parts = {get_args(p["type"])[0]: p for m in messages.values() for p in objects_in(m["content"])}
    assert parts.keys() - known.PARTS.keys() == {*known.REFUSED_PARTS}
    for kind in parts.keys() & known.PARTS.keys():
        assert parts[kind].keys() == {"type", *known.PARTS[kind]}


@both_routes
def test_each_field_is_treated_as_decided(server, route):
    for name, value in (known.HONOURED | known.HONOURED_BY[route]).items():
        assert post(server, route, **{"ignore_eos": False, name: value}).status_code == 200, name
    assert events(server, route, stream_options=known.STREAM_OPTIONS)
    plain, adds = post(server, route).json()["choices"], route == TEXT
    harmless = [*known.HARMLESS.items(), ("add_special_tokens", adds), ("stop", ["", "never"])]
    for name, value in (*harmless, *dict.fromkeys(known.REFUSED).items()):
        assert post(server, route, **{name: value}).json().get("choices") == plain, name
    for name, value in (known.REFUSED | {"add_special_tokens": not adds}).items():
        error = refusal(post(server, route, **{name: value}))
        assert error["param"] == name and name in error["message"]


def test_each_message_is_treated_as_decided(server):
    for role in known.ROLES:
        assert prompt_of(server, say(role, "b", **known.MESSAGE)).endswith(":b;")
    for role in known.REFUSED_ROLES:
        assert role in refusal(post(server, messages=[say(role, "a")]))["message"]
    for name, value in known.REFUSED_IN_MESSAGE.items():
        message = say("assistant", "a", **{name: value})
        assert refusal(post(server, messages=[message]))["param"] == name
    for kind, part in known.PARTS.items():
        assert prompt_of(server, say("assistant", [{"type": kind} | part, "b"])) == "a:hello\nb;"
    for kind in known.REFUSED_PARTS:
        message = say("user", [{"type": kind, kind: {}}])
        assert kind in refusal(post(server, messages=[message]))["message"]


def test_the_template_gets_names_reasoning_refusals_and_a_developer(server):
    assert prompt_of(server, say("developer", "a"), say("user", "b", name="Ann")) == "d!:a;uAnn:b;"
    for key in ("reasoning", "reasoning_content"):
        assert prompt_of(server, say("assistant", "a", **{key: "Hm"})) == "aHm:a;"
    empty = [say("assistant", None), say("assistant", []), {"role": "assistant", "refusal": "No"}]
    assert prompt_of(server, *empty) == "a:;a:;a:No;"
    assert "content" in refusal(post(server, messages=[{"role": "user"}]))["message"]
    assert prompt_of(server, say("user", "a", name="<turn>")) == "u<turn>:a;"  # as text


def test_token_ids_come_back_whole_and_streamed(server):
    asked = {"prompt": ["ab", "c"], "logprobs": 0, "return_tokens_as_token_ids": True}
    whole = post(server, TEXT, **asked).json()["choices"]
    streamed = [event["choices"][0] for event in events(server, TEXT, **asked)]
    for choice, prompt in zip(whole, ([97, 98], [99]), strict=True):
        ids, pieces = choice["token_ids"], [c for c in streamed if c["index"] == choice["index"]]
        assert choice["text"] == tiny.byte_tokenizer().decode(ids, True) and len(ids) == 3
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids]
        assert [token for piece in pieces for token in piece["token_ids"]] == ids
        assert choice["prompt_token_ids"] == pieces[0]["prompt_token_ids"] == prompt
    assert events(server, CHAT)[0]["prompt_token_ids"] == [*b"u:hello;"]


@both_routes
def test_each_event_can_carry_the_usage_so_far(server, route):
    asked = {"n": 2, "max_tokens": 20, "tree_size": engines.MAX_NODES}
    *streamed, last = events(server, route, stream_options=known.STREAM_OPTIONS, **asked)
    written = 0
    for event in streamed:
        written += len(event["choices"][0].get("token_ids", ()))
        assert event["usage"]["completion_tokens"] == written
    whole = post(server, route, **asked).json()["usage"]
    cached = {"prompt_tokens_details": whole["prompt_tokens_details"]}  # by the first request
    assert written == 40 and last["usage"] | cached == whole


def test_the_stream_helper_counts_each_logprob_once(server):
    asked = {"model": NAME, "messages": [HELLO], "n": 6, "logprobs": True, "extra_body": PLAIN}
    with server.client.chat.completions.stream(**asked) as stream:
        gathered = stream.until_done().current_completion_snapshot.choices
    whole = server.client.chat.completions.create(**asked).choices
    for ours, expected in zip(gathered, whole, strict=True):
        assert (ours.index, ours.message.content) == (expected.index, expected.message.content)
        assert [e.token for e in ours.logprobs.content] == [
            e.token for e in expected.logprobs.content
        ]
