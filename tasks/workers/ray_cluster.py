"""The connection to a Ray cluster: the one that the recipe names, or one that is started on this machine."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import Any

from ...configs.cluster import Cluster
from ...configs.errors import UserError
from ...configs.installing import install_extra
from ...configs.recipe import Recipe
from ...trainer.protocol.requests import Job

_REACH_SECONDS = 10


def check_installed(cluster: Cluster) -> None:
    needed = ["ray", "prefect_ray", *(["pandas"] if cluster.launcher == "ray" else [])]  # Ray Train's own
    if not all(map(importlib.util.find_spec, needed)):
        setting = 'launcher = "ray"' if cluster.launcher == "ray" else "ray"
        raise UserError(f"cluster.{setting} needs: {install_extra('ray')}")


def ray_address(cluster: Cluster) -> str | None:
    """None for a cluster that has yet to be started here."""
    return cluster.ray or os.environ.get("RAY_ADDRESS")


def _unreachable(address: str | None) -> UserError:
    return UserError(
        f"cluster.ray: no Ray cluster answers at {address}. Start one with `ray start --head`, "
        "or correct the address."
    )


def _check_reachable(address: str) -> None:
    """Ray would try for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), _REACH_SECONDS).close()
        except OSError:
            raise _unreachable(address) from None


@contextlib.contextmanager
def connected(cluster: Cluster) -> Iterator[Any]:
    """Yields the `ray` module. Leaving ends all that was started on the cluster."""
    check_installed(cluster)
    import ray

    if ray.is_initialized():  # by the program that calls Safelight
        yield ray
        return
    options: dict[str, Any] = {"logging_level": "ERROR", "log_to_driver": False}
    if address := ray_address(cluster):
        _check_reachable(address)
    else:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        cpus = max(os.cpu_count() or 1, cluster.size)
        options |= {"num_cpus": cpus, "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        connection = ray.init(address or "local", **options)
    except ConnectionError:
        raise _unreachable(address) from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without saving
    with connection:
        yield ray


def wants_gpus(ray: Any, recipe: Recipe) -> bool:
    """With `cuda`, also of a cluster that has none until it scales up."""
    return recipe.train.device == "cuda" or (
        recipe.train.device == "auto" and "GPU" in ray.cluster_resources()
    )


def check_model_is_here(job: Job) -> None:
    """On one of the cluster's machines."""
    files = (file for component in job.model.components.values() for file in component.files)
    if missing := next((file for file in files if not os.path.exists(file)), None):
        raise UserError(
            f"model: {socket.gethostname()} has no {missing}. Every machine of the cluster needs the "
            "model at the same path. For a model from the hub, set HF_HOME to a folder that they share."
        )
