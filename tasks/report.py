"""The report of a run: one HTML file that needs nothing else."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa

from . import charts
from .bucket import bucket_problems
from .gallery import BASE, label_of
from .outcomes import Judgement
from .run import Run
from .scores import SCORES

_PROBLEMS = 200
_MEANINGS = {
    "validation_loss": "At fixed noise. Lower is better.",
    "subject_similarity": "Likeness to the training images. Higher is better.",
    "prompt_following": "Likeness to the prompt. Higher is better.",
    "diversity": "Difference between seeds. Near 0, every seed gives one picture.",
    "copying": "Likeness to the nearest training image. Near 1 is a copy.",
    "class_drift": "Change in the class prompt's pictures. Lower is better.",
    "control_gain": "Loss with wrong controls over loss with right ones, minus one.",
}


def final_metrics(run: Run) -> pa.Table:
    last = run.result("train").info["checkpoints"][-1]
    return run.store.table(run.store.required(last["manifest"]), "metrics.arrow")


def _charts(run: Run, judgement: Judgement) -> list[dict[str, Any]]:
    metrics, base = final_metrics(run), judgement.scores[BASE]
    where = "held-out" if run.result("evaluate").info["held_out"] else "training"
    curves = (
        ("validation_loss", f"Loss at fixed noise, on {where} images"),
        ("control_gain", "Control gain"),
        ("loss", "Training loss"),
        ("class_loss", "Training loss on class images"),
    )
    return [
        charts.chart(
            title,
            [(0, base[name]), *points] if name in base else points,
            len(metrics),
            judgement.checkpoint,
            base.get(name),
        )
        for name, title in curves
        if (points := charts.series(metrics, name))
    ]


def write_report(run: Run) -> None:
    if not (judgement := run.outcome.evaluation):
        return
    scanned = run.store.table(run.result("scan"), "problems.arrow")
    problems = scanned.sort_by([("skipped", "descending")]).slice(0, _PROBLEMS).to_pylist()
    unfit = bucket_problems(run) if run.result("bucket").info["problems"] else []
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    page = template.render(
        name=run.recipe.name,
        model=run.model.label,
        method=run.recipe.method.kind.replace("_", " "),
        items=run.summary["items"],
        when=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        outcome=run.outcome,
        judgement=judgement,
        chosen=label_of(judgement.checkpoint),
        charts=_charts(run, judgement),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        gallery=json.loads(run.store.read(run.result("evaluate"), "gallery.json")),
        meanings={
            name: _MEANINGS[name]
            for name in SCORES
            if name != "control_gain" or run.recipe.method.needs_control
        },
        problems=(problems + unfit)[:_PROBLEMS],
        problem_count=len(scanned) + len(unfit),
    )
    run.outcome.files["report"] = run.journal.attach(".html", page.encode(errors="replace"))
