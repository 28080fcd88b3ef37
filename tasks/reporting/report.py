"""The report of a run: one HTML file that needs nothing else."""

from __future__ import annotations

import json
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa

from ...configs.summary import main_settings
from ...configs.text import inert
from ...trainer.validation.statistics import score_name
from ..engine.context import StageContext
from ..engine.outcomes import Evaluation, Outcome
from ..evaluation import suspects
from ..evaluation.samples import BASE, label_of
from ..evaluation.scores import SCORES, suits
from . import charts
from .problems import worst_problems

_PROBLEMS = 200
MEANINGS = {
    "validation_loss": "On held-out images, at fixed noise. Lower is better.",
    "training_image_loss": "On training images, at fixed noise. It cannot show overfitting.",
    "subject_similarity": "Likeness to the training images. Higher is better.",
    "color_similarity": "Likeness in colours to the nearest training image. Higher is better.",
    "prompt_following": "Likeness to the prompt. Higher is better.",
    "diversity": "Difference between seeds. Near 0, every seed gives the same image.",
    "copying": "Likeness to the nearest training image. Near 1 is a copy.",
    "class_drift": "Change in the class prompt's samples. Lower is better.",
    "control_gain": "Loss with wrong controls over loss with right ones, minus one.",
    "edit_match": "How far it changes the reference as the target does. 1 is the target, and 0 a copy.",
}


def final_metrics(context: StageContext) -> pa.Table:
    last = context.result("train").info["checkpoints"][-1]
    return context.store.table(context.store.required(last["manifest"]), "metrics.arrow")


def _charts(context: StageContext, evaluation: Evaluation) -> dict[str, str]:
    metrics, base = final_metrics(context), evaluation.scores[BASE]
    where = "held-out" if context.result("evaluate").info["held_out"] else "training"
    curves = (
        ("validation_loss", f"Loss at fixed noise, on {where} images"),
        ("control_gain", "Control gain"),
        ("loss", "Training loss"),
        ("class_loss", "Training loss on the class"),
    )
    found = {}
    for name, title in curves:
        if points := charts.series(metrics, name):
            start = [(0, base[name])] if name in base else []
            found[title] = charts.chart_url(title, [*start, *points], evaluation.checkpoint, base.get(name))
    return found


def _shown(value: object) -> object:
    return inert(value) if type(value) is str else value  # a subclass is markup


def rendered(template: str, **values: Any) -> str:
    """A page in which every value stays text."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=_shown, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(template).render(values)


def write_report(context: StageContext, outcome: Outcome) -> str:
    """Write the report beside the run's record, and return its location."""
    evaluation = context.upstream.evaluation
    assert evaluation
    problems, problem_count = worst_problems(context, _PROBLEMS)
    page = rendered(
        "report.html",
        name=context.recipe.name,
        model=context.model.label,
        method=context.recipe.method.kind.replace("_", " "),
        items=context.summary["items"],
        when=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        outcome=outcome,
        evaluation=evaluation,
        chosen=label_of(evaluation.checkpoint),
        charts=_charts(context, evaluation),
        settings=main_settings(context.recipe, context.result("train").info["checkpoints"][-1]["step"]),
        fit=suspects.stored(context, context.result("evaluate")),
        gallery=json.loads(context.store.read(context.result("evaluate"), "gallery.json")),
        meanings={
            name: (score_name(name, evaluation.held_out), MEANINGS[score_name(name, evaluation.held_out)])
            for name in SCORES
            if suits(name, context.recipe)
        },
        problems=problems,
        problem_count=problem_count,
        findings=[note.removeprefix("scan: ") for note in outcome.notes if note.startswith("scan: Near-dup")],
    )
    return context.session.journal.attach(".html", page.encode(errors="replace"))
