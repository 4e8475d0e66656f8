"""Clients that leave, a full queue, keys, an engine that fails, and the command's own life."""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

import redraft
from tests.support import engines, tiny
from tests.support.cli import redraft_command
from tests.support.server import NAME, Gate, client_of, metrics, serving, unfinished, wait_until

LONG = {"prompt": "a", "max_tokens": 60, "temperature": 0, "ignore_eos": True, "tree_size": 1}


@pytest.fixture
def engine(engine_folder):
    with redraft.Engine(engine_folder) as engine:
        yield engine


def post(server, **fields):
    return server.http.post("/v1/completions", json=LONG | fields)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_within_a_step(engine, stream):
    gate, core, body = Gate(engine), engines.core_of(engine), json.dumps(LONG | {"stream": stream})
    with serving(engine) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            gate.passes.release(3)
            wait_until(lambda: gate.launches == 3)
            (request,) = core._scheduler.running
            assert metrics(server)["cache_use_ratio"] > 0
        wait_until(lambda: request.stream.aborted)
        gate.open()
        wait_until(lambda: not core.stats().busy)
        assert gate.launches <= 4 and metrics(server)["requests_total cancelled"] == 1


def test_a_full_queue_gets_429_and_the_loop_stays_free(engine):
    gate = Gate(engine)
    with serving(engine, max_queue=2) as server, ThreadPoolExecutor(6) as pool:
        taken = [pool.submit(post, server, max_tokens=3) for _ in range(engines.BATCH + 2)]
        wait_until(lambda: unfinished(server) == engines.BATCH + 2)
        with pytest.raises(openai.RateLimitError):
            server.client.completions.create(model=NAME, prompt="a", stream=True)
        gate.open()
        assert [future.result().status_code for future in taken] == [200] * 6
        assert post(server, n=7).status_code == 400  # more than would ever fit
        assert post(server).status_code == 200


def test_the_key_is_checked(engine):
    with serving(engine, api_key="secret") as server:
        assert server.client.completions.create(model=NAME, prompt="a").choices
        with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
            client_of(f"http://127.0.0.1:{server.port}", "secre").models.list()
        for header in ({}, {"Authorization": "secret"}, {"Authorization": b"Bearer \xe9"}):
            assert server.http.post("/v1/completions", headers=header).status_code == 401
        assert server.http.get("/health").status_code == 200


def test_one_requests_failure_spares_the_others(tmp_path):
    model = tiny.reciting_model()
    with torch.no_grad():
        model.model.embed_tokens.weight[ord("g")] = math.nan
    with serving(engines.engine_for(model, tmp_path, "torch", drafter="ngram")) as server:
        with ThreadPoolExecutor(3) as pool:
            bad, good, streamed = pool.map(
                lambda fields: post(server, max_tokens=9, **fields),
                [{}, {"prompt": "A"}, {"stream": True}],
            )
        assert bad.status_code == 500 and "not finite" in bad.json()["error"]["message"]
        assert good.json()["choices"][0]["text"] == "BCDEFGHIJ"
        assert "not finite" in streamed.text.split("data: ")[-1]
        assert server.http.get("/health").status_code == 200


@pytest.mark.steps_fail
def test_a_request_that_keeps_failing_ends_alone(engine, monkeypatch):
    settings = engines.runner_of(engine).settings

    def admit(request, admit=settings.admit):
        assert request.seed != 13
        admit(request)

    monkeypatch.setattr(settings, "admit", admit)
    with serving(engine) as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda seed: post(server, seed=seed), [1, 13, 13, 2]))
        assert [answer.status_code for answer in answers] == [200, 500, 500, 200]
        assert answers[0].json()["choices"] == post(server).json()["choices"]


@pytest.mark.steps_fail
def test_a_failed_step_is_made_good_and_a_dead_engine_ends_everyone(engine):
    gate = Gate(engine)
    with serving(engine) as server, ThreadPoolExecutor(6) as pool:
        gate.passes.release(60)
        expected, gate.failures = post(server).json()["choices"], 2
        gate.passes.release(63)  # the step, a probe that fails, one that works, and 60 tokens
        assert post(server).json()["choices"] == expected

        waiting, gate.failures = [pool.submit(post, server) for _ in range(6)], math.inf
        wait_until(lambda: unfinished(server) == engines.BATCH + 2)
        gate.open()
        assert [future.result().status_code for future in waiting] == [503] * 6
        assert server.http.get("/health").status_code == post(server).status_code == 503


def test_the_command_listens_on_loopback_logs_no_prompt_and_drains(engine_folder):
    command = [
        sys.executable,
        "-m",
        "redraft",
        "serve",
        engine_folder,
        "--port",
        "0",
        "--name",
        "m",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | {"REDRAFT_API_KEY": "k"}, **pipes) as child:
        try:
            line = next(line for line in child.stdout if "Serving" in line)
            url = re.fullmatch(r"Serving m at (http://127\.0\.0\.1:\d+)/v1\n", line)[1]
            create, fields = (
                client_of(url, "k").completions.create,
                {"model": "m", "prompt": "PRIVATE"},
            )
            with pytest.raises(openai.BadRequestError):
                create(**fields, n=0)
            stream = create(
                **fields, n=24, max_tokens=50, stream=True, extra_body={"ignore_eos": True}
            )
            with socket.create_connection(("127.0.0.1", int(url.split(":")[-1]))) as stalled:
                stalled.sendall(
                    b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer k\r\n"
                    b"Content-Length: 100\r\nExpect: 100-continue\r\n\r\n{"
                )
                assert b"100 Continue" in stalled.recv(100)  # so the route is waiting for the rest
                child.send_signal(signal.SIGTERM)
                assert sum(event.choices[0].finish_reason == "length" for event in stream) == 24
                assert (child.wait(60), child.stdout.read()) == (0, "")
                assert b"The server is stopping" in stalled.recv(1000)
        finally:
            child.kill()


def test_the_command_refuses_what_it_cannot_serve(model, engine_folder, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refusal = redraft_command("serve", engine_folder, "--port", taken.getsockname()[1])
    assert refusal.status == 2 and "Choose another --host or --port" in refusal.err
    engines.engine_for(model, tmp_path, "torch", tokenizer=False)
    assert "no tokenizer" in redraft_command("serve", tmp_path / "engine", "--port", 0).err
    monkeypatch.setenv("REDRAFT_API_KEY", " ")
    assert "is empty" in redraft_command("serve", engine_folder, "--port", 0).err
