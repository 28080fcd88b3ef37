"""The `serve` command."""

from __future__ import annotations

from collections.abc import Sequence

from ...api import serving
from ...configs.shell import assignment
from ..output.terminal import say


def serve(location: str, overrides: Sequence[str], cron: str | None, timezone: str | None, port: int) -> None:
    def announce(name: str, own_url: str | None) -> None:
        when = f'on the schedule "{cron}" ({timezone or "UTC"})' if cron else "when asked"
        say(f"Serving finetune/{name}, which runs {when}, and stage/{name}. Ctrl-C stops.")
        if own_url:
            say(f"Prefect's UI: {own_url.removesuffix('/api')}")
            say(f"For other commands: {assignment('PREFECT_API_URL', own_url)}")

    serving.serve(location, overrides, cron, timezone, port, announce)
