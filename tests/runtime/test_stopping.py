"""Every kind of stop, at every offset of an accepted run.

After "a" the reciter writes "b" from the prompt, then "cdef", "ghij" and so on, a step each.
"""

import itertools
import string

import pytest

from redraft import SamplingParams
from tests.support import engines, tiny

ALPHABET = string.ascii_lowercase[1:]
COUNTS = range(1, 10)


def recite(engine, prompt="a", **settings):
    params = SamplingParams(tree_size=engines.MAX_NODES, logprobs=1, **settings)
    (done,) = engine.generate([prompt], params)
    chunks = list(engine.stream(prompt, params))
    assert "".join(chunk.text for chunk in chunks) == done.text
    assert [token for chunk in chunks for token in chunk.token_ids] == done.token_ids
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [
        done.finish_reason
    ]
    return done


def assert_ends(done, count, text, reason):
    assert (len(done.token_ids), done.text, done.finish_reason) == (count, text, reason)
    assert [entry.token_id for entry in done.logprobs] == done.token_ids
    whole_steps, rest = divmod(count - 1, engines.DRAFT_LEN + 1)
    assert done.stats.completion_tokens == count
    assert done.stats.steps == whole_steps + bool(rest)
    assert done.stats.accepted_tokens == whole_steps * engines.DRAFT_LEN + rest


def stop_at(kind, count):
    """Settings that end the text at its `count`th token, with the text and reason to expect."""
    return {
        "max_tokens": ({"max_tokens": count}, ALPHABET[:count], "length"),
        "token": ({"stop_token_ids": [ord("a") + count]}, ALPHABET[: count - 1], "stop"),
        "string": ({"stop": ALPHABET[count - 1]}, ALPHABET[: count - 1], "stop"),
    }[kind]


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("kind", ["max_tokens", "token", "string"])
def test_one_stop(reciter, kind, count):
    settings, text, reason = stop_at(kind, count)
    assert_ends(recite(reciter, **settings), count, text, reason)


@pytest.mark.parametrize("kinds", [*itertools.combinations(["token", "string", "max_tokens"], 2)])
def test_of_two_stops_in_one_run_the_earlier_wins(reciter, kinds):
    for counts in itertools.product(range(2, 6), repeat=2):
        stops = [stop_at(kind, count) for kind, count in zip(kinds, counts, strict=True)]
        _, text, reason = stops[counts.index(min(counts))]  # on a tie, "stop" beats "length"
        assert_ends(recite(reciter, **stops[0][0], **stops[1][0]), min(counts), text, reason)


@pytest.mark.parametrize("count", COUNTS)
def test_the_end_token(reciter, count):
    prompt = [tiny.END - count]
    done = recite(reciter, prompt)
    assert_ends(done, count, done.text, "stop")
    assert done.token_ids[-1] == tiny.END and "<end>" not in done.text
    assert recite(reciter, prompt, max_tokens=count).finish_reason == "stop"
    assert_ends(recite(reciter, prompt, ignore_eos=True, max_tokens=12), 12, done.text, "length")


@pytest.mark.parametrize("count", COUNTS)
def test_the_end_of_the_context(reciter, count):
    prompt = "a" * (tiny.MAX_SEQ_LEN - count)
    assert_ends(recite(reciter, prompt, max_tokens=1000), count, ALPHABET[:count], "length")
    forced = recite(reciter, prompt, force_eos=True)
    assert (forced.text, forced.token_ids[-1]) == (ALPHABET[: count - 1], tiny.END)


@pytest.mark.parametrize("count", COUNTS)
def test_force_eos_and_min_tokens(reciter, count):
    forced = recite(reciter, max_tokens=count, min_tokens=count, force_eos=True)
    assert (forced.token_ids, forced.finish_reason) == (
        [*ALPHABET[: count - 1].encode(), tiny.END],
        "stop",
    )
    prompt = [tiny.END - count]
    assert len(recite(reciter, prompt, min_tokens=count - 1).token_ids) == count
    assert tiny.END not in recite(reciter, prompt, min_tokens=count, max_tokens=count).token_ids


@pytest.mark.parametrize("start", range(6))
def test_a_stop_string_across_steps(reciter, start):
    done = recite(reciter, stop=["zz", ALPHABET[start : start + 6]])
    assert_ends(done, start + 6, ALPHABET[:start], "stop")


def test_a_stop_string_inside_a_token(reciter):
    assert_ends(recite(reciter, [255], stop=["rl", "o w"]), 2, "hell", "stop")


def test_a_stop_string_is_not_looked_for_in_the_prompt_or_before_min_tokens(reciter):
    assert_ends(recite(reciter, stop="ab", max_tokens=3), 3, "bcd", "length")
    assert_ends(recite(reciter, stop=["c", "f"], min_tokens=3), 5, "bcde", "stop")


def test_text_that_may_begin_a_stop_string_is_held_back(reciter):
    chunks = reciter.stream("a", SamplingParams(max_tokens=6, stop=["cdx", "gx"]))
    assert [chunk.text for chunk in chunks] == ["b", "", "", "cde", "f", "g"]
