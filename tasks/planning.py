"""What a run would do, and why. It decides as a run does, and builds nothing."""

from __future__ import annotations

from collections.abc import Sequence

from .catalogue import STAGES, stage_names
from .outcomes import Outcome, StageReport
from .prompts import check_controls
from .run import Run, Undecided
from .stage import Work
from .train import TrainStage


def _foresee_stage(run: Run, name: str, waiting: str | None) -> StageReport:
    run.stage = name
    stage = STAGES[name](run)
    if reason := stage.reason_to_skip():
        return StageReport(name, "skipped", reason=reason)
    try:
        decision = stage.decide()
        if waiting:
            raise Undecided(f"follows {waiting}")
    except Undecided as why:
        details = stage.figures() if isinstance(stage, TrainStage) else {}
        return StageReport(name, "pending", reason=str(why), details=details)
    work: Work = decision.cached_work() if decision.result else stage.outlook()
    if decision.result:
        run.results[name] = decision.result
        stage.note_corrections(decision.result)
        if name == "evaluate" or (name == "export" and not decision.reason):
            stage.review(decision.result)
        if name == "priors":
            run.forget_data()
    return decision.report(name, "pending" if decision.reason else "cached", work)


def foresee(run: Run, names: Sequence[str]) -> list[StageReport]:
    reports: list[StageReport] = []
    for name in names:
        # Class images that have yet to be drawn leave every later key open.
        lacks_priors = any((report.name, report.state) == ("priors", "pending") for report in reports)
        reports.append(_foresee_stage(run, name, "priors" if lacks_priors else None))
    return reports


def plan(run: Run) -> Outcome:
    check_controls(run.recipe)
    run.outcome.stages = foresee(run, stage_names(run))
    if run.store.exists:
        run.store.digests.save()
    run.outcome.status = "planned"
    return run.outcome
