"""Formats, tools and reasoning through the official client, in chats and in responses."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from redraft.server.protocol.responses_body import ResponsesBody
from tests.support import agents, engines
from tests.support.agents import CLOCK, WEATHER, as_tools
from tests.support.request_fields import CHAT, RESPONSES, objects_in
from tests.support.server import NAME, serving
from tests.support.text import CHATML, say

ASK = [say("user", "Oslo?")]
GREEDY = {"model": NAME, "temperature": 0}
FLAT_WEATHER = {"type": "function", **WEATHER}
both_ways = pytest.mark.parametrize("stream", [False, True])


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    to: Place
    booked: bool


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    with agents.agent(tmp_path_factory.mktemp("agent")) as engine, serving(engine) as server:
        server.tokenizer = engines.core_of(engine).tokenizer
        yield server


@pytest.fixture
def server(started):
    started.tokenizer.use_template(agents.TEMPLATES["hermes"])
    return started


def chat(server, stream, messages=ASK, **fields):
    """The first choice, as the client's own helper puts a stream together."""
    completions, fields = server.client.chat.completions, GREEDY | fields | {"messages": messages}
    if not stream:
        call = completions.parse if "response_format" in fields else completions.create
        return call(**fields).choices[0]
    with completions.stream(**fields) as events:
        return events.get_final_completion().choices[0]


def respond(server, stream, **fields):
    responses, fields = server.client.responses, GREEDY | {"input": "Oslo?"} | fields
    if not stream:
        return responses.parse(**fields)
    with responses.stream(**fields) as events:
        return events.get_final_response()


