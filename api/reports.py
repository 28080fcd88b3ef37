"""The report of a run: the one that it left, or for a run that has not come so far, one of how it stands."""

from __future__ import annotations

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..configs import Recipe, UserError
from ..configs.errors import Stale
from ..configs.shell import Invocation
from ..configs.summary import main_settings
from ..data.images import decode_image, thumbnail_url
from ..store.events import Checkpoint, Note, Step
from ..store.journal import REPORT
from ..store.run_records import attachment
from ..tasks.reporting import charts
from ..tasks.reporting.curve import LossCurve
from ..tasks.reporting.report import rendered
from .checkpoints import recipe_of
from .run import StoredRun, named_run, stored_runs
from .watching import preview_files

_MOST_PREVIEWS = 12


@dataclass(frozen=True)
class Report:
    report: str
    """A file on this machine."""
    of_last_run: bool
    run: str


def report(
    recipe: Recipe, copy: Path | None = None, run_id: str | None = None, invocation: Invocation | None = None
) -> Report:
    """Of that run, or else of the newest that has trained."""
    is_last = True
    for run in [named_run(recipe, run_id)] if run_id else stored_runs(recipe):
        folder, name = run.store.folder, attachment(run.file, REPORT)
        if (exists := folder.stat(name)) and folder.is_local and not copy:
            return Report(folder.location(name), is_last, run.id)
        if exists or ("train" in run.record.stages and (run.is_live or run.checkpoints())):
            path = (copy or Path(tempfile.mkdtemp(prefix="safelight-"), "report.html")).absolute()
            path.parent.mkdir(parents=True, exist_ok=True)
            page = None if exists else _progress_page(run, invocation or Invocation())
            path.write_bytes(page.encode(errors="replace") if page else folder.read(name))
            return Report(str(path), is_last, run.id)
        is_last = False
    raise UserError(f"{recipe.name} has no report yet. Run the recipe, at least until it trains.")


def _previews(run: StoredRun) -> dict[int, str]:
    """The newest grids, by step."""
    by_step, folder = preview_files(run), run.store.folder
    return {
        step: thumbnail_url(np.asarray(decode_image(folder.read(by_step[step]), "#ffffff")), 1400)
        for step in sorted(by_step, reverse=True)[:_MOST_PREVIEWS]
    }


def _progress_page(run: StoredRun, invocation: Invocation) -> str:
    summary, checkpoints, curve = run.summary(), run.checkpoints(), LossCurve()
    losses, checks, snapshots, notes = [], [], {}, []
    saved = max(checkpoints, default=0)
    with contextlib.suppress(Stale, KeyError):  # the checkpoint's curve has the runs before this one too
        metrics = run.store.table(checkpoints[saved], "metrics.arrow")
        losses, checks = charts.series(metrics, "loss"), charts.series(metrics, "validation_loss")
    for event in run.events():
        if isinstance(event, Step) and (event.step > saved or not losses):
            curve.add(event)
        elif isinstance(event, Checkpoint) and event.snapshot:
            snapshots[event.step] = event.snapshot
        elif isinstance(event, Note):
            notes.append(f"{event.stage}: {event.message}")
    curves = {"Training loss": losses + curve.points(3), "Loss at fixed noise": checks}
    recipe = recipe_of(run)
    return rendered(
        "progress.html",
        name=recipe.name,
        run=summary,
        command=invocation.command,
        started=f"{run.started.astimezone():%Y-%m-%d %H:%M %Z}",
        settings=main_settings(recipe, summary.steps or summary.step) if run.record.recipe else {},
        charts={title: charts.chart_url(title, points, saved) for title, points in curves.items() if points},
        previews=_previews(run),
        snapshots=snapshots,
        notes=notes,
    )
