"""Planning one stage: it decides as the runner does, and builds nothing."""

from __future__ import annotations

from collections.abc import Sequence

from ..stages import STAGES
from .context import Pending, StageContext
from .references import Reference
from .session import Session
from .stage import Work


def plan_stage(session: Session, name: str, references: Sequence[Reference] = ()) -> Reference:
    context = StageContext.of(session, name, references)
    stage = STAGES[name](context)
    if reason := stage.skip_reason():
        return stage.skipped(reason)
    try:
        if context.summary.get("uncaptioned") and name not in ("caption", "bucket", "latents"):
            raise Pending("follows caption")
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
