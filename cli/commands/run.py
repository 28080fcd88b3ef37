"""The `run`, `plan`, `runs` and `stop` commands."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from datetime import datetime

from ...api import planning
from ...api.opening import opened
from ...api.run import RunSummary, list_runs, stop_runs
from ...api.running import Attempt, Selection, in_turn
from ...api.values import Outcome
from ...configs.errors import SafelightError, is_stop, some
from ...configs.shell import Invocation, quoted
from ..output.answers import Answer
from ..output.display import Display
from ..output.summary import show_outcome
from ..output.terminal import err, out, plain, say, table

_STYLES = {"done": "green", "running": "cyan", "queued": "cyan", "stopped": "yellow"}
_SHOWN_RUNS = 20


def _ways_on(location: str, overrides: Sequence[str], run: RunSummary) -> list[str]:
    """How to use what a stopped run has saved, and how to go on."""
    command, lines = Invocation.of(location, overrides).command, []
    if run.checkpoints:
        step = run.checkpoints[-1]
        chosen = "--checkpoint", step
        lines = [
            f"It has checkpoints of step {some(list(map(str, run.checkpoints)), 12)}.",
            f'  Try one:      {command("sample", *chosen)} --prompt "..." --out try.png',
            f"  Get its file: {command('export', *chosen)} --out step-{step}.safetensors",
            f"  See the run:  {command('report')}",
        ]
    return [*lines, f"  Go on:        {command('run')}"]


def conclude(attempt: Attempt, location: str, overrides: Sequence[str], answer: Answer) -> Outcome:
    """Show how far a run came, and raise its error."""
    if attempt.outcome:
        answer.give(attempt.outcome)
        if not answer.is_json:
            show_outcome(attempt.outcome)
    if attempt.run and attempt.run.checkpoints:
        answer.advice = _ways_on(location, overrides, attempt.run)
    if attempt.error:
        raise attempt.error
    assert attempt.outcome
    return attempt.outcome


def run(locations: Sequence[str], overrides: Sequence[str], selection: Selection, answer: Answer) -> None:
    """A recipe that fails, or gets `safelight stop`, leaves the others to run. Ctrl-C ends them all."""
    answers, errors = [], dict[str, Exception]()
    with contextlib.closing(in_turn(locations, overrides)) as turns:
        for number, turn in enumerate(turns, 1):
            if len(locations) > 1:
                say(f"\nRun {number} of {len(locations)}: {turn.location}", "bold", err)
            with Display("starting") as display:
                attempt = turn.run(selection, display)
            if len(locations) == 1:
                conclude(attempt, turn.location, overrides, answer)
                return
            own = Answer(answer.is_json)
            try:
                conclude(attempt, turn.location, overrides, own)
            except Exception as error:
                own.show_error(errors.setdefault(f"{number}. {turn.location}", error))
            finally:
                answers.append(own.ended_by(attempt.error) if attempt.error else own.fields)
                answer.give(runs=answers)
                answer.advice = own.advice
    answer.advice = []
    if errors:
        first = next((error for error in errors.values() if not is_stop(error)), None)
        names = some([name.partition(" ")[2] for name in errors])
        ending = SafelightError(f"{len(errors)} of {len(locations)} runs did not finish: {names}.")
        ending.exit_status = getattr(first, "exit_status", 1)
        raise ending


def plan(location: str, overrides: Sequence[str], answer: Answer) -> None:
    with Display("planning") as display:
        outcome = planning.plan(location, set=overrides, listener=display)
    answer.give(outcome)
    if not answer.is_json:
        show_outcome(outcome)


def _progress(run: RunSummary) -> str:
    return f"{run.step:,} of {run.steps:,}" if run.steps else ""


def runs(location: str, overrides: Sequence[str], answer: Answer) -> None:
    with opened(location, overrides) as recipe:
        found = list_runs(recipe)
    answer.give(runs=found)
    if answer.is_json:
        return
    if not found:
        say(f"{recipe.name} has no runs yet. Start one with: safelight run {quoted(location)}")
        return
    rows = [
        (
            run.id[:10],
            f"{datetime.fromisoformat(run.started).astimezone():%Y-%m-%d %H:%M}",
            plain(run.status, _STYLES.get(run.status, "red")),
            _progress(run),
            ", ".join(map(str, run.checkpoints)),
        )
        for run in found[:_SHOWN_RUNS]
    ]
    out.print(table(("Run", "Started", "Status", "Step", "Checkpoints"), rows, ["Step"]))
    if len(found) > _SHOWN_RUNS:
        say(f"and {len(found) - _SHOWN_RUNS:,} more; --json lists them all", "dim")
    for run in found[:_SHOWN_RUNS]:
        if why := run.waiting_for or (run is found[0] and run.error):
            say(f"{run.id[:10]}: {why}", "yellow")


def stop(location: str, overrides: Sequence[str], answer: Answer) -> None:
    with opened(location, overrides) as recipe, Display("stopping"):
        ended = stop_runs(recipe)
    answer.give(runs=ended)
    if not ended:
        say(f"{recipe.name} is not running, so there is nothing to stop.")
    for run in ended:
        where = f" at step {_progress(run)}" if run.steps else " before training"
        say(f"Stopped{where}." if run.status == "stopped" else f"It ended by itself first: {run.status}.")
        if run.status == "stopped":
            say("\n".join(_ways_on(location, overrides, run)))
