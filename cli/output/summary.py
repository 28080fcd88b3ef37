"""The summary that a run or a plan ends with."""

from __future__ import annotations

from collections.abc import Iterable

from rich.text import Text

from ...configs.errors import some
from ...tasks.engine.outcomes import STOPPED, Evaluation, Outcome, StageReport
from ...trainer.validation.statistics import score_name
from .terminal import out, plain, say, size_text, table, time_text

_MEMORIES = {"card": "VRAM", "host": "RAM"}
_QUALITIES = {"good": "green", "undertrained": "yellow", "overtrained": "yellow", "burnt": "bold red"}
_STYLES = {"ran": "green", "cached": "cyan", "pending": "yellow", "failed": "bold red", "skipped": "dim"}


def show_outcome(outcome: Outcome) -> None:
    planned = outcome.status == "planned"

    def cost(stage: StageReport) -> str:
        if planned:
            return size_text(stage.details["bytes"]) if stage.details.get("bytes") else ""
        return "" if stage.state == "skipped" else time_text(stage.seconds)

    def why(stage: StageReport) -> str:
        return "" if stage.reason == STOPPED else "see below" if stage.state == "failed" else stage.reason

    def state(stage: StageReport) -> Text:
        return (
            plain("Stopped", "yellow")
            if stage.reason == STOPPED
            else plain(stage.state.title(), _STYLES[stage.state])
        )

    rows = [(s.name, state(s), cost(s), why(s)) for s in outcome.stages]
    heads = ("Stage", "State", "Writes" if planned else "Time", "Why")
    out.print(table(heads, rows, right=heads[2:3]))
    for line in _training_lines(outcome):
        say(line)
    if any(stage.state == "ran" for stage in outcome.stages) and (total := sum(outcome.timeline.values())):
        parts = [f"{name} {time_text(own)}" for name, own in outcome.timeline.items() if own >= total / 100]
        say(f"{time_text(total)} in all: {', '.join(parts)}.")
    if evaluation := outcome.evaluation:
        _show_judgement(evaluation)
    if places := {**outcome.exports, **outcome.files}:
        say()
        for name, location in places.items():
            out.print(plain(f"{name:<11}", "bold") + plain(location), soft_wrap=True)


def _show_judgement(evaluation: Evaluation) -> None:
    names, is_uneven = list(evaluation.scores["base"]), len(set(evaluation.samples.values())) > 1
    rows = [
        (
            label.replace("-", " ") + " *" * label.endswith(f"-{evaluation.checkpoint}"),
            *(f"{found[n]:.4g}" if n in found else "–" for n in names),
            *([evaluation.samples[label]] if is_uneven else []),
        )
        for label, found in evaluation.scores.items()
    ]
    heads = [score_name(name, evaluation.held_out).replace("_", "\n") for name in names]
    heads += ["samples"] * is_uneven
    say()
    out.print(table(("Model", *heads), rows, right=heads))
    say(f"* is the checkpoint to keep: {evaluation.rule}.", "dim")
    if evaluation.verdict == "learned":  # anything else has had its warning, or gets its error
        say(evaluation.message, "green" if evaluation.quality == "good" else "")
    say(f"{evaluation.quality.capitalize()}. {evaluation.advice}", _QUALITIES[evaluation.quality])
    if paths := [suspect.path for suspect in evaluation.suspects]:
        say(f"These do not seem to fit their captions: {some(paths, 6)}. The report shows them.", "yellow")


def _training_lines(outcome: Outcome) -> Iterable[str]:
    train = next((stage for stage in outcome.stages if stage.name == "train" and stage.details), None)
    if train is None:
        return
    found = train.details
    held_out = f"; {found['held_out']:,} held out" if found["held_out"] else ""
    epochs, views = (f"{found[name]:,f}".rstrip("0").rstrip(".") for name in ("epochs", "views_per_image"))
    yield f"\n{found['steps']:,} steps: {epochs} epochs, each image seen {views} times{held_out}."
    if train.state == "ran" and (pace := found["pace"]):
        optimizations = f" with {', '.join(found['ways'])}" if found["ways"] else ""
        yield f"{pace['images'] / pace['seconds']:.3g} images a second on {found['device']}{optimizations}."
        peaks = (
            f"; peak {_MEMORIES[place]} {size_text(size)}" for place, size in found["peak_memory"].items()
        )
        yield f"{pace.get('waiting', 0) / pace['seconds']:.1%} of the time waiting for data{''.join(peaks)}."
        for cache, check in found["compared"].items():
            yield (
                f"Read {found['reads'].get(cache, 0):,} entries from the {cache} cache; {check['items']} "
                f"compared with a fresh encode differ by {check['difference']:.2g}."
            )
