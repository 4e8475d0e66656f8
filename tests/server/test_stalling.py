"""Clients that stall: what they can hold, for how long, and that they do not hold up an exit."""

import gc
import json
import resource
import select
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse

import pytest

from redraft.server import app
from redraft.server.http import body_limits, connections
from tests.support import engines
from tests.support.cli import redraft_command
from tests.support.server import Gate, metrics, serving, unfinished, wait_until

TEXT = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2}
LARGE = SHORT | {"user": "u" * 3_900_000}
WORDY = {"prompt": "a", "n": 8, "max_tokens": 60, "logprobs": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return engines.build(checkpoint, tmp_path_factory.mktemp("built") / "engine", "torch")


@pytest.fixture
def engine(folder, monkeypatch, capfd, caplog):
    monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.01)
    for name in ("SEND_SECONDS", "READ_SECONDS"):  # so that only the limit on trial can act
        monkeypatch.setattr(connections, name, 600)
    with engines.open_engine(folder, "torch") as engine:
        yield engine
    assert "Traceback" not in capfd.readouterr().err  # uvicorn's log
    assert not any(record.exc_info for record in caplog.get_records("call"))


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def connect(server, sent=b""):
            client = stack.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.settimeout(60)
            client.connect(("127.0.0.1", server.port))
            client.sendall(sent)
            return client

        yield connect


@pytest.fixture
def held(monkeypatch):
    """The bytes of bodies that the server holds."""
    reader = body_limits.BodyReader()
    monkeypatch.setattr(app, "BodyReader", lambda: reader)
    return lambda: reader.held_bytes


def head(length):
    return f"POST {TEXT} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


def request(fields):
    return head(len(body := json.dumps(fields).encode())) + body


def reply_to(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, response.read()


def open_connections(server):
    return list(server.uvicorn.server_state.connections)


def test_stalled_uploads_hold_bounded_memory_and_shut_no_small_request_out(engine, connect, held):
    most_of_it = request(LARGE)[:-10]
    with serving(engine) as server:
        tracemalloc.start()
        try:
            clients = [connect(server, most_of_it) for _ in range(200)]
            wait_until(lambda: len(select.select(clients, [], [], 0)[0]) >= 200 - 16)
            kept, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        in_passing = 200 * 2 * 256 * 1024  # each socket's last two reads, on their way to the route
        assert body_limits.MAX_HELD_BYTES / 2 < peak < body_limits.MAX_HELD_BYTES + in_passing
        assert kept < 1.5 * body_limits.MAX_HELD_BYTES
        assert reply_to(select.select(clients, [], [], 0)[0][0])[0] == 429
        assert server.http.post(TEXT, json=SHORT).status_code == 200
        for client in clients:
            client.close()
        wait_until(lambda: held() == 0)
        assert server.http.post(TEXT, json=LARGE).status_code == 200


def test_a_small_body_is_taken_when_there_is_no_room_for_a_large_one(engine, monkeypatch):
    monkeypatch.setattr(body_limits, "MAX_HELD_BYTES", 0)
    with serving(engine) as server:
        small = body_limits.SMALL_BODY_BYTES
        for size, status in ((small, 200), (small + 1, 429)):
            response = server.http.post(TEXT, content=json.dumps(SHORT).ljust(size))
            assert response.status_code == status
        assert response.headers["Retry-After"]


def test_a_body_is_not_kept_once_it_is_queued_or_refused(engine, connect):
    gate = Gate(engine)
    taken, refused = request(LARGE), request(LARGE | {"n": 0})
    with serving(engine) as server:
        gc.disable()
        tracemalloc.start()
        try:
            assert {reply_to(connect(server, refused))[0] for _ in range(10)} == {400}
            clients = [connect(server, taken) for _ in range(10)]
            wait_until(lambda: metrics(server)["requests_waiting"] == 9)
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
            gate.open()
        assert kept < 3 * len(taken) and {reply_to(client)[0] for client in clients} == {200}


def test_large_bodies_are_parsed_one_at_a_time(engine, connect, held, monkeypatch):
    parsing, go_on, sent = [], threading.Event(), request(LARGE)

    def parse(body, *arguments, parse=app.parse_completion_request, **options):
        if len(body) > body_limits.SMALL_BODY_BYTES:
            parsing.append(len(body))
            assert go_on.wait(60)
        return parse(body, *arguments, **options)

    monkeypatch.setattr(app, "parse_completion_request", parse)
    with serving(engine) as server:
        clients = [connect(server, sent) for _ in range(3)]
        wait_until(lambda: parsing and held() == 3 * parsing[0])
        status, at_once = server.http.post(TEXT, json=SHORT).status_code, len(parsing)
        go_on.set()
        assert (status, at_once, {reply_to(client)[0] for client in clients}) == (200, 1, {200})


def test_a_request_that_never_arrives_is_timed_out(engine, connect, held, monkeypatch):
    with serving(engine) as server:
        unfinished = [connect(server, sent) for sent in (b"", head(9)[:-9], head(100) + b"{")]
        second = connect(server, request(SHORT))
        assert reply_to(second)[0] == 200
        second.sendall(b"POST")
        monkeypatch.setattr(connections, "SEND_SECONDS", 0.5)
        for client in (*unfinished, second):
            status, body = reply_to(client)
            assert status == 408 and "to arrive" in json.loads(body)["error"]["message"]
        wait_until(lambda: not open_connections(server) and held() == 0)


@pytest.mark.parametrize("length", [3_000_000, 10**12], ids=["taken", "refused"])
def test_a_trickle_does_not_put_the_time_out_off(engine, connect, monkeypatch, length):
    monkeypatch.setattr(connections, "SEND_SECONDS", 0.2)
    with serving(engine) as server, pytest.raises(ConnectionError):
        client = connect(server, head(length))
        wait_until(lambda: client.sendall(b" "))


def test_waiting_for_the_engine_is_not_stalling(engine, connect, monkeypatch):
    gate = Gate(engine)
    with serving(engine) as server:
        clients = [connect(server, request(SHORT | {"stream": s})) for s in (False, True)]
        wait_until(lambda: unfinished(server) == 2)
        for name in ("SEND_SECONDS", "READ_SECONDS"):
            monkeypatch.setattr(connections, name, 0.1)
        assert reply_to(connect(server))[0] == 408
        gate.open()
        assert [reply_to(client)[0] for client in clients] == [200, 200]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped(engine, connect, monkeypatch, stream):
    with serving(engine) as server:
        client = connect(server)
        wait_until(lambda: open_connections(server))
        transport = open_connections(server)[0].transport
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        client.sendall(request(WORDY | {"stream": stream}))
        wait_until(transport.get_write_buffer_size)
        monkeypatch.setattr(connections, "READ_SECONDS", 0.1)
        wait_until(lambda: not open_connections(server))
        wait_until(lambda: not engines.core_of(engine).stats().busy)
        wait_until(lambda: not server.uvicorn.server_state.tasks)


def test_at_the_limit_of_connections_the_longest_idle_gives_way(engine, connect, monkeypatch):
    monkeypatch.setattr(connections, "SPARE_CONNECTIONS", 2)
    gate, most = Gate(engine), engines.BATCH + 2
    with serving(engine, max_queue=0) as server:
        served = connect(server, request(SHORT))
        wait_until(lambda: engines.core_of(engine).stats().busy)
        idle = [connect(server) for _ in range(most + 3)]
        assert [reply_to(client)[0] for client in idle[:4]] == [503] * 4
        assert server.http.get("/health").status_code == 200
        gate.open()
        assert reply_to(served)[0] == 200 and len(open_connections(server)) == most


def test_the_command_asks_for_all_the_sockets_that_it_may_have(folder, monkeypatch):
    monkeypatch.setattr("uvicorn.Server.run", lambda server, sockets: None)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most - 1, most))
    assert redraft_command("serve", folder, "--port", 0).status == 0
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (most, most)


