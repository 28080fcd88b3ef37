"""Serving a recipe's deployments."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from prefect import serve
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from ..configs.errors import UserError
from ._finetune import finetune, stage


def schedule_of(cron: str | None, timezone: str | None) -> Any:
    from prefect.client.schemas.schedules import CronSchedule

    try:
        return cron and CronSchedule(cron=cron, timezone=timezone) and Cron(cron, timezone=timezone)
    except ValueError:
        raise UserError(
            f"--cron {cron!r} or --timezone is not valid. "
            'For 03:00 each night: --cron "0 3 * * *" --timezone Europe/Paris'
        ) from None


def serve_recipe(location: str, name: str, overrides: Sequence[str], schedule: Any) -> None:
    """Until interrupted. Deployments hold the recipe's location, so each run reads it anew."""
    shared: dict[str, Any] = {
        "name": re.sub(r"[%&]", "-", name),
        "entrypoint_type": EntrypointType.MODULE_PATH,
    }
    parameters = {"recipe": location, "set": list(overrides)}
    # The limit is this process's and not the server's, since a server's restart crashes runs that hold one.
    serve(
        finetune.to_deployment(**shared, parameters=parameters, schedules=[schedule] if schedule else None),  # type: ignore[arg-type]
        stage.to_deployment(**shared, parameters={**parameters, "stage": "train"}),  # type: ignore[arg-type]
        limit=1,
        print_starting_message=False,
    )
