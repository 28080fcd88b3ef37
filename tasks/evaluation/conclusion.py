"""The one verdict of a run: what happened, the evidence, and the command to go on with."""

from __future__ import annotations

from typing import NamedTuple

from ...configs.errors import counted, some
from ...trainer.validation.statistics import EDIT_NOT_LEARNED, NOT_MOVING, PAIR_CAUSES, SETTLED_STEPS, Verdict
from ..engine.context import StageContext
from ..engine.outcomes import Conclusion, Evaluation
from .choice import Quality, Remedy

_HEADLINES = {
    "good": "Good: it has learned from the images.",
    "undertrained": "Undertrained: it has not learned enough.",
    "overtrained": "Overtrained: it has trained for too long.",
    "burnt": "Burnt: training has damaged the model.",
}
_TOO_EARLY = "Too early to tell."
_WORTH_JUDGING = 3 * SETTLED_STEPS


class _Next(NamedTuple):
    purpose: str
    command: str
    change: str | None = None


def _changing(context: StageContext, purpose: str, setting: str) -> _Next:
    return _Next(purpose, context.session.invocation.command("run", set=setting), setting)


def _with_rate(context: StageContext, factor: float) -> _Next:
    rate = f"{(context.recipe.train.learning_rate or 0) * factor:.2g}"
    purpose = f"{'Raise' if factor > 1 else 'Lower'} train.learning_rate to {rate}."
    return _changing(context, purpose, f"train.learning_rate={rate}")


def _with_steps(context: StageContext, total: int, purpose: str) -> _Next:
    steps = max(1, total // context.recipe.train.cycles)
    return _changing(context, purpose.format(steps), f"train.steps={steps}")


def _next(context: StageContext, found: Evaluation, remedy: Remedy, learning: Verdict, prompt: str) -> _Next:
    recipe, command = context.recipe, context.session.invocation.command
    last = context.result("train").info["checkpoints"][-1]["step"]
    if learning.causes == NOT_MOVING:
        usual = recipe.train.usual_rate(recipe.method.kind)
        return _with_rate(context, max(10, usual / (recipe.train.learning_rate or usual)))
    if learning.state == "none" and recipe.method.needs_control:
        return _Next(
            "Check that each control belongs to its image.", command("inspect", "--previews", "crops")
        )
    if learning.causes == PAIR_CAUSES:
        return _Next(
            "Check that each reference belongs to its image.", command("inspect", "--out", "pairs.html")
        )
    match remedy:
        case Remedy.WAIT:
            return _with_steps(context, _WORTH_JUDGING, "Raise train.steps to {:,}.")
        case Remedy.LONGER:
            return _with_steps(context, 2 * last, "Raise train.steps to {:,}.")
        case Remedy.SHORTER:
            return _with_steps(context, found.checkpoint // 2, "Add images, or lower train.steps to {:,}.")
        case Remedy.HIGHER_RATE:
            return _with_rate(context, 2)
        case Remedy.LOWER_RATE:
            return _with_rate(context, 1 / 3)
        case Remedy.BEST:
            purpose = f'Set export.checkpoint = "best", which takes step {found.best:,} and trains nothing.'
            return _changing(context, purpose, "export.checkpoint=best")
    if found.failed_gates and not recipe.export.despite_gates:
        return _Next("If the samples are good enough for you, publish it.", command("run", "--export-anyway"))
    if recipe.method.needs_control:
        return _Next("Look at its samples.", command("report"))
    options = "--checkpoint", found.checkpoint, "--prompt", prompt or "YOUR PROMPT", "--out", "try.png"
    if recipe.reference_count:
        references = ["--reference", "YOUR.png"] * context.reference_count
        return _Next("Try it on an image of your own.", command("sample", *references, *options))
    return _Next("Try it, and change the prompt.", command("sample", *options))


def _about_the_dataset(context: StageContext, found: Evaluation) -> list[str]:
    lines = []
    if context.has("curate"):
        details = context.result("curate").info["details"]
        if trained := details["flagged"] - details["dropped"]:
            lines.append(f"It was trained on {counted(trained, 'flagged image')}; see `safelight inspect`.")
    if paths := [suspect.path for suspect in found.suspects]:
        lines.append(f"The base model finds that the caption may not fit {some(paths, 6)}.")
    return lines


def conclude(
    context: StageContext, found: Evaluation, quality: Quality, learning: Verdict, prompt: str
) -> tuple[str, Conclusion]:
    """The advice, and the conclusion. `prompt` is one to try, if there is any."""
    is_still = learning.causes == NOT_MOVING
    is_early = quality.remedy is Remedy.WAIT and not is_still
    headline, reasons = _TOO_EARLY if is_early else _HEADLINES[quality.name], quality.reasons
    if is_still:
        headline, reasons = "It has learned nothing.", [NOT_MOVING]
    elif learning.finding.startswith(EDIT_NOT_LEARNED):
        headline, reasons = EDIT_NOT_LEARNED, []
    elif context.recipe.reference_count and quality.name == "good" and learning.state == "learned":
        headline = "Good: it has learned the edit."
    evidence = list(reasons)
    if not (is_early or is_still):
        evidence.append(learning.finding.partition(". ")[2])
    if len(found.scores) > 2:  # there was a choice
        chosen = f"Step {found.checkpoint:,} was chosen: {found.rule}."
        evidence.append(f"{chosen} This early, that choice says little." if is_early else chosen)
    if failed := [gate for gate in found.failed_gates if not context.recipe.export.despite_gates]:
        headline += f" It was not published, as the {failed[0].name} gate failed."
    evidence += [f"Gate {gate.state}: {gate.message}" for gate in found.gates if gate.name != "learning"]
    evidence += _about_the_dataset(context, found)
    purpose, command, change = _next(context, found, quality.remedy, learning, prompt)
    advice = " ".join([*([_TOO_EARLY] if is_early else []), *(reasons or [headline]), purpose])
    return advice, Conclusion(headline, evidence, purpose, command, change)
