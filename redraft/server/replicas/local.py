"""`redraft serve --replicas`: a Ray of its own, on this machine, that contacts no other."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from fastapi import FastAPI

from redraft.errors import BackendError, EngineError, OptionError
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.distributed.torchrun import launched_rank
from redraft.runtime.worker.cores import usable_cores
from redraft.runtime.worker.group import LOOPBACK
from redraft.server.options import ServeOptions
from redraft.server.served import check_servable

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, despite its name. Otherwise Ray takes the address that leads to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code through it
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
}
_OBJECT_STORE_BYTES = 500_000_000  # for the bodies in the queue. Ray would take 30% of the memory
_UNDER_LOAD = ("Failed to get queue length", "Request dropped due to backpressure")


def _is_news(record: logging.LogRecord) -> bool:
    """A busy Ray warns of every slow probe, and of every call that gets a 429."""
    return record.levelno >= logging.WARNING and not str(record.msg).startswith(_UNDER_LOAD)


@contextmanager
def private_ray(cores: int) -> Iterator[None]:
    if "ray" in sys.modules:
        raise BackendError("Ray reads its settings when it is imported, so import it after this.")
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    logging.getLogger("ray.serve").addFilter(_is_news)
    # That server asks three clouds' metadata addresses where it runs, even with usage reports and
    # the dashboard off. No setting stops it, and Serve does not need it.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cores,
            num_gpus=torch.cuda.device_count(),
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=LOOPBACK,
        )
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def running_replicas(
    folder: Path, count: int, api_key: str | None, options: ServeOptions, reporter: Reporter
) -> Iterator[FastAPI]:
    """Yield their front, which takes the place of Ray's own proxy."""
    if launched_rank() is not None:
        raise OptionError("With --replicas, Ray starts the processes. Do not use torchrun too.")
    if not options.max_queue:
        raise OptionError("Every call passes through Ray's queue, so --max-queue must be above 0.")
    check_servable(folder, options, reporter)
    manifest, cores = Manifest.read(folder), max(usable_cores() // count, 1)
    with private_ray(count * cores):
        from ray import serve

        from redraft.server.replicas.deployment import Fleet, replicas_of, runs_on_gpu
        from redraft.server.replicas.front import make_front

        fleet = Fleet(count, count, cores, runs_on_gpu(manifest))
        if (needed := fleet.on_gpu * count * manifest.ranks) > torch.cuda.device_count():
            raise BackendError(
                f"{count} replicas of {folder} need {needed} GPUs, and torch finds "
                f"{torch.cuda.device_count()}. Lower --replicas."
            )
        with reporter.task(f"Loading {folder} into {count} replicas"):
            serve.start(proxy_location="Disabled")
            try:
                replicas = serve.run(replicas_of(folder, fleet, options), route_prefix=None)
            except RuntimeError as cause:  # whose text is a replica's whole traceback
                _, found, ours = str(cause).rpartition("redraft.errors.")
                reason = ours.partition(": ")[2] if found else str(cause)
                raise EngineError(f"A replica could not start. {reason.strip()}") from cause
        yield make_front(replicas, api_key, options)
