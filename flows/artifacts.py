"""A run's artifacts in the Prefect UI: its dataset and its result. They may not fail the run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from ..data.images import decode_image, thumbnail_url
from ..tasks.engine.context import StageContext
from ..tasks.engine.outcomes import Outcome
from ..tasks.engine.ui import artifact_key
from ..tasks.evaluation.samples import grid_name
from ..tasks.reporting import charts
from ..tasks.reporting.model_card import code
from ..tasks.reporting.report import final_metrics
from ..trainer.validation.statistics import score_name


def _table(heads: list[str], rows: list[list[object]]) -> str:
    lines: list[Sequence[object]] = [heads, ["---"] * len(heads), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def _dataset(context: StageContext) -> str:
    rows = [
        [index, found["layout"], found["items"], found["skipped"]]
        for index, found in enumerate(context.summary["datasets"])
    ]
    parts = ["## Dataset", _table(["Dataset", "Layout", "Items", "Skipped"], rows)]
    if context.has("bucket"):
        views = context.table("bucket", "views")
        sizes = Counter(zip(views["width"].to_pylist(), views["height"].to_pylist(), strict=True))
        parts.append(
            _table(["Bucket", "Images"], [[f"{w}×{h}", count] for (w, h), count in sizes.most_common(20)])
        )
    results = (context.result(stage) for stage in ("scan", "curate", "mask") if context.has(stage))
    notes = dict.fromkeys(note for result in results for note in result.info.get("notes", ()))
    return "\n\n".join([*parts, *(f"- {code(note)}" for note in notes)])


def _result(context: StageContext, outcome: Outcome) -> str:
    evaluation = outcome.evaluation
    assert evaluation and evaluation.conclusion
    conclusion = evaluation.conclusion
    curve = charts.chart_url(
        "Training loss", charts.series(final_metrics(context), "loss"), evaluation.checkpoint, kind="png"
    )
    names = list(evaluation.scores["base"])
    rows: list[list[object]] = [
        [label, *(f"{found[name]:.4g}" if name in found else "–" for name in names)]
        for label, found in evaluation.scores.items()
    ]
    heads = [score_name(name, evaluation.held_out) for name in names]
    places = {**outcome.exports, **outcome.files}
    parts = [
        f"## {conclusion.headline}",
        "\n".join(f"- {code(line)}" for line in conclusion.evidence),
        f"Next: {conclusion.next_step_by_command} {code(conclusion.command)}",
        _table(["Model", *heads], rows),
        "\n".join(f"- Gate {gate.name}: {gate.state}" for gate in evaluation.gates),
        "\n".join(f"- {name}: {code(place)}" for name, place in places.items()),
        f"![Training loss]({curve})",
    ]
    if "grid.png" in (result := context.result("evaluate")).files:
        grid = decode_image(context.store.read(result, grid_name(result, evaluation.checkpoint)), "#ffffff")
        # No larger, as all of it goes in the database.
        parts.append(f"![Samples]({thumbnail_url(np.asarray(grid), 1100)})")
    return "\n\n".join(parts)


def create_artifacts(context: StageContext, outcome: Outcome) -> None:
    """Create those that are new. A run that found everything cached adds nothing to the database."""
    ran = {report.name for report in outcome.stages if report.state == "ran"}
    name = context.recipe.name
    try:
        if ran & {"scan", "curate", "mask", "bucket"}:
            create_markdown_artifact(
                _dataset(context), key=artifact_key(name, "dataset"), description="The dataset"
            )
        if ran & {"evaluate", "export"} and outcome.evaluation:
            create_markdown_artifact(
                _result(context, outcome),
                key=artifact_key(name, "result"),
                description="Scores, samples and files",
            )
    except Exception as error:
        get_run_logger().warning("The run's artifacts could not be created: %s", type(error).__name__)
