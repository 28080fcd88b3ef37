"""One page of several runs: the settings that differ, their samples, scores and curves."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...configs.errors import Stale
from ...configs.recipe import Recipe
from ...configs.section import flattened
from ...store.results import Result, Store
from ...trainer.validation.statistics import score_name
from ..evaluation import choice
from ..evaluation.samples import label_of, step_of
from ..evaluation.scores import overall
from . import charts
from .report import MEANINGS, rendered

Points = list[tuple[float, float]]
# From the labels of the train stage's key to those of a recipe.
_SETTINGS = {
    "lengths.embedding_steps": "method.embedding_steps",
    "lengths.": "train.",
    "cache precision": "cache.precision",
    "validation share": "validation.share",
    "prior weight": "prior.weight",
    "output preservation": "output_preservation",
    "data": "images and captions",
}


@dataclass
class ComparedRun:
    title: str
    step: int
    settings: dict[str, Any]
    scores: dict[str, float] = field(default_factory=dict)
    quality: str = ""
    curves: dict[str, Points] = field(default_factory=dict)
    samples: dict[str, list[str]] = field(default_factory=dict)
    """The thumbnails of each prompt."""


def _settings(inputs: Mapping[str, Any]) -> dict[str, Any]:
    pattern = "^(" + "|".join(map(re.escape, _SETTINGS)) + ")"
    named = {re.sub(pattern, lambda found: _SETTINGS[found[0]], n): v for n, v in flattened(inputs).items()}
    return {
        name: value for name, value in named.items() if name not in ("buckets.crops", "resumed optimizer")
    }


def stored_run(
    store: Store,
    title: str,
    step: int,
    train: Result | None,
    evaluation: Result | None,
    version: Mapping[str, Any],
) -> ComparedRun:
    """From what the store still has of it. A `version` keeps its settings and scores for good."""
    run = ComparedRun(title, step, _settings(train.inputs if train else version.get("settings") or {}))
    held_out = evaluation.info["held_out"] if evaluation else bool(run.settings.get("validation.share"))
    run.scores = {
        score_name(n, held_out): overall(n, values) for n, values in version.get("scores", {}).items()
    }
    with contextlib.suppress(Stale, KeyError):
        last = store.required(train.info["checkpoints"][-1]["manifest"] if train else version["checkpoint"])
        run.curves["training loss"] = charts.series(store.table(last, "metrics.arrow"), "loss")
    with contextlib.suppress(Stale):
        if (
            evaluation
            and label_of(step) in (measured := json.loads(store.read(evaluation, "scores.json")))["scores"]
        ):
            run.quality = choice.Evidence(measured, held_out).quality(step).name
            scores = measured["scores"]
            for name, values in scores[label_of(step)].items():
                run.scores[score_name(name, held_out)] = overall(name, values)
                # A curve is of the samples that all checkpoints have, or it would bend with the prompts.
                if shared := [
                    key for key in values if all(key in own.get(name, ()) for own in scores.values())
                ]:
                    run.curves[score_name(name, held_out)] = [
                        (step_of(label), overall(name, {key: own[name][key] for key in shared}))
                        for label, own in scores.items()
                    ]
            for row in json.loads(store.read(evaluation, "gallery.json")):  # pairs often share a prompt
                run.samples.setdefault(row["prompt"], []).extend(row["thumbnails"][label_of(step)])
    return run


def saved_run(
    store: Store, title: str, inputs: Mapping[str, Any], checkpoint: Result, samples: dict[str, list[str]]
) -> ComparedRun:
    """A checkpoint by itself. Its only score is that of the learning check, if one fell on its step."""
    run = ComparedRun(title, checkpoint.info["step"], _settings(inputs), samples=samples)
    metrics, name = store.table(checkpoint, "metrics.arrow"), "validation_loss"
    run.curves["training loss"] = charts.series(metrics, "loss")
    if name in metrics.column_names and (loss := metrics[name][-1].as_py()) is not None:
        run.scores[score_name(name, bool(inputs["validation share"]))] = loss
    return run


def _text(name: str, value: Any) -> str:
    if value is None:  # keys leave defaults out
        table, _, setting = name.partition(".")
        value = getattr(getattr(Recipe.model_fields.get(table), "default", None), setting, None)
    if value in (None, ()):
        return "–"
    return re.sub(
        r"\b([0-9a-f]{8})[0-9a-f]{24}\b", r"\1", value if isinstance(value, str) else json.dumps(value)
    )


def differing_settings(runs: Sequence[ComparedRun]) -> dict[str, list[str]]:
    names = sorted({name for run in runs for name in run.settings})
    rows = {
        name: [_text(name, run.settings.get(name)) if run.settings else "unknown" for run in runs]
        for name in names
    }
    return {name: values for name, values in rows.items() if len(set(values) - {"unknown"}) > 1}


def comparison_page(name: str, runs: Sequence[ComparedRun]) -> str:
    curves = dict.fromkeys(name for run in runs for name, points in run.curves.items() if points)
    return rendered(
        "comparison.html",
        name=name,
        runs=runs,
        colours=charts.COLOURS,
        settings=differing_settings(runs),
        prompts=list(dict.fromkeys(prompt for run in runs for prompt in run.samples)),
        meanings=MEANINGS,
        scores={
            score: [f"{run.scores[score]:.4g}" if score in run.scores else "–" for run in runs]
            for score in MEANINGS
            if any(score in run.scores for run in runs)
        },
        charts={
            title: charts.curves_url(
                title, {n: run.curves[title] for n, run in enumerate(runs) if run.curves.get(title)}
            )
            for title in curves
        },
    )
