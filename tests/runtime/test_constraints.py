"""Constrained decoding: the text fits, and is plain decoding's whatever the tree."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.runtime.constraints import grammars
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.speculation.host_tree import merge
from tests.support import engines, reference, tiny
from tests.support.cli import redraft_command
from tests.support.schemas import random_schema

SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 2.0, "top_k": 5, "top_p": 0.9},
    {"temperature": 0.8, "min_p": 0.1, "repetition_penalty": 1.3, "logprobs": 1},
    {"frequency_penalty": 0.7, "logit_bias": {ord("1"): 3.0}},
]
PERSON = {
    "type": "object",
    "properties": {"is_a_person": {"type": "boolean"}, "favourite_digit": {"enum": [1, 2]}},
    "required": ["is_a_person", "favourite_digit"],
    "additionalProperties": False,
}
OPEN, CLOSE = 260, 261


def by_reference(model, engine, prompt, params):
    """A token at a time with transformers, under the masks of a matcher that never guesses."""
    core, answer = engines.core_of(engine), []
    matcher = make_request(prompt, params, core.manifest, core.tokenizer).constraint.answer.matcher
    while len(answer) < params.max_tokens and not matcher.is_stopped():
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        logits = reference.raw_logits(model, prompt + answer)[-1]
        logits = logits.masked_fill(torch.from_numpy(bits[: len(logits)] == 0), -torch.inf)
        answer.append(reference.next_token(logits, prompt, answer, params))
        matcher.consume_token(answer[-1])
    return answer


def random_batch(seed, count):
    rng = random.Random(seed)
    params = [
        SamplingParams(
            json_schema=random_schema(rng) if rng.random() < 0.8 else None,
            tree_size=rng.choice([None, 2, 5, 8]),
            **{"seed": index, "max_tokens": rng.choice([6, 40, 40]), **rng.choice(SETTINGS)},
        )
        for index in range(count)
    ]
    return tiny.random_prompts([rng.randint(1, 20) for _ in params], seed), params


def check_batch(engine, prompts, params):
    results = engine.generate(prompts, params)
    plain = engine.generate(prompts, [replace(own, tree_size=1) for own in params])
    assert [r.token_ids for r in results] == [r.token_ids for r in plain]
    for own, result in zip(params, results, strict=True):
        if result.finish_reason == "length":
            assert len(result.token_ids) == own.max_tokens
        elif own.json_schema:
            jsonschema.validate(json.loads(result.text), own.json_schema)
    assert {"stop", "length"} == {result.finish_reason for result in results}
    assert sum(result.stats.accepted_tokens for result in results) > len(results)
    return results


@pytest.mark.parametrize("count", [8, pytest.param(40, marks=pytest.mark.slow)])
def test_random_schemas_in_mixed_batches(engine, model, count):
    prompts, params = random_batch(seed=0, count=count)
    results = check_batch(engine, prompts, params)
    for prompt, own, result in [*zip(prompts, params, results, strict=True)][:12]:
        expected = by_reference if own.json_schema else lambda m, _, *r: reference.generate(m, *r)
        assert result.token_ids == expected(model, engine, prompt, own)


@pytest.mark.parametrize(
    "drafter",
    ["model", *(pytest.param(drafter, marks=pytest.mark.slow) for drafter in ("self", "ngram"))],
)
def test_with_a_drafter_on_the_host_and_preemption(model, tmp_path, drafter):
    paged = {"kv_cache": "paged", "cache_memory": 6e-5, "chunk": 16}
    with engines.engine_for(model, tmp_path, "onnxruntime", drafter, **paged) as engine:
        check_batch(engine, *random_batch(seed=len(drafter), count=16))


def test_forced_tokens_are_guesses_that_are_always_right(model, tmp_path):
    with engines.engine_for(model, tmp_path, "torch", sharpness=-1) as engine:
        (done,) = engine.generate("a", SamplingParams(json_schema=PERSON, tree_size=4))
    assert done.stats.tokens_per_step > 3.3  # of 4, with a drafter that is always wrong


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"[0-9]{3}-(ab|語)+x"}, r"[0-9]{3}-(ab|語)+x"),
        ({"choice": ["yes", 'a "/\\ 😀', "yes, or no"]}, r'yes|a "/\\ 😀|yes, or no'),
        ({"grammar": 'start: "(" start ")" | /[a-c]/'}, r"\(*[a-c]\)*"),
        ({"grammar": 'root ::= [A-Z] " = " [0-9]'}, "[A-Z] = [0-9]"),
        ({"choice": [""]}, ""),
    ],
)
def test_each_kind_of_constraint(reciter, constraint, pattern):
    params = [SamplingParams(temperature=50, seed=seed, **constraint) for seed in range(6)]
    results = reciter.generate(["a"] * 6, params)
    assert all(r.finish_reason == "stop" and re.fullmatch(pattern, r.text) for r in results)


def test_a_text_that_is_complete_at_its_limit_has_stopped(reciter):
    params = [SamplingParams(regex="xyz", max_tokens=most) for most in (2, 3)]
    ends = [(done.text, done.finish_reason) for done in reciter.generate(["a"] * 2, params)]
    assert ends == [("xy", "length"), ("xyz", "stop")]


def test_each_branch_has_its_own_mask(reciter):
    core = engines.core_of(reciter)
    params = SamplingParams(grammar='start: "a" N "x" | "b" N "y"\nN: /[0-9]+/')
    root = make_request("a", params, core.manifest, core.tokenizer).constraint
    paths = {(*b"a",): -1, (*b"a1",): -2, (*b"b",): -3, (*b"b1",): -4, (*b"c",): -5}
    nodes = merge(paths, root, depth=3)
    assert [bytes(node.path) for node in nodes] == [b"", b"a", b"a1", b"b", b"b1"]
    for chosen in (nodes[2], nodes[4]), (nodes[4], nodes[2]):
        for node in chosen:
            mask = int.from_bytes(node.constraint.mask(), "little")
            assert [end for end in b"xy" if mask >> end & 1] == [node.path[0] + 23]


def test_a_banned_first_token_is_not_written_at_a_dead_end(reciter):
    with pytest.raises(RedraftError, match="The constraint allows no token"):
        reciter.generate("a", SamplingParams(choice=["\0"], banned_token_ids=[0]))


def test_a_dead_end_ends_its_own_request_alone(reciter):
    params = [SamplingParams(regex="xyz", banned_token_ids=b) for b in ([ord("z")], None)]
    with pytest.raises(RedraftError, match="Prompt 0: The constraint allows no token") as failure:
        reciter.generate(["a"] * 2, params)
    assert failure.value.results[1].text == "xyz"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """It thinks "abc", would then end its text, and after a closed thought would write "a"."""
    folder, a, c = tmp_path_factory.mktemp("thinker"), ord("a"), ord("c")
    model = tiny.reciting_model({tiny.TURN: OPEN, OPEN: a, c: tiny.END, CLOSE: a})
    model.lm_head.weight.data[CLOSE] += 0.8 * model.model.embed_tokens.weight.data[c]
    tiny.save(model, folder / "model", tokenizer=False)
    tokenizer = tiny.byte_tokenizer(tiny.TEMPLATE + "{# </think> #}")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder / "model")
    return engines.open_engine(engines.build(folder / "model", folder / "e", "torch", "ngram"), "")


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ([{"role": "user", "content": "abc"}], "<think>abc</think>7"),
        ("<turn><think>", "abc</think>7"),
        ("<turn><think>\n</think>\n\n", "7"),
        ("<turn>", "7"),
    ],
)
def test_the_constraint_begins_after_the_thinking(thinker, prompt, text):
    params = [SamplingParams(regex="7", tree_size=size, max_tokens=9) for size in (1, 8)]
    assert [done.text for done in thinker.generate([prompt] * 2, params)] == [text] * 2


def test_one_blank_line_may_follow_the_thought(thinker):
    core, blank = engines.core_of(thinker), ord("\n")
    request = make_request("<think>", SamplingParams(regex="7"), core.manifest, core.tokenizer)
    closed = replace(request.constraint, blank_line=blank).take(CLOSE)
    allowed = [int.from_bytes(place.mask(), "little") for place in (closed, closed.take(blank))]
    assert allowed == [1 << blank | 1 << ord("7"), 1 << ord("7")]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "'uniqueItems'"),
        (
            {"json_schema": {"items": {"anyOf": [{"not": {"const": 1}}]}}},
            r"items.anyOf\[0\].*'not'",
        ),
        ({"json_schema": {"properties": {"a": {"contains": {}}}}}, "properties.a has.*contains"),
        ({"json_schema": {"$ref": "#/x-a/0", "x-a": [{"contains": {}}]}}, "x-a/0 has.*contains"),
        ({"json_schema": {"const": [2**60 + 1]}}, "integer beyond"),
        ({"json_schema": {"maximum": float("inf")}}, "not valid JSON"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"json_schema": {"const": {1, 2}}}, "not valid JSON"),
        ({"json_schema": '{"type": "string"}'}, "must be a JSON schema, as a dict"),
        ({"regex": "(?=a)"}, "regex cannot be used.*look-around"),
        ({"regex": "\ud800"}, "regex"),
        ({"regex": "a" * 300_000}, "300,000 characters, and the limit is 256,000"),
        ({"grammar": "start: missing"}, "grammar cannot be used.*missing"),
        ({"grammar": "start: x\nx[max_tokens=3]: /.*/"}, "max_tokens"),
        ({"grammar": "start: x\nx[temperature=0.5]: /a/"}, "temperature"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "ab"}, "one or more strings"),
        ({"regex": "a", "choice": ["a"]}, "choice cannot be used with regex"),
        ({"regex": "a", "min_tokens": 2}, "min_tokens cannot be used with regex"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(reciter, options, words):
    with pytest.raises(RedraftError, match=words):
        reciter.generate("a", SamplingParams(**options))


def test_a_schema_that_is_slow_to_compile_is_refused(reciter, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_SECONDS", 1)
    monkeypatch.setattr(grammars, "_WALL_CLOCK_FACTOR", 120)  # for a busy machine
    schema = {"type": "object", "patternProperties": {f"^k{i}_[a-z]+$": {} for i in range(1500)}}
    with pytest.raises(RedraftError, match="takes over 1 s to compile"):
        reciter.generate("a", SamplingParams(json_schema=schema))


def test_a_property_may_be_named_like_a_keyword(reciter):
    schema = PERSON | {"properties": {"not": {"const": {"if": 1}}}, "required": ["not"]}
    assert reciter.generate("a", SamplingParams(json_schema=schema))[0].text == '{"not": {"if": 1}}'


def test_from_the_command_line(engine_folder, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(PERSON), "utf-8-sig")
    (grammar := tmp_path / "g.lark").write_bytes(b'\xef\xbb\xbfstart: "a" b\r\nb: "b"\r\n')

    def text(*flags):
        return redraft_command("run", engine_folder, "--prompt", "a", *flags).out.strip()

    jsonschema.validate(json.loads(text("--json-schema", schema)), PERSON)
    assert (text("--grammar", grammar), text("--regex", "x{3}")) == ("ab", "xxx")
    assert text("--choice", "a,b", "--choice", "c,d") in ("a,b", "c,d")
