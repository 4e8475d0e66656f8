"""A seeded fuzz of request bodies. FUZZ_EXAMPLES sets how many each test sends."""

import json
import logging
import os
from logging.handlers import BufferingHandler

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from redraft.server.protocol.anthropic_body import MessagesBody
from redraft.server.protocol.bodies import ChatBody, CompletionBody, TokenizeBody
from redraft.server.protocol.responses_body import ResponsesBody
from tests.support import agents, engines, tiny
from tests.support import request_fields as known
from tests.support.request_fields import CHAT, MESSAGES, RESPONSES, TEXT
from tests.support.server import serving

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES") or 50)
fuzz = settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))

EDGES = [-1, 0, 1, 2, 20, 64, tiny.END, tiny.VOCAB_SIZE, 2**31, 2**63, 2**64, 10**400, 1e-45, 1e308]
PIECES = ["<turn>", "<end>", "hello", " ", "\n", "\0", "é", "\U0001f600", "{{ a }}", "%s", "7"]
PIECES += ["<tool_call>", "<think>", "</think>", '"', "{}"]
texts = st.text(max_size=8) | st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
scalars = st.one_of(
    st.none(), st.booleans(), st.sampled_from([*EDGES, "\ud800"]), st.floats(), st.integers(), texts
)
anything = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=5
)
tokens = st.integers(0, tiny.VOCAB_SIZE - 1)


def some_of(strategies, **needed):
    return st.fixed_dictionaries(needed, optional=strategies)


def as_they_are(values):
    return {name: st.just(value) for name, value in values.items()}


