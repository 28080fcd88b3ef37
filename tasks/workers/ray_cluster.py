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
from ...configs.locations import is_url
from ...configs.recipe import Recipe
from ...data.scan import sources_of
from ...store.results import Store
from ...trainer.protocol.requests import Job

_REACH_SECONDS = 10


def check_installed(cluster: Cluster) -> None:
    needed = ["ray", "prefect_ray", *(["pandas"] if cluster.launcher == "ray" else [])]  # Ray Train's own
    if not all(map(importlib.util.find_spec, needed)):
        setting = 'launcher = "ray"' if cluster.launcher == "ray" else "ray"
        raise UserError(f"cluster.{setting} needs: {install_extra('ray')}")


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
    if address := cluster.ray_address:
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


def _lacking(recipe: Recipe, job: Job | None, request: object) -> str | None:
    paths = [getattr(request, name, None) for name in ("folder", "subject_folder")]
    if job:
        parts = [*job.model.components.values(), job.model.training_adapter]
        paths += [recipe.method.init, *(file for part in parts if part for file in part.files)]
    try:
        for source in sources_of(recipe, None):
            source.check()
        if not Store(recipe.store).exists:
            return recipe.store
    except UserError as error:
        return f"the dataset or the store ({str(error).partition('. ')[0]})"
    return next((path for path in paths if path and not (is_url(path) or os.path.exists(path))), None)


def check_inputs_are_here(recipe: Recipe, job: Job | None, request: object) -> None:
    """On one of the cluster's machines, which would otherwise blame the files themselves."""
    if lacking := _lacking(recipe, job, request):
        raise UserError(
            f"cluster.ray: {socket.gethostname()} cannot reach {lacking}. Every machine needs the store, the "
            "dataset and the models at the same locations, and the credentials in its own environment. "
            "For models from the hub, set HF_HOME to a folder that the machines share."
        )
