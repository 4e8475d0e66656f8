"""`redraft serve --replicas`, as a process, with a Ray of its own on the loopback address."""

import os
import re
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.server import NAME, clients, is_alive, wait_until

_HERE = Path(__file__).parent


def guarded(scratch):
    """An environment in which Python's calls to other machines fail, and are listed in a file."""
    paths = os.pathsep.join([str(_HERE / "guard"), str(_HERE.parents[1])])
    (stray := scratch / "stray calls").touch()
    return os.environ | {"PYTHONPATH": paths, "STRAY_CALLS": str(stray)}, stray


@contextmanager
def replicated(folder, scratch, count=2, *flags, **variables):
    environment, stray = guarded(scratch)
    log = scratch / "log"
    words = ("serve", folder, "--replicas", count, "--port", 0, "--name", NAME, *flags)
    with log.open("w") as file:
        command = [sys.executable, "-m", "redraft", *map(str, words)]
        process = psutil.Popen(command, stderr=file, env=environment | variables)
    try:
        while not (address := re.search(r"http://127.0.0.1:(\d+)/v1", log.read_text())):
            with suppress(psutil.TimeoutExpired):
                raise AssertionError(f"Status {process.wait(0.2)}: {log.read_text()}")
        key = variables.get("REDRAFT_API_KEY")
        with clients(int(address[1]), key, process=process, log=log) as server:
            yield server
    finally:
        if process.is_running():
            family = process.children(recursive=True)
            process.terminate()
            assert process.wait(120) == 0, log.read_text()
            wait_until(lambda: not any(map(is_alive, family)))
    assert not stray.read_text()


def replicas_of(server):
    """Their processes."""
    replicas = []
    for child in server.process.children(recursive=True):
        with suppress(psutil.Error):
            if "ServeReplica" in " ".join(child.cmdline()):
                replicas.append(child)
    return replicas
