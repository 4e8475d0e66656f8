"""Whatever shares its calls or its prefix, a request gets the tokens that it gets alone."""

import random
from collections import Counter
from dataclasses import replace

import psutil
import pytest

from redraft import SamplingParams
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.scheduler import TokenBudget
from redraft.runtime.speculation.step_cost import StepCost
from tests.support import engines, families, tiny
from tests.support.controls import CONTROLS, settings

REQUESTS = 24
SALTS = [None, None, None, "a"]
# Room for few blocks, so that requests are preempted for that reason too.
PAGED = {"kv_cache": "paged", "cache_memory": 9 * 8192e-9 * 1.001}
PAGED_HYBRID = {"kv_cache": "paged", "cache_memory": 11 * 4096e-9 * 1.001}


class Traffic:
    """Seeded arrivals, budgets, cancellations and preemptions, through an engine's core."""

    def __init__(self, engine, seed, monkeypatch):
        self.core = engines.core_of(engine)
        self.rng = random.Random(seed)
        self.beginnings = [[*text, tiny.END] for text in tiny.random_prompts([17, 33], seed)]
        self.sent = []
        self.counts = Counter()
        self.core.reset_prefix_cache()
        for learner in ("record", "record_draft_call"):  # or the clock would steer the traffic
            monkeypatch.setattr(StepCost, learner, lambda *_: None)
        self._schedule = self.core._scheduler.schedule
        monkeypatch.setattr(self.core._scheduler, "schedule", self._disturbed_schedule)

    def run(self):
        rng = self.rng
        while len(self.sent) < REQUESTS or self.core.stats().busy:
            if len(self.sent) < REQUESTS and rng.random() < 0.3:
                for _ in range(rng.choice([1, 1, 3])):
                    request = self._request()
                    self.sent.append((request, self.core.add(request)))
            if self.sent and rng.random() < 0.03:
                self.core.abort(rng.choice(self.sent[-4:])[1])
            self.core.step()

    def _request(self):
        rng = self.rng
        answered = [[*request.prompt, *tokens_of(stream)] for request, stream in self.sent]
        start = rng.choice([[], *self.beginnings * 3, *answered[-3:]])[: tiny.MAX_SEQ_LEN - 20]
        prompt = start + rng.choices(range(256), k=rng.choice([1, 2, 9]))
        options = rng.choice(
            [{}, {}, {"regex": "[a-f]{3}x[0-9]+"}, rng.choice([*CONTROLS.values()])]
        )
        if "regex" in options:
            options["ignore_eos"] = False
        params = settings(
            **options,
            max_tokens=10,
            seed=rng.randrange(1000),
            tree_size=rng.choice([None, None, 1, min(5, self.core.manifest.max_nodes)]),
            prompt_logprobs=0 if rng.random() < 0.1 else None,
        )
        fields = {"prompt": prompt, "cache_salt": rng.choice(SALTS)}
        return make_request(fields, params, self.core.manifest, self.core.tokenizer)

    def _disturbed_schedule(self, **limits):
        scheduler = self.core._scheduler
        most = scheduler.budget
        tokens = self.rng.choice([most.tokens, self.rng.randint(1, most.tokens)])
        scheduler.budget = TokenBudget(tokens, min(most.shared_chunk, tokens), most.scored_chunk)
        running = [request for request in scheduler.running if not request.done]
        if running and self.rng.random() < 0.08:
            scheduler.preempt(self.rng.choice(running))
            self.counts["preemptions"] += 1
        schedule = self._schedule(**limits)
        scheduler.budget = most
        chunks = sum(map(bool, schedule.chunks.values()))
        self.counts["several prompts"] += chunks > 1
        self.counts["prompts beside trees"] += 0 < chunks < len(schedule.requests)
        return schedule


def tokens_of(stream):
    return [token for chunk in stream.chunks() for token in chunk.token_ids]


def alone(core, request):
    core.reset_prefix_cache()
    stream = core.add(replace(request, params=replace(request.params, tree_size=1)))
    while core.stats().busy:
        core.step()
    return stream.completion().token_ids