parts = texts | st.sampled_from([{"type": kind} | part for kind, part in known.PARTS.items()])
messages = some_of(
    as_they_are(known.MESSAGE) | dict.fromkeys(("name", "refusal", "reasoning"), texts),
    role=st.sampled_from(known.ROLES),
    content=parts | st.lists(parts, max_size=2),
)
arguments = texts | st.just('{"a": "<end>"}')
calls = some_of({}, id=texts, function=some_of({"arguments": arguments}, name=texts))
messages |= some_of({}, role=st.just("assistant"), tool_calls=st.lists(calls, max_size=2))
messages |= some_of({}, role=st.just("tool"), tool_call_id=texts, content=parts)
items = st.one_of(
    some_of({}, role=st.sampled_from(known.ROLES), content=parts),
    some_of({"content": parts}, type=st.just("reasoning")),
    some_of({}, type=st.just("function_call"), call_id=texts, name=texts, arguments=arguments),
    some_of({}, type=st.just("function_call_output"), call_id=texts, output=parts),
)
schemas = st.sampled_from([{}, {"type": "object"}, agents.WEATHER["parameters"], {"$ref": "#"}])
function = {"description": texts, "parameters": schemas, "strict": st.booleans()}
names, FUNCTION = st.sampled_from(["f", "g"]), st.just("function")
tools = st.lists(some_of({}, type=FUNCTION, function=some_of(function, name=names)), max_size=2)
named = st.just({"type": "function", "name": "f"})
allowed = st.just(
    {"type": "allowed_tools", "mode": "auto", "tools": agents.as_tools({"name": "f"})}
)
functions = some_of(function, type=FUNCTION, name=names)
namespaces = some_of(
    {"description": texts},
    type=st.just("namespace"),
    name=names,
    tools=st.lists(functions, max_size=2),
)
hosted = st.sampled_from([{"type": "web_search"}, {"type": "web_fetch_20250910", "name": "g"}])
text_blocks = some_of({}, type=st.just("text"), text=texts)
answer_blocks = st.one_of(
    text_blocks,
    some_of({"signature": texts}, type=st.just("thinking"), thinking=texts),
    some_of({}, type=st.just("tool_use"), id=texts, name=texts, input=some_of({"a": scalars})),
)
result_blocks = some_of(
    {"content": texts | st.lists(text_blocks, max_size=2), "is_error": st.booleans()},
    type=st.just("tool_result"),
    tool_use_id=texts,
)
turns = st.one_of(
    some_of({}, role=st.just(role), content=texts | st.lists(blocks, max_size=2))
    for role, blocks in (("user", text_blocks | result_blocks), ("assistant", answer_blocks))
)
ANTHROPIC = {
    "stream": st.booleans(),
    "system": texts | st.lists(text_blocks, max_size=2),
    "stop_sequences": st.lists(texts, max_size=2),
    "tools": st.lists(some_of({"input_schema": schemas}, name=names) | hosted, max_size=2),
    "tool_choice": some_of({"name": names}, type=st.sampled_from(["auto", "any", "tool", "none"])),
    "thinking": some_of(
        {"budget_tokens": st.integers(0, 3)}, type=st.sampled_from(["enabled", "disabled"])
    ),
}
efforts = st.sampled_from(["none", "high"])
TEMPLATED = {
    "chat_template_kwargs": some_of({"enable_thinking": st.booleans()}),
    "continue_final_message": st.just(False) | st.booleans(),
}
CALLING = TEMPLATED | {
    "tool_choice": st.sampled_from(["none", "auto", "required"]) | named | allowed,
    "parallel_tool_calls": st.booleans(),
}
formats = st.just({"type": "json_object"}) | some_of(
    {}, type=st.just("json_schema"), json_schema=some_of({"name": texts}, schema=schemas)
)
constraints = st.one_of(
    some_of({}, **{name: values})
    for name, values in {
        **{"json": schemas, "regex": texts, "choice": st.lists(texts, min_size=1, max_size=2)},
        "grammar": st.sampled_from(['start: "a"+', 'root ::= "a" | "b"']),
    }.items()
)
prompts = texts.filter(bool) | st.lists(tokens, min_size=1, max_size=tiny.MAX_SEQ_LEN)
SHARED = {
    **dict.fromkeys(("top_p", "min_p"), st.floats(0, 1)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), st.floats(-2, 2)),
    **dict.fromkeys(("stop_token_ids", "banned_token_ids"), st.lists(tokens, max_size=3)),
    **dict.fromkeys(("ignore_eos", "force_eos", "stream", "return_token_ids"), st.booleans()),
    "return_tokens_as_token_ids": st.booleans(),
    **dict.fromkeys(("skip_special_tokens", "include_stop_str_in_output"), st.booleans()),
    "thinking_token_budget": st.integers(-1, 3),
    "stream_options": some_of(as_they_are(known.STREAM_OPTIONS)),
    "temperature": st.floats(0, 2),
    "repetition_penalty": st.floats(1e-3, 1e3),
    "top_k": st.integers(-1),
    "seed": st.integers(-(2**63), 2**64 - 1),
    "n": st.integers(1, 3),
    "min_tokens": st.integers(0, 3),
    "tree_size": st.integers(1, engines.MAX_NODES),
    "stop": texts | st.lists(texts, max_size=3),
    "logit_bias": st.dictionaries(tokens.map(str), st.floats(-100, 100), max_size=3),
    "cache_salt": texts,
}
# Each of these excludes many of the settings above, so they have bodies of their own.
LIMITED = {"stream": st.booleans(), "n": st.integers(1, 2), "cache_salt": texts}
FORMATS = {"response_format": formats, "structured_outputs": constraints}
SCORING = {
    "echo": st.booleans(),
    **dict.fromkeys(("logprobs", "prompt_logprobs"), st.integers(0, 2)),
}
chats, few = st.lists(messages, min_size=1, max_size=3), st.integers(3, 6)
VALID = {
    CHAT: some_of(
        SHARED | {"top_logprobs": st.integers(0, 20)},
        messages=st.lists(messages, min_size=1, max_size=3),
        logprobs=st.booleans(),
        max_tokens=st.integers(3, 6),
    ),
    TEXT: some_of(
        SHARED | {"echo": st.booleans(), "logprobs": st.integers(0, 20)},
        prompt=prompts | st.lists(prompts, min_size=1, max_size=2),
        max_tokens=st.integers(3, 6),
    ),
    RESPONSES: some_of(
        CALLING
        | {"stream": st.booleans(), "instructions": texts, "structured_outputs": constraints}
        | {"reasoning": some_of({"effort": efforts})}
        | {"text": some_of({"format": some_of({}, type=st.just("json_schema"), schema=schemas)})}
        | {"tools": st.lists(functions | namespaces | hosted, max_size=2)}
        | {"truncation": st.just("auto")},
        input=texts | st.lists(items, min_size=1, max_size=3),
        max_output_tokens=few,
    ),
    MESSAGES: some_of(ANTHROPIC, messages=st.lists(turns, min_size=1, max_size=3), max_tokens=few),
    "/tokenize": some_of(TEMPLATED | {"tools": tools}, messages=chats)
    | some_of(
        dict.fromkeys(("add_special_tokens", "return_token_strs"), st.booleans()), prompt=texts
    ),
    "/detokenize": some_of({}, tokens=st.lists(tokens, max_size=5)),
}
VALID[CHAT] |= some_of(
    LIMITED | FORMATS | CALLING | {"reasoning_effort": efforts},
    messages=chats,
    tools=tools,
    max_tokens=few,
)
VALID[TEXT] |= some_of(LIMITED | FORMATS | SCORING, prompt=prompts, max_tokens=st.integers(0, 3))
NAMES = sorted(
    {*ChatBody.model_fields, *CompletionBody.model_fields, *known.HARMLESS, *known.REFUSED}
    | {*ResponsesBody.model_fields, *MessagesBody.model_fields, *TokenizeBody.model_fields}
    | {*known.MESSAGE, *known.REFUSED_IN_MESSAGE, *known.STREAM_OPTIONS}
)


