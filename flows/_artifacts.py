"""What the Prefect UI shows of a run: logs, progress, and artifacts. None of it may fail the run."""

from __future__ import annotations

import contextlib
import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import cast
from uuid import UUID

import numpy as np
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact

from ..data.images import decode_picture, thumbnail_url
from ..tasks import charts
from ..tasks.card import code
from ..tasks.outcomes import Observer, Outcome, StageReport
from ..tasks.report import final_metrics
from ..tasks.run import Run

_UPDATE_SECONDS = 3
_LOG_SECONDS = 30


class UiObserver(Observer):
    """Passes everything on to `inner` too."""

    def __init__(self, inner: Observer) -> None:
        self._inner = inner
        self._bar: UUID | None = None
        self._updated = self._logged = 0.0

    def began(self, outcome: Outcome) -> None:
        self._inner.began(outcome)

    def working(self, stage: str) -> None:
        self._inner.working(stage)
        self._bar, self._updated, self._logged = None, time.monotonic(), 0.0

    def progress(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self._inner.progress(stage, done, total, detail)
        now = time.monotonic()
        if now - self._logged > _LOG_SECONDS or done == total:
            self._logged = now
            get_run_logger().info("%s: %d of %d %s", stage, done, total, detail)
        if now - self._updated > _UPDATE_SECONDS:
            self._show(100 * done / total, stage)

    def _show(self, percent: float, stage: str) -> None:
        pause = 300  # while the server is down each call takes seconds, and training would wait for it
        with contextlib.suppress(Exception):
            if self._bar:
                update_progress_artifact(self._bar, percent)
            else:
                self._bar = cast(UUID, create_progress_artifact(percent, description=stage))
            pause = 0
        self._updated = time.monotonic() + pause

    def note(self, stage: str, message: str) -> None:
        self._inner.note(stage, message)
        self._warn(stage, message)

    def alert(self, stage: str, message: str) -> None:
        self._inner.alert(stage, message)
        self._warn(stage, message)

    def downloading(self, stage: str, name: str, done: int, total: int) -> None:
        self._inner.downloading(stage, name, done, total)
        if time.monotonic() - self._logged > _LOG_SECONDS or done == total:
            self._logged = time.monotonic()
            get_run_logger().info("%s: %d of %d MB of %s", stage, done / 1e6, total / 1e6, name)

    def _warn(self, stage: str, message: str) -> None:
        with contextlib.suppress(Exception):  # from another thread there is no run to log to
            get_run_logger().warning("%s: %s", stage, message)

    def finished(self, report: StageReport) -> None:
        self._inner.finished(report)
        get_run_logger().info("%s %s: %s", report.name, report.state, report.reason)
        if self._bar and report.state == "ran":
            self._show(100, report.name)
        self._bar = None


def _table(heads: list[str], rows: list[list[object]]) -> str:
    lines: list[Sequence[object]] = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def _dataset(run: Run) -> str:
    rows = [
        [index, found["layout"], found["items"], found["skipped"]]
        for index, found in enumerate(run.summary["datasets"])
    ]
    parts = ["## Dataset", _table(["Dataset", "Layout", "Items", "Skipped"], rows)]
    if "bucket" in run.results:
        views = run.bucketing.views
        sizes = Counter(zip(views["width"].to_pylist(), views["height"].to_pylist(), strict=True))
        parts.append(
            _table(["Bucket", "Images"], [[f"{w}×{h}", count] for (w, h), count in sizes.most_common(20)])
        )
    return "\n\n".join([*parts, *(f"- {code(note)}" for note in run.result("scan").info["notes"])])


def _result(run: Run) -> str:
    judgement = run.outcome.evaluation
    assert judgement
    curve = charts.picture("Training loss", charts.series(final_metrics(run), "loss"))
    names = list(judgement.scores["base"])
    rows: list[list[object]] = [
        [label, *(f"{found[name]:.4g}" for name in names)] for label, found in judgement.scores.items()
    ]
    headline, _, rest = judgement.message.partition(". ")
    places = {**run.outcome.exports, **run.outcome.files}
    parts = [
        f"## {headline}",
        f"{rest} Step {judgement.checkpoint} is the checkpoint to keep.",
        _table(["Model", *names], rows),
        "\n".join(f"- Gate {gate.name}: {gate.state}" for gate in judgement.gates),
        "\n".join(f"- {name}: {code(place)}" for name, place in places.items()),
        f"![Training loss]({thumbnail_url(curve, 600)})",
    ]
    if "grid.png" in (evaluation := run.result("evaluate")).files:
        grid = decode_picture(run.store.read(evaluation, "grid.png"), "#ffffff")
        # No larger, as all of it goes in the database.
        parts.append(f"![Samples]({thumbnail_url(np.asarray(grid), 1100)})")
    return "\n\n".join(parts)


def create_artifacts(run: Run) -> None:
    """For what is new. A run that found everything cached adds nothing to the database."""
    ran = {report.name for report in run.outcome.stages if report.state == "ran"}
    name = re.sub(r"[^a-z0-9]+", "-", run.recipe.name.lower()).strip("-") or "safelight"
    try:
        if ran & {"scan", "bucket"}:
            create_markdown_artifact(_dataset(run), key=f"{name}-dataset", description="The dataset")
        if ran & {"evaluate", "export"} and run.outcome.evaluation:
            create_markdown_artifact(
                _result(run), key=f"{name}-result", description="Scores, pictures and files"
            )
    except Exception as error:
        get_run_logger().warning("The run's artifacts could not be created: %s", type(error).__name__)
