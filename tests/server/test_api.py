"""The official client against a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from redraft import SamplingParams
from tests.support import engines, reference, tiny
from tests.support.server import NAME, anthropic_client, metrics, serving

HELLO = [{"role": "user", "content": "hello there, and a good day to you"}]
HELLO_IDS = [tiny.TURN, *HELLO[0]["content"].encode(), tiny.TURN]
ENDLESS = {"ignore_eos": True, "tree_size": engines.MAX_NODES}


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    engine = engines.engine_for(model, folder, "torch", kv_cache="paged")
    with engine, serving(engine) as server:
        yield server


def text_of(model, prompt, **settings):
    """With OpenAI's default temperature."""
    params = SamplingParams(**{"temperature": 1, "ignore_eos": True} | settings)
    return tiny.byte_tokenizer().decode(reference.generate(model, prompt, params), True)


def chat(server, **fields):
    fields = {"messages": HELLO, "max_tokens": 12, "seed": 5, "extra_body": ENDLESS} | fields
    return server.client.chat.completions.create(model=NAME, **fields)


def complete(server, prompt="abc", **fields):
    fields = {"seed": 5, "extra_body": ENDLESS} | fields
    return server.client.completions.create(model=NAME, prompt=prompt, **fields)


def test_a_chat_whole_and_streamed(server, model):
    whole = chat(server)
    (choice,), usage = whole.choices, whole.usage
    assert choice.message.content == text_of(model, HELLO_IDS, max_tokens=12, seed=5)
    assert (choice.message.role, choice.finish_reason, whole.model) == ("assistant", "length", NAME)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (36, 12, 48)
    assert usage.completion_tokens_details.accepted_prediction_tokens > 0

    *events, last = chat(server, stream=True, stream_options={"include_usage": True})
    deltas = [event.choices[0] for event in events]
    assert "".join(each.delta.content for each in deltas) == choice.message.content
    assert (deltas[0].delta.role, deltas[-1].finish_reason) == ("assistant", "length")
    assert not any(each.finish_reason for each in deltas[:-1]) and not any(e.usage for e in events)
    assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], 32)
    assert all(event.choices for event in chat(server, stream=True))


