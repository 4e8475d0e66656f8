"""/v1/messages through Anthropic's own client, whole and streamed."""

import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from redraft.server.protocol.anthropic_body import MessagesBody
from tests.support import agents, engines
from tests.support.agents import CLOCK, WEATHER, as_tools
from tests.support.request_fields import MESSAGES, objects_in
from tests.support.server import NAME, Gate, anthropic_client, serving
from tests.support.text import CHATML, say

ASK = [say("user", "Oslo?")]
FORECAST = {"name": "weather", "description": "Today's", "input_schema": WEATHER["parameters"]}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 3}
THINK = {"type": "enabled", "budget_tokens": 1024}
KEY = "key"
both_ways = pytest.mark.parametrize("stream", [False, True])


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    with agents.agent(folder) as engine, serving(engine, api_key=KEY) as server:
        server.folder = folder
        server.tokenizer = engines.core_of(engine).tokenizer
        server.anthropic = anthropic_client(server, KEY)
        server.http.headers["x-api-key"] = KEY
        yield server


@pytest.fixture
def server(started):
    started.tokenizer.use_template(agents.TEMPLATES["hermes"])
    return started


def ask(server, stream, messages=ASK, extra=None, **fields):
    """The message, as the client's own helper puts a stream together."""
    fields = {"model": NAME, "max_tokens": 80, "messages": messages} | fields
    fields["extra_body"] = {"temperature": 0} | (extra or {})
    if not stream:
        client = server.anthropic.messages
        return (client.parse if "output_format" in fields else client.create)(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def count(server, messages=ASK, **fields):
    counted = server.anthropic.messages.count_tokens(model=NAME, messages=messages, **fields)
    return counted.input_tokens


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def assert_same_prompt(server, monkeypatch, ours, chat):
    prompts = []
    encode_chat = server.tokenizer.encode_chat

    def note_text(messages, text, *more):
        prompts.append(text)
        return encode_chat(messages, text, *more)

    monkeypatch.setattr(server.tokenizer, "encode_chat", note_text)
    counted = count(server, **ours)
    our_prompt = prompts[-1]
    assert server.http.post("/tokenize", json=chat).json()["count"] == counted
    assert our_prompt == prompts[-1]


@both_ways
def test_a_plain_answer_and_its_usage(server, stream):
    system = f"Be brief, and be kind. {stream}"
    first, again = (ask(server, stream, system=system) for _ in range(2))
    assert [(block.type, block.text) for block in first.content] == [("text", "Sunny today.")]
    assert (first.stop_reason, first.stop_sequence) == ("end_turn", None)
    assert first.usage.output_tokens == 3
    assert prompt_tokens(first) == prompt_tokens(again) == count(server, system=system)
    assert again.usage.cache_read_input_tokens >= 32


def test_only_requests_with_one_salt_share_a_prefix(server):
    def cached_tokens(salt):
        message = ask(server, False, system="Be brief. " * 5, extra={"cache_salt": salt})
        return message.usage.cache_read_input_tokens

    assert [cached_tokens(salt) > 0 for salt in "aba"] == [False, False, True]


@both_ways
def test_a_round_trip(server, stream):
    first = ask(server, stream, tools=[FORECAST, SEARCH])
    (call,) = first.content
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sun"}
    messages = [*ASK, say("assistant", first.content), say("user", [result])]
    second = ask(server, stream, messages, tools=[FORECAST])
    assert (second.content[0].text, second.stop_reason) == ("Sunny today.", "end_turn")


@both_ways
def test_the_clients_tool_runner_finishes_though_it_first_asks_for_a_thread(server, stream):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Today's"""
        cities.append(city)
        return "Sun"

    runner = server.anthropic.beta.messages.tool_runner(
        model=NAME,
        max_tokens=80,
        messages=ASK,
        tools=[weather],
        stream=stream,
        extra_body={"temperature": 0},
    )
    assert (runner.until_done().content[0].text, cities) == ("Sunny today.", ["Oslo"])


def test_a_history_makes_the_prompt_that_the_same_chat_does(server, monkeypatch):
    marked = {"cache_control": {"type": "ephemeral"}}
    answer = [
        {"type": "thinking", "thinking": "Hm", "signature": "s"},
        {"type": "redacted_thinking", "data": "d"},
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "<end>"}},
        {"type": "tool_use", "id": "2", "name": "clock", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Sun"}]},
        {"type": "tool_result", "tool_use_id": "2", "content": "Broken", "is_error": True},
        {"type": "text", "text": "Well?"} | marked,
    ]
    header = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2;"}
    ours = {
        "system": [header, {"type": "text", "text": "A"}, {"type": "text", "text": "B"} | marked],
        "messages": [say("user", "a"), *ASK, say("assistant", answer), say("user", results)],
        "tools": [FORECAST | marked, SEARCH],
    }
    calls = [
        {"id": "1", "function": {"name": "weather", "arguments": '{"city": "<end>"}'}},
        {"id": "2", "function": CLOCK},
    ]
    chat = [
        say("system", "A\nB"),
        say("user", "a\nOslo?"),
        say("assistant", "So", reasoning="Hm", tool_calls=calls),
        say("tool", "Sun", tool_call_id="1"),
        say("tool", "Error: Broken", tool_call_id="2"),
        say("user", "Well?"),
    ]
    assert_same_prompt(server, monkeypatch, ours, {"messages": chat, "tools": as_tools(WEATHER)})


