"""Running recipes: in this process, or in one of their own."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass

from ..configs import Recipe, SafelightError, load_recipe
from ..configs.errors import RESUMES, Stopped, is_stop
from ..configs.loading import Overrides, RecipeSource
from ..configs.shell import Invocation
from ..flows.execution import Execution, job_key
from ..flows.planning import is_all_cached
from ..flows.selection import chosen_stages
from ..store.events import Listener, ignore
from ..store.journal import Journal
from ..store.promotions import history_name
from ..store.results import Store
from ..tasks.engine.outcomes import Outcome
from ..tasks.engine.preflight import check_destinations
from ..tasks.engine.session import Session, prepared_session
from ..tasks.workers.process import start_python
from .opening import opened, quiet_prefect
from .run import Run, RunSummary, StoredRun
from .server import has_prefect_server


@dataclass(frozen=True)
class Selection:
    """The stages to run, as `finetune` takes them."""

    until: str | None = None
    only: str | None = None
    force: Sequence[str] = ()


EVERYTHING = Selection()


@dataclass(frozen=True)
class Attempt:
    """How a run in this process has ended."""

    outcome: Outcome | None
    """As far as it came. None if it ended before its first stage."""
    error: BaseException | None
    run: RunSummary | None = None
    """For one that was stopped."""


def new_journal(recipe: Recipe) -> tuple[Store, Journal]:
    """With only the checks that writing to the store needs. The model may not even exist yet."""
    check_destinations(recipe)
    store = Store(recipe.store)
    store.check_place()
    store.create()
    return store, Journal(store, history_name(store, recipe), recipe)


def start(
    recipe: RecipeSource,
    *,
    set: Overrides = (),
    until: str | None = None,
    only: str | None = None,
    force: Sequence[str] = (),
) -> Run:
    """Run a recipe in a process of its own, which outlives this one. It returns at once.

    The arguments are those of `finetune`. `set` may also be a mapping, as in `{"train.steps": 500}`.
    """
    selection = Selection(until, only, [force] if isinstance(force, str) else list(force))
    with opened(recipe, set) as loaded:
        chosen_stages(loaded, until, only, selection.force)
        store, journal = new_journal(loaded)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = start_python("safelight.api.background", env=dict(os.environ), **quiet)
        threading.Thread(target=process.wait, daemon=True).start()  # or it would end as a zombie
        assert process.stdin
        with process.stdin as pipe:
            journal.enqueue(process.pid)
            order = {"file": journal.file, "history": journal.record.name, "recipe": journal.record.recipe}
            order |= {"selection": asdict(selection), "invocation": asdict(Invocation.of(recipe, set))}
            pipe.write(json.dumps(order).encode())
    return Run(StoredRun(loaded, store, journal.file, journal.record))


def repeats_last_run(session: Session, stages: Sequence[str], force: Sequence[str]) -> bool:
    """Such a run is mostly cached, though only a scan can tell."""
    return not force and session.journal.has_just_finished(job_key(session.recipe, stages))


def run_here(
    recipe: Recipe,
    selection: Selection = EVERYTHING,
    listener: Listener = ignore,
    queued: Journal | None = None,
    invocation: Invocation | None = None,
    flow: Callable[[], Outcome] | None = None,
) -> Attempt:
    """Run it to its end in this process. Whatever ends it early, Ctrl-C too, is part of the answer.

    `flow` takes up a flow run that Prefect has already, in the place of a new one.
    """
    session = None
    try:
        with contextlib.ExitStack() as stack:
            if recipe.credentials:  # one server, for the block and for the flow
                stack.enter_context(quiet_prefect())
                stack.enter_context(opened(recipe))
            if queued:
                queued.wait_for(None)
                stack.enter_context(queued.recording())
                if queued.stop.is_set():
                    raise Stopped(RESUMES)
            # Before the server, for which a typo should not have to wait.
            session = Session(recipe, listener, journal=queued)
            session.invocation = invocation or session.invocation
            stages = chosen_stages(session.recipe, selection.until, selection.only, selection.force)
            if not recipe.cluster.node:  # a further node writes nothing
                session.store.create()
                stack.enter_context(session.journal.recording())
            stack.callback(session.worker.close)
            is_on_cluster = recipe.cluster.node or recipe.cluster.uses_ray  # which scans new images for it
            if not repeats_last_run(session, stages, selection.force):
                if "latents" in stages or "text" in stages:
                    session.worker.start()
            elif not (flow or is_on_cluster or has_prefect_server()) and is_all_cached(session, stages):
                # A server for this command alone would take most of its time, and have nothing to retry.
                return Attempt(Execution(session, selection.until, selection.only).run(), None)
            stack.enter_context(quiet_prefect())
            stack.callback(prepared_session.reset, prepared_session.set(session))
            session.end_if_stopped()
            if flow:
                return Attempt(flow(), None)
            from ..flows import finetune

            return Attempt(finetune(recipe, selection.until, selection.only, list(selection.force)), None)  # type: ignore[arg-type]
    except BaseException as error:
        run = None
        if session and is_stop(error):
            with contextlib.suppress(Exception):  # it only adds advice
                run = StoredRun(recipe, session.store, session.journal.file, session.journal.record).summary()
        return Attempt(session.outcome if session else None, error, run)


@dataclass(frozen=True)
class Turn:
    """One of several recipes, whose turn has come."""

    location: str
    _overrides: Overrides
    _queued: Journal | None
    _waiting: contextlib.ExitStack

    def run(self, selection: Selection, listener: Listener) -> Attempt:
        """It runs as it was when it was queued."""
        try:
            frozen = self._queued and self._queued.record.recipe
            recipe = load_recipe(frozen) if frozen else load_recipe(self.location, self._overrides)
        except SafelightError as error:
            return Attempt(None, error)
        attempt = run_here(
            recipe, selection, listener, self._queued, Invocation.of(self.location, self._overrides)
        )
        with contextlib.suppress(BaseException), self._waiting:  # its record ends as the attempt has
            if attempt.error:
                raise attempt.error
        return attempt


def in_turn(locations: Sequence[str], overrides: Overrides) -> Generator[Turn, None, None]:
    """All but the first show as queued from now on. Closing this stops those that have not had their turn."""
    with contextlib.ExitStack() as everything:
        turns = []
        for index, location in enumerate(locations):
            queued, waiting = None, everything.enter_context(contextlib.ExitStack())
            with contextlib.suppress(Exception):  # its own turn then says what is wrong
                if index and not (recipe := load_recipe(location, overrides)).credentials:
                    journal = new_journal(recipe)[1]
                    journal.wait_for(f"It follows {locations[index - 1]}.")
                    waiting.enter_context(journal.recording())
                    queued = journal
            turns.append(Turn(location, overrides, queued, waiting))
        yield from turns
