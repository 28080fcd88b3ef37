"""Running the graph, or a part of it, and gathering the outcome. It imports no Prefect."""

from __future__ import annotations

import dataclasses
import functools
import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from ..configs.errors import GateFailed, SafelightError, Stale, UserError, is_stop
from ..configs.recipe import Recipe
from ..store.journal import OUTCOME
from ..store.keys import key_of
from ..tasks.engine.context import StageContext
from ..tasks.engine.outcomes import STOPPED, Outcome, StageReport
from ..tasks.engine.references import Reference
from ..tasks.engine.runner import run_stage
from ..tasks.engine.session import Session
from ..tasks.evaluation.gates import refuse_failed
from ..tasks.publish import Publisher
from ..tasks.reporting.report import write_report
from ..tasks.stages import STAGES
from ..trainer import timeline
from .planning import plan_stages
from .selection import chosen_stages, listed_stages, walk

_RESTARTS = 3
Call = Callable[[Session, str, Sequence[Reference], bool], Reference]
"""Runs one stage on its references, forced or not."""


def job_key(recipe: Recipe, stages: Sequence[str]) -> str:
    return key_of([recipe.model_dump(mode="json"), list(stages)])


class Execution:
    """One run of the graph. `finetune` passes the `call` that makes each stage a Prefect task."""

    def __init__(
        self,
        session: Session,
        until: str | None = None,
        only: str | None = None,
        force: Collection[str] = (),
        call: Call = run_stage,
    ) -> None:
        self._session, self._only, self._force, self._call = session, only, force, call
        self._chosen = chosen_stages(session.recipe, until, only, force)
        stages = [
            StageReport(name, "skipped", reason="not reached" if name in self._chosen else "not asked for")
            for name in listed_stages(session.recipe)
        ]
        self.outcome = session.outcome = Outcome(stages=stages, notes=session.notes)
        self.references: dict[str, Reference] = {}
        """The references of the stages that have ended."""
        self._stage = ""
        self._started = session.started
        self._seconds = Counter({timeline.START_UP: time.perf_counter() - self._started})

    def run(self) -> Outcome:
        """A file that changes on the way restarts the graph, which redoes only what depends on that file."""
        session = self._session
        if self._force:
            session.generation = session.journal.force(self._force, session.generation)
        session.journal.record.job = job_key(session.recipe, self._chosen)
        session.journal.record.until = None if "export" in self._chosen else self._chosen[-1]
        with session.running(will_train="train" in self._chosen and self._only in (None, "train")):
            Publisher(session.recipe, session.store, functools.partial(session.note, "export")).settle()
            for remaining in reversed(range(_RESTARTS + 1)):
                try:
                    self._run_once()
                    break
                except Stale as error:
                    session.forget(error)
                    if not remaining:
                        message = f"{error}, again and again. Is something else writing there?"
                        raise SafelightError(message) from None
                    session.note(self._stage, f"{error}, so the run looks at everything again.")
            self.outcome.status = "done"
            self._save_outcome()
        return self.outcome

    def _save_outcome(self) -> None:
        self._session.journal.attach(OUTCOME, json.dumps(dataclasses.asdict(self.outcome)).encode())

    def context(self) -> StageContext:
        """A context that sees the results of all stages that have ended."""
        return StageContext.of(self._session, self._stage, list(self.references.values())[::-1])

    def _run_once(self) -> None:
        self.references = {}
        if self._only:
            self._require_upstream()
        try:
            walk(self._session.recipe, self._visit)
            if self.outcome.evaluation:  # also when the run ends before export
                refuse_failed(self._session.recipe, self.outcome.evaluation)
        except GateFailed:
            self._write_report()
            self._save_outcome()
            raise
        self._write_report()

    def _require_upstream(self) -> None:
        planned = plan_stages(self._session, self._chosen[:-1]).values()
        if missing := [reference for reference in planned if reference.state == "pending"]:
            raise UserError(
                f"--only {self._only} needs {', '.join(each.stage for each in missing)}, which the store "
                f"lacks ({missing[0].stage}: {missing[0].reason}). Run with --until {self._only} instead."
            )

    def _visit(self, stage: str, inputs: Sequence[Reference]) -> Reference | None:
        if stage not in self._chosen:
            return None
        self._stage, began = stage, time.perf_counter()
        try:
            reference = self.references[stage] = self._call(
                self._session, stage, inputs, stage in self._force
            )
        except Stale:
            raise
        except BaseException as error:
            reason = STOPPED if is_stop(error) else str(error).partition("\n")[0]
            seconds = time.perf_counter() - began
            self._record(StageReport(stage, "failed", reason=reason, seconds=seconds))
            self._add_time({STAGES[stage].activity: seconds})
            raise
        reference.add_to(self.outcome)
        self._record(reference.report())
        self._add_time(reference.timeline)
        return reference

    def _add_time(self, seconds: Mapping[str, float]) -> None:
        """Whatever lies between the stages, such as Prefect's bookkeeping, is `other`."""
        self._seconds.update(seconds)
        between = time.perf_counter() - self._started - self._seconds.total()
        self._seconds.update({timeline.OTHER: between})
        self.outcome.timeline = timeline.in_order(self._seconds)

    def _record(self, report: StageReport) -> None:
        for index, known in enumerate(self.outcome.stages):
            # A stage that ran before a restart is not called cached.
            if known.name == report.name and (known.state, report.state) != ("ran", "cached"):
                self.outcome.stages[index] = report

    def _write_report(self) -> None:
        if "evaluate" in self.references:
            self.outcome.files["report"] = write_report(self.context(), self.outcome)
