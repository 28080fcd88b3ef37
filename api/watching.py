"""How a run stands, gathered from its events."""

from __future__ import annotations

import contextlib
import math
import threading
from dataclasses import dataclass, replace

from ..configs import load_recipe
from ..configs.errors import Stale
from ..flows.selection import listed_stages
from ..store.event_log import EventReader
from ..store.events import Event, Note, Preview, Progress, StageChange, Step
from ..store.journal import STOP_REQUEST
from ..store.run_records import attachment, log_of
from ..tasks.reporting import charts
from ..tasks.reporting.curve import LossCurve
from .rates import RateMeter
from .run import RunSummary, StoredRun, stored_runs

Points = list[tuple[float, float]]
_POINTS, _MOST_NOTES = 60, 200
_CHECKS = {"validation_loss": "held-out", "training_image_loss": "training"}


def preview_files(run: StoredRun) -> dict[int, str]:
    """The names of its grids in the store, by step."""
    start, folder = attachment(run.file, ".step-"), run.store.folder
    names = (name for name in folder.walk(run.file.rpartition("/")[0]) if name.startswith(start))
    return {int(name.removeprefix(start).removesuffix(".png")): name for name in names}


@dataclass(frozen=True)
class RunView:
    summary: RunSummary
    stages: dict[str, StageChange | None]
    """In their order. None for one that it has not reached."""
    progress: Progress | None
    """Of the stage that is running. In training it counts steps."""
    seconds_left: float | None
    """Until that count is full."""
    curves: dict[str, Points]
    previews: dict[int, str]
    """The location of each step's grid, rising."""
    notes: list[Note]
    is_stopping: bool


class RunWatcher:
    """Each look reads only the events that are new."""

    def __init__(self, run: StoredRun) -> None:
        self.run, self._lock = run, threading.Lock()
        self._reader = EventReader(run.store.folder, log_of(run.file))
        self._stages: dict[str, StageChange | None] = {}
        if run.record.recipe:
            recipe = load_recipe(run.record.recipe)
            names = listed_stages(recipe)
            last = names.index(run.record.until) if run.record.until in names else len(names)
            self._stages = dict.fromkeys(n for n in names[: last + 1] if n != "priors" or recipe.prior)
        self._progress: Progress | None = None
        self._seconds_left: float | None = None
        self._meter, self._curve, self._checks = RateMeter(), LossCurve(), dict[str, Points]()
        self._first_step: int | None = None
        self._earlier: Points | None = None
        self._previews: dict[int, str] = {}
        self._notes: list[Note] = []

    def _count(self, progress: Progress, counted: str) -> None:
        rate = self._meter.rate(counted, progress.done, progress.time)
        self._progress, self._seconds_left = (
            progress,
            (progress.total - progress.done) / rate if rate else None,
        )

    def _add(self, event: Event) -> None:
        match event:
            case StageChange():
                self._stages[event.stage], self._progress, self._seconds_left = event, None, None
            case Step():
                self._first_step = self._first_step or event.step
                self._count(
                    Progress(event.step, event.steps, "steps", stage="train", time=event.time), "steps"
                )
                if math.isfinite(event.loss):
                    self._curve.add(event)
                for name in event.metrics.keys() & _CHECKS:
                    title = f"Loss at fixed noise, on {_CHECKS[name]} images"
                    self._checks.setdefault(title, []).append((event.step, event.metrics[name]))
            case Progress() if not (event.stage == "train" and self._first_step):
                self._count(event, f"{event.stage} {event.total} {event.is_download and event.detail}")
            case Preview():
                self._previews[event.step] = event.picture
            case Note() if event.level != "waiting" and len(self._notes) < _MOST_NOTES:
                self._notes.append(event)

    def _add_earlier_runs(self) -> None:
        """One that resumes, or finds its training cached, shows what the runs before it had."""
        run, first, self._earlier = self.run, self._first_step or math.inf, []
        if first == 1 or not (entry := run.record.stages.get("train")):
            return
        checkpoints = run.checkpoints()
        with contextlib.suppress(Stale, KeyError):
            metrics = run.store.table(checkpoints[max(checkpoints, default=0)], "metrics.arrow")
            self._earlier = [point for point in charts.series(metrics, "loss") if point[0] < first]
        for other in stored_runs(run.recipe, run.record.name):
            if "train" in other.record.stages and other.record.stages["train"].key == entry.key:
                for step, name in preview_files(other).items():
                    if step < first:
                        self._previews.setdefault(step, run.store.folder.location(name))

    def look(self) -> RunView:
        with self._lock:
            summary = self.run.refreshed().summary()
            for event in self._reader.new_events():
                self._add(event)
            if self._earlier is None and (self._first_step or not self.run.is_live):
                self._add_earlier_runs()
            stages, is_live = dict(self._stages), self.run.is_live
            for name, stage in stages.items():
                if stage and stage.state == "running" and not is_live:
                    stages[name] = replace(stage, state="failed")
            trained = summary.step - (self._first_step or 0)
            own = self._curve.points(max(1, min(_POINTS * trained // max(1, summary.step), trained // 4)))
            curves = {"Training loss": [*(self._earlier or ()), *own], **self._checks}
            return RunView(
                summary,
                stages,
                self._progress if is_live else None,
                self._seconds_left if is_live else None,
                {title: list(points) for title, points in curves.items() if points},
                dict(sorted(self._previews.items())),
                list(self._notes),
                is_live and bool(self.run.store.folder.stat(attachment(self.run.file, STOP_REQUEST))),
            )