def test_what_is_not_http_gets_a_400(engine, connect):
    chunked = b"POST /nowhere HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"
    with serving(engine) as server:
        for sent in (b"hello\r\n\r\n", head(-1), chunked + b"z\r\n", b"GET /" + b"a" * 16_384):
            status, body = reply_to(connect(server, sent))
            assert status == 400 and "HTTP" in json.loads(body)["error"]["message"]
        answered = connect(server, chunked)
        assert reply_to(answered)[0] == 404
        answered.sendall(b"z\r\n")
        with suppress(ConnectionError):
            assert answered.recv(1) == b""


def test_an_exit_waits_for_real_requests_alone(engine, connect, held, monkeypatch):
    gate, late = Gate(engine), request(SHORT)
    monkeypatch.setattr(connections, "STOPPING_SEND_SECONDS", 600)
    with serving(engine) as server, ThreadPoolExecutor(1) as pool:
        real = pool.submit(server.http.post, TEXT, json=SHORT)
        wait_until(lambda: engines.core_of(engine).stats().busy)
        stalled, arriving = connect(server, head(100) + b"{"), connect(server, head(len(late)))
        idle = connect(server, b"POST")
        wait_until(lambda: held() == 1 and len(open_connections(server)) == 4)
        wait_until(lambda: len(server.uvicorn.server_state.tasks) == 3)
        server.uvicorn.should_exit = True
        assert idle.recv(1) == b""
        arriving.sendall(json.dumps(SHORT).ljust(len(late)).encode())
        wait_until(lambda: len(engines.core_of(engine)._arrivals) == 1)
        monkeypatch.setattr(connections, "STOPPING_SEND_SECONDS", 0)
        assert reply_to(stalled)[0] == 503 and server.thread.is_alive()
        gate.open()
        assert real.result().status_code == reply_to(arriving)[0] == 200
        wait_until(lambda: not server.thread.is_alive())


def test_a_request_that_outlasts_the_drain_gets_a_503(engine, connect, monkeypatch):
    gate = Gate(engine)
    with serving(engine) as server:
        client = connect(server, request(SHORT))
        wait_until(lambda: engines.core_of(engine).stats().busy)
        monkeypatch.setattr(connections, "DRAIN_SECONDS", 0)
        server.uvicorn.should_exit = True
        assert reply_to(client)[0] == 503
        gate.open()
        wait_until(lambda: not server.thread.is_alive())
