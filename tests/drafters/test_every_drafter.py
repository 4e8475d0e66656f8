"""One suite for every drafter, with each kind of cache, on each back end.

The sampled distribution is tested over every drafter too, in tests/runtime/test_distribution.py.
"""

import itertools
from dataclasses import replace

import pytest

from redraft import SamplingParams
from tests.support import engines, reference, tiny
from tests.support.controls import CONTROLS, PROMPT, settings
from tests.support.slow_backends import backend_params

PROMPTS = tiny.random_prompts([1, 5, 16, 17, 33, 48, 62, 63])
# Room for 9 blocks: fewer than two requests at full length, so that some are preempted.
CACHES = {"linear": {}, "paged": {"kv_cache": "paged", "cache_memory": 10 * 8192e-9 * 1.001}}
# What `make test` runs: each drafter, each cache and each back end at least once.
QUICK = {
    ("bigram", "linear"): ["torch"],
    ("bigram", "paged"): [engines.DOUBLE],
    ("model", "paged"): ["onnxruntime"],
    ("self", "linear"): ["onnxruntime"],
    ("ngram", "paged"): ["onnxruntime"],
    ("none", "linear"): ["onnxruntime"],
}


def combinations():
    for drafter, cache in itertools.product(engines.DRAFTERS, CACHES):
        quick = QUICK.get((drafter, cache), [])
        # These two add nothing to the step that the others do not run on torch.
        omit = ["torch"] if drafter in ("ngram", "none") else []
        for case in backend_params(drafter, cache, quick=quick, omit=omit):
            yield pytest.param(case.values, marks=case.marks, id="-".join(case.values))


@pytest.fixture(scope="module", params=list(combinations()))
def engine(request, model, tmp_path_factory):
    backend, drafter, cache = request.param
    folder = tmp_path_factory.mktemp("every")
    with engines.engine_for(model, folder, backend, drafter, chunk=16, **CACHES[cache]) as engine:
        yield engine


@pytest.fixture(scope="module")
def greedy(model):
    return [reference.greedy(model, p, tiny.MAX_SEQ_LEN - len(p)) for p in PROMPTS]


@pytest.fixture(scope="module")
def controlled(model):
    return [reference.generate(model, PROMPT, settings(**c)) for c in CONTROLS.values()]


def full_tree(engine):
    return engines.core_of(engine).manifest.max_nodes


def test_greedy_text_in_a_ragged_batch_to_the_end_of_the_context(engine, greedy):
    sizes = itertools.cycle([full_tree(engine), None, 1, min(3, full_tree(engine)), None])
    params = [SamplingParams(ignore_eos=True, tree_size=next(sizes)) for _ in PROMPTS]
    assert [result.token_ids for result in engine.generate(PROMPTS, params)] == greedy


def test_greedy_text_alone_with_guesses_accepted(engine, greedy):
    params = SamplingParams(ignore_eos=True, tree_size=full_tree(engine))
    results = [engine.generate([prompt], params)[0] for prompt in PROMPTS[:3]]
    assert [result.token_ids for result in results] == greedy[:3]
    kind = engines.core_of(engine).manifest.drafter_kind
    accepted = sum(result.stats.accepted_tokens for result in results)
    assert accepted == 0 if kind == "none" else accepted > (0 if kind == "ngram" else 40)


def test_seeds_and_controls_in_one_batch(engine, controlled):
    sizes = itertools.cycle([full_tree(engine), full_tree(engine), None])
    params = [settings(**control, tree_size=next(sizes)) for control in CONTROLS.values()]
    results = engine.generate([PROMPT] * len(params), params)
    assert [result.token_ids for result in results] == controlled


def test_stops_at_every_offset(engine, greedy):
    text, base = greedy[1], SamplingParams(ignore_eos=True, tree_size=full_tree(engine))
    counts = range(1, 8)
    params = [replace(base, max_tokens=count) for count in counts]
    params += [replace(base, stop_token_ids=[text[count]]) for count in counts]
    expected = [text[:n] for n in counts] + [text[: text.index(text[n]) + 1] for n in counts]
    results = engine.generate([PROMPTS[1]] * len(params), params)
    assert [result.token_ids for result in results] == expected

    (whole,) = engine.generate([PROMPTS[1]], replace(base, max_tokens=20))
    stop = next(character for character in whole.text[4:] if character.isascii())
    (stopped,) = engine.generate([PROMPTS[1]], replace(base, stop=stop))
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_a_shared_prefix_changes_no_text(engine, model):
    (prefix,) = tiny.random_prompts([35], seed=9)
    prompts = [[*prefix, 1], [*prefix, 2, 3], prefix[:32], prefix[:20]]
    params = settings(max_tokens=12, temperature=0.8, tree_size=full_tree(engine))
    results = engine.generate(prompts[:1], params) + engine.generate(prompts[1:], params)
    assert [r.token_ids for r in results] == [reference.generate(model, p, params) for p in prompts]
    is_paged = bool(engines.core_of(engine).manifest.cache_blocks)
    expected = [0, 32, 16, 16] if is_paged else [0, 35, 31, 19]
    assert [r.stats.cached_tokens for r in results] == expected
