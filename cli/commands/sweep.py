"""The `sweep` command."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...api.sweeping import Sweep, SweepRun
from ...configs import SafelightError
from ...configs.shell import quoted
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import err, out, say, table


def _row(rank: int, run: SweepRun, score: str) -> tuple[object, ...]:
    return (
        rank if run.status == "done" else "",
        " ".join(run.settings),
        f"{run.scores[score]:.4g}" if score in run.scores else "",
        run.checkpoint or "",
        run.quality or "",
        run.error.partition(". ")[0] if run.error else "/".join(re.split(r"[/\\]", run.folder)[-3:]),
    )


def sweep(location: str, overrides: Sequence[str], score: str, answer: Answer) -> None:
    variants = Sweep(location, overrides, score)
    answer.give(runs=[])
    with variants.on_one_server():
        for index, settings in enumerate(variants.settings):
            say(f"Run {index + 1} of {len(variants.settings)}: {' '.join(settings)}", "bold", err)
            with Display() as display:
                if error := variants.run(index, display).error:
                    say(error, "red", err)
            answer.give(runs=variants.runs)
    head, rows = variants.score_title, [_row(rank, run, score) for rank, run in enumerate(variants.runs, 1)]
    out.print(table(("", "Settings", head, "Step", "Quality", "Files"), rows, (head, "Step")))
    if variants.runs[0].status != "done":
        raise SafelightError("Every run of the sweep failed.")
    say(f"To see them side by side: safelight compare {quoted(location)} --sweep --out sweep.html", "dim")
