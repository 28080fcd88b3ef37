"""The `run` and `plan` commands."""

from __future__ import annotations

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from ..configs import Recipe
from ..tasks.pipeline import check_selection
from ..tasks.planning import plan
from ..tasks.reports import Outcome, observer
from ..tasks.run import Run
from .terminal import Display, show_outcome


def _keep_prefect_off_the_terminal() -> None:
    # Not by its logging level, which would empty the UI's logs too.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    logging.lastResort = logging.NullHandler()


def run_recipe(
    recipe: Recipe,
    answer: dict[str, Any],
    *,
    quiet: bool,
    until: str | None = None,
    only: str | None = None,
    force: Sequence[str] = (),
) -> Outcome:
    check_selection(Run(recipe), until, only, force)  # a typo should not wait for a server to start
    _keep_prefect_off_the_terminal()
    from ..flows._server import prefect_api

    display = Display()
    observer.set(display)
    try:
        with display:
            display.working("starting")
            with prefect_api():
                from ..flows import finetune

                return finetune(recipe, until, only, list(force))
    finally:
        if display.outcome:
            answer.update(dataclasses.asdict(display.outcome))
            if not quiet:
                show_outcome(display.outcome)


def plan_recipe(recipe: Recipe, answer: dict[str, Any], *, quiet: bool) -> None:
    with Display() as display:
        display.working("planning")
        outcome = plan(Run(recipe, display, planning=True))
    answer.update(dataclasses.asdict(outcome))
    if not quiet:
        show_outcome(outcome)
