"""The `doctor` command."""

from __future__ import annotations

from collections.abc import Sequence

from ...api.doctor.diagnosis import Diagnosis, Doctor
from ...api.doctor.machine_checks import MachineCheck
from ...configs.units import size_text, time_text
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import err, out, plain, say


def doctor(location: str | None, overrides: Sequence[str], answer: Answer) -> None:
    def show(check: MachineCheck) -> None:
        if not answer.is_json:
            mark = plain("ok    ", "green") if check.ok else plain("FAIL  ", "bold red")
            console = err if err.is_terminal and out.is_terminal else out  # that one draws above the bar
            console.print(mark + plain(f"{check.name:<16}", "bold") + plain(check.detail), soft_wrap=True)

    with Display() as display:
        examiner = Doctor(display, show)
        try:
            found = examiner.examine(location, overrides)
        finally:
            answer.give(examiner.diagnosis)
    if not answer.is_json:
        _show_pace(found)


def _show_pace(found: Diagnosis) -> None:
    if not (found.batch and found.stage_seconds):
        return
    size, width, height = found.batch
    optimizations = f", with {', '.join(found.optimizations)}" if found.optimizations else ""
    say(
        f"\nA step of {size} at {width}×{height} takes "
        f"{found.step_seconds:.3g} s on {found.device}{optimizations}."
    )
    say(f"Peak {found.memory}: {size_text(found.peak_memory or 0)}.")
    parts = ", ".join(
        f"{stage} {time_text(seconds)}" for stage, seconds in found.stage_seconds.items() if seconds
    )
    total = found.expected_seconds
    say(f"The run should take about {time_text(total)}: {parts}." if total else "The run is all cached.")
