"""The Ray Serve deployments: the replicas, and on a cluster the front as their ingress."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from fastapi import FastAPI
from pydantic import BaseModel, PositiveInt, ValidationError
from ray import serve
from ray.serve.handle import DeploymentHandle

from redraft import backends
from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.format.paths import user_path
from redraft.progress import Reporter
from redraft.server.http.connections import DRAIN_SECONDS, SPARE_CONNECTIONS
from redraft.server.options import ServeOptions, api_key_from_environment
from redraft.server.replicas.front import make_front
from redraft.server.replicas.replica import Replica, listen_on_the_node_alone
from redraft.server.served import check_servable

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# A replica takes this many batches of calls. A call past that goes to another replica, and so
# away from its prefix; but one that waits here cannot use a replica that falls idle.
_BATCHES = 2
_HEALTH_SECONDS = 2


class Fleet(NamedTuple):
    least: int
    most: int
    cores: int  # of each replica
    on_gpu: bool


def runs_on_gpu(manifest: Manifest) -> bool:
    backend = manifest.recipe.backend
    return backend == "tensorrt" or (backend == "torch" and backends.gpu_capability() is not None)


def replicas_of(folder: Path, fleet: Fleet, options: ServeOptions) -> Any:
    manifest = Manifest.read(folder)
    batch, gpus = manifest.max_batch_size, manifest.ranks * fleet.on_gpu
    sizes: dict[str, Any] = {"num_replicas": fleet.least}
    if fleet.most > fleet.least:
        limits = {"min_replicas": fleet.least, "max_replicas": fleet.most}
        sizes = {"autoscaling_config": {**limits, "target_ongoing_requests": batch}}
    if manifest.ranks > 1:  # in one bundle, since the first rank starts the others on its machine
        sizes["placement_group_bundles"] = [{"CPU": fleet.cores} | ({"GPU": gpus} if gpus else {})]
    actor: dict[str, Any] = {"num_cpus": fleet.cores, "num_gpus": gpus}
    if not gpus:  # or the torch back end would take one that Ray has not reserved for it
        actor["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
    return serve.deployment(
        Replica,
        **sizes,
        ray_actor_options=actor,
        max_ongoing_requests=_BATCHES * batch,
        max_queued_requests=options.max_queue,
        request_router_config={"request_router_class": _ROUTER},
        health_check_period_s=_HEALTH_SECONDS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},
    ).bind(folder.absolute(), options)


@serve.ingress()
class Front:
    def __init__(self, replicas: DeploymentHandle[Any], options: ServeOptions) -> None:
        listen_on_the_node_alone()
        self._replicas, self._options = replicas, options

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_front(self._replicas, api_key_from_environment(), self._options)


class _Arguments(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    folder: str
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    cores: PositiveInt = 1
    gpu: bool | None = None
    name: str | None = None
    max_queue: PositiveInt = ServeOptions.max_queue
    generation_config: Literal["openai", "model"] = "openai"
    chat_template: str | None = None
    allowed_origins: str = ""
    access_log: bool = False


def for_a_cluster(arguments: dict[str, Any]) -> Any:
    try:
        given = _Arguments(**arguments)
    except ValidationError as cause:
        first, known = cause.errors()[0], ", ".join(_Arguments.model_fields)
        raise OptionError(
            f"{first['loc'][0]}: {first['msg']}. The arguments are {known}."
        ) from None
    if (most := given.max_replicas or given.replicas) < given.replicas:
        raise OptionError(f"max_replicas is {most}, below replicas ({given.replicas}). Raise it.")
    template = given.chat_template and user_path(given.chat_template).read_text("utf-8-sig")
    origins = given.allowed_origins.replace(",", " ").split()
    own_defaults, folder = given.generation_config == "model", user_path(given.folder)
    options = ServeOptions(
        given.name, given.max_queue, own_defaults, template, origins, given.access_log
    )
    check_servable(folder, options, Reporter())
    backend = (manifest := Manifest.read(folder)).recipe.backend
    on_gpu = runs_on_gpu(manifest) if given.gpu is None else given.gpu
    if on_gpu != (backend == "tensorrt") and backend != "torch":
        raise OptionError(f"gpu cannot be {on_gpu} for an engine of {backend}. Drop it.")
    front = serve.deployment(
        Front,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=options.max_queue + most * SPARE_CONNECTIONS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    fleet = Fleet(given.replicas, most, given.cores, on_gpu)
    return front.bind(replicas_of(folder, fleet, options), options)
