"""The one wrapper that makes each stage a Prefect task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, State

from ..configs.errors import SafelightError
from .catalogue import STAGES
from .pipeline import run_stage
from .reports import StageReport
from .run import Run

RETRY_DELAYS = [2.0, 8.0, 30.0]


def _is_transient(task: Any, task_run: Any, state: State) -> bool:
    return not isinstance(state.data, SafelightError | PermissionError)


def _stage(run: Run, name: str, upstream: Sequence[StageReport]) -> Any:
    """`upstream` is only there for Prefect, which draws its graph from the objects that tasks pass on."""
    try:
        report = run_stage(run, name)
    except Exception as error:
        if not isinstance(error, SafelightError | PermissionError):
            run.note(
                f"An attempt failed: {str(error).splitlines()[0] if str(error) else type(error).__name__}"
            )
        raise
    # The store is the only cache. Prefect's own would go on calling a deleted result cached.
    return (
        report
        if report.state == "ran"
        else Completed(name=report.state.title(), data=report, message=report.reason)
    )


_TASKS = {
    name: task(
        name=name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_is_transient,
    )(_stage)
    for name in STAGES
}


def as_task(run: Run, name: str, upstream: Sequence[StageReport]) -> StageReport:
    return _TASKS[name](run, name, list(upstream), return_state=True).result()
