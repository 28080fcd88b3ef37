"""A further node of a run: it waits for the first node's caches, trains with it, and writes nothing."""

from __future__ import annotations

import time

from ..store.events import StageChange
from ..tasks.engine.context import StageContext
from ..tasks.engine.outcomes import Outcome, StageReport
from ..tasks.engine.session import Session
from ..tasks.stages.train import TrainStage
from .planning import plan_stages
from .selection import chosen_stages

_POLL_SECONDS = 3


def join(session: Session) -> Outcome:
    chosen, outcome = chosen_stages(session.recipe, until="train"), Outcome(notes=session.notes)
    session.outcome = outcome
    session.emit(StageChange("running"), "waiting")
    while True:
        *upstream, train = plan_stages(session, chosen).values()
        if all(reference.state != "pending" for reference in upstream):
            break
        time.sleep(_POLL_SECONDS)
    report = train.report()
    if train.state == "pending":
        session.emit(StageChange("running"), "train")
        began, stage = time.perf_counter(), TrainStage(StageContext.of(session, "train", upstream))
        stage.prepare()
        stage.context.call(stage.request())
        reason = f"as node {session.recipe.cluster.node}"
        report = StageReport("train", "ran", train.key, reason, seconds=time.perf_counter() - began)
    outcome.stages, outcome.status = [*(reference.report() for reference in upstream), report], "done"
    return outcome
