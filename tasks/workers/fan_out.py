"""Shards as Prefect tasks: in turn on this machine's worker, or on a Ray cluster."""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.runtime import task_run

from ...configs.errors import RESUMES, Stopped
from ...store.events import Note, Progress
from ...trainer.protocol.messages import Receiver
from ..engine.retries import noting_failure, retry_options
from .process import WorkerProcess
from .ray_cluster import check_inputs_are_here, connected, wants_gpus
from .shards import Shard, run_in_turn

_SHARDS_IN_FLIGHT = 256
# Untagged: under a concurrency limit on `gpu`, a shard would wait for the slot that its own stage holds.
_shard_task = task(name="shard", task_run_name="shard", cache_policy=NO_CACHE, **retry_options(1))


@_shard_task
def _run_here(shard: Shard, worker: WorkerProcess, listener: Receiver) -> Any:
    with noting_failure(lambda message: listener(Note(message))):
        return shard.run(worker, listener, is_retry=task_run.run_count > 1)


@functools.cache
def _worker_of_this_process() -> WorkerProcess:
    return WorkerProcess()


@_shard_task
def _run_on_ray(shard: Shard) -> Any:
    check_inputs_are_here(shard.recipe, shard.job, shard.request)
    return shard.run(_worker_of_this_process(), lambda _: None, is_retry=task_run.run_count > 1)


def run_as_tasks(
    shards: Iterable[Shard], total: int, worker: WorkerProcess, listener: Receiver
) -> Generator[Any, None, None]:
    first = next(rest := iter(shards))
    cluster = first.recipe.cluster
    # One shard is no reason to start a cluster.
    if cluster.uses_ray and (cluster.ray_address or first.size < total):
        worker.close()
        return _submit_to_ray(first, rest, total, listener, worker.stop)
    return run_in_turn(itertools.chain([first], rest), total, worker, listener, _run_here)


def _submit_to_ray(
    first: Shard, rest: Iterable[Shard], total: int, listener: Receiver, stop: threading.Event
) -> Generator[Any, None, None]:
    """Ray runs a task again whose machine is lost."""
    # Not through the runner, which takes "auto" as a wish for a new cluster of its own.
    with connected(first.recipe.cluster) as ray:
        from prefect_ray.context import remote_options
        from prefect_ray.task_runners import RayTaskRunner

        gpus = int(bool(first.job) and wants_gpus(ray, first.recipe))
        in_flight: deque[tuple[Any, int]] = deque()
        done = 0

        def replies(leaving: int) -> Iterator[Any]:
            nonlocal done
            while len(in_flight) > leaving:
                future, size = in_flight.popleft()
                while not ray.wait([future.wrapped_future], timeout=0.5)[0]:
                    if stop.is_set():
                        raise Stopped(RESUMES)
                yield future.result()
                listener(Progress(done := done + size, total))

        with RayTaskRunner() as runner:
            for shard in itertools.chain([first], rest):
                # Or Ray would give each GPU task a new process, and each would load the model.
                with remote_options(num_gpus=gpus, max_calls=0):
                    in_flight.append((runner.submit(_run_on_ray, {"shard": shard}), shard.size))
                yield from replies(_SHARDS_IN_FLIGHT)
            yield from replies(0)
