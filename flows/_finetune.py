"""The flow."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from prefect import flow, get_client, get_run_logger
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from ..configs import Recipe, load_recipe
from ..tasks.pipeline import execute
from ..tasks.reports import Observer, Outcome, StageReport, observer
from ..tasks.run import Run
from ..tasks.wrapper import as_task
from ._server import is_temporary


class _LogObserver(Observer):
    """Tells Prefect's log, for a flow that is not run from Safelight's command line."""

    def note(self, stage: str, message: str) -> None:
        get_run_logger().warning("%s: %s", stage, message)

    def finished(self, report: StageReport) -> None:
        get_run_logger().info("%s %s: %s", report.name, report.state, report.reason)


def _wait_for_task_states(count: int) -> None:
    """Task states reach the server as events, and a temporary server would end before the last arrive."""
    deadline = time.monotonic() + 5
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(
                flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
            )
            if len(runs) >= count and all(run.state and run.state.is_final() for run in runs):
                return
            time.sleep(0.1)


@flow(name="finetune", validate_parameters=False, persist_result=False)
def finetune(
    recipe: Recipe | str | Path,
    until: str | None = None,
    only: str | None = None,
    force: list[str] | None = None,
) -> Outcome:
    """Fine-tune a model as a recipe says, and export it. Stages whose inputs are unchanged do not run.

    Args:
        recipe: The recipe, or the path or URL of its TOML file.
        until: Stop after this stage.
        only: Run this stage alone. Those before it must be in the store.
        force: Run these stages afresh, even if they are cached.
    """
    run, started = Run(load_recipe(recipe), observer.get() or _LogObserver()), []

    def call(run: Run, name: str, upstream: Sequence[StageReport]) -> StageReport:
        started.append(name)
        return as_task(run, name, upstream)

    try:
        return execute(
            run, until=until, only=only, force=[force] if isinstance(force, str) else force or (), call=call
        )
    finally:
        if is_temporary(get_current_settings().api.url):
            with contextlib.suppress(Exception):  # the record of a run matters less than its outcome
                _wait_for_task_states(len(started))
