"""The `run` and `plan` commands."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

from ...configs import Recipe, load_recipe
from ...flows.execution import job_key
from ...flows.planning import plan
from ...flows.selection import chosen_stages
from ...tasks.engine.outcomes import Outcome, observer
from ...tasks.engine.session import Session
from ...tasks.workers.process import early_worker
from ..output.summary import show_outcome
from ..output.terminal import Display

_credentials = contextlib.ExitStack()  # those of the recipe that was opened last


@contextlib.contextmanager
def flow_session() -> Iterator[Any]:
    """Yields the flow, with a server to run it on and with Prefect's logs kept off the terminal."""
    # Not by its logging level, which would empty the UI's logs too.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    logging.lastResort = logging.NullHandler()
    from ..server import prefect_api

    with prefect_api():
        from ...flows import finetune

        yield finetune


def opened_recipe(location: str, overrides: Sequence[str] | None) -> Recipe:
    """For the commands that run no flow. Only a recipe that names a block makes them load Prefect.

    The block's credentials stay in force until the next recipe is opened.
    """
    _credentials.close()
    recipe = load_recipe(location, overrides or ())
    if recipe.credentials:
        with flow_session():
            from ...tasks.engine.credentials import block_credentials

            _credentials.enter_context(block_credentials(recipe.credentials))
    return recipe


def _expects_worker(session: Session, stages: Sequence[str], force: Sequence[str]) -> bool:
    """A guess, as only a scan can tell: a repeat of the last run is mostly cached, and needs no torch."""
    if "latents" not in stages and "text" not in stages:
        return False
    return bool(force) or not session.journal.has_just_finished(job_key(session.recipe, stages))


def run_recipe(
    recipe: Recipe,
    answer: dict[str, Any],
    *,
    quiet: bool,
    until: str | None = None,
    only: str | None = None,
    force: Sequence[str] = (),
    started: float | None = None,
) -> Outcome:
    display = Display()
    display.started = started or time.perf_counter()
    observer.set(display)
    try:
        with display, contextlib.ExitStack() as cleanup:
            display.working("starting")
            if not recipe.credentials:
                session = Session(recipe)  # a typo should not wait for a server to start
                if _expects_worker(session, chosen_stages(session.recipe, until, only, force), force):
                    cleanup.callback(session.worker.close)
                    cleanup.callback(early_worker.reset, early_worker.set(session.worker))
                    session.worker.start()
            with flow_session() as finetune:
                return finetune(recipe, until, only, list(force))
    finally:
        if display.outcome:
            answer.update(dataclasses.asdict(display.outcome))
            if not quiet:
                show_outcome(display.outcome)


def plan_recipe(recipe: Recipe, answer: dict[str, Any], *, quiet: bool) -> None:
    with Display() as display:
        display.working("planning")
        outcome = plan(Session(recipe, display, planning=True))
    answer.update(dataclasses.asdict(outcome))
    if not quiet:
        show_outcome(outcome)