def check_traffic(engine, seed, monkeypatch):
    traffic = Traffic(engine, seed, monkeypatch)
    traffic.run()
    counts = traffic.counts
    for index, (request, stream) in enumerate(traffic.sent):
        assert stream.error is None
        expected = alone(traffic.core, request)
        tokens = tokens_of(stream)
        assert tokens == (expected if stream.finished else expected[: len(tokens)])

        # What it reused was written by a request with its own salt.
        reused = request.prompt[: stream.cached_tokens]
        others = traffic.sent[:index] + traffic.sent[index + 1 :]
        texts = [
            [*each.prompt, *tokens_of(its)] for each, its in others if each.salt == request.salt
        ]
        assert not reused or any(text[: len(reused)] == reused for text in texts)
        counts["hits" if reused else "misses"] += 1
    met = ("hits", "misses", "preemptions", "several prompts", "prompts beside trees")
    assert all(counts[name] for name in met), counts


def test_on_each_back_end(engine, monkeypatch):
    check_traffic(engine, 0, monkeypatch)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("backend", "drafter", "options", "seed"),
    [
        ("torch", "bigram", PAGED, 1),
        ("torch", "model", {}, 2),
        ("torch", "self", PAGED, 3),
        slow("torch", "none", {}, 4),
        slow("torch", "ngram", PAGED | {"kv_dtype": "int8"}, 5),
        slow("onnxruntime", "bigram", PAGED, 6),
        slow("onnxruntime", "self", {}, 7),
        slow(engines.DOUBLE, "bigram", PAGED, 8),
        slow(engines.DOUBLE, "model", {}, 9),
        slow(engines.DOUBLE, "bigram", {"gpu": (8, 0)}, 10),
        slow("torch", "bigram", {"tp_size": 2}, 11),
    ],
)
def test_with_each_drafter_and_cache(model, tmp_path, monkeypatch, backend, drafter, options, seed):
    with engines.engine_for(model, tmp_path, backend, drafter, chunk=16, **options) as engine:
        check_traffic(engine, seed, monkeypatch)


@pytest.mark.parametrize(
    ("backend", "options", "seed"),
    [
        ("torch", {}, 12),
        ("torch", PAGED_HYBRID, 13),
        slow("onnxruntime", {}, 14),
        slow(engines.DOUBLE, {}, 15),
        slow(engines.DOUBLE, PAGED_HYBRID, 16),
    ],
)
def test_a_hybrid(tmp_path, monkeypatch, backend, options, seed):
    model = families.random_model("qwen3_5_text")
    checkpoint = tiny.save(model, tmp_path / "model")
    drafter = families.save_drafter(model, tmp_path / "drafter")
    folder = engines.build(checkpoint, tmp_path / "engine", backend, drafter, chunk=16, **options)
    with engines.open_engine(folder, backend) as engine:
        check_traffic(engine, seed, monkeypatch)


def test_a_chats_next_turn_reuses_the_last_with_default_flags(reciter):
    chat = [{"role": "user", "content": "The first question is this: a"}]
    (first,) = reciter.generate([chat], SamplingParams(max_tokens=5))
    chat += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "b"}]
    plain, salted = reciter.generate(
        [chat, {"messages": chat, "cache_salt": "x"}], SamplingParams(max_tokens=1)
    )
    assert plain.stats.cached_tokens >= first.stats.prompt_tokens
    assert salted.stats.cached_tokens == 0


@pytest.mark.parametrize("cache", ["linear", "paged"])
def test_a_large_cache_on_a_cpu_takes_memory_only_where_it_is_used(tmp_path, cache):
    model = tiny.random_model(max_position_embeddings=32768, head_dim=128)
    checkpoint = tiny.save(model, tmp_path / "model")
    sizes = {"max_seq_len": 32768, "max_batch_size": 8, "kv_cache": cache}
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", "ngram", **sizes)
    before = psutil.Process().memory_info().rss
    with engines.open_engine(folder, "torch") as engine:
        engine.generate(tiny.random_prompts([50] * 8), SamplingParams(max_tokens=5))
        taken = psutil.Process().memory_info().rss - before
        (store,) = engines.runner_of(engine).cache._stores
    assert store.caches.nbytes > 500e6 and taken < store.caches.nbytes / 5
