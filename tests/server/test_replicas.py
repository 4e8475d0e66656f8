"""Two real Ray Serve replicas, which all the tests share because they take long to start.

test_front.py tests what needs no Ray.
"""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from itertools import count

import httpx2
import openai
import psutil
import pytest

from tests.server import test_api
from tests.support import engines
from tests.support.replicas import guarded, replicas_of, replicated
from tests.support.server import NAME, metrics, wait_until
from tests.support.text import say

CHOICES = 60  # so that a call takes seconds
LONG = {
    "model": NAME,
    "prompt": "a",
    "n": CHOICES,
    "max_tokens": 60,
    "extra_body": {"ignore_eos": True},
}

pytestmark = pytest.mark.slow  # test_front.py tests the front without a running Ray


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("replicas")
    engines.engine_for(model, scratch, "onnxruntime", chunk=16, kv_cache="paged").close()
    with replicated(scratch / "engine", scratch, 2, "--access-log") as server:
        yield server


def test_the_api_is_that_of_a_single_server(server, model):
    test_api.test_a_chat_whole_and_streamed(server, model)
    test_api.test_many_users_get_the_text_that_each_would_alone(server, model)
    test_api.test_a_message_of_anthropics_is_the_chats_answer(server)
    test_api.test_models_health_and_metrics(server)
    assert server.http.post("/v1/completions", json={}).json()["error"]["param"] == "prompt"


def read_by_each(server):
    found = re.findall(
        r'prompt_tokens_total{replica="(.*)"} (.*)', server.http.get("/metrics").text
    )
    return {replica: float(tokens) for replica, tokens in found}


def test_every_process_keeps_to_the_loopback_address(server):
    for process in (server.process, *server.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            assert "dashboard.py" not in " ".join(process.cmdline())  # which probes for its cloud
            ends = [end for link in process.net_connections() for end in (link.laddr, link.raddr)]
            hosts = {end.ip.removeprefix("::ffff:") for end in ends if end}
            assert hosts <= {"127.0.0.1"}, process.cmdline()


def test_a_follow_up_goes_to_the_replica_that_has_its_prefix(server):
    for user in range(12):
        opening = [say("user", f"{user:02} asks this of the model")]
        follow_up = [*opening, say("assistant", "b"), say("user", "c")]
        test_api.chat(server, messages=opening)
        usage = test_api.chat(server, messages=follow_up).usage
        assert usage.prompt_tokens_details.cached_tokens == 16
    assert len(served := read_by_each(server)) == 2 and all(served.values())


def test_the_access_log_has_no_query_or_prompt(server):
    test_api.chat(server, messages=[say("user", "Ann asks this")])
    server.http.get("/v1/models?key=secret")
    wait_until(lambda: '"/v1/models"' in server.log.read_text().splitlines()[-1])
    line = json.loads((log := server.log.read_text()).splitlines()[-1])
    assert (line["client"], line["method"], line["status"]) == ("127.0.0.1", "GET", 200)
    assert all(line.startswith(("Loading", "Serving", "{")) for line in log.splitlines())
    assert "secret" not in log and "asks this" not in log


def test_a_client_that_leaves_cancels_its_request(server):
    with server.client.completions.create(**LONG, stream=True) as stream:
        next(stream)
    wait_until(lambda: metrics(server).get("requests_total cancelled", 0) > CHOICES / 2)
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(**LONG, timeout=0.3)
    wait_until(lambda: metrics(server)["requests_total cancelled"] > CHOICES)


def test_a_full_queue(server):
    """Two stopped replicas take nothing, so Ray refuses what is past its queue of 128, and
    past the 16 calls that it may have sent them."""
    for replica in (replicas := replicas_of(server)):
        replica.suspend()
    with (
        ThreadPoolExecutor(160) as pool,
        httpx2.Client(trust_env=False, timeout=60, limits=httpx2.Limits()) as http,
    ):
        calls = [pool.submit(http.get, f"{server.http.base_url}/v1/models") for _ in range(160)]
        try:
            refused = next(as_completed(calls, 20)).result()
        finally:
            for replica in replicas:
                replica.resume()
        assert {call.result().status_code for call in calls} == {200, 429}
    assert (refused.json()["error"]["code"], refused.headers["Retry-After"]) == ("queue_full", "1")


def test_a_replica_that_dies_fails_its_own_requests_and_is_replaced(server):
    def ask(key, **fields):
        extra = {"extra_body": {"ignore_eos": True, "prompt_cache_key": key}}
        return server.client.completions.create(**LONG | extra | fields)

    def outcome(call):
        try:
            return call() and "answered"
        except openai.APIError as error:
            return getattr(error, "status_code", None), "replica" in str(error)

    keys, tried = {}, map(str, count())
    while len(keys) < 2:
        before, _ = read_by_each(server), ask(key := next(tried), n=1, max_tokens=1)
        keys |= {name: key for name, read in read_by_each(server).items() if read > before[name]}
    streams = [ask(key, stream=True) for key in keys.values()]
    with ThreadPoolExecutor() as pool:
        whole = [pool.submit(outcome, partial(ask, key)) for key in keys.values()]
        wait_until(lambda: metrics(server)["requests_waiting"] > 3 * CHOICES)
        replicas_of(server)[0].kill()
        assert {outcome(partial(list, stream)) for stream in streams} == {"answered", (None, True)}
        assert {each.result() for each in whole} == {"answered", (503, True)}
    assert server.http.get("/health").status_code == 200
    assert all(ask(key, n=1).usage.completion_tokens == 60 for key in keys.values())
    wait_until(lambda: read_by_each(server).keys() - keys.keys())


def test_the_application_for_a_cluster_with_two_ranks_and_a_key(model, checkpoint, tmp_path):
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", tp_size=2)
    environment, stray = guarded(tmp_path)
    command = [sys.executable, "-m", "tests.support.cluster"]
    environment |= {"REDRAFT_API_KEY": "key"}
    found = json.loads(subprocess.check_output([*command, folder], env=environment, timeout=400))
    assert found == {
        "text": test_api.text_of(model, [*b"abc"], max_tokens=9, seed=5),
        "without a key": 401,
        "placement groups": [[{"CPU": 2}]],
    }
    assert not stray.read_text()
