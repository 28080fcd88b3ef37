"""Choosing a checkpoint, and judging whether it may be published. Done afresh on every run."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from ...configs.errors import GateFailed, UserError
from ...configs.quality import Gate
from ...configs.recipe import Recipe
from ...store.results import Result
from ...trainer.validation.statistics import Difference
from ..engine.context import StageContext
from ..engine.outcomes import Evaluation, GateReport
from . import suspects
from .choice import Evidence
from .conclusion import conclude
from .samples import label_of
from .scores import Values, overall

_LEARNING = {"learned": "passed", "inconclusive": "inconclusive", "none": "failed"}


def kept_checkpoint(context: StageContext, step: int, setting: str) -> dict[str, Any]:
    checkpoints = {each["step"]: each for each in context.result("train").info["checkpoints"]}
    if step not in checkpoints:
        kept = ", ".join(map(str, checkpoints))
        raise UserError(f"{setting}: no checkpoint of step {step} is kept. Choose from {kept}.")
    return checkpoints[step]


def _choice(context: StageContext, result: Result, evidence: Evidence) -> tuple[int, str]:
    """The step that the recipe asks for, and the rule that gives it."""
    match context.recipe.export.checkpoint:
        case "best":
            return evidence.best()
        case "recommended":
            return result.info["recommended"], result.info["rule"]
        case "last":
            return context.result("train").info["checkpoints"][-1]["step"], "as export.checkpoint says"
        case step:
            return int(step), "as export.checkpoint says"


def chosen_checkpoint(context: StageContext, evaluation: Result) -> dict[str, Any]:
    evidence = context.session.remembered(
        (evaluation.manifest, "evidence"),
        lambda: Evidence(
            json.loads(context.store.read(evaluation, "scores.json")), evaluation.info["held_out"]
        ),
    )
    return kept_checkpoint(context, _choice(context, evaluation, evidence)[0], "export.checkpoint")


def _within(gate: Gate, low: float, high: float) -> bool:
    """Whether some value from `low` to `high` meets the gate."""
    return (gate.min is None or high >= gate.min) and (gate.max is None or low <= gate.max)


def _judged(gate: Gate, values: Values, promoted: Mapping[str, Any] | None, weights: str) -> tuple[str, str]:
    value = overall(gate.score, values)
    limits = " and ".join(
        f"{word} {n:g}" for word, n in (("at least", gate.min), ("at most", gate.max)) if n is not None
    )
    if gate.against == "absolute":
        state = "passed" if _within(gate, value, value) else "failed"
        return state, f"{gate.score} is {value:.4g}, and must be {limits}."
    if not promoted:
        return "passed", "Nothing is published yet to compare with."
    if promoted["weights"] == weights:
        return "passed", "This is the published model."
    if not (old := promoted["scores"].get(gate.score)):
        return "inconclusive", f"The published model has no {gate.score}."
    if len({name.rpartition(":")[0] for name in (*values, *old)}) > 1:
        return "inconclusive", f"The published model's {gate.score} was scored in another way."
    if shared := values.keys() & old.keys():
        change = Difference.of([values[name] - old[name] for name in sorted(shared)])
    else:  # other prompts or other images: nothing to pair
        change = Difference(value - overall(gate.score, old), 0, 1)
    told = (
        f"{gate.score} changed by {change.mean:+.3g} ± {change.error:.2g} "
        f"from version {promoted['version']}, and the change must be {limits}."
    )
    if _within(gate, change.mean, change.mean):
        return "passed", told
    return "inconclusive" if change.count > 1 and _within(gate, change.low, change.high) else "failed", told


def judge(
    context: StageContext,
    result: Result,
    measured: Mapping[str, Any],
    missing: dict[str, str],
    prompt: str = "",
) -> Evaluation:
    """Judge the chosen checkpoint by the recipe's gates. `refuse_failed` acts on the answer."""
    evidence, info = Evidence(measured, result.info["held_out"]), result.info
    step, rule = _choice(context, result, evidence)
    checkpoint, label = kept_checkpoint(context, step, "export.checkpoint"), label_of(step)
    promoted = context.session.promoted()
    learning = evidence.learning(step)
    gates = []
    if context.recipe.check.gate:
        gates.append(GateReport("learning", _LEARNING[learning.state], learning.message))
    for gate in context.recipe.gates:
        if values := measured["scores"][label].get(gate.score):
            gates.append(GateReport(gate.score, *_judged(gate, values, promoted, checkpoint["weights"])))
        else:
            gates.append(GateReport(gate.score, "failed", f"{gate.score} is missing: {missing[gate.score]}"))
    scores = {
        model: {n: overall(n, v) for n, v in found.items()} for model, found in measured["scores"].items()
    }
    quality = evidence.quality(step)
    found = Evaluation(
        learning.state,
        learning.message,
        step,
        rule,
        info["recommended"],
        gates,
        scores,
        missing,
        info["held_out"],
        evidence.best()[0],
        quality.name,
        "",
        suspects.named(context, result),
        {model: sum(name.startswith(f"{model}/") for name in result.files) for model in scores},
    )
    advice, conclusion = conclude(context, found, quality, learning, prompt)
    return dataclasses.replace(found, advice=advice, conclusion=conclusion)


def refuse_failed(recipe: Recipe, evaluation: Evaluation) -> None:
    if evaluation.failed_gates and not recipe.export.despite_gates:
        raise GateFailed(
            " ".join(f"The {gate.name} gate failed. {gate.message}" for gate in evaluation.failed_gates)
            + "\nThe published files are as they were, and the checkpoints are kept. "
            "To publish all the same, add --export-anyway."
        )