@both_ways
def test_each_choice_of_tool(server, stream):
    tools = [FORECAST, {"name": "clock", "input_schema": {"type": "object", "properties": {}}}]
    unused = ask(server, stream, tools=tools, tool_choice={"type": "none"})
    assert unused.content[0].text == "Sunny today."
    named = ask(server, stream, tools=tools, tool_choice={"type": "tool", "name": "clock"})
    assert [(call.name, call.input) for call in named.content] == [("clock", {})]

    endless = {"logit_bias": {server.tokenizer.end_token: -100}}
    fields = {"tools": tools[1:], "extra": endless, "max_tokens": 100}
    several = ask(server, stream, tool_choice={"type": "any"}, **fields)
    assert len({block.id for block in several.content if block.type == "tool_use"}) == 2
    single = {"type": "any", "disable_parallel_tool_use": True}
    assert len(ask(server, stream, tool_choice=single, **fields).content) == 1


@both_ways
def test_thinking(server, stream):
    for thinking in (THINK, {"type": "adaptive"}):
        reply = ask(server, stream, thinking=thinking)
        thought, answer = reply.content
        assert (thought.thinking, answer.text) == ("Let me see.", "It is cold.")
        assert thought.signature and reply.usage.output_tokens_details.thinking_tokens == 4
    thought, answer = ask(server, stream, thinking=THINK | {"budget_tokens": 1}).content
    assert (thought.thinking, answer.text) == ("Let me", "It is cold.")
    (answer,) = ask(server, stream, thinking=THINK | {"display": "omitted"}).content
    assert answer.text == "It is cold."
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}
    assert ask(server, stream, **off).content[0].text == "Sunny today."


def test_thinking_reaches_a_template_that_names_its_switch_as_granites_does(server):
    server.tokenizer.use_template(agents.TEMPLATES["hermes"].replace("enable_thinking", "thinking"))
    assert ask(server, False, thinking=THINK).content[0].thinking == "Let me see."


@pytest.mark.parametrize(
    ("shown", "effort", "expected"),
    [
        ("{{ enable_thinking }}{{ reasoning_effort }}", None, "True"),
        ("{{ enable_thinking }}{{ reasoning_effort }}", "high", "True"),
        ("{{ enable_thinking }}{{ reasoning_effort }}", "low", "Truelow"),
        ("{{ reasoning_effort }}", None, "high"),
    ],
)
def test_the_default_effort_is_the_templates_own_if_it_has_a_switch(
    server, shown, effort, expected
):
    server.tokenizer.use_template(CHATML + shown)
    counted = count(server, thinking=THINK, output_config={"effort": effort})
    server.tokenizer.use_template(CHATML + expected)
    assert counted == count(server)


def test_a_model_that_never_thinks_may_be_allowed_to(server):
    server.tokenizer.use_template(CHATML + "!")
    reply = ask(server, False, thinking=THINK, output_config={"effort": "high"})
    assert reply.content[0].text == "Sunny today."
    with pytest.raises(anthropic.BadRequestError, match="output_config.effort cannot be used"):
        ask(server, False, output_config={"effort": "low"})


