"""The `sweep` command: every combination of some settings, on one store, ranked."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ..configs import Recipe, SafelightError, UserError, load_recipe
from ..store.keys import key_of
from ..tasks.reports import Outcome, observer
from ..tasks.scores import SCORES
from .running import flow_session
from .terminal import Display, err, out, say, table

_LOWER_IS_BETTER = ("validation_loss", "copying", "class_drift")
_MOST_RUNS = 256


def split_values(text: str) -> list[str]:
    """At commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in re.findall(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", text, re.DOTALL):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return list(dict.fromkeys(value.strip() for value in values))


def _variants(location: str, overrides: Sequence[str]) -> list[tuple[list[str], Recipe]]:
    """What sets each apart, and its recipe. All are checked before any runs."""
    choices = [
        [f"{name}{sign}{v}" for v in split_values(text)]
        for name, sign, text in (o.partition("=") for o in overrides)
    ]
    combinations = list(itertools.islice(itertools.product(*choices), _MOST_RUNS + 1))
    if not 1 < len(combinations) <= _MOST_RUNS:
        raise UserError(
            f"A sweep has 2 to {_MOST_RUNS} runs. List values with commas: --set "
            f"train.learning_rate=1e-4,3e-4"
        )
    variants = []
    for chosen in combinations:
        recipe, tag = load_recipe(location, chosen), key_of(chosen)[:6]
        # Each has a name and a folder of its own, so that none replaces what the recipe has published.
        export = recipe.export.model_copy(update={"to": f"{recipe.export.to}/sweep/{tag}"})
        varied = [setting for setting, among in zip(chosen, choices, strict=True) if len(among) > 1]
        names = {"name": f"{recipe.name}-{tag}", "compare_with": recipe.compare_with or recipe.name}
        variants.append((varied, recipe.model_copy(update={**names, "export": export})))
    return variants


def sweep(location: str, overrides: Sequence[str], score: str, answer: dict[str, Any]) -> None:
    if score not in SCORES:
        raise UserError(f"--rank-by: there is no score {score!r}. Choose from {', '.join(SCORES)}.")
    variants = _variants(location, overrides)
    runs: list[dict[str, Any]] = answer.setdefault("runs", [])
    with flow_session() as finetune:
        for number, (settings, recipe) in enumerate(variants, 1):
            say(f"Run {number} of {len(variants)}: {' '.join(settings)}", "bold", err)
            error = None
            with Display() as display:
                observer.set(display)
                try:
                    finetune(recipe)
                except Exception as raised:
                    say(error := str(raised), "red", err)
            outcome = display.outcome or Outcome()
            judgement = outcome.evaluation
            scores = judgement.scores[f"step-{judgement.checkpoint}"] if judgement else {}
            found = {
                "checkpoint": judgement and judgement.checkpoint,
                "scores": scores,
                "exports": outcome.exports,
            }
            states = {stage.name: stage.state for stage in outcome.stages}
            runs.append(
                {
                    "settings": settings,
                    "status": outcome.status,
                    "error": error,
                    "states": states,
                    "folder": recipe.export.to,
                    **found,
                }
            )
    sign = 1 if score in _LOWER_IS_BETTER else -1
    runs.sort(
        key=lambda run: (
            run["status"] != "done",
            score not in run["scores"],
            sign * run["scores"].get(score, 0),
        )
    )
    rows = [
        (
            rank if run["status"] == "done" else "",
            " ".join(run["settings"]),
            f"{run['scores'][score]:.4g}" if score in run["scores"] else "",
            run["checkpoint"] or "",
            run["error"].partition(". ")[0] if run["error"] else "/".join(run["folder"].split("/")[-3:]),
        )
        for rank, run in enumerate(runs, 1)
    ]
    out.print(table(("", "Settings", score, "Step", "Files"), rows, (score, "Step")))
    if runs[0]["status"] != "done":
        raise SafelightError("Every run of the sweep failed.")
    answer["status"] = "done"
