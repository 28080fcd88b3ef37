"""The one wrapper that makes each stage, and each shard of one, a Prefect task."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.exceptions import MissingContextError
from prefect.runtime import task_run
from prefect.states import Completed, State

from ..configs.errors import SafelightError, UserError
from ..store.disk import full_disk_message
from .catalogue import STAGES
from .child import Child, worker_log
from .outcomes import StageReport
from .pipeline import run_stage
from .redaction import redacted
from .run import Run
from .shards import Shard

RETRY_DELAYS = [2.0, 8.0, 30.0]
_SHARDS_IN_FLIGHT = 256
# Not a parameter: Prefect sends a task's parameters along with each task that it submits to Ray.
_run: ContextVar[Run] = ContextVar("run")


class _ToRunLog(logging.Handler):
    """Passes a record on to the log of the flow or task that is running."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(MissingContextError):
            get_run_logger().log(record.levelno, "%s", record.getMessage())


worker_log.addHandler(_ToRunLog())


def _is_transient(error: object) -> bool:
    is_disk_full = isinstance(error, BaseException) and full_disk_message(error)
    return not (is_disk_full or isinstance(error, SafelightError | PermissionError))


def _should_retry(task: Any, task_run: Any, state: State) -> bool:
    return _is_transient(state.data)


def _task(name: str, function: Callable[..., Any], retries: int = len(RETRY_DELAYS)) -> Any:
    # The store is the only cache. Prefect's own would go on calling a deleted result cached.
    return task(
        name=name,
        task_run_name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=retries,
        retry_delay_seconds=RETRY_DELAYS[:retries],
        retry_condition_fn=_should_retry,
    )(function)


@contextlib.contextmanager
def _telling_of_failure(run: Run) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if _is_transient(error):
            run.note(f"An attempt failed: {redacted(str(error) or type(error).__name__).splitlines()[0]}")
        raise


def _stage(name: str, upstream: Sequence[StageReport]) -> Any:
    """`upstream` is only there for Prefect, which draws its graph from the objects that tasks pass on."""
    with _telling_of_failure(run := _run.get()):
        report = run_stage(run, name)
    if report.state == "ran":
        return report
    return Completed(name=report.state.title(), data=report, message=report.reason)


def _shard_here(run: Run, shard: Shard, listener: Any) -> None:
    with _telling_of_failure(run):
        shard.encode(run.child, listener, again=task_run.run_count > 1)


@functools.cache
def _child_of_this_worker() -> Child:
    return Child()


def _shard_on_worker(shard: Shard) -> None:
    shard.encode(_child_of_this_worker(), lambda _: None, again=task_run.run_count > 1)


_TASKS = {name: _task(name, _stage) for name in STAGES}
_SHARD_HERE = _task("shard", _shard_here, retries=1)
_SHARD_ON_WORKER = _task("shard", _shard_on_worker, retries=1)


def as_task(run: Run, name: str, upstream: Sequence[StageReport]) -> StageReport:
    _run.set(run)
    return _TASKS[name](name, list(upstream), return_state=True).result()


def shards_as_tasks(run: Run, shards: Iterable[Shard], total: int) -> None:
    if run.recipe.cluster.ray:
        _on_ray(run, shards, total)
    else:
        run.shards_in_turn(shards, total, functools.partial(_SHARD_HERE, run))


def _on_ray(run: Run, shards: Iterable[Shard], total: int) -> None:
    try:
        import ray
        from prefect_ray.context import remote_options
        from prefect_ray.task_runners import RayTaskRunner
    except ImportError:
        raise UserError("cluster.ray needs: pip install 'safelight[ray]'") from None
    run.child.close()
    # Not through the runner, which takes "auto" as a wish for a new cluster of its own.
    with (
        ray.init(run.recipe.cluster.ray, logging_level="ERROR", log_to_driver=False),
        RayTaskRunner() as runner,
    ):
        gpus = int("GPU" in ray.cluster_resources() and run.recipe.train.device != "cpu")
        flying: deque[tuple[Any, int]] = deque()
        done = 0

        def land(leaving: int) -> None:
            nonlocal done
            while len(flying) > leaving:
                future, size = flying.popleft()
                future.result()
                run.progress(done := done + size, total)

        # Ray gives a GPU task a new process each time unless told otherwise, and each would load the model.
        with remote_options(num_gpus=gpus, max_calls=0):
            for shard in shards:
                flying.append((runner.submit(_SHARD_ON_WORKER, {"shard": shard}), len(shard.entries)))
                land(_SHARDS_IN_FLIGHT)
        land(0)
