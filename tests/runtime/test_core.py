"""The core's contract with its callers and with its worker."""

import pickle
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.runtime.outputs.text import Detokenizer
from redraft.runtime.request_state import RequestState
from tests.support import engines, reference, tiny
from tests.support.controls import CONTROLS, PROMPT, settings

PROMPTS = tiny.random_prompts([40, 5, 33, 17, 21])
PARAMS = [settings(**control, max_tokens=20) for control in [{}, *CONTROLS.values()][::4]]
# Room for 6 blocks, so that requests are preempted.
TIGHT = {"kv_cache": "paged", "cache_memory": 7 * 8192e-9 * 1.001, "chunk": 16}


@pytest.fixture(scope="module")
def expected(model):
    return [reference.generate(model, *each) for each in zip(PROMPTS, PARAMS, strict=True)]


def texts(results):
    return [result and result.token_ids for result in results]


@pytest.mark.parametrize(("drafter", "options"), [("bigram", TIGHT), ("model", {}), ("self", {})])
def test_all_that_crosses_to_the_worker_is_plain_data(model, expected, tmp_path, drafter, options):
    engine = engines.engine_for(model, tmp_path, "torch", drafter, **options)
    worker, sent = engines.core_of(engine)._worker, set()

    def copied(data):
        stream = pickle.dumps(data)
        assert b"redraft.runtime.request" not in stream
        sent.add(getattr(data, "kind", type(data).__name__))
        return pickle.loads(stream)

    submit, apply, collect = worker.submit, worker.apply, worker.collect
    worker.submit, worker.apply = (
        (lambda b: submit(copied(b))),
        (lambda *us: apply(*map(copied, us))),
    )
    worker.collect = lambda: copied(collect())
    assert texts(engine.generate(PROMPTS, PARAMS)) == expected
    assert {"step", "Admit", "SwapRows", "StepResult"} <= sent
    assert ({"ClearBlocks"} if options else {"draft", "ClearRow"}) <= sent


def test_each_field_of_a_request_has_one_writer(model, tmp_path, monkeypatch):
    engine, writers = engines.engine_for(model, tmp_path, "torch", **TIGHT), defaultdict(set)

    def note_writer(request, name, value):
        if (caller := sys._getframe(1).f_code).co_name != "__init__":
            writers[name].add(Path(caller.co_filename).name)
        object.__setattr__(request, name, value)

    monkeypatch.setattr(RequestState, "__setattr__", note_writer)
    engine.generate(PROMPTS, PARAMS)
    engines.score(engine, PROMPT)
    assert writers["cached"] == {"scheduler.py"}
    assert {name: files for name, files in writers.items() if len(files) > 1} == {}


@pytest.mark.steps_fail
@pytest.mark.parametrize("culprit", range(engines.BATCH))
def test_the_request_that_makes_a_batch_fail_ends_alone(engine, expected, monkeypatch, culprit):
    runner, failed = engines.runner_of(engine), []
    params = [settings(max_tokens=20, seed=13) if i == culprit else p for i, p in enumerate(PARAMS)]

    def submit(batch, submit=runner.submit):
        guilty = any(runner.settings.params(slot).seed == 13 for slot in batch.seq_slots)
        # Not at once, so that it first fails in company, wherever its row is.
        if guilty and any(batch.tree_sizes) and (failed or len(batch.seq_slots) > 1):
            failed.append(len(batch.seq_slots))
            raise RuntimeError("an illegal address")
        submit(batch)

    monkeypatch.setattr(runner, "submit", submit)
    with pytest.raises(RedraftError, match=f"Prompt {culprit}: .*failed twice") as caught:
        engine.generate(PROMPTS, params)
    assert texts(caught.value.results) == [*expected[:culprit], None, *expected[culprit + 1 :]]
    assert failed[0] > 1 and "illegal address" in str(caught.value.__cause__)


@pytest.mark.steps_fail
def test_a_fault_of_large_batches_ends_no_request(engine, expected, monkeypatch, caplog):
    runner = engines.runner_of(engine)

    def submit(batch, submit=runner.submit):
        if len(batch.seq_slots) > 2:
            raise MemoryError
        submit(batch)

    monkeypatch.setattr(runner, "submit", submit)
    assert texts(engine.generate(PROMPTS, PARAMS)) == expected
    assert "does not fit in memory" in caplog.text


