"""Several engines behind one port, on Ray Serve. Importing this package does not import Ray."""

from typing import Any


def application(arguments: dict[str, Any]) -> Any:
    """For `serve run redraft.server.replicas:application folder=DIR`, and for KubeRay."""
    from redraft.server.replicas.deployment import cluster_application

    return cluster_application(arguments)
