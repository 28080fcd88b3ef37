"""Serving a recipe as Prefect deployments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from ..configs import UserError, load_recipe
from ..configs.locations import absolute
from ..tasks.engine.session import Session
from .server import prefect_api


def serve(
    location: str,
    overrides: Sequence[str],
    cron: str | None,
    timezone: str | None,
    port: int,
    ready: Callable[[str, str | None], None],
) -> None:
    """Until Ctrl-C. `ready` gets the recipe's name, and the API's URL if a server was started for this."""
    recipe = load_recipe(location, overrides)
    if timezone and not cron:
        raise UserError("--timezone is for --cron. Add that, or remove it.")
    if not recipe.credentials:
        Session(recipe)  # checks it, so that a mistake does not wait for the schedule
    from ..flows.deployments import schedule_of, serve_recipe

    schedule = schedule_of(cron, timezone)
    with prefect_api(ui_port=port) as own_url, contextlib.suppress(KeyboardInterrupt):
        ready(recipe.name, own_url)
        serve_recipe(absolute(location), recipe.name, overrides, schedule)
