"""The summary that a run or a plan ends with."""

from __future__ import annotations

from collections.abc import Iterable

from rich.text import Text

from ...api.planning import score_titles, training_figures
from ...api.values import STOPPED, Conclusion, Evaluation, Outcome, StageReport
from ...configs.units import size_text, time_text
from .terminal import out, plain, say, table

_MEMORIES = {"card": "VRAM", "host": "RAM"}
_QUALITIES = {"good": "green", "undertrained": "yellow", "overtrained": "yellow", "burnt": "bold red"}
_STYLES = {"ran": "green", "cached": "cyan", "pending": "yellow", "failed": "bold red", "skipped": "dim"}


def show_outcome(outcome: Outcome) -> None:
    planned = outcome.status == "planned"

    def cost(stage: StageReport) -> str:
        if planned:
            return size_text(stage.bytes_to_write) if stage.bytes_to_write else ""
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
    if outcome.downloads:
        say(f"It would download {', '.join(outcome.downloads)}.")
    for line in _training_lines(outcome):
        say(line)
    if any(stage.state == "ran" for stage in outcome.stages) and (total := sum(outcome.timeline.values())):
        parts = [f"{name} {time_text(own)}" for name, own in outcome.timeline.items() if own >= total / 100]
        say(f"{time_text(total)} in all: {', '.join(parts)}.")
    if evaluation := outcome.evaluation:
        _show_scores(evaluation)
    if places := {**outcome.exports, **outcome.files}:
        say()
        for name, location in places.items():
            out.print(plain(f"{name:<11}", "bold") + plain(location), soft_wrap=True)
    if evaluation and evaluation.conclusion:
        style = "bold red" if evaluation.failed_gates else _QUALITIES[evaluation.quality]
        _show_conclusion(evaluation.conclusion, style)


def _show_scores(evaluation: Evaluation) -> None:
    titles, is_uneven = score_titles(evaluation), len(set(evaluation.samples.values())) > 1
    heads, rows = [title.replace("_", "\n") for title in titles.values()], []
    for label, found in evaluation.scores.items():
        name = label.replace("-", " ") + (" *" if label == f"step-{evaluation.checkpoint}" else "")
        rows.append([name, *(f"{found[score]:.4g}" if score in found else "–" for score in titles)])
        if is_uneven:
            rows[-1].append(str(evaluation.samples[label]))
    if is_uneven:
        heads.append("samples")
    say()
    out.print(table(("Model", *heads), rows, right=heads))
    say("* is the chosen checkpoint.", "dim")


def _show_conclusion(conclusion: Conclusion, style: str) -> None:
    say(f"\n{conclusion.headline}", style)
    for line in conclusion.evidence:
        say(f"- {line}")
    say(f"Next: {conclusion.next_step_by_command}", "bold")
    out.print(plain(f"  {conclusion.command}"), soft_wrap=True)


def _training_lines(outcome: Outcome) -> Iterable[str]:
    if not (found := training_figures(outcome)):
        return
    held_out = f"; {found.held_out:,} held out" if found.held_out else ""
    epochs, views = (
        f"{number:,f}".rstrip("0").rstrip(".") for number in (found.epochs, found.views_per_image)
    )
    yield f"\n{found.steps:,} steps: {epochs} epochs, each image seen {views} times{held_out}."
    if sizing := found.sizing:
        place = f"each of {sizing.gpus:,} GPUs" if sizing.gpus > 1 else "the GPU"
        yield (
            f"Weights, gradients and optimizer state take about {size_text(sizing.state_bytes)} on {place}, "
            f"beside the activations. A checkpoint takes {size_text(sizing.checkpoint_bytes)}."
        )
    if pace := found.pace:
        optimizations = f" with {', '.join(pace.optimizations)}" if pace.optimizations else ""
        yield f"{pace.images_per_second:.3g} images a second on {pace.device}{optimizations}."
        peaks = (f"; peak {_MEMORIES[place]} {size_text(size)}" for place, size in pace.peak_memory.items())
        yield f"{pace.waiting_share:.1%} of the time waiting for data{''.join(peaks)}."
        for each in pace.caches:
            yield (
                f"Read {each.reads:,} entries from the {each.cache} cache; as a check, "
                f"{each.compared} were encoded again, and differ by {each.difference:.2g}."
            )
