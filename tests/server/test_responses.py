"""What coding agents send to /v1/responses: namespaces, hosted tools, and long histories."""

import json
import logging

import pytest
from openai.types.responses import Response

from redraft.server.protocol import hosted_tools
from tests.support import agents, engines
from tests.support.agents import CLOCK, WEATHER
from tests.support.request_fields import RESPONSES
from tests.support.server import NAME, serving
from tests.support.text import say

SEARCH = {"type": "web_search", "external_web_access": False}
FLAT_WEATHER = {"type": "function", **WEATHER}
FLAT_CLOCK = {"type": "function", **CLOCK}
SKY = {"type": "namespace", "name": "sky", "description": "Up", "tools": [FLAT_WEATHER, FLAT_CLOCK]}
CONTEXT = 256


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with agents.agent(tmp_path_factory.mktemp("agent")) as engine, serving(engine) as server:
        server.core = engines.core_of(engine)
        yield server


@pytest.fixture
def prompts(server, monkeypatch):
    """The text of each prompt that reaches the engine."""
    texts = []
    add = server.core.add

    def note_prompt(request):
        texts.append(server.core.tokenizer.decode(request.prompt, with_special=True))
        return add(request)

    monkeypatch.setattr(server.core, "add", note_prompt)
    return texts


def post(server, **fields):
    return server.http.post(RESPONSES, json={"input": "Oslo?", "temperature": 0} | fields)


def respond(server, **fields):
    return Response.model_validate(post(server, **fields).raise_for_status().json())


def test_a_request_in_the_form_of_codex_clis_is_answered(server):
    def item(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    history = [item("developer", "a"), item("developer", "b", "c"), item("user", "Oslo?")]
    fields = {
        "model": NAME,
        "temperature": 0,
        "tools": [FLAT_WEATHER | {"strict": False}, SKY, SEARCH],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "extra_body": {"client_metadata": {"thread_id": "1"}},
    }
    with server.client.responses.stream(input=history, **fields) as events:
        (call,) = events.get_final_response().output
    assert (call.name, call.namespace) == ("weather", None)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "clock", "namespace": "sky"},
        {"type": "function", "name": "sky.clock"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "sky.clock"}, {"type": "web_search"}],
        },
    ],
)
def test_a_call_into_a_namespace_makes_a_round_trip(server, prompts, choice):
    tools = [FLAT_CLOCK, SKY, SEARCH]
    (call,) = respond(server, tools=tools, tool_choice=choice, parallel_tool_calls=False).output
    assert (call.namespace, call.name, call.arguments) == ("sky", "clock", "{}")
    assert prompts[0].startswith(
        "clock:;sky__weather:Today's\n\nAbout the sky tools: Up;sky__clock:;<turn>"
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
    history = [say("user", "Oslo?"), call.model_dump(by_alias=True), result]
    assert respond(server, input=history, tools=tools).output_text == "Sunny today."
    assert '{"name": "sky__clock", "arguments": {}}' in prompts[1]


def test_text_on_both_sides_of_a_call_is_one_message(server, prompts):
    call = {"type": "function_call", "call_id": "1", "name": "clock", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "1", "output": "Noon"}
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "gAAA"}
    answer = [thought, say("assistant", "So"), call, say("assistant", "Wait")]
    respond(server, input=[say("user", "Oslo?"), *answer, result], tools=[FLAT_CLOCK])
    assert "<turn>a:So\nWait<tool_call>" in prompts[0] and prompts[0].count("<turn>a:") == 1


def test_a_hosted_tool_is_left_out_with_one_line_in_the_log(server, prompts, caplog):
    hosted_tools._log_once.cache_clear()
    remote = {"type": "mcp", "server_label": "a", "authorization": "SECRET"}
    with caplog.at_level(logging.WARNING, "redraft.server"):
        for _ in range(2):
            response = post(server, tools=[SEARCH, remote, {"type": "web_search_preview"}])
    assert [record.message.split()[3] for record in caplog.records] == ["web_search", "mcp"]
    assert response.json()["tools"] == [] and "SECRET" not in response.text + caplog.text
    post(server)
    assert prompts[0] == prompts[2]


ONLY_SEARCH = {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tool_choice": "required", "tools": [SEARCH]}, "web_search, a hosted tool"),
        ({"tool_choice": {"type": "web_search"}, "tools": [SKY, SEARCH]}, "a hosted tool"),
        ({"tool_choice": ONLY_SEARCH, "tools": [SKY, SEARCH]}, "a hosted tool"),
        # The client would run these itself, so to leave them out would cripple it.
        ({"tools": [{"type": "custom", "name": "patch"}]}, "type is one of function"),
        ({"tools": [{"type": "local_shell"}]}, "type is one of function"),
        ({"tools": [{"type": "hosted"}]}, "type is one of function"),
        ({"tools": [SKY | {"tools": [SEARCH]}]}, "external_web_access"),
        ({"tools": [SKY, FLAT_CLOCK | {"name": "sky__clock"}]}, "same name"),
        ({"tools": [SKY | {"name": "a" * 125}]}, "over 128 characters"),
        ({"tools": [SKY | {"name": 'a"'}]}, "letters"),
        ({"include": ["message.output_text.logprobs"]}, "include[0] must be"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_left_out_is_refused(server, fields, words):
    response = post(server, **fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def turns(count):
    """Each takes 16 tokens: a role and its frame take 4."""
    pairs = ([say("user", f"Q{n:03}"), say("assistant", f"A{n:03}")] for n in range(count))
    return [message for pair in pairs for message in pair]


def test_truncation_drops_the_oldest_turns_and_no_more(server, prompts):
    fields = {"input": [*turns(100), say("user", "Last")], "instructions": "Be brief"}
    assert post(server, **fields).json()["error"]["code"] == "context_length_exceeded"
    for limit, room in ((None, CONTEXT // 4), (10, 10), (10_000, CONTEXT // 2)):
        response = respond(server, truncation="auto", max_output_tokens=limit, **fields)
        assert (response.output_text, response.truncation) == ("Sunny today.", "auto")
        assert 0 <= CONTEXT - room - response.usage.input_tokens < 16
        assert prompts[-1].startswith("<turn>s:Be brief<end><turn>u:Q0")
        assert prompts[-1].endswith("A099<end><turn>u:Last<end><turn>!")
    short = [*turns(2), say("user", "Last")]
    respond(server, input=short, truncation="auto")
    respond(server, input=short)
    assert prompts[-1] == prompts[-2]


def test_truncation_keeps_the_task_and_each_call_with_its_result(server, prompts):
    history = [*turns(3), say("user", "Task")]
    for n in range(20):
        call = {"type": "function_call", "name": "clock", "arguments": json.dumps({"n": n})}
        result = {"type": "function_call_output", "output": f"R{n}"}
        history += [call | {"call_id": f"{n}"}, result | {"call_id": f"{n}"}]
    respond(server, input=history, tools=[FLAT_CLOCK], truncation="auto")
    assert prompts[0].startswith("clock:;<turn>u:Task<end><turn>a:<tool_call>")
    assert prompts[0].count("<tool_call>") == prompts[0].count("t:R") == 3
    assert prompts[0].endswith("t:R19<end><turn>!")


def test_truncation_never_cuts_the_last_message(server):
    def send(length):
        return post(server, input=[*turns(2), say("user", "a" * length)], truncation="auto")

    assert send(240).json()["usage"]["input_tokens"] == 246
    assert send(300).json()["error"]["code"] == "context_length_exceeded"


def test_the_models_card_has_the_length_of_the_context(server):
    assert server.client.models.retrieve(NAME).max_model_len == CONTEXT
