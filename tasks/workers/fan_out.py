"""Shards as Prefect tasks: in turn on this machine's worker, or on a Ray cluster."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Iterable
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

from ...configs.errors import RESUMES, Stopped, UserError
from ...configs.installing import install_extra
from ...configs.recipe import Recipe
from ...store.events import Note, Progress
from ...trainer.protocol.messages import Receiver
from ..engine.retries import noting_failure, retry_options
from .process import WorkerProcess
from .shards import Shard, encode_in_turn

_SHARDS_IN_FLIGHT = 256
# Untagged: under a concurrency limit on `gpu`, a shard would wait for the slot that its own stage holds.
_shard_task = task(name="shard", task_run_name="shard", cache_policy=NO_CACHE, **retry_options(1))


@_shard_task
def _encode_here(shard: Shard, worker: WorkerProcess, listener: Receiver) -> None:
    with noting_failure(lambda message: listener(Note(message))):
        shard.encode(worker, listener, is_retry=task_run.run_count > 1)


@functools.cache
def _worker_of_this_process() -> WorkerProcess:
    return WorkerProcess()


@_shard_task
def _encode_on_ray(shard: Shard) -> None:
    shard.encode(_worker_of_this_process(), lambda _: None, is_retry=task_run.run_count > 1)


def encode_as_tasks(shards: Iterable[Shard], total: int, worker: WorkerProcess, listener: Receiver) -> None:
    first = next(rest := iter(shards))
    shards = itertools.chain([first], rest)
    if first.job.recipe.cluster.ray:
        worker.close()
        _submit_to_ray(first.job.recipe, shards, total, listener, worker.stop)
    else:
        encode_in_turn(shards, total, worker, listener, _encode_here)


def _submit_to_ray(
    recipe: Recipe, shards: Iterable[Shard], total: int, listener: Receiver, stop: threading.Event
) -> None:
    try:
        import ray
        from prefect_ray.context import remote_options
        from prefect_ray.task_runners import RayTaskRunner
    except ImportError:
        raise UserError(f"cluster.ray needs: {install_extra('ray')}") from None
    # Not through the runner, which takes "auto" as a wish for a new cluster of its own.
    with ray.init(recipe.cluster.ray, logging_level="ERROR", log_to_driver=False), RayTaskRunner() as runner:
        gpus = int("GPU" in ray.cluster_resources() and recipe.train.device != "cpu")
        in_flight: deque[tuple[Any, int]] = deque()
        done = 0

        def wait(leaving: int) -> None:
            nonlocal done
            while len(in_flight) > leaving:
                future, size = in_flight.popleft()
                future.result()
                listener(Progress(done := done + size, total))
                if stop.is_set():
                    raise Stopped(RESUMES)

        # Ray gives a GPU task a new process each time unless told otherwise, and each would load the model.
        with remote_options(num_gpus=gpus, max_calls=0):
            for shard in shards:
                in_flight.append((runner.submit(_encode_on_ray, {"shard": shard}), shard.size))
                wait(_SHARDS_IN_FLIGHT)
        wait(0)
