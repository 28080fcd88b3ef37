"""A further node of a run: it waits for the first node's caches, trains with it, and writes nothing."""

from __future__ import annotations

import time

from .catalogue import stage_names
from .outcomes import Outcome, StageReport
from .planning import foresee
from .run import Run
from .train import TrainStage

_POLL_SECONDS = 3


def join(run: Run) -> Outcome:
    names = stage_names(run)[: stage_names(run).index("train") + 1]
    run.observer.began(run.outcome)
    run.observer.working("waiting")
    reports = foresee(run, names)
    while any(report.state == "pending" for report in reports[:-1]):
        time.sleep(_POLL_SECONDS)
        run.forget_data()
        reports = foresee(run, names)
    if reports[-1].state == "pending":
        run.observer.working("train")
        began = time.perf_counter()
        TrainStage(run).train_to(None)
        reason = f"as node {run.recipe.cluster.node}"
        reports[-1] = StageReport(
            "train", "ran", reports[-1].key, reason, seconds=time.perf_counter() - began
        )
    run.outcome.stages, run.outcome.status = reports, "done"
    return run.outcome