@pytest.mark.parametrize("options", [{}, {"kv_cache": "paged"}], ids=["linear", "paged"])
def test_scoring_a_text_leaves_the_other_requests_running(model, expected, tmp_path, options):
    engine = engines.engine_for(model, tmp_path, "torch", **options)
    worker, prefills = engines.core_of(engine)._worker, []
    stream = engine.stream(PROMPTS[0], PARAMS[0])
    first, submit = next(stream), worker.submit
    worker.submit = lambda batch: (
        prefills.append(batch.kind == "step" and bool(batch.feeds)) or submit(batch)
    )
    # The same text, whose cached blocks must not be taken in place of its logits.
    logits = engines.score(engine, PROMPTS[0]).logits
    torch.testing.assert_close(logits, reference.raw_logits(model, PROMPTS[0]), atol=1e-4, rtol=0)
    assert [token for chunk in (first, *stream) for token in chunk.token_ids] == expected[0]
    assert prefills and not any(prefills)


@pytest.mark.steps_fail
def test_a_request_that_never_fits_in_memory_gets_the_advice(reciter, monkeypatch):
    runner = engines.runner_of(reciter)

    def submit(batch, submit=runner.submit):
        if max(batch.sizes) > 1:
            raise MemoryError
        submit(batch)

    monkeypatch.setattr(runner, "submit", submit)
    for use in (reciter.generate, lambda prompt: list(reciter.stream(prompt))):
        with pytest.raises(RedraftError, match="does not fit in memory.*--max-batch-size"):
            use("abc")


def test_a_row_that_moves_into_an_overflowed_ones_place_is_whole(engine, expected, monkeypatch):
    worker, spoilt = engines.core_of(engine)._worker, []

    def collect(collect=worker.collect):
        result = collect()
        if len(result.outputs) > 1 and result.outputs[0].drafted and len(spoilt) < 3:
            spoilt.append(result.outputs[0])
            result.outputs[0] = result.outputs[0]._replace(finite=False)
        return result

    monkeypatch.setattr(worker, "collect", collect)
    monkeypatch.setattr(RequestState, "stop_speculating", lambda request: None)
    assert texts(engine.generate(PROMPTS, PARAMS)) == expected and len(spoilt) == 3


def test_text_that_cannot_be_decoded_ends_its_own_request(reciter, monkeypatch):
    push = Detokenizer.push
    monkeypatch.setattr(
        Detokenizer, "push", lambda self, t: 1 / 0 if t == ord("e") else push(self, t)
    )
    with pytest.raises(RedraftError, match="Prompt 0: .*decoded .ZeroDivisionError") as caught:
        reciter.generate(["a", "A"], SamplingParams(max_tokens=9))
    assert caught.value.results[1].text == "BCDEFGHIJ"


def test_closing_waits_for_one_step_at_most(engine_folder, monkeypatch):
    engine, steps = engines.open_engine(engine_folder, None), []
    core, closer = engines.core_of(engine), threading.Thread(target=engine.close)

    def step(step=core.step):
        steps.append(step())
        if len(steps) == 3:
            closer.start()
            while engine._core is not None:
                closer.join(0.001)

    monkeypatch.setattr(core, "step", step)
    with pytest.raises(RedraftError, match="closed"):
        engine.generate("a", SamplingParams(ignore_eos=True, tree_size=1))
    closer.join(60)
    assert len(steps) == 3 and not closer.is_alive()


def test_a_thread_sleeps_until_the_one_that_steps_wakes_it(reciter, monkeypatch):
    core, stepping, go_on, waits = engines.core_of(reciter), *(threading.Event() for _ in "ab"), []
    step, wait = core.step, reciter._stepped.wait
    monkeypatch.setattr(core, "step", lambda: (stepping.set(), go_on.wait(60), step()))
    monkeypatch.setattr(reciter._stepped, "wait", lambda t: (waits.append(t), go_on.set(), wait(t)))
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(reciter.generate, "a", SamplingParams(max_tokens=2))
        assert stepping.wait(60)
        second = pool.submit(reciter.generate, "A", SamplingParams(max_tokens=2))
        assert [each.result(60)[0].text for each in (first, second)] == ["bc", "BC"]
    assert waits and set(waits) == {None}  # no time-out, so no polling


@pytest.mark.parametrize(
    ("drafter", "cache"),
    [("bigram", "paged"), pytest.param("model", "linear", marks=pytest.mark.slow)],
)
def test_prompts_of_several_chunks_of_the_real_size(backend, tmp_path, drafter, cache):
    model = tiny.random_model(max_position_embeddings=1200)
    engine = engines.engine_for(model, tmp_path, backend, drafter, kv_cache=cache, max_seq_len=1200)
    chunk = engines.core_of(engine).manifest.prompt_chunk
    assert chunk in (128, 512)
    prompts = tiny.random_prompts([chunk - 1, chunk, chunk + 1, 2 * chunk + 37, 1190])
    results = engine.generate(prompts, SamplingParams(max_tokens=10, ignore_eos=True, tree_size=8))
    assert texts(results) == [reference.greedy(model, prompt, 10) for prompt in prompts]
    assert sum(result.stats.accepted_tokens for result in results) > 10
