"""Engines that are split over processes, which meet over gloo on the loopback address."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from socket import create_server

import openai
import psutil
import pytest
import torch

import redraft
from redraft import RedraftError, SamplingParams
from redraft.progress import Reporter
from redraft.runtime.distributed.protocol import TIMEOUT_VARIABLE
from redraft.runtime.worker import group, self_check
from tests.runtime.test_virtual_tokens import TEXT, assert_gives, tune
from tests.support import engines, families, heads, reference, tiny
from tests.support.server import NAME, Gate, is_alive, serving, wait_until

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="for ranks on a CPU")
PROMPTS = tiny.random_prompts([5, 21, 35, 35])
FIXED = {"max_tokens": 16, "ignore_eos": True, "tree_size": engines.MAX_NODES}
PARAMS = [
    SamplingParams(**FIXED),
    SamplingParams(**FIXED, temperature=0.9, top_p=0.9, seed=1),
    SamplingParams(max_tokens=16, ignore_eos=True, temperature=1, presence_penalty=1, seed=2),
    SamplingParams(max_tokens=16, regex="[a-f]{9}", temperature=1, seed=3),
]
SHAPE = {"head_dim": 32, "intermediate_size": 128}
PAGED = {"kv_cache": "paged"}
INT8 = {"quantize": "int8"}
RTX = {"library": "tensorrt_rtx"}


def followers_of(engine):
    return engines.core_of(engine)._worker.launcher.processes


def texts(engine):
    """And the steps of those whose trees are of a fixed size."""
    results = engine.generate(PROMPTS, PARAMS)
    return [done.token_ids for done in results], [done.stats.steps for done in results[:2]]


@pytest.fixture(scope="module")
def folder(checkpoint, drafter, tmp_path_factory):
    out = tmp_path_factory.mktemp("split") / "engine"
    return engines.build(checkpoint, out, "torch", drafter, tp_size=2, chunk=16)


@pytest.fixture(scope="module")
def open_pairs():
    """Starting a rank takes seconds, so the tests pass one engine on, in this list."""
    pairs = []
    yield pairs
    for engine in pairs:
        engine.close()


@pytest.fixture
def pair(folder, open_pairs):
    """An engine of two ranks, which the test must leave in working order."""
    if not open_pairs:
        open_pairs.append(redraft.Engine(folder))
    return open_pairs[0]


@pytest.fixture
def pair_to_close(pair, open_pairs):
    """The same engine, for a test that closes it."""
    open_pairs.remove(pair)
    return pair


@pytest.mark.parametrize(
    ("ranks", "backend", "kind", "has_experts", "options"),
    [
        (2, "torch", "model", False, PAGED),
        pytest.param(4, "torch", "eagle3", False, PAGED | INT8, marks=pytest.mark.slow),
        pytest.param(4, "torch", "bigram", True, {}, marks=pytest.mark.slow),
        pytest.param(2, "torch", "eagle3", True, INT8, marks=pytest.mark.slow),
        pytest.param(2, engines.DOUBLE, "bigram", False, PAGED | RTX, marks=pytest.mark.slow),
    ],
)
def test_texts_and_steps_are_those_of_one_rank(
    ranks, backend, kind, has_experts, options, tmp_path
):
    shape = SHAPE | {"num_hidden_layers": heads.LAYERS if kind == "eagle3" else 2}
    model = families.random_model("mixtral", **shape) if has_experts else tiny.random_model(**shape)
    if kind == "eagle3":
        kind = heads.Head().save(tmp_path / "head", heads.SPECFORGE)
    with engines.engine_for(model, tmp_path / "1", "torch", kind, chunk=16, **options) as one:
        expected = texts(one)
    options = {"chunk": 16, "tp_size": ranks, **options}
    with engines.engine_for(model, tmp_path / "n", backend, kind, **options) as split:
        engines.core_of(split).warm_up(Reporter(quiet=True))
        assert texts(split) == expected
        followers = followers_of(split)
    assert len(followers) == ranks - 1 and all(each.poll() is not None for each in followers)


@pytest.mark.slow
def test_a_step_has_two_collectives_a_layer_and_gathers_only_needed_logits(
    pair, model, monkeypatch
):
    calls, step = [], engines.executor_of(pair).step

    def note(exchange, x):
        calls.append((exchange.__name__, *x.shape))
        return exchange(x)

    for module in (each for each in step.modules() if hasattr(each, "exchange")):
        monkeypatch.setattr(module, "exchange", partial(note, module.exchange))
    (done,) = pair.generate([PROMPTS[0]], PARAMS[0])
    assert done.token_ids == reference.greedy(model, PROMPTS[0], 16) and done.stats.steps < 15
    steps, half = done.stats.steps, tiny.VOCAB_SIZE // 2
    assert Counter(calls) == {
        ("all_reduce", len(PROMPTS[0]), tiny.HIDDEN): 2 * 2,
        ("all_gather", 1, half): 1,
        ("all_reduce", engines.MAX_NODES, tiny.HIDDEN): 2 * 2 * steps,
        ("all_gather", engines.MAX_NODES, half): steps,
    }


def test_logits_processors_and_a_tuned_prefix(pair, checkpoint, engine_folder, tmp_path):
    def odd_only(tokens, logits):
        return logits.index_fill(0, torch.arange(0, len(logits), 2), -torch.inf)

    params = SamplingParams(**FIXED, logits_processors=[odd_only])
    with redraft.Engine(engine_folder) as one:
        assert (
            pair.generate(PROMPTS, params)[1].token_ids
            == one.generate(PROMPTS, params)[1].token_ids
        )
    with pytest.raises(RedraftError, match="processor"):
        pair.generate(PROMPTS[:1], SamplingParams(logits_processors=[lambda *given: 1 / 0]))
    expected = tune(checkpoint, tmp_path, "PrefixTuningConfig")
    assert_gives(pair, {"prompt": TEXT, "prefix": tmp_path}, expected)


def test_ctrl_c_within_a_step_leaves_the_ranks_together(pair, model):
    def interrupt(*given):
        hook.remove()
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.1)

    hook = engines.executor_of(pair).step.decoder.layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        pair.generate(PROMPTS, PARAMS)
    (done,) = pair.generate(PROMPTS[:1], PARAMS[0])
    assert done.token_ids == reference.greedy(model, PROMPTS[0], 16)


def test_ranks_that_draft_differently_follow_the_first(pair):
    expected = [done.token_ids for done in pair.generate(PROMPTS, PARAMS)]
    draft_head = engines.executor_of(pair).step.drafter.head.weight
    original = draft_head.clone()
    noise = torch.randn(original.shape, generator=torch.Generator())
    try:
        with torch.inference_mode():
            draft_head.add_(original.std() * noise)
        assert [done.token_ids for done in pair.generate(PROMPTS, PARAMS)] == expected
    finally:
        with torch.inference_mode():
            draft_head.copy_(original)


@pytest.mark.slow
def test_ctrl_c_and_then_close(folder):
    def interrupt(*given):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)

    with pytest.raises(KeyboardInterrupt), redraft.Engine(folder) as engine:
        (follower,), layers = followers_of(engine), engines.executor_of(engine).step.decoder.layers
        follower.terminate()  # as a service manager does to every process, which must not end it
        layers[1].register_forward_pre_hook(interrupt)
        engine.generate(PROMPTS, PARAMS)
    assert follower.poll() in (0, -signal.SIGKILL)


def test_a_rank_that_is_killed_in_mid_stream(pair_to_close):
    with pair_to_close as engine, serving(engine) as server:
        (follower,), gate = followers_of(engine), Gate(engine)
        gate.passes.release(2)
        fields = {
            "model": NAME,
            "prompt": "a",
            "max_tokens": 50,
            "extra_body": {"ignore_eos": True},
        }
        next(stream := server.client.completions.create(**fields, stream=True))
        follower.kill()
        gate.open()
        with pytest.raises(openai.APIError, match="lost a rank"):
            list(stream)
        assert server.http.get("/health").status_code == 503
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        with pytest.raises(RedraftError, match="Rank 1 was killed by signal 9"):
            engine.generate(PROMPTS)
    assert not psutil.pid_exists(follower.pid)


def test_a_timeout_that_is_no_number_is_refused(folder, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "soon")
    with pytest.raises(RedraftError, match=f"{TIMEOUT_VARIABLE} is 'soon'"):
        redraft.Engine(folder)


@pytest.mark.slow
def test_a_rank_that_stalls_while_the_server_is_idle(folder, monkeypatch):
    monkeypatch.setenv(TIMEOUT_VARIABLE, "5")
    with redraft.Engine(folder) as engine, serving(engine) as server:
        time.sleep(1.5)  # until the ranks have told each other that they are loaded
        (follower,) = followers_of(engine)
        follower.send_signal(signal.SIGSTOP)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        wait_until(lambda: not psutil.pid_exists(follower.pid))


def test_the_variables_that_nccl_is_given_do_not_stay_set(monkeypatch):
    monkeypatch.setenv("WAS_SET", "before")
    monkeypatch.delenv("WAS_UNSET", raising=False)
    with pytest.raises(RuntimeError), group._environment({"WAS_SET": "a", "WAS_UNSET": "b"}):
        assert (os.environ["WAS_SET"], os.environ["WAS_UNSET"]) == ("a", "b")
        raise RuntimeError
    assert os.environ["WAS_SET"] == "before" and "WAS_UNSET" not in os.environ


def test_ranks_turn_off_together_what_fails_the_self_check_on_one(model, tmp_path, monkeypatch):
    monkeypatch.setattr(self_check, "_ROUNDING", -1)  # which the other rank's process does not see
    with pytest.warns(UserWarning, match="came out different"):
        engine = engines.engine_for(model, tmp_path, engines.DOUBLE, "none", tp_size=2)
    with engine:
        (done,) = engine.generate([[1]], SamplingParams(max_tokens=5, ignore_eos=True))
    assert done.token_ids == reference.greedy(model, [1], 5)
    assert "on another rank" in (tmp_path / "engine/rank-1/model.self-check.json").read_text()


def test_a_rank_that_cannot_load_is_named(folder, tmp_path):
    (copy := shutil.copytree(folder, tmp_path / "copy")).joinpath(
        "rank-1", "weights-00000.safetensors"
    ).write_text("")
    with pytest.raises(RedraftError, match="Rank 1: .*is damaged"):
        redraft.Engine(copy)


@pytest.mark.slow
def test_the_others_exit_when_the_first_rank_is_killed(folder):
    program = (
        "import sys, redraft; engine = redraft.Engine(sys.argv[1]); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, folder], **pipes) as first:
        first.stdout.readline()
        (follower,) = psutil.Process(first.pid).children()
        first.kill()
    wait_until(lambda: not is_alive(follower))


@pytest.mark.slow
def test_under_torchrun(folder, model):
    with create_server(("127.0.0.1", 0)) as probe:
        meeting = ("--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1])
    run = ("-m", "redraft", "run", folder, "--prompt", "abc", "--raw", "--json", "--max-tokens", 9)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting, *run]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    out = subprocess.check_output([*map(str, command), "--ignore-eos"], env=loopback, timeout=200)
    assert json.loads(out)["token_ids"] == reference.greedy(model, [*b"abc"], 9)
