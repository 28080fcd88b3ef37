"""The public flows. Deployments store this module's path as their entry point, so its name has to stay."""

import contextlib
import functools
import json
import re
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, cast

from prefect import flow, get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.exceptions import Abort
from prefect.runtime import flow_run
from prefect.settings import get_current_settings
from prefect.states import Cancelled

from .. import tasks
from ..configs import Recipe, Stopped, load_recipe
from ..configs.locations import has_credentials
from ..tasks.engine.outcomes import Outcome
from ..tasks.engine.references import Reference
from ..tasks.engine.session import Session
from ..tasks.engine.wrapper import session_for, sharing
from ..tasks.stages import STAGES
from .artifacts import create_artifacts
from .execution import Execution
from .nodes import join

StageName = Literal[
    "priors", "scan", "caption", "curate", "mask", "bucket", "latents", "text", "train", "evaluate", "export"
]
temporary_servers: set[str | None] = {None}
"""The API URLs of servers that end with this process. Without any, Prefect starts such a one."""


class _CtrlC(KeyboardInterrupt, Abort):
    """Ctrl-C, once the run is Cancelled. Prefect leaves an aborted run alone, and crashes any other."""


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
    name, now = "unreadable recipe", datetime.now().astimezone()
    with contextlib.suppress(Exception):  # the flow then says what is wrong
        name = load_recipe(flow_run.parameters["recipe"], flow_run.parameters.get("set") or ()).name
    chosen = flow_run.parameters.get("stage") or flow_run.parameters.get("only")
    return re.sub(r"[^\w. -]+", "-", " ".join(filter(None, [name[:60], chosen, f"{now:%Y-%m-%d %H.%M}"])))


def _execute(session: Session, until: str | None, only: str | None, force: Sequence[str]) -> Outcome:
    started = set()

    def call_task(session: Session, stage: str, references: Sequence[Reference], force: bool) -> Reference:
        started.add(stage)
        return getattr(tasks, STAGES[stage].task)(session.recipe, *references, force=force)

    execution = Execution(session, until, only, force, call_task)
    try:
        with sharing(session):
            return execution.run()
    finally:
        create_artifacts(execution.context(), execution.outcome)
        if get_current_settings().api.url in temporary_servers:
            with contextlib.suppress(Exception):  # the record of a run matters less than its outcome
                _wait_for_task_states(started)


def _run(
    recipe: str | Recipe | Path,
    overrides: Sequence[str],
    until: str | None,
    only: str | None,
    force: Sequence[str],
) -> Outcome:
    try:
        with session_for(recipe, overrides) as session:
            return join(session) if session.recipe.cluster.node else _execute(session, until, only, force)
    except Stopped as stop:  # Prefect ends the run in this state, and raises its data to the caller
        return cast(Outcome, Cancelled(message=str(stop), data=stop))
    except KeyboardInterrupt:
        with contextlib.suppress(Exception), get_client(sync_client=True) as client:
            client.set_flow_run_state(flow_run.id, Cancelled(message="Stopped by Ctrl-C."), force=True)
        raise _CtrlC from None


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
    return _run(recipe, set or (), until, only, [force] if isinstance(force, str) else force or ())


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
    return _run(recipe, set or (), None, stage, [stage] if force else [])


def _masked(serialize: Callable[..., dict[str, Any]], parameters: dict[str, Any]) -> dict[str, Any]:
    """Prefect stores a run's parameters before the flow can refuse a URL with credentials in it."""
    return json.loads(
        re.sub(
            r'"(?:\\.|[^"\\])*"',
            lambda m: '"***"' if has_credentials(m[0]) else m[0],
            json.dumps(serialize(parameters)),
        )
    )


for _flow in (finetune, stage):
    vars(_flow)["serialize_parameters"] = functools.partial(_masked, _flow.serialize_parameters)
