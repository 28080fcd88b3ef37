"""What a run would do, and why. It imports neither Prefect nor torch."""

from __future__ import annotations

from collections.abc import Collection

from ..tasks.engine.outcomes import Outcome
from ..tasks.engine.planner import plan_stage
from ..tasks.engine.references import Reference
from ..tasks.engine.session import Session
from .selection import chosen_stages, listed_stages, walk


def plan_stages(session: Session, chosen: Collection[str]) -> dict[str, Reference]:
    """The references of those of the chosen stages that are listed."""
    planned = walk(session.recipe, lambda name, inputs: name in chosen and plan_stage(session, name, inputs))
    return {name: planned[name] for name in listed_stages(session.recipe) if name in chosen}


def plan(session: Session) -> Outcome:
    references = plan_stages(session, chosen_stages(session.recipe))
    if session.store.exists:
        session.store.digests.save()
    outcome = Outcome(
        "planned", [reference.report() for reference in references.values()], notes=session.notes
    )
    references["export"].add_to(outcome)
    return outcome
