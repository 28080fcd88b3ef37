"""Planning one stage: it decides as the runner does, and builds nothing."""

from __future__ import annotations

from collections.abc import Sequence

from ..stages import STAGES
from .context import Pending, StageContext
from .references import Reference
from .session import Session
from .stage import Work

# By each stage that changes the items, those whose keys are known before it has run.
_UNAFFECTED = {"caption": ("caption", "bucket", "latents"), "curate": (), "mask": ("bucket", "text")}


def plan_stage(session: Session, name: str, references: Sequence[Reference] = ()) -> Reference:
    context = StageContext.of(session, name, references)
    stage = STAGES[name](context)
    if reason := stage.skip_reason():
        return stage.skipped(reason)
    try:
        awaited = ["caption"] if context.summary.get("uncaptioned") else []
        for other in (*awaited, *context.summary.get("awaits", ())):
            if name not in _UNAFFECTED[other]:
                raise Pending(f"follows {other}")
        stage.prepare()
        decision = stage.decide()
        # Class images that have yet to be generated leave every later key open.
        if "priors" in context.upstream.lineage:
            context.result("priors")
    except Pending as why:
        return stage.reference("pending", None, Work(remark=str(why), details=stage.keyless_details()), None)
    if result := decision.result:
        for note in stage.correction_notes(result):
            context.note(note)
    work = decision.cached_work() if result else stage.estimate()
    if decision.reason:
        return stage.reference("pending", decision, work, None)
    return stage.reference("cached", decision, work, result)
