"""What a run would do, and why. It imports neither Prefect nor torch."""

from __future__ import annotations

from collections.abc import Collection

from ..configs.errors import SafelightError, some
from ..tasks.engine.outcomes import Outcome
from ..tasks.engine.planner import plan_stage
from ..tasks.engine.references import Reference
from ..tasks.engine.session import Session
from ..tasks.publish import Publisher
from ..trainer.sizing import refuse_state_over_budget
from .selection import chosen_stages, listed_stages, walk


def plan_stages(session: Session, chosen: Collection[str]) -> dict[str, Reference]:
    """The references of those of the chosen stages that are listed."""
    planned = walk(session.recipe, lambda name, inputs: name in chosen and plan_stage(session, name, inputs))
    return {name: planned[name] for name in listed_stages(session.recipe) if name in chosen}


def is_all_cached(session: Session, chosen: Collection[str]) -> bool:
    """For a session that is about to run. It is the run that reports a fault, or a gate that fails."""
    session.planning = True
    try:
        return all(reference.state != "pending" for reference in plan_stages(session, chosen).values())
    except SafelightError:
        return False
    finally:
        session.planning = False


def replacement_note(session: Session, export: Reference) -> str | None:
    """Before a run replaces the published files: which they are, and how to get them back."""
    publisher = Publisher(session.recipe, session.store, print)
    current = publisher.history.current
    fails_gate = (
        export.evaluation and export.evaluation.failed_gates and not session.recipe.export.despite_gates
    )
    if export.state != "pending" or not current or current["export"] == export.key or fails_gate:
        return None
    if publisher.is_side_copy or not (files := publisher.weight_files()):
        return None
    number = current["version"]
    return (
        f"A run that changes the result replaces {some(files, 2)}, which is version {number}. "
        f"`{session.invocation.command('promote', '--to', number)}` brings that back. "
        "To keep both, set another name."
    )


def plan(session: Session) -> Outcome:
    refuse_state_over_budget(session.recipe, session.model)
    references = plan_stages(session, chosen_stages(session.recipe))
    if replacement := replacement_note(session, references["export"]):
        session.note("export", replacement)
    if session.store.exists:
        session.store.digests.save()
    outcome = Outcome(
        "planned", [reference.report() for reference in references.values()], notes=session.notes
    )
    references["export"].add_to(outcome)
    return outcome
