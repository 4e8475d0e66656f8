"""A real server on the loopback address, in a thread of the test's own process."""

import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from redraft.server.model import ServedModel
from redraft.server.options import ServeOptions
from redraft.server.serve import listen, make_server
from tests.support import engines

NAME = "tiny"


@contextmanager
def serving(engine, api_key=None, max_queue=64, defaults=(), **options):
    model = ServedModel(engines.core_of(engine), NAME, dict(defaults))
    server = make_server(model, api_key, ServeOptions(max_queue=max_queue, **options))
    with running(server, api_key) as connected:
        yield connected


@contextmanager
def running(server, api_key=None):
    """Run a uvicorn server, and yield its clients."""
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with clients(port, api_key, uvicorn=server, thread=thread) as connected:
                yield connected
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def clients(port, api_key=None, **more):
    url = f"http://127.0.0.1:{port}"
    with httpx2.Client(base_url=url, trust_env=False, timeout=60) as http:
        yield SimpleNamespace(port=port, http=http, client=client_of(url, api_key), **more)


class Gate:
    """Holds the engine before each launch, until the test lets it through."""

    def __init__(self, engine):
        executor = engines.executor_of(engine)
        self._launch, executor.launch = executor.launch, self.launch
        self.passes, self.launches, self.failures = threading.Semaphore(0), 0, 0

    def launch(self, *call):
        assert self.passes.acquire(timeout=60)
        self.launches += 1
        if self.failures:
            self.failures -= 1
            raise RuntimeError("the device is lost")
        self._launch(*call)

    def open(self):
        self.passes.release(10_000)


def client_of(url, api_key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, http_client=direct
    )


def anthropic_client(server, api_key="none"):
    import anthropic  # which takes a second, and most tests do without it

    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=api_key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    )


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    totals = defaultdict(float)  # over any replicas
    for sample in (sample for family in families for sample in family.samples):
        labels = (value for label, value in sample.labels.items() if label != "replica")
        totals[" ".join([sample.name.removeprefix("redraft_"), *labels])] += sample.value
    return dict(totals)


def is_alive(process):
    """In a container an orphan may stay a zombie for good."""
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def unfinished(server):
    found = metrics(server)
    return found["requests_running"] + found["requests_waiting"]
