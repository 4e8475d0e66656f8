"""The replicas' front and a replica in this process, with a stand-in for Ray between them."""

import json
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import uvicorn

from redraft import RedraftError
from redraft.server.options import ServeOptions
from redraft.server.replicas import application
from redraft.server.replicas.conversations import conversation_key
from tests.server.test_api import (  # noqa: F401 (pytest runs them again, on this file's server)
    test_a_bad_field_gets_a_400_that_names_it,
    test_a_chat_whole_and_streamed,
    test_a_message_of_anthropics_is_the_chats_answer,
    test_bodies,
    test_completions_with_several_prompts_samples_and_echo,
    test_logprobs,
    test_models_health_and_metrics,
)
from tests.support import engines
from tests.support.cli import redraft_command
from tests.support.request_fields import MESSAGES, RESPONSES, TEXT
from tests.support.server import NAME, running
from tests.support.text import say


class StandInHandle:
    """What the front uses of Ray's handle of a deployment."""

    app_name = deployment_name = "replicas"

    def __init__(self, replica):
        self.replica = replica
        self.running = 1
        self.session_ids = []
        self.error = None  # raised in the place of a reply's parts, after `parts_before_error`
        self.parts_before_error = 0

    def options(self, stream, session_id):
        self.session_ids.append(session_id)
        return SimpleNamespace(answer=SimpleNamespace(remote=lambda call: StandInReply(self, call)))

    def broadcast(self, method):
        async def results_async(return_exceptions):
            return [await getattr(self.replica, method)(), RuntimeError("a replica that has died")]

        return SimpleNamespace(results_async=results_async)

    def status(self):
        deployment = SimpleNamespace(replica_states={"RUNNING": self.running})
        app = SimpleNamespace(deployments={self.deployment_name: deployment})
        return SimpleNamespace(applications={self.app_name: app})


class StandInReply:
    def __init__(self, handle, request):
        self._handle = handle
        self._parts = handle.replica.answer(request)
        self._count = 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self._handle.error and self._count == self._handle.parts_before_error:
            await self._parts.aclose()
            raise self._handle.error
        self._count += 1
        return await anext(self._parts)

    def cancel(self):
        pass


@pytest.fixture(scope="module")
def folder(checkpoint, drafter, tmp_path_factory):
    out = tmp_path_factory.mktemp("front") / "engine"
    return engines.build(checkpoint, out, "torch", drafter, kv_cache="paged")


