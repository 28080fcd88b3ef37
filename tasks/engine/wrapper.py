"""The wrapper that makes a stage a Prefect task: its retries, states, tags, events and session."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, cast

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext, TaskRunContext
from prefect.runtime import flow_run
from prefect.states import Cancelled, Completed, State

from ...configs import Recipe, load_recipe
from ...configs.errors import Stale, Stopped
from ...configs.shell import Invocation
from ...store.results import generation_at
from ...trainer.timeline import in_order
from ..reporting.report import write_report
from ..workers.fan_out import run_as_tasks
from .context import StageContext
from .credentials import block_credentials
from .events import emit_events
from .outcomes import Outcome
from .references import Reference, ReferenceLike
from .retries import noting_failure, retry_options
from .runner import run_stage
from .session import Session, prepared_session
from .ui import PrefectListener

RecipeLike = Recipe | str | os.PathLike[str]
Parameters = ParamSpec("Parameters")

_STOPPED = "Stopped"
_shared: ContextVar[Session | None] = ContextVar("session", default=None)


class StageTask(Task[Parameters, Reference]):
    """A plain call of a task that returns a named state gives that state. This one gives its reference."""

    def __call__(self, *arguments: Any, return_state: bool = False, **options: Any) -> Any:  # type: ignore[override]
        state = super().__call__(*arguments, return_state=True, **options)
        if state.is_cancelled():
            raise Stopped(state.message) if state.name == _STOPPED else KeyboardInterrupt
        return state if return_state else state.result()

    def with_options(self, **options: Any) -> Any:
        copy = super().with_options(**options)
        copy.__class__ = type(self)  # Prefect always makes a plain Task
        return copy


def _unlink_fields(task: object, task_run: object, state: State[Any]) -> None:
    """Prefect draws arrows by the `id` of a result's fields too, and references share such values as ""."""
    if context := FlowRunContext.get():
        for _, value in cast(Reference, state.result()):
            context.run_results.pop(id(value), None)


def stage_task(
    stage: str, tag: str
) -> Callable[[Callable[Parameters, Reference]], Task[Parameters, Reference]]:
    def decorate(function: Callable[Parameters, Reference]) -> Task[Parameters, Reference]:
        @functools.wraps(function)
        def with_state(*arguments: Parameters.args, **options: Parameters.kwargs) -> Any:
            try:
                reference = function(*arguments, **options)
            except KeyboardInterrupt:
                return Cancelled(message="Stopped by Ctrl-C.")
            except Stopped as stop:
                return Cancelled(name=_STOPPED, message=str(stop))
            if reference.state == "ran":
                return reference
            return Completed(name=reference.state.title(), data=reference, message=reference.reason)

        # The store is the only cache. Prefect's own would go on calling a deleted result cached.
        return StageTask(
            with_state,
            task_run_name=stage,
            tags=[tag],
            cache_policy=NO_CACHE,
            on_completion=[_unlink_fields],
            **retry_options(3),
        )

    return decorate


@contextlib.contextmanager
def session_for(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Iterator[Session]:
    """A session that reports to Prefect, with the recipe's credentials in force."""
    with contextlib.ExitStack() as stack:
        if not (session := prepared_session.get()):
            loaded = load_recipe(recipe, overrides)
            stack.enter_context(block_credentials(loaded.credentials))
            session = Session(loaded)
            session.invocation = Invocation.of(recipe, overrides)
        session.listeners.append(PrefectListener(session.recipe.name))
        session.run_shards, session.journal.record.flow_run = run_as_tasks, flow_run.id
        yield session


@contextlib.contextmanager
def sharing(session: Session) -> Iterator[None]:
    """Within this, tasks that are given the session's recipe use its worker instead of starting their own."""
    token = _shared.set(session)
    try:
        yield
    finally:
        _shared.reset(token)


def run_in_task(
    stage: str, recipe: RecipeLike, references: Sequence[ReferenceLike], force: bool, **options: Any
) -> Reference:
    def run(session: Session) -> Reference:
        with noting_failure(functools.partial(session.note, stage)):
            reference = run_stage(session, stage, references, force, **options)
        emit_events(session.recipe, reference)
        return reference

    if (shared := _shared.get()) and shared.recipe == recipe:
        return run(shared)
    with session_for(recipe) as session, session.running(will_train=stage == "train"):
        if (running := TaskRunContext.get()) and running.task_run.start_time:
            session.generation = generation_at(running.task_run.start_time)  # a forced task's retry resumes
        try:
            reference = run(session)
            if not reference.evaluation:
                return reference
            outcome = Outcome(stages=[reference.report()], exports=reference.exports, notes=session.notes)
            outcome.timeline = in_order(reference.timeline)
            report = write_report(StageContext.of(session, stage, [reference]), outcome)
        except Stale as error:
            session.forget(error)
            raise
        return reference.model_copy(update={"files": {**reference.files, "report": report}})
