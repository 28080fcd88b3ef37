"""The flows."""

import contextlib
import re
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import Literal

from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from ..configs import Recipe, load_recipe
from ..tasks.joining import join
from ..tasks.outcomes import Observer, Outcome, StageReport, observer
from ..tasks.pipeline import execute
from ..tasks.run import Run
from ..tasks.wrapper import as_task, shards_as_tasks
from ._artifacts import UiObserver, create_artifacts
from ._credentials import block_credentials
from ._server import is_temporary

StageName = Literal["priors", "scan", "bucket", "latents", "text", "train", "evaluate", "export"]


def _wait_for_task_states(names: set[str]) -> None:
    """Task states reach the server as events, and a temporary server would end before the last arrive."""
    deadline = time.monotonic() + 5
    this_run = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            runs = client.read_task_runs(flow_run_filter=this_run)
            have_ended = all(run.state and run.state.is_final() for run in runs)
            if have_ended and names <= {run.name for run in runs}:
                return
            time.sleep(0.1)


def _run_name() -> str:
    recipe, now = flow_run.parameters["recipe"], datetime.now().astimezone()
    # A Windows path splits at both kinds of slash.
    name = recipe.name if isinstance(recipe, Recipe) else PureWindowsPath(str(recipe).partition("?")[0]).stem
    chosen = flow_run.parameters.get("stage") or flow_run.parameters.get("only")
    return re.sub(r"[^\w. -]+", "-", " ".join(filter(None, [name[:60], chosen, f"{now:%Y-%m-%d %H.%M}"])))


def _run(recipe: Recipe, until: str | None, only: str | None, force: Sequence[str]) -> Outcome:
    run = Run(recipe, UiObserver(observer.get() or Observer()))
    if recipe.cluster.node:
        return join(run)
    run.fan_out = shards_as_tasks
    started = []

    def call(run: Run, name: str, upstream: Sequence[StageReport]) -> StageReport:
        started.append(name)
        return as_task(run, name, upstream)

    try:
        return execute(run, until=until, only=only, force=force, call=call)
    finally:
        create_artifacts(run)
        if is_temporary(get_current_settings().api.url):
            with contextlib.suppress(Exception):  # the record of a run matters less than its outcome
                _wait_for_task_states(set(started))


@flow(name="finetune", flow_run_name=_run_name, validate_parameters=False, persist_result=False)
def finetune(
    recipe: str | Recipe | Path,
    until: StageName | None = None,
    only: StageName | None = None,
    force: list[StageName] | None = None,
    set: list[str] | None = None,
) -> Outcome:
    """Fine-tune a model as a recipe says, and export it. Stages whose inputs are unchanged do not run.

    Args:
        recipe: The path or URL of a recipe's TOML file, or the recipe itself.
        until: Stop after this stage.
        only: Run this stage alone. Those before it must be in the store.
        force: Run these stages afresh, even if they are cached.
        set: Overrides of the recipe, such as train.steps=500.
    """
    forced = [force] if isinstance(force, str) else force or ()
    loaded = load_recipe(recipe, set or ())
    with block_credentials(loaded.credentials):
        return _run(loaded, until, only, forced)


@flow(name="stage", flow_run_name=_run_name, validate_parameters=False, persist_result=False)
def stage(
    recipe: str | Recipe | Path, stage: StageName, force: bool = False, set: list[str] | None = None
) -> Outcome:
    """Run one stage of a recipe. Those before it must be in the store.

    Args:
        recipe: The path or URL of a recipe's TOML file, or the recipe itself.
        stage: The stage.
        force: Run it afresh, even if it is cached.
        set: Overrides of the recipe, such as train.steps=500.
    """
    loaded = load_recipe(recipe, set or ())
    with block_credentials(loaded.credentials):
        return _run(loaded, None, stage, [stage] if force else [])
