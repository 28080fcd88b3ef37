"""The `serve` command."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ...configs import UserError, load_recipe
from ...configs.locations import absolute
from ...tasks.engine.session import Session
from ..output.shell import assignment
from ..output.terminal import say
from ..server import prefect_api


def serve(location: str, overrides: Sequence[str], cron: str | None, timezone: str | None, port: int) -> None:
    recipe = load_recipe(location, overrides)
    if timezone and not cron:
        raise UserError("--timezone is for --cron. Add that, or remove it.")
    if not recipe.credentials:
        Session(recipe)  # checks it, so that a mistake does not wait for the schedule
    from ...flows.deployments import schedule_of, serve_recipe

    schedule = schedule_of(cron, timezone)
    with prefect_api(ui_port=port) as own_url, contextlib.suppress(KeyboardInterrupt):
        when = f'on the schedule "{cron}" ({timezone or "UTC"})' if cron else "when asked"
        say(f"Serving finetune/{recipe.name}, which runs {when}, and stage/{recipe.name}. Ctrl-C stops.")
        if own_url:
            say(f"Prefect's UI: {own_url.removesuffix('/api')}")
            say(f"For other commands: {assignment('PREFECT_API_URL', own_url)}")
        serve_recipe(absolute(location), recipe.name, overrides, schedule)
