"""Running the stages in order. Plain functions: the flow passes in the wrapper that makes each a task."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Sequence

from ..configs.errors import GateFailed, SafelightError, Stale, UserError
from ..store.leases import Lease
from ..store.results import Draft, Result
from .catalogue import STAGES, stage_names
from .child import ChildFailed
from .gates import refuse_failed
from .outcomes import Outcome, StageReport
from .planning import foresee
from .prompts import check_controls
from .report import write_report
from .run import Run
from .stage import Decision, Stage, Work

_FRESH_STARTS = 3

Call = Callable[[Run, str, Sequence[StageReport]], StageReport]
"""Runs one stage, given the reports of those that it follows."""


def check_selection(run: Run, until: str | None, only: str | None, force: Collection[str]) -> None:
    names = stage_names(run)
    for flag, name in (("--until", until), ("--only", only), *(("--force", name) for name in force)):
        if name is not None and name not in names:
            raise UserError(f"{flag}: this recipe has no stage {name!r}. Choose from {', '.join(names)}.")
    if until and only:
        raise UserError("--until and --only cannot go together. Keep one.")
    built = [only] if only else names[: names.index(until or names[-1]) + 1]
    if idle := [name for name in force if name not in built]:
        raise UserError(
            f"--force {idle[0]}: that stage is not among those to run. Remove the one or the other flag."
        )
    check_controls(run.recipe)


def run_stage(run: Run, name: str, upstream: Sequence[StageReport] = ()) -> StageReport:
    """The plain `Call`. It has no graph to draw, and so no use for `upstream`."""
    began = time.perf_counter()
    run.stage = name
    stage = STAGES[name](run)
    if reason := stage.reason_to_skip():
        return StageReport(name, "skipped", reason=reason)
    run.observer.working(name)
    decision = stage.decide()
    run.journal.begin(name, decision.key, decision.inputs, stage.claims())
    if decision.reason:
        lease = Lease(run.store.folder, stage.lease_name(decision.key))
        with lease.held(lambda: run.note("Another run is working on this; waiting for it.")):
            decision = stage.decide()  # another run may just have done it
            result, work = _make(stage, decision, lease)
            stage.deliver(result)
    else:
        assert decision.result
        result, work = decision.result, decision.cached_work()
    run.results[name] = result
    run.journal.finish(name)
    stage.note_corrections(result)
    stage.review(result)
    run.store.digests.save()
    return decision.report(name, "ran" if decision.reason else "cached", work, time.perf_counter() - began)


def _make(stage: Stage, decision: Decision, lease: Lease) -> tuple[Result, Work]:
    if decision.result:
        return decision.result, decision.cached_work()
    with stage.store.draft() as draft:
        work = _built(stage, draft)
        draft.info.update(items=work.computed + work.reused, details=work.details)
        lease.confirm()
        return stage.store.publish(stage.name, decision.key, decision.inputs, draft), work


def memory_advice(stage: Stage) -> str:
    train, method = stage.recipe.train, stage.recipe.method
    has_frozen_denoiser = not method.trains_base and stage.name not in ("latents", "text")
    remedies = {
        "remove train.gradient_checkpointing = false": train.gradient_checkpointing is False,
        "raise train.memory_gib": train.memory_gib,
        "set train.float8 = true": has_frozen_denoiser and not train.float8,
        'set train.optimizer = "adafactor"': method.trains_base and train.optimizer != "adafactor",
        "lower train.batch_size": train.device == "cpu" and train.batch_size > 1,
        "lower buckets.resolution": True,
    }
    listed = ", ".join(remedy for remedy, applies in remedies.items() if applies)
    return f"{stage.name} ran out of memory. You can {listed}, or close other programs that take memory."


def _built(stage: Stage, draft: Draft) -> Work:
    try:
        return stage.build(draft)
    except ChildFailed as error:
        if error.out_of_memory:
            raise SafelightError(memory_advice(stage)) from error
        raise


def _upstream(names: Sequence[str], name: str) -> list[str]:
    direct = [earlier for earlier in STAGES[name].after if earlier in names]
    reached = {*direct, *(further for earlier in direct for further in _upstream(names, earlier))}
    return [earlier for earlier in names if earlier in reached]


def _require(run: Run, needed: Sequence[str], only: str) -> None:
    reports = foresee(run, needed)
    if missing := [report for report in reports if report.state == "pending"]:
        raise UserError(
            f"--only {only} needs {', '.join(report.name for report in missing)}, which the store lacks "
            f"({missing[0].name}: {missing[0].reason}). Run with --until {only} instead."
        )


def _record(run: Run, report: StageReport) -> None:
    stages = run.outcome.stages
    index = next(index for index, known in enumerate(stages) if known.name == report.name)
    if stages[index].state != "ran" or report.state != "cached":  # it ran before the run started over
        stages[index] = report
        run.observer.finished(report)


def _run_once(run: Run, chosen: Sequence[str], call: Call) -> None:
    reports: dict[str, StageReport] = {}
    for name in chosen:
        began = time.perf_counter()
        upstream = [reports[earlier] for earlier in STAGES[name].after if earlier in reports]
        try:
            reports[name] = call(run, name, upstream)
        except Stale:
            raise
        except BaseException as error:
            reason = str(error).partition("\n")[0] if isinstance(error, Exception) else "stopped"
            _record(run, StageReport(name, "failed", reason=reason, seconds=time.perf_counter() - began))
            raise
        _record(run, reports[name])


def execute(
    run: Run,
    *,
    until: str | None = None,
    only: str | None = None,
    force: Collection[str] = (),
    call: Call = run_stage,
) -> Outcome:
    check_selection(run, until, only, force)
    names = stage_names(run)
    chosen = [*_upstream(names, only), only] if only else names[: names.index(until or names[-1]) + 1]
    run.forced = set(force)
    run.will_train = "train" in chosen and only in (None, "train")
    run.outcome.stages = [
        StageReport(name, "skipped", reason="not reached" if name in chosen else "not asked for")
        for name in names
    ]
    run.observer.began(run.outcome)
    run.store.create()
    with run.journal.recording(), contextlib.closing(run.child):
        for remaining in reversed(range(_FRESH_STARTS + 1)):
            try:
                if only:
                    _require(run, chosen[:-1], only)
                _run_once(run, chosen, call)
                refuse_failed(run)  # also when the run ends before export
                write_report(run)
                break
            except GateFailed:
                write_report(run)
                raise
            except Stale as error:
                if not remaining:
                    raise SafelightError(
                        f"{error}, again and again. Is something else writing there?"
                    ) from None
                run.start_over(error)
    run.outcome.status = "done"
    return run.outcome
