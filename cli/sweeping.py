"""The `sweep` command: every combination of some settings, on one store, ranked."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..configs import Recipe, SafelightError, UserError, load_recipe
from ..store.keys import key_of
from ..store.results import Store
from ..store.sweeps import note_sweep
from ..tasks.outcomes import Outcome, observer
from ..tasks.scores import SCORES
from .answers import message_of
from .running import flow_session
from .terminal import Display, err, out, say, table

_LOWER_IS_BETTER = ("validation_loss", "copying", "class_drift")
_MOST_RUNS = 256


class _Variant(NamedTuple):
    settings: list[str]
    """What sets it apart."""
    recipe: Recipe
    origin: str
    """The name of the recipe that it varies."""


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


def _variants(location: str, overrides: Sequence[str]) -> list[_Variant]:
    """All are checked before any runs."""
    assignments = (override.partition("=") for override in overrides)
    choices = [[name + sign + value for value in split_values(text)] for name, sign, text in assignments]
    combinations = list(itertools.islice(itertools.product(*choices), _MOST_RUNS + 1))
    if not 1 < len(combinations) <= _MOST_RUNS:
        raise UserError(
            f"A sweep has 2 to {_MOST_RUNS} runs. "
            "List values with commas: --set train.learning_rate=1e-4,3e-4"
        )
    variants = []
    for chosen in combinations:
        recipe, tag = load_recipe(location, chosen), key_of(chosen)[:6]
        # Each has a name and a folder of its own, so that none replaces what the recipe has published.
        export = recipe.export.model_copy(update={"to": f"{recipe.export.to}/sweep/{tag}"})
        varied = [setting for setting, among in zip(chosen, choices, strict=True) if len(among) > 1]
        names = {"name": f"{recipe.name}-{tag}", "compare_with": recipe.promoted_name}
        variants.append(_Variant(varied, recipe.model_copy(update={**names, "export": export}), recipe.name))
    return variants


def _run(finetune: Callable[[Recipe], Outcome], variant: _Variant, names: Sequence[str]) -> dict[str, Any]:
    """A failure is part of the answer. `names` are those of all the sweep's variants."""
    from ..flows._credentials import block_credentials  # it imports Prefect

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
    judgement = outcome.evaluation
    return {
        "settings": variant.settings,
        "status": outcome.status,
        "error": error,
        "states": {stage.name: stage.state for stage in outcome.stages},
        "folder": variant.recipe.export.to,
        "checkpoint": judgement and judgement.checkpoint,
        "scores": judgement.scores[f"step-{judgement.checkpoint}"] if judgement else {},
        "exports": outcome.exports,
    }


def _standing(run: dict[str, Any], score: str) -> tuple[bool, bool, float]:
    sign = 1 if score in _LOWER_IS_BETTER else -1
    return run["status"] != "done", score not in run["scores"], sign * run["scores"].get(score, 0)


def _show(runs: Sequence[dict[str, Any]], score: str) -> None:
    rows = [
        (
            rank if run["status"] == "done" else "",
            " ".join(run["settings"]),
            f"{run['scores'][score]:.4g}" if score in run["scores"] else "",
            run["checkpoint"] or "",
            run["error"].partition(". ")[0]
            if run["error"]
            else "/".join(re.split(r"[/\\]", run["folder"])[-3:]),
        )
        for rank, run in enumerate(runs, 1)
    ]
    out.print(table(("", "Settings", score, "Step", "Files"), rows, (score, "Step")))


def sweep(location: str, overrides: Sequence[str], score: str, answer: dict[str, Any]) -> None:
    if score not in SCORES:
        raise UserError(f"--rank-by: there is no score {score!r}. Choose from {', '.join(SCORES)}.")
    variants = _variants(location, overrides)
    names = [variant.recipe.name for variant in variants]
    runs: list[dict[str, Any]] = answer.setdefault("runs", [])
    with flow_session() as finetune:
        for number, variant in enumerate(variants, 1):
            say(f"Run {number} of {len(variants)}: {' '.join(variant.settings)}", "bold", err)
            runs.append(_run(finetune, variant, names))
    runs.sort(key=lambda run: _standing(run, score))
    _show(runs, score)
    if runs[0]["status"] != "done":
        raise SafelightError("Every run of the sweep failed.")
    answer["status"] = "done"
