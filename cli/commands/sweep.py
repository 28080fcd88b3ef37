"""The `sweep` command: every combination of some settings, on one store, ranked."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from ...configs import Recipe, SafelightError, UserError
from ...flows.sweeps import Variant, ranking_key, variants_of
from ...store.results import Store
from ...store.sweeps import note_sweep
from ...tasks.engine.outcomes import Outcome, observer
from ...tasks.evaluation.scores import SCORES
from ...trainer.validation.statistics import score_name
from ..output.answers import message_of
from ..output.shell import quoted
from ..output.terminal import Display, err, out, say, table
from .run import flow_session


def _run(finetune: Callable[[Recipe], Outcome], variant: Variant, names: Sequence[str]) -> dict[str, Any]:
    """A failure is part of the answer. `names` are those of all the sweep's variants."""
    from ...tasks.engine.credentials import block_credentials

    error = None
    with Display() as display:
        observer.set(display)
        try:
            finetune(variant.recipe)
        except Exception as raised:
            say(error := message_of(raised), "red", err)
        finally:
            # Only the run can make the store. A record that is lost only makes `gc` keep more.
            with contextlib.suppress(Exception), block_credentials(variant.recipe.credentials):
                if display.outcome and (store := Store(variant.recipe.store)).exists:
                    note_sweep(store, variant.origin, names)
    outcome = display.outcome or Outcome()
    evaluation = outcome.evaluation
    return {
        "settings": variant.settings,
        "status": outcome.status,
        "error": error,
        "states": {stage.name: stage.state for stage in outcome.stages},
        "folder": variant.recipe.export.to,
        "checkpoint": evaluation and evaluation.checkpoint,
        "quality": evaluation and evaluation.quality,
        "held_out": evaluation and evaluation.held_out,
        "scores": evaluation.scores[f"step-{evaluation.checkpoint}"] if evaluation else {},
        "exports": outcome.exports,
    }


def _show(runs: Sequence[dict[str, Any]], score: str) -> None:
    rows = [
        (
            rank if run["status"] == "done" else "",
            " ".join(run["settings"]),
            f"{run['scores'][score]:.4g}" if score in run["scores"] else "",
            run["checkpoint"] or "",
            run["quality"] or "",
            run["error"].partition(". ")[0]
            if run["error"]
            else "/".join(re.split(r"[/\\]", run["folder"])[-3:]),
        )
        for rank, run in enumerate(runs, 1)
    ]
    head = score_name(score, any(run["held_out"] for run in runs))
    out.print(table(("", "Settings", head, "Step", "Quality", "Files"), rows, (head, "Step")))


def sweep(location: str, overrides: Sequence[str], score: str, answer: dict[str, Any]) -> None:
    if score not in SCORES:
        raise UserError(f"--rank-by: there is no score {score!r}. Choose from {', '.join(SCORES)}.")
    variants = variants_of(location, overrides)
    names = [variant.recipe.history or variant.recipe.name for variant in variants]
    runs: list[dict[str, Any]] = answer.setdefault("runs", [])
    with flow_session() as finetune:
        for number, variant in enumerate(variants, 1):
            say(f"Run {number} of {len(variants)}: {' '.join(variant.settings)}", "bold", err)
            runs.append(_run(finetune, variant, names))
    runs.sort(key=lambda run: ranking_key(run, score))
    _show(runs, score)
    if runs[0]["status"] != "done":
        raise SafelightError("Every run of the sweep failed.")
    say(f"To see them side by side: safelight compare {quoted(location)} --sweep --out sweep.html", "dim")
    answer["status"] = "done"
