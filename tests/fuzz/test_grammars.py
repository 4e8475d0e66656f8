"""Schemas, patterns and grammars against a real server process, under a cap on its memory."""

import json
import random
import re
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import psutil
import pytest

from tests.support import engines
from tests.support.schemas import random_schema
from tests.support.server import clients, wait_until
from tests.support.walks import check_valid

CHAIN = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(1100)}
RULES = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(2700))
DOUBLING = "".join(f"r{i}: r{i + 1} r{i + 1}\n" for i in range(40))
SLOW = {"type": "object", "patternProperties": {f"^k{i}_[a-z]+$": {} for i in range(1500)}}
HOSTILE = [
    ({"json": {"$ref": "#/$defs/d0", "$defs": CHAIN | {"d1100": {}}}}, "nested too deeply"),
    ({"grammar": f'start: r0\n{RULES}r2700: "a"'}, "nested too deeply"),
    ({"regex": "(ab){50000}"}, "fixes over 8,192 bytes"),
    ({"regex": "(c|d)a{100000000}"}, "fixes over 8,192 bytes"),
    ({"grammar": f'start: r0\n{DOUBLING}r40: "a"'}, "fixes over 8,192 bytes"),
    (
        {"json": {"properties": {f"k{i}": {} for i in range(2500)}, "type": "object"}},
        "2,000 optional",
    ),
    ({"json": {"type": "array", "minItems": 10**9, "maxItems": 2 * 10**9}}, ""),
    ({"regex": "(" * 5000 + "a" + ")" * 5000}, ""),
]
MEMORY_CAP = 4 << 30


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    folder = engines.build(checkpoint, tmp_path_factory.mktemp("fuzz") / "e", "torch", "ngram")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = psutil.Popen(
        [sys.executable, "-m", "redraft", "serve", folder, "--port", str(port)],
        stderr=subprocess.DEVNULL,
    )
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))

    def is_up():
        with suppress(httpx2.TransportError):
            return found.http.get("/health").is_success

    try:
        with clients(port, process=process) as found:
            wait_until(is_up)
            yield found
        process.terminate()
        process.wait(30)
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def complete(server, constraint=None, **fields):
    body = {"prompt": "a", "max_tokens": 40, "structured_outputs": constraint} | fields
    return server.http.post("/v1/completions", json=body)


@pytest.mark.parametrize(("constraint", "reason"), HOSTILE, ids=lambda x: str(x)[:30])
def test_a_hostile_constraint_is_refused_and_leaves_nothing(server, constraint, reason):
    reply = complete(server, constraint)
    assert reply.status_code == 400 or (reply.status_code == 200 and not reason)
    assert reason in reply.text
    assert complete(server).is_success and not server.process.children()


@pytest.mark.slow
def test_slow_schemas_hold_up_no_other_request(server):
    with ThreadPoolExecutor(2) as pool:
        padded = [SLOW | {"title": str(i) * 70_000} for i in range(2)]  # so their bodies are large
        slow = [pool.submit(complete, server, {"json": schema}) for schema in padded]
        wait_until(lambda: len(server.process.children()) == 2)
        assert complete(server, user="u" * 70_000).is_success
        assert complete(server, {"regex": "[xy]"}).is_success
        assert not any(job.done() for job in slow)
        assert all("takes over" in job.result().text for job in slow)
    assert not server.process.children()


def random_pattern(rng, depth=3):
    if not depth:
        return rng.choice(["a", "[0-9]", "é", "(?:)", "[^a]", "\\."])
    first, second = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    repeat = rng.choice(["?", "*", "{2}", "{0,3}", "{3000}"])
    return rng.choice([first + second, f"(?:{first}|{second})", f"(?:{first}){repeat}"])


def mutated(schema, rng):
    odd = [None, True, -1, 0.5, 2**70, "", "(", "#", [], [[]], {}, {"$ref": "#"}]
    keywords = ["$ref", "enum", "minimum", "maxLength", "pattern", "allOf", "required", "format"]
    keywords += ["propertyNames", "not", "const", "type", "items", "properties", "multipleOf"]
    return schema | {rng.choice(keywords): rng.choice(odd)}


@pytest.mark.parametrize("seeds", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_seeded_constraints_give_a_valid_text_or_a_refusal(server, seeds):
    rng, finished = random.Random(0), 0
    for seed in range(seeds):
        schema, pattern = random_schema(rng), random_pattern(rng)
        lark = f'start: "(" start ")" | /{pattern}/'
        for kind, value in (
            ("json", schema),
            ("json", mutated(schema, rng)),
            ("regex", pattern),
            ("grammar", lark),
        ):
            reply = complete(server, {kind: value}, seed=seed, temperature=2)
            assert reply.status_code in (200, 400), (value, reply.text)
            choice = reply.json().get("choices", [{}])[0]
            if choice.get("finish_reason") != "stop":
                continue
            finished += 1
            if value is schema:
                check_valid(choice["text"], schema)
            elif kind == "json":
                json.loads(choice["text"])
            else:
                assert re.fullmatch(
                    pattern if kind == "regex" else rf"\(*(?:{pattern})\)*", choice["text"]
                )
    assert finished > 4 * seeds / 3


def test_a_number_past_a_doubles_range_in_a_tool_is_a_400(server):
    tool = '{"type": "function", "function": {"name": "f", "parameters": {"maximum": 1e999}}}'
    body = f'{{"messages": [{{"role": "user", "content": "a"}}], "tools": [{tool}]}}'
    reply = server.http.post("/v1/chat/completions", content=body)
    assert reply.status_code == 400 and "finite numbers" in reply.text
