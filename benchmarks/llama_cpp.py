"""llama.cpp's server as a peer, on the loopback address and on as many threads as we use."""

import json
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from socket import create_server

from benchmarks.llama_cpp_build import check_instruction_sets, compiled_server
from redraft.runtime.worker.cores import usable_cores
from redraft.tools.race import Timing

LOOPBACK = "127.0.0.1"
NGRAMS = ("--spec-type", "ngram-simple")  # the flags of its own speculation
_LISTS_INSTRUCTION_SETS = 4
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, fields):
    headers = {"Content-Type": "application/json"}
    with _DIRECT.open(
        urllib.request.Request(url, json.dumps(fields).encode(), headers), timeout=600
    ) as reply:
        return json.load(reply)


@contextmanager
def server_process(*command):
    """Run a server that takes --host and --port, and yield its URL once it is healthy."""
    with create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    url, quiet = f"http://{LOOPBACK}:{port}", subprocess.DEVNULL
    words = [*map(str, command), "--host", LOOPBACK, "--port", str(port)]
    with subprocess.Popen(words, stdout=quiet, stderr=quiet) as server:
        try:
            while not _is_up(url):
                if server.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} stopped with status {server.returncode}.")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


@contextmanager
def llama_server(model, *flags, users=1):
    """Yield its URL, and the instruction sets that it uses."""
    sizes = ("--threads", usable_cores(), "--ctx-size", 2048 * users, "--parallel", users)
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        logging = ("--log-file", log.name, "--verbosity", _LISTS_INSTRUCTION_SETS)
        with server_process(compiled_server(), "--model", model, *sizes, *logging, *flags) as url:
            yield url, check_instruction_sets(log.read())


def timed_llama(url):
    """By its own clock, so that HTTP costs it nothing."""

    def run(prompt, params):
        greedy = {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True}
        answer = post(
            f"{url}/completion", {"prompt": prompt, "n_predict": params.max_tokens, **greedy}
        )
        tokens, clock = answer["tokens"], answer["timings"]
        steps = len(tokens) - 1 - clock.get("draft_n_accepted", 0)
        return Timing(tokens, steps, clock["prompt_ms"] / 1e3, clock["predicted_ms"] / 1e3)

    return run


def _is_up(url):
    try:
        _DIRECT.open(f"{url}/health", timeout=600).close()
    except OSError:
        return False
    return True