@pytest.fixture(scope="module")
def ray():
    """Ray's library, which is slow to import, with no way to start a Ray or to seek an address."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # from pydantic
        import ray.serve

    with pytest.MonkeyPatch.context() as patch:
        for name in ("ray.init", "ray.util.get_node_ip_address"):
            patch.setattr(name, lambda *args, **kwargs: pytest.fail("Ray was called"))
        yield ray


@pytest.fixture(scope="module")
def handle(ray, folder):
    from redraft.server.replicas import replica

    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="only"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replica, "bind_grpc_to_node_address", lambda: None)
        handle = StandInHandle(replica.Replica(folder, ServeOptions(name=NAME)))
        patch.setattr(ray.serve, "status", handle.status)
        patch.setattr(ray.serve, "get_replica_context", lambda: context)
        yield handle
        handle.replica._engine_loop.stop()


@contextmanager
def front_of(handle, api_key=None):
    from redraft.server.replicas.front import make_front

    app = make_front(handle, api_key, ServeOptions())
    config = uvicorn.Config(app, loop="asyncio", ws="none", log_level="warning")
    with running(uvicorn.Server(config), api_key) as server:
        yield server


@pytest.fixture(scope="module")
def server(handle):
    with front_of(handle) as server:
        yield server


def key(**fields):
    return conversation_key(json.dumps(fields).encode())


def test_turns_of_one_conversation_have_one_key():
    first = [say("user", "a")]
    later = [*first, say("assistant", "b"), say("user", "c")]
    assert key(messages=first) == key(messages=later) != key(messages=[say("user", "b")])
    assert key(input="a") == key(input=[*first, {"type": "function_call"}, say("user", "c")])
    marked = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    assert key(messages=[say("user", [marked])]) == key(messages=later)
    assert key(prompt="a" * 200) == key(prompt="a" * 300) != key(prompt="b" * 200)
    assert key(prompt="a", prompt_cache_key="k") == key(input="b", prompt_cache_key="k")
    for body in (b"", b"[]", b"\xff", b'{"messages": [1]}', b'{"prompt": 1}', b"[" * 10**5):
        assert conversation_key(body) is None


def test_the_router_is_given_the_conversations_key(server, handle):
    server.http.post(TEXT, json={"prompt": "a", "max_tokens": 1}).raise_for_status()
    server.http.get("/v1/models").raise_for_status()
    assert handle.session_ids[-2:] == [key(prompt="a"), ""]


def test_the_front_checks_the_api_key(handle):
    with front_of(handle, "key") as server:
        assert server.http.get("/v1/models").status_code == 401
        assert server.client.models.retrieve(NAME).id == NAME
        assert server.http.get("/v1/models", headers={"x-api-key": "key"}).status_code == 200
        refused = server.http.post(MESSAGES, headers={"x-api-key": "other"})
        assert refused.json()["error"]["type"] == "authentication_error"
        assert server.http.get("/docs").status_code == server.http.get("/health").status_code == 200


def test_health_needs_a_running_replica(server, handle, monkeypatch):
    monkeypatch.setattr(handle, "running", 0)
    assert server.http.get("/health").status_code == 503


def test_a_full_queue_in_ray_gets_a_429(server, handle, ray, monkeypatch):
    monkeypatch.setattr(handle, "error", ray.serve.exceptions.BackPressureError(128, 128))
    refused = server.http.post(TEXT, json={"prompt": "a"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert refused.headers["Retry-After"] == "1"


def test_a_lost_replica_gets_a_503_or_ends_its_stream_with_an_error(
    server, handle, ray, monkeypatch
):
    monkeypatch.setattr(handle, "error", ray.exceptions.RayError())
    whole = server.http.post(TEXT, json={"prompt": "a"})
    assert whole.status_code == 503 and "replica" in whole.json()["error"]["message"]

    monkeypatch.setattr(handle, "parts_before_error", 1)
    completion = server.http.post(TEXT, json={"prompt": "a", "stream": True})
    assert json.loads(completion.text.split("data: ")[-1]) == whole.json()
    response = server.http.post(RESPONSES, json={"input": "a", "stream": True})
    event = json.loads(response.text.split("event: error\ndata: ")[1])
    assert (event["type"], event["error"]) == ("error", whole.json()["error"])
    message = server.http.post(MESSAGES, json={"messages": [say("user", "a")], "stream": True})
    event = json.loads(message.text.split("event: error\ndata: ")[1])
    assert event["error"] == {"type": "api_error", "message": whole.json()["error"]["message"]}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({"replica": "2"}, "replica: Extra"), ({"replicas": "3", "max_replicas": "2"}, "below")],
)
def test_the_application_for_a_cluster_refuses_wrong_arguments(ray, folder, arguments, words):
    with pytest.raises(RedraftError, match=words):
        application({"folder": str(folder), **arguments})


def test_a_replica_reserves_what_all_its_ranks_need(ray):
    from redraft.server.replicas import deployment

    manifest = SimpleNamespace(ranks=2, max_batch_size=8)
    on_gpu = deployment.ReplicaResources(min_replicas=1, max_replicas=3, cores=4, on_gpu=True)
    assert deployment._placement_settings(on_gpu, manifest) == {
        "ray_actor_options": {"num_cpus": 4, "num_gpus": 2},
        "placement_group_bundles": [{"CPU": 4, "GPU": 2}],
    }
    assert deployment._scaling_settings(on_gpu, manifest) == {
        "autoscaling_config": {"min_replicas": 1, "max_replicas": 3, "target_ongoing_requests": 8}
    }
    on_cpu = deployment._placement_settings(on_gpu._replace(on_gpu=False), manifest)
    assert on_cpu["placement_group_bundles"] == [{"CPU": 4}]
    assert on_cpu["ray_actor_options"]["runtime_env"] == {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}


def test_mistakes_are_refused_before_ray_starts(ray, folder):
    refused = redraft_command("serve", folder, "--replicas", 2, "--port", 0, "--max-queue", 0)
    assert refused.status == 2 and "--max-queue must be above 0" in refused.err