@both_ways
def test_each_reason_to_stop(server, stream):
    stopped = ask(server, stream, stop_sequences=["never", "y to"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "y to")
    assert stopped.content[0].text == "Sunn"
    assert ask(server, stream, max_tokens=1).stop_reason == "max_tokens"
    nearly_full = [say("user", "a" * (255 - count(server, [say("user", "")])))]
    assert ask(server, stream, nearly_full).stop_reason == "model_context_window_exceeded"


@both_ways
def test_a_call_that_is_cut_short_comes_back_as_text(server, stream):
    reply = ask(server, stream, tools=[FORECAST], max_tokens=4)
    assert [block.text for block in reply.content] == ['weather({"city": "Oslo")']
    assert reply.stop_reason == "max_tokens"


@both_ways
def test_an_output_format_and_a_prefilled_answer(server, stream):
    assert isinstance(ask(server, stream, output_format=Place).parsed_output, Place)
    assert ask(server, stream, [*ASK, say("assistant", "Sunny")]).content[0].text == " today."
    assert ask(server, stream, [*ASK, say("assistant", "")]).content[0].text == "Sunny today."


@pytest.mark.parametrize("more", [{"tools": [FORECAST]}, {"thinking": THINK}])
def test_a_message_and_its_events_have_the_types_of_the_anthropic_package(server, more):
    body = {"messages": ASK, "temperature": 0} | more
    Message.model_validate(server.http.post(f"{MESSAGES}?beta=true", json=body).json())
    *blocks, _ = server.http.post(MESSAGES, json=body | {"stream": True}).text.split("\n\n")
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    names = []
    for block in blocks:
        name, data = (line.split(": ", 1)[1] for line in block.split("\n"))
        assert json.loads(data)["type"] == name
        if name != "ping":
            names.append(adapter.validate_json(data).type)
    assert names[:2] == ["message_start", "content_block_start"]
    assert names[-3:] == ["content_block_stop", "message_delta", "message_stop"]


def test_each_field_of_the_anthropic_package_is_decided():
    (fields,) = objects_in(MessageCreateParamsStreaming)
    refused = fields.keys() - MessagesBody.model_fields.keys() - MessagesBody.ignored_fields
    headers = {"user_profile_id", "workspace_id"}
    assert refused - headers == {"container"}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
USE = {"type": "tool_use", "id": "1", "name": "clock", "input": {}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [say("user", [IMAGE])]}, "type is one of text"),
        ({"messages": [say("user", [USE])]}, "messages[0] has a tool_use block"),
        ({"messages": [say("user", "a" * 300)]}, "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "type is one of custom"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "web_search, a hosted tool"),
        (
            {"tools": [FORECAST, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "web_search, a hosted tool",
        ),
        ({"tool_choice": {"type": "tool", "name": "clock"}}, "'clock', which is not in"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format needs"),
        ({"stop_sequences": ["a"], "stop": "b"}, "stop cannot be used with stop_sequences"),
        ({"container": "c"}, "'container'"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_has_anthropics_shape(server, fields, words):
    response = server.http.post(MESSAGES, json={"messages": ASK} | fields)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error" and words in error["message"]


def test_a_prompt_that_does_not_fit_can_be_counted(server):
    assert count(server, [say("user", "a" * 300)]) == 300 + count(server, [say("user", "")])


def test_the_key_and_the_models_name_are_checked(server):
    stranger = anthropic_client(server, "wrong").messages
    for call in (stranger.count_tokens, lambda **fields: stranger.create(max_tokens=1, **fields)):
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            call(model=NAME, messages=ASK)
        assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        ask(server, False, model="other")
    assert [model.id for model in server.anthropic.models.list()] == [NAME]


@pytest.mark.steps_fail
@both_ways
def test_a_failed_engine_is_an_error_for_the_client(server, stream):
    with engines.open_engine(server.folder / "e", "torch") as engine, serving(engine) as failing:
        gate = Gate(engine)
        gate.failures = 100
        gate.open()
        failing.anthropic = anthropic_client(failing)
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            ask(failing, stream)