@pytest.fixture(scope="module")
def server(model, drafter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    tokenizer = tiny.byte_tokenizer(agents.TEMPLATES["hermes"])
    tokenizer.add_tokens(agents.TAGS)
    tokenizer.save_pretrained(tiny.save(model, folder / "model", tokenizer=False))
    built = engines.build(folder / "model", folder / "e", "torch", drafter, kv_cache="paged")
    engine = engines.open_engine(built, "torch")
    with engine, serving(engine) as server:
        server.log, server.statuses = BufferingHandler(10**6), set()
        loggers = [logging.getLogger(name) for name in ("uvicorn", "asyncio", "redraft")]
        for logger in loggers:
            logger.addHandler(server.log)
        yield server
        for logger in loggers:
            logger.removeHandler(server.log)


def check(server, route, body):
    server.log.flush()
    response = server.http.post(route, content=body)
    assert [server.log.format(record) for record in server.log.buffer if record.exc_info] == []
    assert response.status_code in (200, 400, 404), response.text
    server.statuses.add(response.status_code)
    if response.status_code != 200:
        assert 0 < len(response.json()["error"]["message"]) < 600
    elif route == RESPONSES:
        last = response.text.strip().split("\n")[-1].removeprefix("data: ")
        reply = json.loads(last, parse_constant=pytest.fail)
        assert reply.get("response", reply)["status"] in ("completed", "incomplete")
    elif route == MESSAGES:
        last = response.text.strip().split("\n")[-1].removeprefix("data: ")
        assert json.loads(last, parse_constant=pytest.fail)["type"] in ("message", "message_stop")
    elif route.endswith("tokenize"):
        assert response.json().keys() & {"tokens", "prompt"}
    elif "event-stream" in response.headers["content-type"]:
        *events, done, _ = response.text.split("\n\n")
        assert done == "data: [DONE]"
        for event in events:
            assert "choices" in json.loads(event.removeprefix("data: "), parse_constant=pytest.fail)
    else:
        assert all(choice["finish_reason"] for choice in response.json()["choices"])


def places(value):
    """Each container in `value` with each of its keys, and each object with None for a new key."""
    if isinstance(value, dict):
        yield value, None
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def valid(route, data):
    return json.loads(json.dumps(data.draw(VALID[route])))  # a copy, which may be changed


def spoilt_values(route, data):
    body = valid(route, data)
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(body))
        container, key = found[data.draw(st.integers(0, len(found) - 1))]
        if key is None:
            key = data.draw(st.sampled_from(NAMES) | texts)
        container[key] = data.draw(anything)
    return json.dumps(body).encode()


def spoilt_bytes(route, data):
    body = bytearray(json.dumps(valid(route, data), ensure_ascii=False).encode())
    start, length = data.draw(st.integers(0, len(body))), data.draw(st.integers(0, 3))
    body[start : start + length] = data.draw(st.binary(max_size=3) | texts.map(str.encode))
    return bytes(body)


def unspoilt(route, data):
    return json.dumps(valid(route, data)).encode()


@pytest.mark.parametrize("route", VALID)
@pytest.mark.parametrize(
    ("make", "usual"), [(unspoilt, 200), (spoilt_values, 400), (spoilt_bytes, 400)]
)
def test_no_body_meets_a_500_or_a_traceback(server, route, make, usual):
    @fuzz
    @given(st.data())
    def send(data):
        check(server, route, make(route, data))

    server.statuses.clear()
    send()
    assert usual in server.statuses