def calls_of(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def prompt_of(server, **body):
    tokens = server.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@both_ways
def test_parse_with_a_pydantic_model(server, stream):
    choice = chat(server, stream, response_format=Trip)
    assert isinstance(choice.message.parsed, Trip) and choice.finish_reason == "stop"
    assert respond(server, stream, text_format=Trip).output_parsed == choice.message.parsed


@both_ways
def test_a_round_trip_in_a_chat(server, stream):
    first = chat(server, stream, tools=as_tools(WEATHER, CLOCK))
    assert (calls_of(first), first.finish_reason) == ([("weather", {"city": "Oslo"})], "tool_calls")
    assert not first.message.content
    result = say("tool", "Sun", tool_call_id=first.message.tool_calls[0].id)
    messages = [*ASK, first.message.model_dump(), result]
    second = chat(server, stream, messages, tools=as_tools(WEATHER))
    assert (second.message.content, second.finish_reason) == ("Sunny today.", "stop")
    assert prompt_of(server, messages=messages, tools=as_tools(WEATHER)) == (
        "weather:Today's;<turn>u:Oslo?<end><turn>a:<tool_call>\n"
        '{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><end>'
        "<turn>t:Sun<end><turn>!"
    )


@both_ways
def test_a_round_trip_in_responses(server, stream):
    asked = {"tools": [FLAT_WEATHER], "instructions": "Be brief"}
    (call,) = respond(server, stream, **asked).output
    assert (call.name, call.arguments, call.status) == ("weather", '{"city": "Oslo"}', "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    second = respond(server, stream, input=[*ASK, call, result], **asked)
    assert second.output_text == "Sunny today."
    made = {"id": "1", "function": {"name": call.name, "arguments": call.arguments}}
    same = [say("system", "Be brief"), *ASK, say("assistant", None, tool_calls=[made])]
    body = {"messages": [*same, say("tool", "Sun", tool_call_id="1")], "tools": as_tools(WEATHER)}
    assert second.usage.input_tokens == server.http.post("/tokenize", json=body).json()["count"]


@both_ways
@pytest.mark.parametrize("name", agents.TEMPLATES)
def test_a_forced_call_fits_its_schema_in_every_format(server, name, stream):
    server.tokenizer.use_template(agents.TEMPLATES[name])
    named = {"type": "function", "function": {"name": "weather"}}
    more_keys = {"logit_bias": {ord(","): 100}}
    choice = chat(server, stream, tools=as_tools(CLOCK, WEATHER), tool_choice=named, **more_keys)
    ((called, arguments),) = calls_of(choice)
    assert (called, choice.finish_reason) == ("weather", "tool_calls")
    assert Place(**arguments).model_dump() == arguments
    assert not choice.message.content and len(choice.message.tool_calls[0].id) == 9


@both_ways
def test_parallel_calls(server, stream):
    fields = {"tools": as_tools(CLOCK), "tool_choice": "required", "max_tokens": 85}
    fields["logit_bias"] = {server.tokenizer.end_token: -100}
    several = server.client.chat.completions.create(messages=ASK, stream=stream, **GREEDY, **fields)
    said = [event.choices[0].delta for event in several] if stream else [several.choices[0].message]
    begun = [call for each in said for call in each.tool_calls or () if call.id]
    assert len({call.id for call in begun}) == 2
    assert not stream or [call.index for call in begun] == [0, 1]
    assert calls_of(chat(server, stream, parallel_tool_calls=False, **fields)) == [("clock", {})]


def test_the_other_choices_of_tool(server):
    tools = as_tools(WEATHER, CLOCK, strict=True)
    assert chat(server, False, tools=tools, tool_choice="none").message.content == "Sunny today."
    allowed = {"mode": "auto", "tools": as_tools(CLOCK)}
    narrowed = {"type": "allowed_tools", "allowed_tools": allowed}
    ending = {"logit_bias": {server.tokenizer.end_token: 8}}
    choice = chat(server, False, tools=tools, tool_choice=narrowed, **ending)
    assert calls_of(choice) == [("clock", {})]
    # The model would ask for Oslo.
    lima = WEATHER["parameters"] | {"properties": {"city": {"const": "Lima"}}}
    strict = as_tools(WEATHER, parameters=lima, strict=True)
    for more in ({}, {"response_format": {"type": "json_object"}}):
        choice = chat(server, False, tools=strict, **ending, **more)
        assert calls_of(choice) == [("weather", {"city": "Lima"})]


def test_a_model_with_tools_is_shown_the_answers_schema(server):
    schema = {"const": "<tool_response>"}
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}

    def prompt(messages, **fields):
        body = {"messages": messages, "response_format": wanted, "return_token_ids": True}
        reply = server.http.post(CHAT, json=body | fields | {"max_tokens": 1}).json()
        return server.tokenizer.decode(reply["prompt_token_ids"], with_special=True)

    tools = as_tools(CLOCK)
    shown = 'schema:\n{"const": "\\u003ctool_response>"}<end><turn>u:Oslo?'
    assert shown in prompt(ASK, tools=tools)
    with_system = prompt([say("system", "Be brief."), *ASK], tools=tools)
    assert shown in with_system and "<turn>s:Be brief.\n\nWhen" in with_system
    assert "const" not in prompt(ASK) + prompt(ASK, tools=tools, tool_choice="required")


def test_documents_are_shown(server):
    server.tokenizer.use_template("{{ documents[0].text if documents }}" + CHATML)
    given = {"documents": [{"text": "Snow"}]}
    for fields in (given, {"chat_template_kwargs": given}):
        assert prompt_of(server, messages=ASK, **fields).startswith("Snow<turn>user")


def test_a_call_that_is_cut_short_is_not_called_whole(server):
    for limit, reason in (({"max_tokens": 3}, "length"), ({"stop": "Oslo"}, "stop")):
        assert chat(server, False, tools=as_tools(WEATHER), **limit).finish_reason == reason
    cut = server.client.responses.create(input="a", max_output_tokens=1, **GREEDY)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@both_ways
def test_thinking_is_split_from_the_answer(server, stream):
    asked = {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    for fields in (asked, {"reasoning_effort": "low"}):
        said = chat(server, stream, **fields).message
        assert (said.reasoning, said.reasoning_content) == ("Let me see.",) * 2
        assert said.content == "It is cold."
    assert chat(server, stream, reasoning_effort="none").message.content == "Sunny today."
    hidden = chat(server, stream, reasoning_effort="low", extra_body={"include_reasoning": False})
    assert hidden.message.content == "It is cold." and not hasattr(hidden.message, "reasoning")
    said = chat(server, stream, reasoning_effort="high", response_format=Place).message
    assert said.reasoning == "Let me see." and isinstance(said.parsed, Place)

    response = respond(server, stream, reasoning={"effort": "low"})
    assert response.output[0].content[0].text == "Let me see."
    assert response.output_text == "It is cold."
    assert response.usage.output_tokens_details.reasoning_tokens == 4
    again = respond(server, stream, input=[*ASK, *response.output, *ASK])
    same = [*ASK, say("assistant", "It is cold.", reasoning="Let me see."), *ASK]
    counted = server.http.post("/tokenize", json={"messages": same}).json()["count"]
    assert again.usage.input_tokens == counted


def test_a_final_message_is_continued(server):
    more = {"extra_body": {"continue_final_message": True, "add_generation_prompt": False}}
    said = chat(server, False, [*ASK, say("assistant", "Sunny")], **more).message
    assert said.content == " today."
    said = chat(
        server, False, [*ASK, say("assistant", "<think>Well, well\nLet me")], **more
    ).message
    assert (said.reasoning, said.content) == (" see.", "It is cold.")


@pytest.mark.parametrize("more", [{"tools": [FLAT_WEATHER]}, {"reasoning": {"effort": "low"}}])
def test_a_response_and_its_events_have_the_types_of_the_openai_package(server, more):
    body = GREEDY | {"input": "a"} | more
    Response.model_validate(server.http.post(RESPONSES, json=body).json())
    *blocks, _ = server.http.post(RESPONSES, json=body | {"stream": True}).text.split("\n\n")
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for number, block in enumerate(blocks):
        name, data = (line.split(": ", 1)[1] for line in block.split("\n"))
        event = adapter.validate_json(data)
        assert (event.type, event.sequence_number) == (name, number)
    assert name == "response.completed"


def test_each_field_of_a_response_is_taken_or_refused_by_name(server):
    (fields,) = objects_in(ResponseCreateParamsStreaming)
    lacking = fields.keys() - ResponsesBody.model_fields.keys() - ResponsesBody.ignored_fields
    assert {"previous_response_id", "conversation", "background"} < lacking
    for name in lacking:
        error = server.http.post(RESPONSES, json={"input": "a", name: "auto"}).json()["error"]
        assert error["param"] == name


UNIQUE = {"type": "object", "properties": {"a": {"uniqueItems": True}}}
JSON = {"type": "json_object"}
RESULT = say("tool", "a", tool_call_id="1")


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        (CHAT, {"tools": as_tools(CLOCK, CLOCK)}, "tools", "same name"),
        (CHAT, {"tools": as_tools({"name": 'a"'})}, "tools", "letters"),
        (CHAT, {"tools": as_tools(CLOCK) * 513}, "tools", "512"),
        (CHAT, {"tools": as_tools(CLOCK, parameters=UNIQUE, strict=True)}, "tools", "uniqueItems"),
        (
            CHAT,
            {"tools": as_tools(CLOCK, strict=True), "min_tokens": 1},
            "min_tokens",
            "with tools",
        ),
        (CHAT, {"tool_choice": as_tools(CLOCK)[0]}, "tool_choice", "'clock', which is not in"),
        (CHAT, {"tool_choice": {"type": "custom"}}, "tool_choice", "must be"),
        (CHAT, {"messages": [RESULT | {"role": "user"}]}, "messages", "tool_call_id"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs", "cannot set"),
        (
            CHAT,
            {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
            "reasoning_effort",
            "disagrees",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}},
            "response_format",
            "properties.a has the keyword 'uniqueItems'",
        ),
        (
            CHAT,
            {"response_format": JSON, "structured_outputs": {"regex": "a"}},
            "structured_outputs",
            "with response_format",
        ),
        (CHAT, {"structured_outputs": {"regex": "("}}, "structured_outputs", ".regex cannot be"),
        (
            CHAT,
            {"tools": as_tools(CLOCK), "structured_outputs": {"choice": ["a"]}},
            "structured_outputs",
            "tools",
        ),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "input", "type is one of"),
        (RESPONSES, {"input": [say("user", [{"type": "input_image"}])]}, "input", "text parts"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "text", "a schema"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_refusal_names_its_field(server, route, fields, param, words):
    body = ({"messages": ASK} if route == CHAT else {"input": "a"}) | fields
    error = server.http.post(route, json=body).json()["error"]
    assert error["param"] == param and words in error["message"]


def test_a_template_that_would_drop_tools_or_calls_says_so(server):
    server.tokenizer.use_template(CHATML)
    call = say("assistant", "a", tool_calls=[{"id": "1", "function": CLOCK}])
    for fields in ({"tools": as_tools(CLOCK)}, {"messages": [*ASK, call, RESULT]}):
        with pytest.raises(openai.BadRequestError, match="would leave out the .*tools"):
            chat(server, False, **fields)
