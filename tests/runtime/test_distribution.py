"""Sampled text follows the model's distribution, by a test that the originals' rule fails."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
from scipy import stats

from redraft import SamplingParams
from tests.support import engines, reference, tiny

VOCAB_SIZE, LENGTH, SAMPLES, PROMPT = 5, 4, 2000, [1, 3]
SIGNIFICANCE = 1e-3
CASES = {
    "plain": {"temperature": 2.0},
    "truncated": {"temperature": 3.0, "top_k": 4, "top_p": 0.85, "min_p": 0.1},
    "penalised": {
        "temperature": 1.5,
        "repetition_penalty": 1.5,
        "frequency_penalty": 0.7,
        "presence_penalty": 0.4,
    },
    "both": {"temperature": 2.5, "top_k": 4, "top_p": 0.95, "frequency_penalty": 0.5},
}


@pytest.fixture(scope="module")
def small_model():
    return tiny.random_model(vocab_size=VOCAB_SIZE, eos_token_id=None)


def conditional(model, params):
    return cache(
        lambda text: reference.scores(model, PROMPT, list(text), params).softmax(-1).tolist()
    )


def p_value(samples, next_token):
    exact = {(): 1.0}
    for _ in range(LENGTH):
        exact = {(*t, x): p * q for t, p in exact.items() for x, q in enumerate(next_token(t)) if q}
    counts = Counter(map(tuple, samples))
    if counts.keys() - exact.keys():
        return 0.0
    # Outcomes expected fewer than five times share a cell.
    observed, expected = Counter(), Counter()
    for text, p in exact.items():
        cell = text if p * len(samples) >= 5 else "rare"
        observed[cell] += counts[text]
        expected[cell] += p * len(samples) / sum(exact.values())
    assert len(expected) > 15
    return stats.chisquare([observed[cell] for cell in expected], list(expected.values())).pvalue


def sample_by_ratio_rule(next_token, drafter_probabilities, rng):
    """Apple's and NVIDIA's: beam-search a draft, and keep each token with chance min(1, p/q)."""
    text = (rng.choices(range(VOCAB_SIZE), next_token(()))[0],)
    while len(text) < LENGTH:
        beams = [(1.0, text)]
        for _ in range(min(engines.DRAFT_LEN, LENGTH - len(text))):
            grown = [
                (s * q, (*b, x))
                for s, b in beams
                for x, q in enumerate(drafter_probabilities[b[-1]])
            ]
            beams = sorted(grown, reverse=True)[: engines.BEAMS]
        runs = []
        for _, beam in beams:
            kept = len(text)
            while kept < len(beam):
                p, q = next_token(beam[:kept]), drafter_probabilities[beam[kept - 1]]
                if rng.random() >= p[beam[kept]] / q[beam[kept]]:
                    break
                kept += 1
            runs.append(beam[:kept])
        text = max(runs, key=len)
        if len(text) < LENGTH:
            pairs = zip(next_token(text), drafter_probabilities[text[-1]], strict=True)
            text += (rng.choices(range(VOCAB_SIZE), [max(p - q, 0) for p, q in pairs])[0],)
    return text


# test_sampling.py shows quickly that the engine draws what a plain loop does, from Gumbel noise.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "case"),
    [("bigram", case) for case in CASES] + [(other, "both") for other in engines.DRAFTERS[1:]],
)
def test_the_engine_passes(small_model, tmp_path, drafter, case):
    nodes = 1 if drafter == "none" else engines.MAX_NODES
    params = SamplingParams(max_tokens=LENGTH, tree_size=nodes, **CASES[case])
    seeded = [replace(params, seed=seed) for seed in range(SAMPLES)]
    with engines.engine_for(small_model, tmp_path, "torch", drafter, tokenizer=False) as engine:
        results = engine.generate([PROMPT] * SAMPLES, seeded)
    accepted = sum(result.stats.accepted_tokens for result in results)
    assert accepted >= {"none": 0, "ngram": SAMPLES / 20}.get(drafter, SAMPLES / 2)
    texts = [result.token_ids for result in results]
    assert p_value(texts, conditional(small_model, params)) > SIGNIFICANCE


@pytest.mark.parametrize("case", CASES)
def test_the_ratio_rule_fails(small_model, case):
    params = SamplingParams(max_tokens=LENGTH, **CASES[case])
    next_token = conditional(small_model, params)
    with torch.no_grad():
        embedded = small_model.model.embed_tokens.weight
        _, logits = tiny.bigram_drafter(small_model)(0 * embedded, 0 * embedded, embedded)
    guesses, rng = (logits / params.temperature).softmax(-1).tolist(), random.Random(0)
    inexact = [sample_by_ratio_rule(next_token, guesses, rng) for _ in range(SAMPLES)]
    assert p_value(inexact, next_token) < SIGNIFICANCE