def test_text_parts_and_a_reply_sent_back(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    reply = chat(server, messages=[{"role": "developer", "content": parts}]).choices[0].message
    assert (
        reply == chat(server, messages=[{"role": "system", "content": "a\nb"}]).choices[0].message
    )
    lone = {"role": "system", "content": {"type": "text", "text": "a\nb"}}
    assert reply == chat(server, messages=[lone]).choices[0].message
    assert chat(server, messages=[reply.model_dump()], max_tokens=None, max_completion_tokens=2)


@pytest.mark.parametrize("stream", [False, True])
def test_completions_with_several_prompts_samples_and_echo(server, model, stream):
    def texts():
        answer, found = complete(server, ["ab", "cd"], n=3, echo=True, stream=stream), [""] * 6
        for choice in (c for part in (answer if stream else [answer]) for c in part.choices):
            found[choice.index] += choice.text
        return found

    found = texts()
    assert found[::3] == [
        p + text_of(model, [*p.encode()], max_tokens=16, seed=5) for p in ("ab", "cd")
    ]
    assert len(set(found)) == 6 and texts() == found
    assert complete(server, [97, 98], echo=True).choices[0].text == found[0]
    assert complete(server, [[97], [98, 99]], n=2).usage.prompt_tokens == 3


def test_controls_and_stops(server, model):
    ours = {"top_k": 9, "min_p": 0.05, "repetition_penalty": 1.3, "banned_token_ids": [7]}
    theirs = {"top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 0.2, "max_tokens": 20}
    bias = dict.fromkeys(b"wxyz", 8)
    text = text_of(model, [*b"abc"], seed=5, logit_bias=bias, **ours, **theirs)
    fields = {"logit_bias": bias, "extra_body": ours | ENDLESS, **theirs}
    assert complete(server, **fields).choices[0].text == text
    (stopped,) = complete(server, stop=text[5:7], **fields).choices
    assert (stopped.text, stopped.finish_reason) == (text.partition(text[5:7])[0], "stop")


def test_logprobs(server, model):
    (choice,) = chat(server, logprobs=True, top_logprobs=2, temperature=0).choices
    tokens, entries = reference.greedy(model, HELLO_IDS, 12), choice.logprobs.content
    raw = reference.raw_logits(model, HELLO_IDS + tokens[:-1])[-12:].log_softmax(-1).topk(2).values
    assert [top.logprob for e in entries for top in e.top_logprobs] == pytest.approx(
        raw.flatten().tolist(), abs=1e-4
    )
    assert all(e.bytes == [t] for e, t in zip(entries, tokens, strict=True) if t < 256)

    sure = {"logit_bias": {"256": 100}, "max_tokens": 3, "logprobs": 1}
    streamed = [event.choices[0].logprobs for event in complete(server, stream=True, **sure)]
    whole = complete(server, **sure).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["hello"] * 3, [3, 8, 13])
    assert [offset for part in streamed for offset in part.text_offset] == whole.text_offset
    assert [top["hello"] for top in whole.top_logprobs] == whole.token_logprobs


def test_many_users_get_the_text_that_each_would_alone(server, model):
    prompts = tiny.random_prompts([3, 40, 9, 22, 17, 1, 33, 5, 12, 28])
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = [
            answer.choices[0].text for answer in pool.map(lambda p: complete(server, p), prompts)
        ]
    assert texts == [text_of(model, prompt, max_tokens=16, seed=5) for prompt in prompts]


def test_a_message_of_anthropics_is_the_chats_answer(server):
    asked = {"model": NAME, "messages": [{"role": "user", "content": "hello"}]}
    settings = {"max_tokens": 9, "extra_body": {"seed": 4, "ignore_eos": True}}
    chat = server.client.chat.completions.create(**asked, **settings)
    messages = anthropic_client(server).messages
    with messages.stream(**asked, **settings) as events:
        streamed = events.get_final_text()
    whole = messages.create(**asked, **settings).content[0].text
    assert whole == streamed == chat.choices[0].message.content
    assert messages.count_tokens(**asked).input_tokens == chat.usage.prompt_tokens


def test_models_health_and_metrics(server):
    assert [card.id for card in server.client.models.list()] == [NAME]
    assert server.client.models.retrieve(NAME).id == NAME
    with pytest.raises(openai.NotFoundError, check=lambda error: error.code == "model_not_found"):
        server.client.completions.create(model="another", prompt="a")
    assert server.http.get("/health").status_code == 200
    assert "message" in server.http.get("/nowhere").json()["error"]

    before, usage = metrics(server), chat(server).usage
    grown = {name: value - before.get(name, 0) for name, value in metrics(server).items()}
    assert (grown["requests_total length"], grown["completion_tokens_total"]) == (1, 12)
    assert (
        grown["accepted_tokens_total"] == usage.completion_tokens_details.accepted_prediction_tokens
    )
    assert grown["time_to_first_token_seconds_count"] == grown["request_latency_seconds_count"] == 1


def test_fields_that_ask_for_nothing_are_taken(server):
    idle = {
        "tools": [],
        "response_format": {"type": "text"},
        "user": "u",
        "store": False,
        "stop": None,
    }
    assert chat(server, **idle).choices == chat(server).choices


CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"messages": IMAGE}, "messages"),
        *(
            (CHAT, {"messages": m}, "messages")
            for m in (None, [], "a", [1], HELLO * 2, HELLO * 5000)
        ),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logprobs": 2}, "logprobs"),
        (CHAT, {"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        (CHAT, {"stream_options": {"include_usage": True}}, "stream_options"),
        (CHAT, {"stream": "yes"}, "stream"),
        *((CHAT, {"n": n}, "n") for n in (0, 65, 1.5, 10**400)),
        *((CHAT, {"temperature": t}, "temperature") for t in (2.1, "1", [])),
        *((CHAT, {"stop": s}, "stop") for s in (["a"] * 65, "a" * 1025, {})),
        *((CHAT, {"logit_bias": b}, "logit_bias") for b in ({"x": 1}, {"999": 1}, {"1": 10**400})),
        (TEXT, {"banned_token_ids": [1] * 20_000}, "banned_token_ids"),
        (TEXT, {"suffix": "x"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"prompt": ["a"] * 33, "n": 2}, "n"),
        *(
            (TEXT, {"prompt": p}, "prompt")
            for p in (None, "", [], [HELLO], [1, "a"], [999], "a" * 10**6)
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_gets_a_400_that_names_it(server, route, fields, param):
    body = ({"messages": HELLO} if route == CHAT else {"prompt": "a"}) | fields
    response = server.http.post(route, json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert error["type"] == "invalid_request_error" and len(error["message"]) < 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((body, 400) for body in (b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}')),
        (b'{"prompt": "a", "top_p": NaN}', 400),
        (b'{"prompt": "a", "seed": ' + b"9" * 10**5 + b"}", 400),
        (b'{"prompt": ' + b"[" * 10**5 + b"]" * 10**5 + b"}", 400),
        (json.dumps({"prompt": "a" * 4_000_000}).encode(), 413),
        (b'\xef\xbb\xbf{"prompt":\r\n"a"}\r\n\r\n', 200),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bodies(server, body, status):
    for content in (body, iter([body])):  # with a length, and in chunks
        assert server.http.post(TEXT, content=content).status_code == status
