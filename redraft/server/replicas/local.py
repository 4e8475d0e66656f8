"""`redraft serve --replicas`: a Ray of its own, on this machine, that contacts no other."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from fastapi import FastAPI

from redraft.errors import BackendError, EngineError, OptionError
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.distributed.torchrun import launched_rank
from redraft.runtime.worker.cores import usable_cores
from redraft.runtime.worker.group import LOOPBACK
from redraft.server.model import check_servable
from redraft.server.options import ServeOptions

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # This acts on any system. Without it, Ray takes the address that leads to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",  # or any user of the machine could run code through Ray
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
}
_OBJECT_STORE_BYTES = 500_000_000  # for the bodies in the queue. Ray would take 30% of the memory
# A busy Ray warns of every slow probe, and of every request that gets a 429.
_ROUTINE_WARNINGS = ("Failed to get queue length", "Request dropped due to backpressure")


@contextmanager
def running_replicas(
    folder: Path, count: int, api_key: str | None, options: ServeOptions, reporter: Reporter
) -> Iterator[FastAPI]:
    """Start Ray and the replicas. Yield their front, which takes the place of Ray's own proxy."""
    if launched_rank() is not None:
        raise OptionError("With --replicas, Ray starts the processes. Do not use torchrun too.")
    if not options.max_queue:
        raise OptionError("Every call passes through Ray's queue, so --max-queue must be above 0.")
    check_servable(folder, options, reporter)
    manifest = Manifest.read(folder)
    cores_per_replica = max(usable_cores() // count, 1)
    with private_ray(count * cores_per_replica):
        # These import Ray, which must come after `private_ray` has set its environment.
        from ray import serve

        from redraft.server.replicas.deployment import (
            ReplicaResources,
            replica_deployment,
            runs_on_gpu,
        )
        from redraft.server.replicas.front import make_front

        on_gpu = runs_on_gpu(manifest)
        gpus_needed = count * manifest.ranks if on_gpu else 0
        if gpus_needed > torch.cuda.device_count():
            raise BackendError(
                f"{count} replicas of {folder} need {gpus_needed} GPUs, and torch finds "
                f"{torch.cuda.device_count()}. Lower --replicas."
            )
        resources = ReplicaResources(
            min_replicas=count, max_replicas=count, cores=cores_per_replica, on_gpu=on_gpu
        )
        with reporter.task(f"Loading {folder} into {count} replicas"):
            serve.start(proxy_location="Disabled")
            try:
                deployment = replica_deployment(folder, resources, options)
                replicas = serve.run(deployment, route_prefix=None)
            except RuntimeError as cause:
                raise EngineError(f"A replica could not start. {_reason_in(cause)}") from cause
        yield make_front(replicas, api_key, options)


@contextmanager
def private_ray(cores: int) -> Iterator[None]:
    """Run a Ray that listens on the loopback address alone, and requires a random token."""
    if "ray" in sys.modules:
        raise BackendError("Ray reads its settings when it is imported, so import it after this.")
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray

    logging.getLogger("ray.serve").addFilter(_is_worth_logging)
    with _without_api_server():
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
def _without_api_server() -> Iterator[None]:
    """Keep `ray.init` from starting Ray's API server, which Serve does not need.

    That server asks three clouds' metadata addresses where it runs, even with usage reports and
    the dashboard off, and no setting stops it.
    """
    from ray._private.node import Node

    node_class: Any = Node
    start_api_server = node_class.start_api_server
    node_class.start_api_server = lambda *args, **kwargs: None
    try:
        yield
    finally:
        node_class.start_api_server = start_api_server


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING and not str(record.msg).startswith(_ROUTINE_WARNINGS)


def _reason_in(failure: RuntimeError) -> str:
    """Ray's error holds a replica's whole traceback. Of a redraft error, return the message."""
    text = str(failure)
    if "redraft.errors." in text:
        class_and_message = text.rpartition("redraft.errors.")[2]
        text = class_and_message.partition(": ")[2]
    return text.strip()
