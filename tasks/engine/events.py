"""The Prefect events that can drive an automation."""

from __future__ import annotations

import dataclasses

from prefect.events import emit_event

from ...configs.recipe import Recipe
from .references import Reference


def emit_events(recipe: Recipe, reference: Reference) -> None:
    resource = {
        "prefect.resource.id": f"safelight.recipe.{recipe.name}",
        "prefect.resource.name": recipe.name,
    }
    if not (evaluation := reference.evaluation):
        return
    about = {
        "checkpoint": evaluation.checkpoint,
        "quality": evaluation.quality,
        "scores": evaluation.scores[f"step-{evaluation.checkpoint}"],
    }
    if reference.published:
        payload = {"version": reference.version, "exports": reference.exports, **about}
        emit_event("safelight.model.published", resource, payload=payload)
    # An unchanged result that is published despite its gates is no news.
    is_news = reference.state == "ran" or not recipe.export.despite_gates
    if reference.stage == "evaluate" and evaluation.failed_gates and is_news:
        gates = list(map(dataclasses.asdict, evaluation.failed_gates))
        emit_event("safelight.gate.failed", resource, payload={"gates": gates, **about})
