"""The OpenAPI document, held to what the server takes and answers."""

import json
import re
from dataclasses import fields

import pytest

import redraft
from redraft.runtime.params import CONSTRAINTS
from tests.support.frozen import RELEASES
from tests.support.request_fields import HELLO
from tests.support.server import NAME, serving
from tests.support.surface import BODIES, FIELDS

JSON, EVENTS = "application/json", "text/event-stream"
TYPES = {"string": str, "integer": int, "number": int | float, "null": type(None)}
TYPES["boolean"] = bool


@pytest.fixture(scope="module")
def server():
    folder = RELEASES[0] / "engines" / "torch-ngram-int4"
    with redraft.Engine(folder) as engine, serving(engine, api_key="key") as server:
        server.text = server.http.get("/openapi.json").raise_for_status().text  # with no key
        server.document = json.loads(server.text)
        server.http.headers["Authorization"] = "Bearer key"
        yield server


def resolve(server, schema):
    name = schema.get("$ref", "").removeprefix("#/components/schemas/")
    return server.document["components"]["schemas"][name] if name else schema


def body_of(server, route):
    content = server.document["paths"][route]["post"]["requestBody"]["content"]
    return resolve(server, content[JSON]["schema"])


def fits(server, value, schema):
    """As JSON Schema has it, but an object may have no key that is not described."""
    if schema is True:  # for the values of an object that may hold anything
        return True
    schema = resolve(server, schema)
    if "anyOf" in schema:
        return any(fits(server, value, each) for each in schema["anyOf"])
    if "enum" in schema or "const" in schema:
        return value in schema.get("enum", [schema.get("const")])
    if schema["type"] == "array":
        return isinstance(value, list) and all(fits(server, v, schema["items"]) for v in value)
    if schema["type"] != "object":
        return isinstance(value, TYPES[schema["type"]])
    if not isinstance(value, dict) or {*schema.get("required", ())} - value.keys():
        return False
    described, other = schema.get("properties", {}), schema.get("additionalProperties")
    return all((s := described.get(k, other)) and fits(server, v, s) for k, v in value.items())


def test_the_page_shows_a_document_whose_references_all_resolve(server):
    page = server.http.get("/docs")
    assert page.headers["content-type"].startswith("text/html") and "/openapi.json" in page.text
    named = {*re.findall('"#/components/schemas/(.*?)"', server.text)}
    assert named == server.document["components"]["schemas"].keys()
    assert server.document["paths"]["/v1/completions"]["post"]["security"]


@pytest.mark.parametrize("route", BODIES)
def test_a_body_shows_its_fields_and_the_limits_that_the_server_holds_to(server, route):
    body, (needed, *_) = body_of(server, route), BODIES[route]
    shown = body["properties"]
    settings = {field.name for field in fields(redraft.SamplingParams)}
    assert settings - {*shown} == {*CONSTRAINTS, "logits_processors"} and {*BODIES[route]} < {
        *shown
    }
    assert body["required"] == [needed] and shown["temperature"]["default"] == 1
    assert "likeliest" in shown["top_k"]["description"]
    assert all(fits(server, stop, shown["stop"]) for stop in ("a", ["a"]))
    assert shown["banned_token_ids"]["maxItems"] == shown["logit_bias"]["maxProperties"] == 16_384

    def post(**given):
        return server.http.post(
            route, json=BODIES[route] | {"best_of": None, "max_tokens": 4} | given
        )

    exact_limits = {"n": (1, 64), "seed": (-(2**63), 2**64 - 1)}  # FastAPI writes them as floats
    for name in ("n", "temperature", "top_p", "min_p", "presence_penalty", "seed"):
        limits = shown[name].get("anyOf", [shown[name]])[0]
        low, high = exact_limits.get(name, (limits["minimum"], limits["maximum"]))
        assert (float(low), float(high)) == (limits["minimum"], limits["maximum"])
        for limit, beyond in ((low, -1), (high, 1)):
            assert post(**{name: limit}).status_code == 200
            assert post(**{name: limit + beyond}).json()["error"]["param"] == name


@pytest.mark.parametrize("route", BODIES)
def test_replies_events_and_refusals_are_as_described(server, route):
    described = server.document["paths"][route]["post"]["responses"]
    whole, event = (described["200"]["content"][kind]["schema"] for kind in (JSON, EVENTS))
    for body in (FIELDS | BODIES[route], FIELDS | dict([*BODIES[route].items()][:1])):
        assert fits(server, server.http.post(route, json=body).json(), whole)
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        events = re.findall("^data: ({.*)", server.http.post(route, json=body).text, re.MULTILINE)
        assert len(events) > 2 and all(fits(server, json.loads(each), event) for each in events)
    refusal = server.http.post(route, json={}).json()
    assert fits(server, refusal, described["default"]["content"][JSON]["schema"])
    assert not fits(server, refusal, whole)


@pytest.mark.parametrize("route", ["/v1/models", "/v1/models/{name}"])
def test_the_models_are_as_described(server, route):
    schema = server.document["paths"][route]["get"]["responses"]["200"]["content"][JSON]["schema"]
    assert fits(server, server.http.get(route.format(name=NAME)).json(), schema)


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/responses", {"input": "hello", "max_output_tokens": 4}),
        ("/v1/messages", {"messages": [HELLO], "max_tokens": 4}),
        ("/v1/messages/count_tokens", {"messages": [HELLO]}),
        ("/tokenize", {"prompt": "hello", "return_token_strs": True}),
        ("/detokenize", {"tokens": [1]}),
    ],
)
def test_the_other_routes_are_as_described(server, route, body):
    assert body.keys() <= body_of(server, route)["properties"].keys()
    described = server.document["paths"][route]["post"]["responses"]
    content = described["200"]["content"]
    refusal = server.http.post(route, json={}).json()
    assert fits(server, refusal, described["default"]["content"][JSON]["schema"])
    assert fits(server, server.http.post(route, json=body).json(), content[JSON]["schema"])
    if route in ("/v1/responses", "/v1/messages"):
        stream = server.http.post(route, json=body | {"stream": True}).text
        events = [json.loads(data) for data in re.findall("^data: (.*)", stream, re.MULTILINE)]
        assert len(events) > 2
        assert all(fits(server, event, content[EVENTS]["schema"]) for event in events)
