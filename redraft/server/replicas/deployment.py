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
from redraft.server.model import check_servable
from redraft.server.options import ServeOptions, api_key_from_environment
from redraft.server.replicas.front import make_front
from redraft.server.replicas.replica import Replica, bind_grpc_to_node_address

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
# A replica takes this many batches of requests. With fewer, more would overflow to a replica that
# lacks their prefix. With more, they would wait here while another replica was idle.
_BATCHES_PER_REPLICA = 2
_HEALTH_CHECK_SECONDS = 2


class ReplicaResources(NamedTuple):
    min_replicas: int
    max_replicas: int
    cores: int  # for each replica
    on_gpu: bool  # whether each rank of each replica takes a GPU


def runs_on_gpu(manifest: Manifest) -> bool:
    backend = manifest.backend
    if not backend.runs_on_cpu:
        return True
    return backend.runs_on_gpu and backends.gpu_capability() is not None


def replica_deployment(folder: Path, resources: ReplicaResources, options: ServeOptions) -> Any:
    """Return the replicas, bound to their arguments, as an application that Ray Serve can run."""
    manifest = Manifest.read(folder)
    deployment = serve.deployment(
        Replica,
        **_scaling_settings(resources, manifest),
        **_placement_settings(resources, manifest),
        max_ongoing_requests=_BATCHES_PER_REPLICA * manifest.max_batch_size,
        max_queued_requests=options.max_queue,
        request_router_config={"request_router_class": _ROUTER},
        health_check_period_s=_HEALTH_CHECK_SECONDS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=2,
        logging_config={"enable_access_log": False},
    )
    return deployment.bind(folder.absolute(), options)


def _scaling_settings(resources: ReplicaResources, manifest: Manifest) -> dict[str, Any]:
    """Ask for a fixed number of replicas, or for as many as keep one full batch on each."""
    if resources.max_replicas == resources.min_replicas:
        return {"num_replicas": resources.min_replicas}
    autoscaling = {
        "min_replicas": resources.min_replicas,
        "max_replicas": resources.max_replicas,
        "target_ongoing_requests": manifest.max_batch_size,
    }
    return {"autoscaling_config": autoscaling}


def _placement_settings(resources: ReplicaResources, manifest: Manifest) -> dict[str, Any]:
    """Reserve each replica's cores and GPUs."""
    actor: dict[str, Any] = {"num_cpus": resources.cores, "num_gpus": 0}
    bundle = {"CPU": resources.cores}
    if resources.on_gpu:
        actor["num_gpus"] = manifest.ranks
        bundle["GPU"] = manifest.ranks
    else:
        # Hide the GPUs, or the torch back end would take one that Ray has not reserved for it.
        actor["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}
    settings: dict[str, Any] = {"ray_actor_options": actor}
    if manifest.ranks > 1:
        # All the ranks share one bundle, since the first starts the others on its own machine.
        settings["placement_group_bundles"] = [bundle]
    return settings


@serve.ingress()
class Front:
    """On a cluster, Ray's own proxy takes the connections and passes them to this app."""

    def __init__(self, replicas: DeploymentHandle[Any], options: ServeOptions) -> None:
        bind_grpc_to_node_address()
        self._replicas = replicas
        self._options = options

    def __serve_build_asgi_app__(self) -> FastAPI:
        return make_front(self._replicas, api_key_from_environment(), self._options)


class _ClusterArguments(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    folder: str
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    cores: PositiveInt = 1
    gpu: bool | None = None
    name: str | None = None
    max_queue: PositiveInt = ServeOptions.max_queue
    generation_config: Literal["openai", "model"] | None = None
    chat_template: str | None = None
    allowed_origins: str = ""
    access_log: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None

    def serve_options(self) -> ServeOptions:
        template = self.chat_template
        if template:
            template = user_path(template).read_text("utf-8-sig")
        config = self.generation_config
        return ServeOptions(
            name=self.name,
            max_queue=self.max_queue,
            use_model_defaults=None if config is None else config == "model",
            chat_template=template,
            origins=self.allowed_origins.replace(",", " ").split(),
            access_log=self.access_log,
            tool_call_parser=self.tool_call_parser,
            reasoning_parser=self.reasoning_parser,
        )


def cluster_application(raw_arguments: dict[str, Any]) -> Any:
    """Return the front and its replicas, from the arguments of `serve run`."""
    arguments = _parse_arguments(raw_arguments)
    max_replicas = arguments.max_replicas or arguments.replicas
    if max_replicas < arguments.replicas:
        raise OptionError(
            f"max_replicas is {max_replicas}, below replicas ({arguments.replicas}). Raise it."
        )
    options = arguments.serve_options()
    folder = user_path(arguments.folder)
    check_servable(folder, options, Reporter())

    manifest = Manifest.read(folder)
    backend = manifest.backend
    on_gpu = runs_on_gpu(manifest) if arguments.gpu is None else arguments.gpu
    if not (backend.runs_on_gpu if on_gpu else backend.runs_on_cpu):
        raise OptionError(f"gpu cannot be {on_gpu} for an engine of {backend.name}. Drop it.")
    resources = ReplicaResources(
        min_replicas=arguments.replicas,
        max_replicas=max_replicas,
        cores=arguments.cores,
        on_gpu=on_gpu,
    )
    front = serve.deployment(
        Front,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=options.max_queue + max_replicas * SPARE_CONNECTIONS,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"enable_access_log": False},
    )
    return front.bind(replica_deployment(folder, resources, options), options)


def _parse_arguments(raw_arguments: dict[str, Any]) -> _ClusterArguments:
    try:
        return _ClusterArguments(**raw_arguments)
    except ValidationError as cause:
        error = cause.errors()[0]
        names = ", ".join(_ClusterArguments.model_fields)
        raise OptionError(
            f"{error['loc'][0]}: {error['msg']}. The arguments are {names}."
        ) from None
