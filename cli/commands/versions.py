"""The `promote` command."""

from __future__ import annotations

from collections.abc import Sequence

from ...api import versions
from ...api.opening import opened
from ...api.values import as_json
from ..output.answers import Answer
from ..output.display import Display
from ..output.terminal import out, say, table


def promote(location: str, overrides: Sequence[str], number: int | None, back: bool, answer: Answer) -> None:
    with opened(location, overrides) as recipe:
        found = versions.promote(recipe, number, back, Display())
    entries = list(map(as_json, found.versions))
    answer.give(current=found.current, versions=[entry.pop("stored") | entry for entry in entries])
    rows = [
        (
            each.version,
            each.time,
            each.step,
            f"{each.scores['validation_loss']:.4g}",
            "published" if each.version == found.current else "withdrawn" if each.withdrawn else "",
        )
        for each in found.versions
    ]
    out.print(table(("Version", "Time", "Step", "Loss", ""), rows, ("Version", "Step", "Loss")))
    if found.gone:
        say(f"{found.gone:,} more can no longer be restored; `safelight lineage` lists all versions.", "dim")
